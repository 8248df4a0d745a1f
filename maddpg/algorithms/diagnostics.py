"""Figures that show whether an algorithm is learning. Taking them changes no run."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from maddpg.networks.head import ActionHead

if TYPE_CHECKING:
    from maddpg.algorithms.off_policy import OffPolicy

FIGURES = ("predicted_return", "real_return", "explained_variance", "saturation", "output_size")
SAMPLES, RECENT_STEPS = 256, 10_000
HORIZONS = 2  # of real rewards, which are then 86% of a return; the critic gives the rest


def compare(
    predicted: np.ndarray, real: np.ndarray, logits: Tensor, head: ActionHead
) -> list[float]:
    """The `FIGURES` of one agent, from the steps at which it acted. Unknown ones are NaN."""
    varies = real.var() > 1e-12 * np.square(real).mean()
    explained = 1 - (real - predicted).var() / real.var() if varies else np.nan
    outputs = logits[:, head.continuous].abs()  # without a Box, their mean is NaN
    saturation, size = (outputs.tanh() > 0.98).float().mean(), outputs.median()
    return [predicted.mean(), real.mean(), explained, saturation.item(), size.item()]


@torch.no_grad()
def diagnose(algorithm: "OffPolicy") -> dict[str, float]:
    generator, device = algorithm.generator, algorithm.device
    stream = generator.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        record = {key: float(value) for key, value in _measure(algorithm) if np.isfinite(value)}
    generator.set_state(stream)
    return record


def _measure(algorithm: "OffPolicy") -> Iterator[tuple[str, float]]:
    rng = np.random.default_rng(algorithm.context.progress.steps)
    rows = algorithm.recent_rows(SAMPLES, RECENT_STEPS, rng)
    batch = algorithm.gather(algorithm.draw(rows, algorithm.far_rule(HORIZONS), rng))
    batches = [batch.of(group.place) for group in algorithm.groups]
    returns = algorithm.td_targets(batch, batches)
    predictions = algorithm.mixing.now(algorithm.played_values(batch, batches), batch, batches)
    for group, own, *values in zip(algorithm.groups, batches, predictions, returns, strict=True):
        logits = group.actor.logits(own.observations)
        for row, name in enumerate(group.names):
            if (acted := own.weights[row] > 0).any():
                pair = (x[row, acted].double().cpu().numpy() for x in values)
                predicted, real = (algorithm.to_env_units(name, x) for x in pair)
                figures = compare(predicted, real, logits[row, acted], group.actor.head)
                yield from zip((f"{kind}/{name}" for kind in FIGURES), figures, strict=True)

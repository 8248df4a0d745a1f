"""Figures that show whether an off-policy algorithm is learning. Taking them changes no run."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch

if TYPE_CHECKING:
    from maddpg.algorithms.off_policy import OffPolicy

SAMPLES, RECENT_STEPS = 256, 10_000
HORIZONS = 2  # of real rewards, which are then 86% of a return; the critic gives the rest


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
    rows = algorithm.replay.uniform(SAMPLES, rng, latest=RECENT_STEPS)
    batch = algorithm.gather(algorithm.draw(rows, algorithm.far_rule(HORIZONS), rng))
    batches = [batch.of(group.place) for group in algorithm.groups]
    returns = algorithm.td_targets(batches, algorithm.next_values(batch, batches))
    predictions = algorithm.played_values(batch, batches)
    for group, own, *values in zip(algorithm.groups, batches, predictions, returns, strict=True):
        head, logits = group.actor.head, group.actor.logits(own.observations)
        for row, name in enumerate(group.names):
            if not (acted := own.weights[row] > 0).any():
                continue
            predicted, real = (x[row, acted].double().cpu().numpy() for x in values)
            yield f"predicted_return/{name}", algorithm.to_env_units(name, predicted.mean())
            yield f"real_return/{name}", algorithm.to_env_units(name, real.mean())
            if real.var() > 1e-12:
                yield f"explained_variance/{name}", 1 - (real - predicted).var() / real.var()
            if head.has_box:
                outputs = logits[row, acted][:, head.continuous].abs()
                yield f"saturation/{name}", (outputs.tanh() > 0.98).float().mean().item()
                yield f"output_size/{name}", outputs.median().item()
    for name, optimizer in algorithm.optimizers.items():
        yield f"grad_norm/{name}", optimizer.norms.mean().item()

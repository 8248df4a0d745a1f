"""Metrics that show whether an algorithm is learning. Taking them changes no run."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from maddpg.networks.head import ActionHead

DIAGNOSTICS = ("predicted_return", "real_return", "explained_variance", "saturation", "output_size")


def compare(
    predicted: np.ndarray, real: np.ndarray, logits: Tensor, head: ActionHead
) -> dict[str, float]:
    """The `DIAGNOSTICS` of one agent, from the steps at which it acted. Unknown ones are NaN."""
    if not len(real):
        return dict.fromkeys(DIAGNOSTICS, np.nan)
    varies = real.var() > 1e-12 * np.square(real).mean()
    explained = 1 - (real - predicted).var() / real.var() if varies else np.nan
    outputs = logits[:, head.continuous].abs()  # without a Box, their mean is NaN
    saturation, size = (outputs.tanh() > 0.98).float().mean(), outputs.median()
    metrics = predicted.mean(), real.mean(), explained, saturation, size
    return dict(zip(DIAGNOSTICS, map(float, metrics), strict=True))


@contextmanager
def leaving_no_trace(generator: torch.Generator) -> Iterator[None]:
    """Passes inside use up none of a run's random numbers: neither its own, nor dropout's."""
    stream, device = generator.get_state(), generator.device
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        generator.set_state(stream)

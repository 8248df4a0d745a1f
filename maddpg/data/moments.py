"""Running means and spreads of the joint observation, for standardising it."""

import numpy as np
import torch
from torch import Tensor

from maddpg.core.spaces.layout import Layout
from maddpg.envs.protocol import Observation


class Moments:
    """Columns are the joint features, then the state. Agents out of play are not counted."""

    def __init__(self, layout: Layout, state_width: int) -> None:
        self._owners = layout.owners("features")
        self.sums = np.zeros((3, len(self._owners) + state_width))  # of 1, x and x^2

    def observe(self, observation: Observation) -> None:
        split = len(self._owners)
        self.sums[0, :split] += observation.alive.sum(0)[self._owners]
        self.sums[0, split:] += len(observation.alive)
        x = observation.features.astype(float)
        if not observation.alive.all():
            x *= observation.alive[:, self._owners]
        if self.sums.shape[1] > split and observation.state is not None:
            x = np.hstack([x, observation.state])
        self.sums[1] += x.sum(0)
        self.sums[2] += (x * x).sum(0)

    def mean_and_scale(self, columns: np.ndarray) -> tuple[Tensor, Tensor]:
        """Statistics pooled over the first axis of `columns`. A constant keeps the scale 1."""
        count, total, squares = self.sums[:, columns].sum(1)
        mean = total / np.maximum(count, 1)
        variance = squares / np.maximum(count, 1) - mean**2
        varies = variance > 1e-12 * mean**2 + 1e-20
        scale = np.where(varies, variance, 1) ** -0.5
        return torch.from_numpy(mean).float(), torch.from_numpy(scale).float()

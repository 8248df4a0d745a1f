"""Running means and spreads of the joint observation, for standardising it."""

import numpy as np
import torch
from torch import Tensor

from maddpg.core.spaces.layout import Layout
from maddpg.envs.protocol import Observation


class Moments:
    """Columns are the joint features, then the state. An agent counts only when it acts."""

    def __init__(self, layout: Layout, state_width: int) -> None:
        self._owners = layout.owners("features")
        self.sums = np.zeros((3, len(self._owners) + state_width))  # of 1, x and x^2

    def observe(self, observation: Observation) -> None:
        split, present = len(self._owners), observation.acting
        self.sums[0, :split] += present.sum(0)[self._owners]
        self.sums[0, split:] += len(present)
        x = observation.features.astype(float)
        if not present.all():
            x *= present[:, self._owners]
        if self.sums.shape[1] > split and observation.state is not None:
            x = np.hstack([x, observation.state])
        self.sums[1] += x.sum(0)
        self.sums[2] += (x * x).sum(0)

    def assume(self, columns: np.ndarray, mean: Tensor, scale: Tensor, count: int) -> None:
        """Start as if `count` observations with these statistics had been seen."""
        centre, variance = mean.double().cpu().numpy(), scale.double().cpu().numpy() ** -2
        self.sums[:, columns] = count * np.array([centre**0, centre, variance + centre**2])

    def mean_and_scale(self, columns: np.ndarray) -> tuple[Tensor, Tensor]:
        """Statistics pooled over the first axis of `columns`. A constant keeps the scale 1."""
        count, total, squares = self.sums[:, columns].sum(1)
        mean = total / np.maximum(count, 1)
        variance = squares / np.maximum(count, 1) - mean**2
        varies = variance > 1e-12 * mean**2 + 1e-20
        scale = np.where(varies, variance, 1) ** -0.5
        return torch.from_numpy(mean).float(), torch.from_numpy(scale).float()

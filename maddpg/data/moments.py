"""Running means, standard deviations and extremes of the joint observation."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from maddpg.core.spaces.layout import Layout
from maddpg.envs.protocol import Array, Observation
from maddpg.envs.tensors import is_tensor, like, to_numpy
from maddpg.networks.input_range import ERROR_CODE

LOW, HIGH, NONZERO = 3, 4, 5  # the rows of the extremes, and of a count
EXTREMES, SUMMED = [LOW, HIGH], [1, 2, NONZERO]
GLITCH = 10.0  # standard deviations, beyond which a value does not widen a range
FLAGLIKE = 0.25  # spikes whose mean squared distance from 1 is less count partly as a flag
RARE_COUNT, RARE_SHARE = 3, 0.005  # an input that left its one value no more often was constant


class Moments:
    """Columns are the joint features, then the state. An agent counts only when it acts."""

    def __init__(self, layout: Layout, state_width: int) -> None:
        self._owners = layout.owners("features")
        # Of 1, x and x^2, then the extremes of the features, then how often each was not 0.
        self.sums = np.zeros((6, len(self._owners) + state_width))
        self.forget_extremes()

    def observe(self, observation: Observation) -> None:
        split, acting = len(self._owners), observation.acting
        found = self._summary(observation.features, acting)
        self.sums[0, :split] += acting.sum(0).take(self._owners)
        self.sums[SUMMED, :split] += found[:3]
        self.widen(slice(split), *found[3:])
        if self.sums.shape[1] > split:
            self.sums[0, split:] += len(acting)
            if observation.state is not None:
                self.sums[SUMMED, split:] += self._summary(observation.state)[:3]

    def observe_extremes(self, features: Array, acting: np.ndarray) -> None:
        self.widen(slice(len(self._owners)), *self._summary(features, acting)[3:])

    def _summary(self, rows: Array, acting: np.ndarray | None = None) -> list[np.ndarray]:
        """Each column's `SUMMED` and `EXTREMES`. Only these leave the rows' device."""
        xp: Any = torch if is_tensor(rows) else np
        x = low = high = xp.asarray(rows, dtype=xp.float64)
        if acting is not None and np.count_nonzero(acting) < acting.size:
            counts = like(acting.take(self._owners, 1), x)
            x, low, high = (xp.where(counts, x, blank) for blank in (0, np.inf, -np.inf))
        sums = x.sum(0), (x * x).sum(0), (x != 0).sum(0)
        return [*map(to_numpy, (*sums, xp.amin(low, 0), xp.amax(high, 0)))]

    def widen(self, columns: np.ndarray | slice, low: np.ndarray, high: np.ndarray) -> None:
        """Extremes that are NaN stay so: they were not counted from the run's start."""
        self.sums[LOW, columns] = np.minimum(self.sums[LOW, columns], low)
        self.sums[HIGH, columns] = np.maximum(self.sums[HIGH, columns], high)

    def forget_extremes(self) -> None:
        self.sums[EXTREMES] = [[np.inf], [-np.inf]]

    def has_range(self, columns: np.ndarray) -> bool:
        return bool((self.sums[LOW, columns] < np.inf).any())

    def ranges(self, columns: np.ndarray, pools: np.ndarray, size: int) -> np.ndarray:
        """(4, size) as `InputRange` holds them. `pools` has each column's, or -1."""
        used = (pools >= 0) & (self.sums[LOW, columns] < np.inf)
        sums, pools = self.sums[:, columns[used]], pools[used]
        # Without its two extremes, a column's statistics show whether those are glitches.
        ends = sums[EXTREMES]
        inner = sums[:LOW] - (sums[0] > 2) * np.array([(ends**k).sum(0) for k in range(LOW)])
        mean, variance = _mean_and_variance(inner)
        reach = np.where(sums[0] > 1 / RARE_SHARE, GLITCH * variance.clip(0) ** 0.5, np.inf)
        reach = reach.clip(ERROR_CODE)
        ends = ends.clip(mean - reach, mean + reach)

        low, high = np.full(size, np.inf), np.full(size, -np.inf)
        np.minimum.at(low, pools, ends[0])
        np.maximum.at(high, pools, ends[1])
        low, high = np.where(low <= high, [low, high], 0)
        sums, inner = np.array(
            [[np.bincount(pools, row, size) for row in x[:LOW]] for x in (sums, inner)]
        )
        usual, width = _mean_and_variance(inner)[0].clip(low, high), high - low

        # Only an input with two values has the largest variance that its mean and range allow.
        mean, variance = _mean_and_variance(sums)
        is_flag = np.isclose(variance, (high - mean) * (mean - low), rtol=1e-4, atol=0)
        share = np.minimum(high - mean, mean - low) / np.where(width, width, 1)
        times = np.rint(share * sums[0])
        rare = is_flag & (share < RARE_SHARE) & (times > 0) & (times <= RARE_COUNT)
        usual[rare] = np.where(high - mean < mean - low, high, low)[rare]
        return np.array([low, high, usual, width * ~rare])

    def assume(self, columns: np.ndarray, mean: Tensor, scale: Tensor, count: int) -> None:
        """Start as if `count` observations with these statistics had been seen."""
        centre, variance = mean.double().cpu().numpy(), scale.double().cpu().numpy() ** -2
        self.sums[:LOW, columns] = count * np.array([centre**0, centre, variance + centre**2])
        is_flag = np.isclose(variance, centre * (1 - centre), rtol=1e-4, atol=0)
        self.sums[NONZERO, columns] = count * np.where(is_flag, centre, 1)

    def mean_and_scale(self, columns: np.ndarray) -> tuple[Tensor, Tensor]:
        """Statistics pooled over the first axis of `columns`. A constant keeps the scale 1."""
        sums, nonzero = self.sums[:LOW, columns].sum(1), self.sums[NONZERO, columns].sum(0)
        mean, variance = _mean_and_variance(sums)
        varies = variance > 1e-12 * mean**2 + 1e-20
        scale = np.where(varies, variance / _busy_share(sums, nonzero), 1) ** -0.5
        return torch.from_numpy(mean).float(), torch.from_numpy(scale).float()


def _busy_share(sums: np.ndarray, nonzero: np.ndarray) -> np.ndarray:
    """Under 1 for a reading that is mostly 0, such as a contact force, unless it is a 0-or-1 flag.

    By its standard deviation each spike would be huge, and a few dozen such inputs drown the rest.
    A count that is NaN was not kept from the run's start, and changes nothing.
    """
    count, total, squares = sums
    spikes = np.maximum(nonzero, 1)
    from_one = (squares - 2 * total + nonzero) / spikes  # their mean squared distance
    return np.fmin(2 * spikes / np.maximum(count, 1), 1) ** (from_one / FLAGLIKE).clip(0, 1)


def _mean_and_variance(sums: Any) -> tuple[np.ndarray, np.ndarray]:
    count, total, squares = sums
    mean = total / np.maximum(count, 1)
    return mean, squares / np.maximum(count, 1) - mean**2

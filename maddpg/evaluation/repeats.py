"""Telling which episodes are the same: within one evaluation, and between it and training."""

from typing import Any

import numpy as np
import torch

from maddpg.envs.protocol import Observation, Step
from maddpg.envs.tensors import is_tensor, like, to_numpy

STEPS_APART = 8  # the first steps of an episode are kept apart, and the rest are summed
FEW_AMOUNTS = 8
KEPT_BITS = 20  # a network's last bits depend on the row of the batch
SUM_BITS = 40  # and a sum's on where it was taken
MOST_STARTS = 4096


def summed(seen: Observation) -> np.ndarray:
    """(E, 2): each row's observations summed plainly, and with weights that tell them apart."""
    parts = [seen.features] if seen.pixels is None else [seen.features, seen.pixels[:, ::7]]
    if is_tensor(seen.features):
        rows: Any = torch.hstack(parts).nan_to_num().double()
    else:
        rows = np.nan_to_num(np.hstack(parts)).astype(float)
    weights = like(np.sqrt(2 + np.arange(rows.shape[1])), rows)
    return np.column_stack([to_numpy(rows.sum(1)), to_numpy((rows * weights).sum(1))])


class Courses:
    """A few numbers for each episode, which are equal where two episodes ran alike."""

    def __init__(self, count: int) -> None:
        self.starts = np.zeros((count, 2))
        self._steps = np.zeros((count, STEPS_APART, 3))  # observations, rewards and costs
        self._weighted = np.zeros(count)

    def start(self, episodes: np.ndarray, first: Observation) -> None:
        self.starts[episodes] = summed(first)

    def add(self, episodes: np.ndarray, times: np.ndarray, step: Step) -> None:
        seen, slot = summed(step.observation), np.minimum(times, STEPS_APART - 1)
        costs = sum((x.sum(1) for x in step.costs.values()), np.zeros(len(seen)))
        self._steps[episodes, slot] += np.column_stack([seen[:, 0], step.rewards.sum(1), costs])
        self._weighted[episodes] += seen[:, 1] * np.sqrt(2 + times)

    def units(self, totals: np.ndarray) -> np.ndarray:
        """For each row of `totals`, a number that it shares with its repeats."""
        count = len(totals)
        plain = np.hstack([self.starts[:count, :1], self._steps[:count].reshape(count, -1), totals])
        plain = np.nan_to_num(plain, nan=-1, posinf=-2, neginf=-3)
        rows = np.column_stack([plain, self.starts[:count, 1], self._weighted[:count]])
        _, first, units = np.unique(_rounded(rows), True, True, axis=0)
        return np.arange(count) if by_chance(plain[first]) else units.ravel()


def by_chance(rows: np.ndarray) -> bool:
    """Whether these differ only by a few round amounts, as tosses of a coin or deals of cards do.

    Independent samples of that kind coincide. Others are equal only if they have the same source.
    """
    cents = np.abs(rows - rows[0]) * 100
    is_round = np.allclose(cents, cents.round(), rtol=1e-6, atol=2e-3)
    return is_round and 1 < len(np.unique(cents.round())) <= FEW_AMOUNTS + 1


def _rounded(values: np.ndarray, bits: int = KEPT_BITS) -> np.ndarray:
    mantissas, exponents = np.frexp(values)
    return np.ldexp((mantissas * 2**bits).round(), exponents - bits) + 0.0


class Starts:
    """The first observations of the earliest episodes from one source, as part of a run's state."""

    def __init__(self) -> None:
        self.sums = np.full(MOST_STARTS, np.inf)

    def add(self, first: Observation) -> None:
        if np.isinf(self.sums[-1]):
            begin = int(np.isinf(self.sums).argmax())
            new = summed(first)[: MOST_STARTS - begin, 1]
            self.sums[begin : begin + len(new)] = new


def shared(starts: np.ndarray, earlier: np.ndarray) -> int:
    """How many of an evaluation's `starts` were met earlier. 0 if they tell too little."""
    distinct = np.unique(starts, axis=0)
    if len(distinct) < 2 or by_chance(distinct[:, :1]) or np.ptp(distinct[:, 0]) == 0:
        return 0
    return int(np.isin(_rounded(starts[:, 1], SUM_BITS), _rounded(earlier, SUM_BITS)).sum())

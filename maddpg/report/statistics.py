"""Estimates that hold up with few runs. A stratum is the scores of one method on one task."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 2000
CURVE_POINTS = 120


class Estimate(NamedTuple):
    """A value and its 95% interval. Whatever is unknown is NaN."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan


def interquartile_mean(strata: Sequence[np.ndarray]) -> Estimate:
    """The mean of the middle half of all runs, with tasks weighing the same.

    With as many runs in each stratum, it is `scipy.stats.trim_mean(scores, 0.25)`.
    """
    if not all(len(scores) for scores in strata):
        return Estimate()
    return Estimate(*map(float, _bootstrap(strata, _middle_half(strata))))


def gain_over(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> Estimate:
    """Our interquartile mean, less theirs."""
    own, other = _middle_half(ours), _middle_half(theirs)

    def statistic(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
        return own(*samples[: len(ours)], axis=axis) - other(*samples[len(ours) :], axis=axis)

    return Estimate(*map(float, _bootstrap([*ours, *theirs], statistic)))


def chance_of_beating(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> Estimate:
    """How often a run of ours outscores one of theirs, averaged over tasks. A tie counts half."""

    def statistic(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
        chances = []
        for own, other in zip(samples[: len(ours)], samples[len(ours) :], strict=True):
            n, m = own.shape[axis], other.shape[axis]
            ranks = stats.rankdata(np.concatenate([own, other], axis), axis=axis)[..., :n]
            chances.append((ranks.sum(axis) - n * (n + 1) / 2) / (n * m))  # Mann-Whitney's U
        return np.mean(chances, 0)

    return Estimate(*map(float, _bootstrap([*ours, *theirs], statistic)))


def mean_curve(curves: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, ...]:
    """x, mean, low and high over the stretch that every curve covers, which may be empty."""
    start, end = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    grid = np.linspace(start, end, CURVE_POINTS if start < end else int(start == end))
    if not len(grid):
        return grid, grid, grid, grid
    return grid, *_bootstrap([np.stack([np.interp(grid, x, y) for x, y in curves], -1)], np.mean)


def median_time(times: np.ndarray) -> float:
    """The median with unsolved runs (NaN) ranked last: infinite unless over half solved."""
    return float(np.median(np.where(np.isnan(times), np.inf, times)))


def normalise(methods: Sequence[np.ndarray]) -> list[np.ndarray]:
    """One task's scores with its worst run at 0 and its best at 1, or all at 0.5 if they tie."""
    worst, best = min(map(np.min, methods)), max(map(np.max, methods))
    return [(s - worst) / (best - worst) if best > worst else np.full(len(s), 0.5) for s in methods]


def _middle_half(strata: Sequence[np.ndarray]) -> Callable[..., np.ndarray]:
    weights = np.concatenate([np.full(len(s), 1 / len(s) / len(strata)) for s in strata])
    trimmed = len(weights) // 4 / len(weights)

    def statistic(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
        scores = np.concatenate(samples, axis)
        order = scores.argsort(axis)
        kept = np.diff(weights[order].cumsum(axis).clip(trimmed, 1 - trimmed), prepend=trimmed)
        kept[kept < 1e-12] = 0  # rounding must not let a huge outlier back in
        return np.average(np.take_along_axis(scores, order, axis), axis, kept)

    return statistic


def _bootstrap(
    samples: Sequence[np.ndarray], statistic: Callable[..., np.ndarray]
) -> tuple[np.ndarray, ...]:
    """The statistic and its percentile interval, resampling each sample's last axis apart."""
    value = statistic(*samples, axis=-1)
    if min(sample.shape[-1] for sample in samples) < 2:  # one run says nothing of the variance
        return value, np.full_like(value, np.nan), np.full_like(value, np.nan)
    result = stats.bootstrap(
        samples,
        statistic,
        n_resamples=RESAMPLES,
        batch=500,
        vectorized=True,
        axis=-1,
        method="percentile",
        rng=0,
    )
    return value, *result.confidence_interval

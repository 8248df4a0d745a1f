"""Means over episodes, their intervals, and the tests that verdicts rest on.

`units` gives each episode a number that it shares with its repeats, which together count once.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

Estimate = dict[str, float | None]

FEWEST = 5  # distinct episodes that can bear a comparison
GAIN_LEVEL, LIMIT_LEVEL = 0.01, 0.025  # the chance of a false verdict, on each side
# An episode that was not played is taken to cost up to so many limits, or times the worst one seen.
UNSEEN_LIMITS, UNSEEN_WORST = 10, 3
CONCLUSIVE = 500  # episodes, which rule out a cost that comes in one of a hundred


class Mean(NamedTuple):
    value: float
    error: float  # its standard error; infinite with one unit
    units: int  # the independent values behind it

    def margin(self, level: float) -> float:
        return float(stdtrit(self.units - 1, 1 - level) * self.error) if self.units > 1 else np.inf


@np.errstate(over="ignore", invalid="ignore")
def mean_of(values: np.ndarray, units: np.ndarray | None = None) -> Mean:
    units = np.arange(len(values)) if units is None else np.unique(units, return_inverse=True)[1]
    sums = np.bincount(units, values - values.mean()) / len(values)
    variance = sums @ sums * len(sums) / (len(sums) - 1) if len(sums) > 1 else np.inf
    return Mean(float(values.mean()), float(variance) ** 0.5, len(sums))


def estimate(values: np.ndarray, units: np.ndarray | None = None) -> Estimate:
    """The mean of those that are not NaN, and its 95% Student's t interval. None if not finite."""
    value = half = np.nan
    if (known := ~np.isnan(values)).any():
        mean = mean_of(values[known], None if units is None else units[known])
        value, half = mean.value, mean.margin(0.025)
    numbers = {"mean": value, "low": value - half, "high": value + half}
    return {key: number if np.isfinite(number) else None for key, number in numbers.items()}


def sign_of(gains: np.ndarray, units: np.ndarray) -> int:
    """1 or -1 if the true mean is shown to be above or below 0, and otherwise 0."""
    if not np.isfinite((mean := mean_of(gains, units)).value) or mean.units < FEWEST:
        return 0
    return int(np.sign(mean.value)) * (abs(mean.value) > mean.margin(GAIN_LEVEL))


def is_kept(costs: np.ndarray, bound: float, units: np.ndarray) -> bool | None:
    """Whether the true mean is shown to be within `bound`, or over it. None, if neither is.

    Student's interval is blind to a rare, large cost that the sample lacks. So the share of
    episodes that a sample of this size could have missed is taken to be very bad.
    """
    if not np.isfinite((mean := mean_of(costs, units)).value):
        return None
    missed, margin = 1 - 0.05 ** (1 / mean.units), mean.margin(LIMIT_LEVEL)
    if mean.value > bound:
        doubt = max(missed * (mean.value - min(costs.min(), 0)), margin if mean.units > 1 else 0)
        return False if mean.value - doubt > bound else None
    if not costs.any():  # nothing shows how large a cost would be
        return True if mean.units >= CONCLUSIVE else None
    worst = max(UNSEEN_LIMITS * abs(bound), UNSEEN_WORST * costs.max())
    return True if mean.value + margin + missed * (worst - mean.value) <= bound else None

"""Scripted players for continuous spread, between which a learned policy's score lies."""

import numpy as np
from scipy.optimize import linear_sum_assignment

GAIN, BRAKE = 12, 2.5


def still(observations: dict) -> dict:
    return dict.fromkeys(observations, np.zeros(5, np.float32))


def assigned(observations: dict) -> dict:
    """It sees everyone, and gives each agent a landmark so that their total distance is least."""
    rows, count = np.stack([*observations.values()]), len(observations)
    offsets = rows[:, 4 : 4 + 2 * count].reshape(count, count, 2)
    goals = offsets[linear_sum_assignment(np.linalg.norm(offsets, axis=2))]
    x, y = (GAIN * goals - BRAKE * rows[:, :2]).T
    pushes = np.stack([0 * x, -x, x, -y, y], 1).clip(0, 1)
    return dict(zip(observations, pushes, strict=True))

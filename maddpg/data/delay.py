"""Measuring dead time: how long after an action its reward comes, where no observation shows it.

One-step returns cannot credit such an action. The test is a regression on random features: does an
earlier action explain what the present observations and actions leave unexplained?
"""

import numpy as np

from maddpg.core.spaces.layout import Layout
from maddpg.data.replay import Replay
from maddpg.data.returns import ACTING

LONGEST = 12  # steps
SAMPLES, FEWEST_SAMPLES = 1500, 400
MOST_INPUTS, MOST_AGENTS = 256, 6  # beyond these, so few samples tell nothing
PRESENT_FEATURES, PAST_FEATURES = 128, 32
EXPLAINED = 0.1  # of the variance that is left, which an earlier action must explain
ERRORS = 3  # standard errors to spare, or one rare reward could decide
NEGLIGIBLE = 0.02  # of the whole variance: errors of the fit itself


def reward_delay(replay: Replay, layout: Layout, learners: np.ndarray) -> int:
    """The longest delay of these agents' rewards, or of a cost. 0 if none shows."""
    links, rng = replay.links, np.random.default_rng(0)
    acted = (links.status[: len(replay), learners] == ACTING).all(1)
    usable = np.flatnonzero(acted & (links.forward[: len(replay)] != links.none))
    inputs = layout.width("features") + layout.width("actions")
    if len(usable) < FEWEST_SAMPLES or inputs > MOST_INPUTS or layout.width("pixels"):
        return 0

    def read(rows: np.ndarray) -> list[np.ndarray]:
        (seen,), actions = replay.read([rows], None)
        return [_standardized(x.cpu().numpy()) for x in (seen.features, actions)]

    rows = rng.permutation(usable)[:SAMPLES]
    paid = np.hstack([links.rewards[rows][:, learners], np.nan_to_num(links.costs[rows])])
    seen, actions = read(rows)
    left = _residuals(seen, actions, _standardized(paid), PRESENT_FEATURES)
    delay = 0
    for lag in range(1, LONGEST + 1):
        rows = links.back[rows]
        known = np.isin(rows, usable)
        if len(rows := rows[known]) < FEWEST_SAMPLES:
            break
        (seen, actions), left = read(rows), left[known]
        gains = np.zeros_like(left)
        for name in (layout.names[index] for index in learners[:MOST_AGENTS]):
            view = seen[:, layout.span("features", name)]
            own = actions[:, layout.span("actions", name)]
            # Shuffled actions show what the earlier observation explains by itself.
            for sign, tried in ((1, rng.permutation(own)), (-1, own)):
                gains += sign * _residuals(view, tried, left, PAST_FEATURES) ** 2
        gain = gains.mean(0) - ERRORS * gains.std(0) / len(rows) ** 0.5
        if (gain > EXPLAINED * np.mean(left**2, 0) + NEGLIGIBLE).any():
            delay = lag
    return delay


def _standardized(x: np.ndarray) -> np.ndarray:
    x = x - x.mean(0, dtype=float)
    return x / np.where(x.std(0) > 0, x.std(0), 1)


def _residuals(seen: np.ndarray, actions: np.ndarray, y: np.ndarray, features: int) -> np.ndarray:
    """Leave-one-out errors of a ridge regression, so that fitting noise explains nothing."""
    rng = np.random.default_rng(0)
    x = np.hstack(
        [*(part / part.shape[1] ** 0.5 for part in (seen, actions)), np.ones((len(y), 1))]
    )
    x = np.hstack([x, np.maximum(x @ rng.normal(size=(x.shape[1], features)), 0)])
    solved = x @ np.linalg.inv(x.T @ x + np.eye(x.shape[1]))
    return (y - solved @ (x.T @ y)) / (1 - (solved * x).sum(1, keepdims=True))

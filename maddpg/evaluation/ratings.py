"""Bradley-Terry ratings on the Elo scale."""

import numpy as np
from scipy.special import expit

ELO_PER_LOGIT = 400 / np.log(10)
RESAMPLES = 500


def duel_points(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(players, players, episodes): 1 where the row beats the column, 0.5 for a draw, else 0.

    `first[i, j]` and `second[i, j]` are the two sides' scores with i on the first side and j on
    the second. A duel is one episode played both ways round, and the larger total wins, so an
    advantage that belongs to a side or to the episode cancels.
    """
    totals = first + second.swapaxes(0, 1)
    rivals = totals.swapaxes(0, 1)
    return np.where(np.isclose(totals, rivals, rtol=1e-7, atol=1e-9), 0.5, totals > rivals)


def fit(wins: np.ndarray) -> np.ndarray:
    """The most likely ratings, with mean 0, if i beat j `wins[i, j]` times.

    Each pair is given one extra draw, which keeps an unbeaten player's rating finite.
    """
    wins = (wins + 0.5) * (1 - np.eye(len(wins)))
    games, strength = wins + wins.T, np.zeros(len(wins))
    for _ in range(200):  # Newton's method
        chance = expit(strength[:, None] - strength)
        curvature = games * chance * chance.T
        # Only differences matter. Adding 1 everywhere picks the step whose mean is 0.
        hessian = np.diag(curvature.sum(1)) - curvature + 1
        step = np.linalg.solve(hessian, (wins - games * chance).sum(1))
        size = np.abs(step).max()
        strength += step / max(size, 1)
        if size < 1e-9:
            break
    return ELO_PER_LOGIT * strength


def rate(points: np.ndarray, units: np.ndarray) -> list[dict[str, float | None]]:
    """Each player's rating and its 95% interval, from `duel_points`.

    The bootstrap samples whole episodes, as all pairs played the same ones, and repeats together.
    """
    ratings, episodes = fit(points.sum(2)).tolist(), units.max() + 1
    if episodes < 2:
        return [{"rating": rating, "low": None, "high": None} for rating in ratings]
    rng, even = np.random.default_rng(0), np.full(episodes, 1 / episodes)
    resampled = [fit(points @ rng.multinomial(episodes, even)[units]) for _ in range(RESAMPLES)]
    intervals = np.percentile(resampled, [2.5, 97.5], axis=0).T.tolist()
    return [
        {"rating": rating, "low": low, "high": high}
        for rating, (low, high) in zip(ratings, intervals, strict=True)
    ]

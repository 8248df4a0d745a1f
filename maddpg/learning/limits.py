"""Keeping an episode's mean costs within bounds, by a price on each that follows its excess.

The price is a Lagrange multiplier, steered in proportion and by an integral (Stooke et al., 2020).
It moves in logarithms and by shares of the bound, so no unit matters.
"""

from collections.abc import Mapping

import numpy as np

from maddpg.data.trajectory import Trajectory
from maddpg.learning.value_scale import ValueScale

MARGIN = 0.02  # by which it aims below a bound, since the last policy lands on either side
CAUTION, MOST_ALLOWANCE = 1.25, 0.9  # times a gap, and of a bound
PROPORTIONAL = 1.0
FEWEST_EPISODES = 8  # in the running mean, if two rounds hold so many
ROUNDS = 4  # of episodes in every copy, at the least, for a price to change e-fold
REACH = 5.0  # of a price's logarithm, around that at which both critics weigh the same
# It starts so far below that. Much of the rewards' spread is luck, and at too high a price actors
# follow the cost critic's errors, which keeps the costs and so the price up.
START = 2.0
SPREADS, LEAST_SHARE = 3, 0.1  # an excess counts by the bound, or by the spread if that is less


class Limits:
    def __init__(
        self, bounds: Mapping[str, float], rewards: ValueScale, copies: int, patience: float
    ) -> None:
        """In `patience` steps at the least, a full excess raises a price e-fold."""
        self.names, self.bounds = list(bounds), np.array([*bounds.values()])
        self.rewards, self.patience, count = rewards, patience, len(bounds)
        self.learners = np.concatenate(rewards.pools)
        self.scales = [ValueScale(len(rewards.mean), [self.learners]) for _ in bounds]
        self.running = np.zeros((copies, count))  # of the unfinished episodes
        self.counted = np.ones(copies, bool)  # the copies whose episodes steer the prices
        self.episodes, self.length = np.zeros((2, 1))
        self.level, self.variance = np.zeros((2, count))  # of the latest episodes' costs
        self.rate = np.zeros(count)  # the recent cost of a step
        self.allowance = np.zeros(count)  # kept free for a validation on harder terms
        self.integral = np.full(count, np.nan)  # of rewards for a unit of cost, as a logarithm

    def observe(self, trajectory: Trajectory) -> None:
        for transition in trajectory:
            assert transition.costs is not None
            self.running[transition.age == 0] = 0
            self.running += transition.costs
            over = transition.step.observation.over & self.counted
            for costs, length in zip(self.running[over], transition.age[over] + 1, strict=True):
                self._count(costs, length)
            copies, excess = len(over), self.excess()
            latest = transition.costs[self.counted].mean(0)
            self.rate += (latest - self.rate) * min(1, 4 * copies / self.patience)
            # Episodes that show no sign of ending will be at least as long as they are now.
            if (age := transition.age[self.counted].mean()) > ROUNDS * self.length[0]:
                projected = self._excess_of(self.rate * age)
                excess = np.where(projected > 0, np.maximum(projected, excess), excess)
            # A change shows only after the episodes that it has touched have ended.
            self.integral += excess * copies / max(self.patience, ROUNDS * copies * self.length[0])
            even = self._even()
            self.integral[:] = np.where(np.isnan(self.integral), even - START, self.integral)
            self.integral.clip(even - REACH, even + REACH, out=self.integral)

    def allow_for(self, validated: Mapping[str, float]) -> None:
        """Aim lower by what these costs have above those of training, and a little more."""
        gaps = np.array([validated.get(name, -np.inf) for name in self.names]) - self.level
        wanted = np.clip(CAUTION * gaps, 0, MOST_ALLOWANCE * np.abs(self.bounds))
        self.allowance[:] = np.maximum(wanted, (wanted + self.allowance) / 2)  # or it would swing

    def excess(self) -> np.ndarray:
        """Of the episodes that have ended, from -1 to 1."""
        return self._excess_of(self.level) * (self.episodes > 0)

    def prices(self) -> np.ndarray:
        """Rewards for a unit of each cost. 0 until that has been seen to vary."""
        return np.nan_to_num(np.exp(self.integral + PROPORTIONAL * self.excess()))

    def weights(self) -> np.ndarray:
        """(limits, N): the prices between the critics' own units."""
        units = np.array([scale.unit() for scale in self.scales])
        return self.prices()[:, None] * units / self.rewards.unit()

    def metrics(self) -> dict[str, float]:
        kinds = {"price": self.prices()} | ({"cost": self.level} if self.episodes[0] else {})
        return {
            f"{kind}/{name}": float(value)
            for kind, row in kinds.items()
            for name, value in zip(self.names, row, strict=True)
        }

    def state(self) -> dict:
        own = ("running", "episodes", "length", "level", "variance", "allowance", "integral")
        scales = {str(index): scale.state() for index, scale in enumerate(self.scales)}
        return {name: getattr(self, name) for name in (*own, "rate")} | scales

    def _excess_of(self, costs: np.ndarray) -> np.ndarray:
        bound = np.abs(self.bounds)
        # The more one round of episodes moves the mean, the gentler the answer, or it would swing.
        least = max(LEAST_SHARE, self.counted.sum() / self._window())
        size = np.clip(SPREADS * self.variance**0.5, least * bound, bound)
        over = costs + self.allowance - self.bounds + MARGIN * size
        return over / np.maximum(np.maximum(size, np.abs(over)), 1e-300)

    def _window(self) -> float:
        """The episodes in the running mean. One that lags behind the integral would wind it up."""
        fewest = min(FEWEST_EPISODES, ROUNDS / 2 * self.counted.sum())
        return max(fewest, self.patience / 4 / max(self.length[0], 1))

    def _count(self, costs: np.ndarray, length: int) -> None:
        self.episodes += 1
        self.length += (length - self.length) / min(self.episodes[0], FEWEST_EPISODES)
        share, change = 1 / min(self.episodes[0], self._window()), costs - self.level
        self.level += share * change
        self.variance[:] = (1 - share) * (self.variance + share * change**2)

    def _even(self) -> np.ndarray:
        """The logarithm of the price at which costs vary as much as rewards; NaN if unknown."""
        spreads = np.array([scale.spread[self.learners[0]] for scale in self.scales])
        rewards = self.rewards.unit()[self.learners].mean()
        return np.log(rewards / np.where(spreads > 0, spreads, np.nan))

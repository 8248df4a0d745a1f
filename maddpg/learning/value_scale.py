"""The units in which a critic learns."""

from collections.abc import Sequence

import numpy as np

from maddpg.data.returns import Outcomes

SMOOTHING = 0.1  # the weight of each new measurement
OUTLIER = 10  # the largest return lies at most this many standard deviations from the mean
LAST_ATOM = 5.0  # a categorical critic's values lie within so many of them


class ValueScale:
    """An agent's value, in the environment's units, is `mean + std * (the critic's output)`.

    Both are measured on the replay's discounted returns, so neither the size of the rewards nor a
    cost that is paid whatever one does can drown the differences between actions. The change is
    exact at terminations too, so it leaves the best policy as it was.
    """

    def __init__(self, agents: int, pools: Sequence[np.ndarray]) -> None:
        """The agents of each of `pools` get one scale."""
        self.pools = pools
        self.mean, self.std = np.zeros(agents), np.zeros(agents)  # 0: nothing has varied yet

    def measure(self, outcomes: Outcomes) -> None:
        """From returns that look about one horizon ahead."""
        for pool in self.pools:
            # A log may lack a cost.
            acted = (outcomes.weights[:, pool] > 0) & ~np.isnan(outcomes.returns[:, pool])
            returns, discounts = (x[:, pool][acted] for x in (outcomes.returns, outcomes.discounts))
            if not len(returns):
                continue
            # The constant that is its own bootstrap: mean = R + discount * mean, on average.
            mean = returns.mean() / rest if (rest := 1 - discounts.mean()) > 1e-6 else 0.0
            deviations = returns + (discounts - 1) * mean
            std = max(np.sqrt(np.mean(deviations**2)), np.abs(deviations).max() / OUTLIER)
            if std <= 1e-6 * abs(mean):  # rounding, not signal
                std = 0
            share = SMOOTHING if self.std[pool[0]] else 1
            self.mean[pool] += share * (mean - self.mean[pool])
            if std:
                known = self.std[pool] + share * (std - self.std[pool])
                self.std[pool] = np.maximum(known, std / OUTLIER)

    def cover(self, outcomes: Outcomes) -> None:
        """Widen the units until these rewards and endings fit within the atoms.

        Cut off at the last atom, a rare prize or disaster would count for too little.
        """
        reach = np.abs(self._deviations(outcomes) * (outcomes.weights > 0)).max(0)
        for pool in self.pools:
            if (std := reach[pool].max() / LAST_ATOM) > 1e-6 * abs(self.mean[pool[0]]):
                self.std[pool] = np.maximum(self.std[pool], std)

    def unit(self) -> np.ndarray:
        """Until returns are seen to vary, their own size stands in for their `std`."""
        return np.where(self.std > 0, self.std, np.where(self.mean, np.abs(self.mean), 1))

    def to_critic_units(self, outcomes: Outcomes) -> np.ndarray:
        return self._deviations(outcomes) / self.unit()

    def state(self) -> dict:
        return {"mean": self.mean, "spread": self.std}

    def _deviations(self, outcomes: Outcomes) -> np.ndarray:
        return outcomes.returns + (outcomes.discounts - 1) * self.mean

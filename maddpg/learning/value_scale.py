"""The units in which a critic learns."""

from collections.abc import Sequence

import numpy as np

from maddpg.data.returns import Outcomes

SMOOTHING = 0.1  # the weight of each new measurement
OUTLIER = 10  # the largest return lies at most this many spreads from the mean


class ValueScale:
    """An agent's value, in the environment's units, is `mean + spread * (the critic's output)`.

    Both are measured on the replay's discounted returns, so neither the size of the rewards nor a
    cost that is paid whatever one does can drown the differences between actions. The change is
    exact at terminations too, so it leaves the best policy as it was.
    """

    def __init__(self, agents: int, pools: Sequence[np.ndarray]) -> None:
        """The agents of each of `pools` get one scale."""
        self.pools = pools
        self.mean, self.spread = np.zeros(agents), np.zeros(agents)  # 0: nothing has varied yet

    def measure(self, outcomes: Outcomes) -> None:
        """From returns that look about one horizon ahead."""
        for pool in self.pools:
            acted = outcomes.weights[:, pool] > 0
            returns, discounts = (x[:, pool][acted] for x in (outcomes.returns, outcomes.discounts))
            if not len(returns):
                continue
            # The constant that is its own bootstrap: mean = R + discount * mean, on average.
            mean = returns.mean() / rest if (rest := 1 - discounts.mean()) > 1e-6 else 0.0
            deviations = returns + (discounts - 1) * mean
            spread = max(np.sqrt(np.mean(deviations**2)), np.abs(deviations).max() / OUTLIER)
            if spread <= 1e-6 * abs(mean):  # rounding, not signal
                spread = 0
            share = SMOOTHING if self.spread[pool[0]] else 1
            self.mean[pool] += share * (mean - self.mean[pool])
            if spread:
                known = self.spread[pool] + share * (spread - self.spread[pool])
                self.spread[pool] = np.maximum(known, spread / OUTLIER)

    def unit(self) -> np.ndarray:
        """Until returns are seen to vary, their own size stands in for their spread."""
        return np.where(self.spread > 0, self.spread, np.where(self.mean, np.abs(self.mean), 1))

    def to_critic_units(self, outcomes: Outcomes) -> np.ndarray:
        return (outcomes.returns + (outcomes.discounts - 1) * self.mean) / self.unit()

    def state(self) -> dict:
        return {"mean": self.mean, "spread": self.spread}

"""A task with rows, and with no particles or positions."""

from typing import Any

import numpy as np
from gymnasium import spaces

from maddpg.benchmark.games import Game


class Auction(Game):
    """Each agent sees some lots, as (value, chance of delivery, fee), and values the best of them.

    It earns 1 a round for an exact bid, and 0 for one that is out by a quarter. A bid of the mean
    earns about a half. Up to half of the rows are padding.
    """

    possible_agents = ["agent_0", "agent_1"]
    length, acts = 5, spaces.Box(0, 1, (1,))

    def __init__(self, lots: int = 16) -> None:
        self.lots = lots
        self.sees = spaces.Dict(lots=spaces.Box(0, 1, (lots, 3)), round=spaces.Box(0, 1, (1,)))

    def advance(self, actions: list[Any]) -> list[float]:
        misses = [abs(float(bid[0]) - best) for bid, best in zip(actions, self.best, strict=True)]
        return [max(1 - 4 * miss, 0) / self.length for miss in misses]

    def views(self) -> list[dict[str, np.ndarray]]:
        lots = self.rng.random((2, self.lots, 3), np.float32)
        lots *= np.arange(self.lots)[:, None] <= self.rng.uniform(0.5, 1, (2, 1, 1)) * self.lots
        self.best = (lots[..., 0] * lots[..., 1] - lots[..., 2] / 2).max(1).clip(min=0)
        time = np.array([self.time / self.length], np.float32)
        return [{"lots": own, "round": time} for own in lots]

"""Small tasks whose best score is known, in whatever units are asked for."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maddpg.benchmark.games import Game


class Probe(Game):
    """`dial` turns to a goal that it sees, and `switch` picks the third in which its own lies.

    Each is paid a step later, so the critic must look ahead. The best score is `reward_unit`.
    """

    possible_agents = ["dial", "switch"]
    length, sees = 5, spaces.Box(-np.inf, np.inf, (3,))

    def __init__(
        self, reward_unit: float = 1, view_unit: float = 1, view_offset: float = 0
    ) -> None:
        self.reward_unit, self.view_unit, self.view_offset = reward_unit, view_unit, view_offset

    def action_space(self, agent: str) -> Space:
        return spaces.Box(-1, 1, (1,)) if agent == "dial" else spaces.Discrete(3)

    def start(self) -> None:
        self.owed = np.zeros(2)

    def advance(self, actions: list[Any]) -> np.ndarray:
        (dial, switch), paid = actions, self.owed * self.reward_unit / (self.length - 1)
        miss = abs(float(dial[0]) - 0.8 * self.goals[0])
        third = int(1.5 * (self.goals[1] + 1))
        self.owed = np.array([max(1 - 4 * miss**2, 0), switch == third])
        return paid

    def views(self) -> np.ndarray:
        self.goals = self.rng.uniform(-1, 1, 2)
        rows = np.column_stack([self.goals, self.owed, [self.time / self.length] * 2])
        return (rows * self.view_unit + self.view_offset).astype(np.float32)


class Budget(Game):
    """Each agent earns its effort times a wage that it sees, and the effort's square is a cost.

    Under a limit, the best effort is in proportion to the wage.
    """

    length, sees, acts = 10, spaces.Box(0, 1, (1,)), spaces.Box(0, 1, (1,))
    mean_square = (1 - 0.2**3) / (3 * 0.8)  # of a wage

    def __init__(self, cost_unit: float = 1, power: float = 2) -> None:
        self.cost_unit, self.power = cost_unit, power

    @classmethod
    def best(cls, limit: float) -> float:
        """The best score, for a limit of up to 8."""
        return float(np.sqrt(limit / len(cls.possible_agents) * cls.length * cls.mean_square))

    def advance(self, actions: list[Any]) -> np.ndarray:
        self.efforts = np.ravel(actions).astype(float)
        return self.efforts * self.wages

    def views(self) -> np.ndarray:
        self.wages = self.rng.uniform(0.2, 1, 2)
        return self.wages[:, None].astype(np.float32)

    def infos(self) -> list[dict]:
        return [{"cost": self.cost_unit * effort**self.power} for effort in self.efforts]

"""A small task whose best score is known, in whatever units are asked for."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces
from pettingzoo import ParallelEnv


class Probe(ParallelEnv):
    """`dial` turns to a goal that it sees, and `switch` picks the third in which its own lies.

    Each is paid a step later, so the critic must look ahead. The best score is `reward_unit`.
    """

    metadata = {"name": "probe"}
    possible_agents = ["dial", "switch"]
    length = 5

    def __init__(
        self, reward_unit: float = 1, view_unit: float = 1, view_offset: float = 0
    ) -> None:
        self.reward_unit, self.view_unit, self.view_offset = reward_unit, view_unit, view_offset

    def observation_space(self, agent: str) -> Space:
        return spaces.Box(-np.inf, np.inf, (3,))

    def action_space(self, agent: str) -> Space:
        return spaces.Box(-1, 1, (1,)) if agent == "dial" else spaces.Discrete(3)

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self.rng, self.time = np.random.default_rng(seed), 0
        self.agents, self.owed = list(self.possible_agents), np.zeros(2)
        return self._observe(), {name: {} for name in self.agents}

    def step(self, actions: dict[str, Any]) -> tuple[dict, dict, dict, dict, dict]:
        names, paid = self.possible_agents, self.owed * self.reward_unit / (self.length - 1)
        miss = abs(float(actions["dial"][0]) - 0.8 * self.goals[0])
        third = int(1.5 * (self.goals[1] + 1))
        self.owed = np.array([max(1 - 4 * miss**2, 0), actions["switch"] == third])
        self.time += 1
        self.agents = self.agents if self.time < self.length else []
        return (
            self._observe(),
            dict(zip(names, paid, strict=True)),
            dict.fromkeys(names, not self.agents),
            dict.fromkeys(names, False),
            {name: {} for name in names},
        )

    def _observe(self) -> dict[str, np.ndarray]:
        self.goals = self.rng.uniform(-1, 1, 2)
        rows = np.column_stack([self.goals, self.owed, [self.time / self.length] * 2])
        rows = rows * self.view_unit + self.view_offset
        return dict(zip(self.possible_agents, rows.astype(np.float32), strict=True))

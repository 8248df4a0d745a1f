"""Small tasks with a known optimum, for teams that talk, change size or must not all move."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces
from pettingzoo import ParallelEnv

from maddpg.benchmark.games import Game


class Relay(Game):
    """Each agent sees only the goal of the next in a ring, and is paid for naming its own.

    Goals are new at each step. With `heard`, an agent has that many neighbours, the one before it
    among them. If a share of messages is lost, the best score is `best(share)`.
    """

    length, goals = 5, 4
    sees = acts = spaces.Discrete(goals)

    def __init__(self, agents: int = 4, heard: int | None = None) -> None:
        self.possible_agents, self.heard = [f"agent_{n}" for n in range(agents)], heard

    @classmethod
    def best(cls, message_loss: float = 0) -> float:
        return 1 - message_loss * (1 - 1 / cls.goals)

    def advance(self, actions: list[Any]) -> np.ndarray:
        return (np.array(actions) == self.wanted) / self.length

    def views(self) -> list[int]:
        self.wanted = self.rng.integers(self.goals, size=len(self.possible_agents))
        return np.roll(self.wanted, -1).tolist()

    def infos(self) -> list[dict]:
        names, heard = self.possible_agents, self.heard or 0
        near = ([names[n - 1 - back] for back in range(heard)] for n in range(len(names)))
        return [{"neighbours": own} if heard else {} for own in near]

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        observations, _ = super().reset(seed, options)
        return observations, dict(zip(observations, self.infos(), strict=True))


class Swerve(Game):
    """From the HAPPO paper. Two who both keep on earn 0, and 2 if just one swerves. If both do,
    which each gains by while the other keeps on, they earn -1."""

    length, sees, acts = 1, spaces.Discrete(1), spaces.Discrete(2)

    def advance(self, actions: list[Any]) -> list[float]:
        return [(0, 2, -1)[sum(actions)]] * 2

    def views(self) -> list[int]:
        return [0, 0]


class Fleet(ParallelEnv):
    """Vans appear under new names, each some blocks from its stop, and leave when they reach it.

    A van moves a block north, south, east or west at each step. It earns 1 at its stop, and is
    recalled with nothing after `patience` steps. Its bay gets a new van at once, or after a wait.
    `optimum` plays the shortest ways.
    """

    metadata = {"name": "fleet"}
    agents: list[str]
    length, reach, patience = 40, 3, 8
    moves = np.array([(0, 1), (0, -1), (1, 0), (-1, 0)])
    sees, acts = spaces.Box(-np.inf, np.inf, (3,)), spaces.Discrete(len(moves))

    def __init__(self, fewest: int = 3, most: int = 8) -> None:
        """An episode has from `fewest` to `most` bays."""
        self.fewest, self.most = fewest, most

    def observation_space(self, agent: str) -> Space:
        return self.sees

    def action_space(self, agent: str) -> Space:
        return self.acts

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self.rng, self.time = np.random.default_rng(seed), 0
        self.bays = int(self.rng.integers(self.fewest, self.most + 1))
        self.vans: dict[str, np.ndarray] = {}  # the way to its stop, and the steps that it has left
        self._arrive(self.bays)
        return self._views(self.vans), {name: {} for name in self.vans}

    def step(self, actions: dict[str, Any]) -> tuple[dict, dict, dict, dict, dict]:
        self.time, before = self.time + 1, self.vans
        for name, van in before.items():
            van -= *self.moves[actions[name]], 1
        rewards = {name: float(not van[:2].any()) for name, van in before.items()}
        self.vans = {name: van for name, van in before.items() if van[2] and not rewards[name]}
        if not (over := self.time >= self.length):
            free = self.bays - len(self.vans)
            self._arrive(max(int(self.rng.binomial(free, 0.7)), not self.vans))
        shown = before | self.vans
        terminated = {name: name not in self.vans for name in shown}
        truncated = {name: over and name in self.vans for name in shown}
        self.agents = [] if over else self.agents
        rewards = dict.fromkeys(shown, 0.0) | rewards
        return self._views(shown), rewards, terminated, truncated, {name: {} for name in shown}

    @staticmethod
    def optimum(observations: dict) -> dict:
        return {name: int((Fleet.moves @ x[:2]).argmax()) for name, x in observations.items()}

    def _arrive(self, count: int) -> None:
        for _ in range(count):
            way = self.rng.integers(1, self.reach + 1, 2) * self.rng.choice([-1, 1], 2)
            self.vans[f"van-{self.rng.bytes(6).hex()}"] = np.array([*way, self.patience])
        self.agents = list(self.vans)

    def _views(self, vans: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: van.astype(np.float32) for name, van in vans.items()}

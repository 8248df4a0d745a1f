"""What our small tasks share, and tiny games that tell some algorithms from the others."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from pettingzoo import ParallelEnv


class Game(ParallelEnv):
    """Everyone acts for `length` steps. Actions, rewards and views are in the agents' order."""

    metadata = {"name": "game"}
    possible_agents = ["a", "b"]
    truncates = False  # whether `length` is a time limit, and not the game's own end
    length: int
    sees: Space
    acts: Space

    def start(self) -> None:
        """Set up an episode, with the random numbers of `rng`."""

    def advance(self, actions: list[Any]) -> Iterable[float]:
        """Play step number `time`, and give the rewards."""
        raise NotImplementedError

    def views(self) -> Iterable[Any]:
        raise NotImplementedError

    def infos(self) -> Iterable[dict]:
        return ({} for _ in self.possible_agents)

    def observation_space(self, agent: str) -> Space:
        return self.sees

    def action_space(self, agent: str) -> Space:
        return self.acts

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self.rng, self.time = np.random.default_rng(seed), 0
        self.agents = list(self.possible_agents)
        self.start()
        return dict(zip(self.agents, self.views(), strict=True)), {name: {} for name in self.agents}

    def step(self, actions: dict[str, Any]) -> tuple[dict, dict, dict, dict, dict]:
        names = self.possible_agents
        rewards = self.advance([actions[name] for name in names])
        self.time += 1
        over = self.time >= self.length
        self.agents = [] if over else self.agents
        return (
            dict(zip(names, self.views(), strict=True)),
            dict(zip(names, rewards, strict=True)),
            dict.fromkeys(names, over and not self.truncates),
            dict.fromkeys(names, over and self.truncates),
            dict(zip(names, self.infos(), strict=True)),
        )


class Recall(Game):
    """Each agent is shown one of several `cues`, and must name it `delay` steps later."""

    def __init__(self, delay: int = 10, cues: int = 4) -> None:
        self.delay, self.length, self.kinds = delay, delay + 1, cues
        # It sees a cue, nothing, or the question.
        self.sees, self.acts = spaces.Discrete(cues + 2), spaces.Discrete(cues)

    def start(self) -> None:
        self.cues = self.rng.integers(self.kinds, size=2).tolist()

    def advance(self, actions: list[Any]) -> list[float]:
        asked = self.time == self.delay
        return [float(asked and said == cue) for said, cue in zip(actions, self.cues, strict=True)]

    def views(self) -> list[int]:
        return [self.kinds + (self.time == self.delay)] * 2 if self.time else self.cues


class TwoStep(Game):
    """From the QMIX paper. `a` picks a game that pays 7, or one that pays 8 only if both take their
    second action, and 0 or 1 otherwise. No sum of two values can describe the latter."""

    length, sees, acts = 2, spaces.Discrete(3), spaces.Discrete(2)

    def start(self) -> None:
        self.stage = 0

    def advance(self, actions: list[Any]) -> list[float]:
        if self.stage == 0:
            self.stage = 1 + int(actions[0])
            return [0, 0]
        return [7 if self.stage == 1 else (0, 1, 8)[sum(actions)]] * 2

    def views(self) -> list[int]:
        return [self.stage] * 2


class Signal(Game):
    """`speaker` sees which of three goals is right, and says one of three words. `listener` then
    hears it, and chooses. A word that is shared by two goals earns 2/3."""

    possible_agents = ["speaker", "listener"]
    # Each sees one of three, or nothing.
    length, sees, acts = 2, spaces.Discrete(4), spaces.Discrete(3)

    def start(self) -> None:
        self.goal, self.word = int(self.rng.integers(3)), 3

    def advance(self, actions: list[Any]) -> list[float]:
        if self.time == 0:
            self.word = int(actions[0])
        return [float(self.time == 1 and actions[1] == self.goal)] * 2

    def views(self) -> list[int]:
        return [self.goal, self.word]


class Late(Game):
    """Each agent answers a level that it sees, and is paid `delay` steps later."""

    length, sees, acts = 24, spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (1,))

    def __init__(self, delay: int, shown: bool = False) -> None:
        self.delay, self.shown = delay, shown

    def start(self) -> None:
        self.owed = [np.zeros(2)] * (self.delay + 1)

    def advance(self, actions: list[Any]) -> np.ndarray:
        self.owed = [*self.owed[1:], 1 - abs(np.ravel(actions) - self.levels)]
        return self.owed[0]

    def views(self) -> np.ndarray:
        self.levels = self.rng.uniform(-0.8, 0.8, 2)
        return np.column_stack([self.levels, self.owed[-1] * self.shown]).astype("f4")


class Corridor(Game):
    """Only its far end pays, and fresh random steps all but never get there."""

    possible_agents, truncates = ["walker"], True
    length, sees, acts = 24, spaces.Box(-30, 30, (1,)), spaces.Discrete(2)

    def start(self) -> None:
        self.place = 0

    def advance(self, actions: list[Any]) -> list[float]:
        self.place += 2 * int(actions[0]) - 1
        return [float(self.place == 22)]

    def views(self) -> np.ndarray:
        return np.array([[self.place]], np.float32)

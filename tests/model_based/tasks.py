"""Tiny control tasks with known optima, and what makes `masvg` quick on them."""

from collections import deque

import numpy as np
import pytest
from gymnasium import spaces

import maddpg
from maddpg.benchmark.games import Game

UNIT = spaces.Box(-1, 1, (1,))


@pytest.fixture(autouse=True)
def short_stages(monkeypatch):
    for name, value in {
        "model_based.world.FIRST_FITS": 160,
        "model_based.world.LATER_FITS": 32,
        "model_based.world.MEASURED_STEPS": 1024,
        "algorithms.masvg.CATCH_UP_FITS": 0,
        "algorithms.masvg.RISE": 32,
        "training.pretraining.USUAL_CLONING": 200,
        "training.pretraining.MOST_CLONING": 200,
        "training.pretraining.MOST_PRETRAINING": 64,
    }.items():
        monkeypatch.setattr(f"maddpg.{name}", value)


def box(width):
    return spaces.Box(-np.inf, np.inf, (width,))


def rows(*columns):
    """An observation for each agent, from columns that have a number for each, or one for all."""
    return np.stack(np.broadcast_arrays(*columns), 1).astype(np.float32)


def record(rule, task, episodes, noise=0.0):
    rng = np.random.default_rng(0)

    def noisy(observations):
        each = rule(observations).items()
        return {name: np.clip(x + noise * rng.standard_normal(x.shape), -1, 1) for name, x in each}

    maddpg.evaluate(noisy, task, episodes=episodes, overrides={"record": "log.csv"})
    return "log.csv"


class Track(Game):
    """Each agent must be at a goal that it is shown a step ahead, so no action is paid at once.

    Doing nothing loses about 1 a step. The action `2 * ahead - position` loses nothing.
    """

    length, truncates, sees, acts = 12, True, box(3), UNIT

    def start(self):
        self.ahead = self.draw()
        self.position = self.goal = np.zeros_like(self.ahead)

    def draw(self):
        return self.rng.uniform(-0.3, 0.3, len(self.possible_agents))

    def advance(self, actions):
        self.pushes = np.array([np.mean(action) for action in actions])
        rewards = self.pay((self.position - self.goal) ** 2 / 0.03)
        self.position = (self.position + self.pushes) / 2
        self.goal, self.ahead = self.ahead, self.draw()
        return rewards

    def pay(self, misses):
        return -misses

    def views(self):
        return rows(self.position, self.goal, self.ahead)

    @staticmethod
    def best(observations):
        return {name: 2 * seen[2:3] - seen[:1] for name, seen in observations.items()}

    @staticmethod
    def timid(observations):
        return {name: action / 3 for name, action in Track.best(observations).items()}


class Unequal(Track):
    """The second agent sees more, and has two actions of which the mean counts."""

    def observation_space(self, agent):
        return box(3 if agent == "a" else 5)

    def action_space(self, agent):
        return UNIT if agent == "a" else spaces.Box(-1, 1, (2,))

    def views(self):
        first, second = super().views()
        return [first, np.float32([*second, 100 + self.time, 7])]


class Leaves(Track):
    """The first agent's episode ends after 5 steps."""

    def step(self, actions):
        here = self.agents
        results = super().step({"a": np.zeros(1)} | actions)
        if self.time == 5:
            results[2]["a"], self.agents = True, ["b"]
        return tuple({name: each[name] for name in here} for each in results)


class Late(Game):
    """An answer is paid two steps later, and no observation shows those that are under way."""

    length, sees, acts = 24, box(1), UNIT

    def __init__(self, luck=0.0):
        self.luck = luck

    def start(self):
        self.owed = deque(np.zeros((2, 2)))

    def advance(self, actions):
        self.owed.append(-abs(np.ravel(actions) - self.level))
        return self.owed.popleft() + self.luck * self.rng.standard_normal(2)

    def views(self):
        self.level = self.rng.uniform(-0.8, 0.8, 2)
        return rows(self.level)

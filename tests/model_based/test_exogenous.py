"""Which inputs the model takes to be controlled, and when it does not trust itself."""

from itertools import count

import numpy as np
import pytest

from maddpg.benchmark.games import Game
from tests.helpers import build, first_algorithm
from tests.model_based.tasks import UNIT, Late, Track, box, record, rows, short_stages  # noqa: F401

NAMES = ["clock", "weather", "ordered", "under way", "tank", "velocity", "position"]


class Plant(Game):
    length, truncates, sees, acts = 30, True, box(7), UNIT

    def start(self):
        self.weather, self.tank, self.velocity, self.position = self.rng.normal(0, 1, (4, 2))
        self.pipe = np.zeros((2, 2))

    def advance(self, actions):
        pushes = np.ravel(actions)
        self.tank = 0.9 * self.tank + self.pipe[1] - 0.3 * self.weather
        self.pipe = np.stack([pushes, self.pipe[0]])
        self.position = self.position + 0.002 * self.velocity
        self.velocity = 0.9 * self.velocity + 0.3 * pushes
        self.weather = 0.9 * self.weather + self.rng.normal(0, 0.4, 2)
        return -(self.tank**2)

    def views(self):
        return rows(self.time, self.weather, *self.pipe, self.tank, self.velocity, self.position)


class Unrepeatable(Plant):
    episodes = count()

    def reset(self, seed=None, options=None):
        return super().reset(next(self.episodes), options)


def rule(observations):
    return {name: np.tanh(seen[1:2]) / 2 for name, seen in observations.items()}


def reviewed(task, steps, keys=None):
    """A learner that has just chosen its first horizon."""
    keys = {"env.num_envs": 4, "agent.warmup_steps": steps, "agent.hidden": [16]} | (keys or {})
    parts = build(task, keys, "masvg")
    learner, pretraining = first_algorithm(parts), parts.pretraining
    while pretraining and pretraining.wants_demonstrations(
        parts.context.progress.steps / steps / 2, 0
    ):
        parts.step()
    while pretraining and pretraining.stage.copied < 1:
        pretraining.learn(0)
    for _ in range(0 if pretraining else steps // keys["env.num_envs"]):
        parts.step()
    learner._review(learner.imagination)
    return learner


@pytest.mark.parametrize("start", ["rule", "log"])
def test_what_actions_change_is_told_from_what_they_follow(start, monkeypatch):
    monkeypatch.setattr("maddpg.model_based.world.FIRST_FITS", 0)
    init = rule if start == "rule" else record(rule, Plant, 40, noise=0.3)
    model = reviewed(Unrepeatable, 1200, {"init": init}).imagination.world.model
    for controlled in model.controlled[:, 0]:
        assert [name for name, x in zip(NAMES, controlled, strict=True) if x] == NAMES[2:]


@pytest.mark.parametrize("luck", [0.0, 1.0])
def test_an_effect_that_no_observation_shows_leaves_it_to_the_critics(luck, monkeypatch):
    monkeypatch.setattr("maddpg.model_based.world.FIRST_FITS", 48)
    learner = reviewed(lambda: Late(luck), 1600)
    world = learner.imagination.world
    assert world._find_controlled(world.model.read(world._read(world.experiments.steps())))
    assert learner.horizon == 0


def test_a_late_effect_that_a_feature_carries_is_modelled():
    assert reviewed(Track, 600).horizon == Track.length

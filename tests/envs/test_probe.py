"""What the probe finds out about an environment."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import maddpg
from maddpg.envs import BatchedEnv, Observation, Step, factory, survey
from maddpg.envs.config import EnvConfig, Scenarios
from maddpg.envs.factory import probed
from tests.simulators import unseeded

SIGN = gymnasium.spaces.Box(-1, 1, (1,))
BLANK, WORLD, DAYS = np.zeros(1, np.float32), {}, itertools.count()


class Blank(gymnasium.Env):
    """It shows nothing. One episode in five, as drawn from `source`, ends with a cost."""

    observation_space = action_space = SIGN

    def __init__(self, source="seed", length=4):
        self.source, self.length, self.days = source, length, itertools.count()
        self.rng = np.random.default_rng(42) if source == "own" else unseeded()
        self.constant = self.rng.random()

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        if self.source == "reseeded":
            np.random.seed(seed)
        self.time, self.began = 0, time.perf_counter()
        return BLANK, {}

    def cost(self):
        draw = {
            "seed": self.np_random.random,
            "numpy": np.random.random,
            "reseeded": np.random.random,
            "random": random.random,
            "days": lambda: next(self.days) % 5 / 5,
            "shared days": lambda: next(DAYS) % 7 / 7,
        }.get(self.source, self.rng.random)
        return self.constant if self.source == "constant" else float(draw() < 0.2)

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        info = {"metrics": {"seconds": time.perf_counter() - self.began}}
        return BLANK, 0.0, False, over, info | {"cost": over and self.cost()}


class Level(Blank):
    """It pays a rising level, which it keeps in a global or in a file."""

    def __init__(self, noise=0, file=None):
        super().__init__(length=10)
        self.noise, self.file = noise, file and Path(file)

    def keep(self, level):
        WORLD["level"] = level
        if self.file:
            self.file.write_text(str(level))

    def reset(self, seed=None, options=None):
        self.keep(0)
        return super().reset(seed)

    def step(self, action):
        self.keep(level := 1 + (int(self.file.read_text()) if self.file else WORLD["level"]))
        return BLANK, level + self.rng.normal(0, self.noise), *super().step(action)[2:4], {}


class Batch(BatchedEnv):
    agents, observation_spaces, action_spaces = ["a"], {"a": SIGN}, {"a": SIGN}

    def __init__(self, num_envs, generators):
        self.num_envs, self.generators, self.time = num_envs, generators, np.zeros(num_envs)
        self.rngs = [unseeded()] * num_envs

    def reset(self, indices, seeds):
        self.time[indices] = 0
        for index, seed in zip(indices, seeds, strict=True):
            if self.generators == "each":
                self.rngs[index] = np.random.default_rng(seed)
            elif self.generators == "one":
                self.rngs = [np.random.default_rng(seed)] * self.num_envs
        return Observation(np.zeros((len(seeds), 1), np.float32), np.ones((len(seeds), 1), bool))

    def step(self, actions):
        self.time += 1
        rewards = np.array([[rng.random()] for rng in self.rngs])
        over = (self.time[:, None] > 5) | (rewards < 0.2)
        return Step(Observation(0 * actions, ~over), rewards, over, over & False)


@pytest.mark.parametrize(
    ("source", "decided_by"),
    [
        ("seed", "seed"),
        *((source, "global") for source in ("numpy", "reseeded", "random")),
        *((source, "order") for source in ("own", "days")),
        *((source, "chance") for source in ("unseeded", "shared days", "constant")),
    ],
)
def test_what_decides_a_rare_cost_is_found(source, decided_by):
    found = probed(EnvConfig(kwargs={"source": source}), Blank)
    assert (found.decided_by, found.shared, found.length) == (decided_by, False, 4)


@pytest.mark.parametrize(
    ("generators", "decided_by"), [("each", "seed"), ("one", "order"), ("none", "chance")]
)
def test_the_copies_of_a_batched_simulator_are_compared(generators, decided_by):
    found = probed(EnvConfig(kwargs={"generators": generators}), Batch)
    assert (found.decided_by, found.shared) == (decided_by, False)


def test_noise_does_not_hide_shared_state():
    assert probed(EnvConfig(kwargs={"noise": 3}, isolated=False), Level).shared


@pytest.mark.slow
def test_state_in_a_file_is_refused():
    with pytest.raises(maddpg.MaddpgError, match=r"even in separate processes.*a file"):
        probed(EnvConfig(kwargs={"file": "level.txt"}), Level)


def test_one_object_that_cannot_be_copied_is_refused():
    env = Blank()
    env.link = threading.Lock()
    with pytest.raises(maddpg.MaddpgError, match="build a new environment"):
        maddpg.train(lambda: env, 8, overrides={"env.num_envs": 1}, quiet=True)


@cache
def pool():
    return ThreadPoolExecutor(1)


class Pooled(Blank):
    def cost(self):
        return pool().submit(float).result()


def test_an_environment_may_use_threads_that_were_started_before(monkeypatch):
    monkeypatch.setattr(survey, "FORK_PATIENCE", 0.2)
    Pooled().cost()
    assert probed(EnvConfig(), Pooled)[:2] == (4, 1)
    pool().shutdown()


def test_one_probe_serves_training_and_evaluation(monkeypatch):
    plans = []
    monkeypatch.setattr(factory, "probe", lambda plan: plans.append(plan) or survey.probe(plan))
    keys = {"train.eval_kwargs.source": "own", "train.eval_episodes": 1}
    maddpg.train(Blank, 8, overrides=keys, quiet=True)
    assert len(plans) == 1
    assert survey.probe(plans[0]).decided_by == "order"


def test_it_plays_only_the_scenarios_of_training_and_few_long_episodes():
    class Logged(Blank):
        def reset(self, seed=None, options=None):
            with open("weeks", "a") as file:
                file.write(str(options["week"]))
            return super().reset(seed)

    scenarios = Scenarios(train=[{"week": 1}, {"week": 2}], test=[{"week": 3}])
    config = EnvConfig(kwargs={"length": 168}, scenarios=scenarios)
    assert probed(config, Logged, steps=15_000).length == 168
    weeks = Path("weeks").read_text()
    assert {*weeks} == {"1", "2"} and len(weeks) <= 8

"""Scripts that remember."""

import random
from functools import partial

import numpy as np
import pytest

import maddpg
from tests.helpers import quick_train, slow, weights, whole_and_part
from tests.training.test_rule import Aim


class Ramp:
    """It plays 0, 0.1, 0.2 and 0.3."""

    def __init__(self, slope=0.1):
        self.slope, self.calls = slope, -1

    def __call__(self, observations):
        self.calls += 1
        return {name: [self.slope * self.calls % 1] for name in observations}


class Paid(Aim):
    def advance(self, actions):
        super().advance(actions)
        return np.ravel(actions)


class Uneven(Paid):
    def start(self):
        self.length = self.rng.integers(3, 9)


HEATING, LOG, DICE = {}, [], random.Random(0)


def hysteresis(observations):
    for name, seen in observations.items():
        HEATING[name] = seen[0] < -0.5 or (seen[0] < 0.5 and HEATING.get(name, False))
    return {name: [float(HEATING[name])] for name in observations}


def logged(observations):
    LOG.append(len(LOG))
    return observations


def drawn(observations):
    return {name: [DICE.gauss(0, 0.1)] for name in observations}


def test_each_episode_gets_an_instance_of_a_class():
    report = maddpg.evaluate(
        partial(Ramp, slope=0.2), Paid, episodes=8, overrides={"env.num_envs": 3}
    )
    assert report.scores == pytest.approx([1.2] * 8)
    run = quick_train(Paid, 8, {"train.baseline": Ramp})
    assert run.summary["baseline_score"] == pytest.approx(0.6)


class Shared:
    ramp = Ramp()

    def __call__(self, observations):
        return self.ramp(observations)


class Tuned(Ramp):
    def __init__(self, gain):
        super().__init__(gain)


@pytest.mark.parametrize(
    ("script", "copies", "message"),
    [
        (hysteresis, 4, "remembers .* Pass a class"),
        (Ramp(), 1, "remembers .* not an instance"),
        (Ramp().__call__, 4, "remembers .* Pass a class"),
        (Shared, 4, "remembers .* Keep that on self"),
        (Tuned, 1, "'gain'.* functools.partial"),
        (object, 1, "needs a method __call__"),
    ],
)
def test_a_script_that_cannot_serve_each_episode_is_refused(script, copies, message):
    with pytest.raises(maddpg.MaddpgError, match=message):
        maddpg.evaluate(script, Paid, episodes=100, overrides={"env.num_envs": copies})


@pytest.mark.parametrize("script", [logged, drawn])
def test_a_log_or_dice_are_no_memory(script):
    assert (
        abs(maddpg.evaluate(script, Paid, episodes=100, overrides={"env.num_envs": 4}).score) < 0.3
    )


@pytest.mark.parametrize("keys", [slow({"init": Ramp}), {"teams.b.script": Ramp}])
def test_a_run_with_a_class_resumes_exactly(keys):
    small = keys | {"agent.hidden": [8], "agent.warmup_steps": 16, "train.log_every": 8}
    whole, part = whole_and_part(lambda: quick_train(Uneven, 120, small), 88)
    before = weights(part)
    maddpg.train(Uneven, resume=part, overrides=keys, quiet=True)
    assert weights(part) == weights(whole) != before

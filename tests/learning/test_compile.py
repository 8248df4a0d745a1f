"""The compiled update: when it is chosen, and that it is the same update."""

import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import maddpg
from maddpg import MaddpgError, Policy
from maddpg.algorithms import Maddpg
from maddpg.learning import compiling
from tests import probes
from tests.algorithms.test_algorithms import Small
from tests.helpers import QUICK, build, ending_at, first_algorithm, weights
from tests.learning.test_update import Crowd
from tests.networks.test_memory import Pauses


def normalized(inputs, outputs):
    first = torch.nn.Linear(inputs, 8, bias=False), torch.nn.BatchNorm1d(8), torch.nn.ReLU()
    return torch.nn.Sequential(*first, torch.nn.Linear(8, outputs))


OWN = {"agent.actor_network": Small, "agent.critic_network": normalized}
SHORT = {"agent.memory": "gru", "agent.memory_size": 4, "agent.burn_in": 1}
CASES = {
    "matd3": (Crowd, "matd3", {"agent.critic_first": True, "agent.actor_norm": "batch"}),
    "masac": (probes.Unlike, "masac", {"agent.mixer": "monotonic"}),
    "qmix": (probes.MaskInInfo, "qmix", {"agent.priority.enabled": True, "agent.ensemble": 2}),
    "pixels": (probes.Pixels, "dqn", {"agent.optimizer": "rmsprop"}),
    "entities": ("mpe/spread", "maddpg", {"agent.nearest": 2, "env.num_envs": 8}),
    "queued": ("pendulum", "maddpg", {"agent.overlap": True}),
    "draws": (probes.Nested, "maddpg", {}),
    "inferred": (probes.Probe, "maddpg", {"agent.infer_policies": True}),
    "own networks": (Crowd, "maddpg", OWN),
    "shared own networks": (Crowd, "maddpg", OWN | {"agent.share_parameters": True}),
    "teams": (
        "mpe/tag",
        "maddpg",
        {"env.num_envs": 8, "teams.prey.agent": "random", "agent.patient_actors": False},
    ),
    "mappo": (probes.Unlike, "mappo", {"agent.minibatches": 3}),
    "memory": (Pauses, "mappo", SHORT | {"agent.sequence_length": 3}),
}


def assert_both_learn_alike(env, agent, overrides):
    # Updates that are queued draw their noise before the actors do, and eager ones after.
    settings = {"agent.rollout_steps": 32} if agent == "mappo" else QUICK | {"agent.overlap": False}
    states = []
    for wanted in (False, True):
        parts = build(env, settings | overrides | {"train.compile": wanted}, agent)
        learner = first_algorithm(parts)
        before = [each.flat.clone() for each in learner.engine.step.state.weights]
        while learner.updates[0] < 6:
            parts.step()
            parts.learn()
        parts.settle()
        assert bool(learner.engine._kernels) == wanted
        state = learner.engine.step.state
        pairs = zip(learner.engine.step.optimizers, before, strict=True)
        still = [x.network for x, old in pairs if x.weights.flat.equal(old)]
        assert not [network for network in still if not hasattr(network, "idles")]
        means = [each.mean for each in state.weights]
        states.append((means, state.targets, state.buffers, learner.latest))
    # Adam magnifies the rounding of a gradient that is nearly 0, and targets follow the weights.
    assert_close(*states, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_eager_and_compiled_updates_agree(case):
    assert_both_learn_alike(*CASES[case])


def test_the_trace_for_a_gpu_is_the_same_update(monkeypatch):
    init = compiling.Engine.__init__

    def as_on_a_gpu(self, *arguments):
        init(self, *arguments)
        self.on_gpu = True

    monkeypatch.setattr(compiling.Engine, "__init__", as_on_a_gpu)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert_both_learn_alike(probes.MaskInInfo, "maddpg", {})


def train(steps=200, overrides=None, **arguments):
    settings = QUICK | {"train.eval_episodes": 0} | (overrides or {})
    return maddpg.train(probes.MaskInInfo, steps, overrides=settings, **arguments).run_dir


def test_a_long_run_is_compiled_to_the_same_update_and_keeps_that_on_resume(monkeypatch, capsys):
    assert_both_learn_alike(probes.MaskInInfo, "maddpg", {})
    eager = train()
    assert capsys.readouterr().out.count("Updates run eagerly: the run is too short") == 1
    with monkeypatch.context() as patch:
        patch.setitem(compiling.ENOUGH_UPDATES, "cpu", 10)
        patch.setattr(compiling, "EAGER_SAMPLES", 64)
        whole = train()
        with ending_at(120):
            part = train()
        assert "eagerly" not in capsys.readouterr().out
    train(resume=part)
    assert weights(part) == weights(whole) != weights(eager)
    assert not [file for file in part.rglob("*") if file.suffix in (".so", ".py", ".c")]


class Branching(Maddpg):
    def critic_loss(self, batch, values, targets):
        return super().critic_loss(batch, values, targets) * (2 if values.mean() > 0 else 1)


class Annealed(Maddpg):
    def critic_loss(self, batch, values, targets):
        return super().critic_loss(batch, values, targets) / float(np.sqrt(1 + self.updates[0]))


class Remembering(Maddpg):
    mean = 0.0

    def critic_loss(self, batch, values, targets):
        self.mean = 0.9 * self.mean + 0.1 * targets.mean()
        return super().critic_loss(batch, values, targets - self.mean)


class Fading(Maddpg):
    weight = 1.0

    def after_update(self):
        if self.updates[0] > 3:
            self.weight *= 0.5

    def critic_loss(self, batch, values, targets):
        return super().critic_loss(batch, values, self.weight * targets)


SCHEDULE = {}


class Global(Maddpg):
    def after_update(self):
        SCHEDULE["weight"] = 0.5 ** max(int(self.updates[0]) - 3, 0)

    def critic_loss(self, batch, values, targets):
        return super().critic_loss(batch, values, weighed(targets))

    def build(self):
        SCHEDULE["weight"] = 1.0
        super().build()


def weighed(targets):
    return SCHEDULE["weight"] * targets


class Tabled(Maddpg):
    def build(self):
        self.table = np.ones(10_000)
        super().build()

    def after_update(self):
        if self.updates[0] > 3:
            self.table *= 0.5

    def critic_loss(self, batch, values, targets):
        return super().critic_loss(batch, values, float(self.table[0]) * targets)


class Gambling(Maddpg):
    def critic_loss(self, batch, values, targets):
        return super().critic_loss(batch, values, targets) + random.random()


CHANGING = Annealed, Remembering, Fading, Global, Tabled, Gambling


@pytest.mark.parametrize(
    ("algorithm", "compiler", "reason"),
    [
        (Maddpg, "no-such-compiler", "no C++ compiler"),
        (Maddpg, "false", "false failed"),
        (Branching, "g++", "cannot be traced"),
        *((each, "g++", "a number that changes") for each in CHANGING),
    ],
)
def test_what_cannot_be_compiled_runs_eagerly_or_is_refused(
    algorithm, compiler, reason, monkeypatch, capsys
):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setitem(compiling.ENOUGH_UPDATES, "cpu", 1)
    monkeypatch.setattr(compiling, "EAGER_SAMPLES", 1)
    own = {"agent.algorithm": algorithm}
    eager, automatic = (train(96, own | {"train.compile": wanted}) for wanted in (False, "auto"))
    (line,) = (x for x in capsys.readouterr().out.splitlines() if "eagerly" in x)
    assert reason in line
    assert_close(
        *(Policy.load(run)._actors[0].flat for run in (eager, automatic)), atol=1e-5, rtol=0
    )
    with pytest.raises(MaddpgError, match="cannot be compiled") as refusal:
        train(96, own | {"train.compile": True})
    assert reason in str(refusal.value)

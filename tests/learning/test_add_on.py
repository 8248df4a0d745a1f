"""An add-on of one class works with any algorithm."""

import numpy as np
import pytest
import torch

import maddpg
from maddpg.algorithms import Maddpg, Mappo
from maddpg.benchmark.probe import Budget
from maddpg.learning.add_on import AddOn
from maddpg.learning.limits import QLimits
from tests.helpers import (
    QUICK,
    build,
    first_algorithm,
    metrics,
    quick_train,
    weights,
    whole_and_part,
)


class Calm(AddOn):
    """It pulls the actors' outputs toward -1, harder with each step that is played."""

    def build(self):
        self.steps = np.zeros(1)

    def observe(self, trajectory):
        self.steps += len(trajectory)

    def prepare(self, batch):
        return {"calm": batch.actions.new_full((), 10 * self.steps[0])}

    def loss_terms(self, nets, batch, policy, noise):
        if policy is None:
            return {}
        sizes = torch.cat([(logits + 1).square().mean((1, 2)) for logits in policy.logits])
        return {"calm_loss": batch.extras["calm"] * sizes}

    def state(self):
        return {"steps": self.steps}

    def metrics(self):
        return {"calm_steps": float(self.steps[0])}


class Frozen(Calm):
    """A trace would hold the number that it reads."""

    def loss_terms(self, nets, batch, policy, noise):
        if policy is None:
            return {}
        return {"calm_loss": float(self.steps[0]) * policy.logits[0].mean((1, 2))}


def extended(base, *add_ons):
    return type("Extended", (base,), {"add_ons": (*base.add_ons, *add_ons)})


def learned(add_on, compiled=False):
    keys = QUICK | {"agent.algorithm": extended(Maddpg, add_on), "agent.hidden": [4]}
    parts = build(Budget, keys | {"train.compile": compiled, "env.num_envs": 4}, steps=16)
    for _ in range(3):
        parts.step()
        parts.learn()
    return first_algorithm(parts)


@pytest.mark.parametrize(
    ("base", "keys"),
    [
        (Maddpg, {"agent.policy_delay": 1, "agent.critic_lr": 0.01}),
        (Mappo, {"agent.rollout_steps": 32}),
    ],
)
def test_it_changes_what_is_learned_and_resumes(base, keys):
    own = {"agent.algorithm": extended(base, Calm)}
    keys = keys | {"env.num_envs": 4, "agent.actor_lr": 0.01, "train.eval_episodes": 0}

    def train(overrides=own):
        return quick_train(Budget, 200, keys | overrides, agent=base.family)

    whole, part = whole_and_part(train, 120)
    resumed = maddpg.train(Budget, 200, resume=part, overrides=own, quiet=True)
    assert weights(part) == weights(whole)
    assert metrics(part)[-1]["calm_steps"] == 50
    seen = Budget().reset(seed=0)[0]
    calm, plain = (run.policy.act(seen)["a"].item() for run in (resumed, train({})))
    assert calm < plain - 0.1


def test_it_compiles_unless_its_loss_reads_what_changes():
    assert len(learned(Calm, compiled=True).engine._kernels) == 2  # with and without the actors
    with pytest.raises(maddpg.MaddpgError, match="a number that changes"):
        learned(Frozen, compiled=True)


def test_a_subclass_takes_the_place_of_a_built_in_one():
    class Ignored(QLimits):
        def actor_terms(self, *arguments):
            return {}

    def actors(algorithm):
        keys = QUICK | {"agent.algorithm": algorithm, "env.limits.cost": 1, "env.num_envs": 4}
        parts = build(Budget, keys, steps=20)
        for _ in range(3):
            parts.step()
            parts.learn()
        assert list(first_algorithm(parts).active_add_ons) == ["limits"]
        return first_algorithm(parts).actors[0].flat

    assert not actors(extended(Maddpg, Ignored)).equal(actors(Maddpg))


class Head(AddOn):
    """A plain module learns to give 1."""

    def build(self):
        layers = torch.nn.Linear(1, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1)
        self.learner.add("head", torch.nn.Sequential(*layers), role="critic", lr=0.05)

    def head(self, nets):
        return nets.live.head

    def loss_terms(self, nets, batch, policy, noise):
        seen = batch.groups[0].observations.features
        error = (self.head(nets)(seen.reshape(-1, 1)).view(2, -1) - 1).square().mean(1)
        self.learner.log("head_error", error)
        return {"head_loss": error}


@pytest.mark.parametrize(("base", "keys"), [(Maddpg, {}), (Mappo, {"agent.rollout_steps": 32})])
def test_a_plain_module_learns_from_a_seeded_start_and_resumes(base, keys):
    own = {"agent.algorithm": extended(base, Head)}
    keys = keys | own | {"env.num_envs": 2, "train.eval_episodes": 0}
    whole, part = whole_and_part(lambda: quick_train(Budget, 200, keys, agent=base.family), 120)
    maddpg.train(Budget, 200, resume=part, overrides=own, quiet=True)
    assert metrics(part)[-1]["head_error"] == metrics(whole)[-1]["head_error"] < 0.05


def test_a_plain_module_is_traced_and_has_a_target():
    learner = learned(Head, compiled=True)
    live, target = (nets.head[2].bias for nets in (learner.nets, learner.target))
    assert learner.engine._kernels and not live.equal(target)


@pytest.mark.parametrize("added", [False, True])
def test_a_module_that_would_never_learn_is_refused(added):
    class Kept(Head):
        def build(self):
            self.layer = torch.nn.Linear(1, 1)
            if added:
                self.learner.add("layer", self.layer, role="critic")

        def head(self, nets):
            return self.layer

    with pytest.raises(maddpg.MaddpgError, match=r"self\.layer, which would never learn"):
        learned(Kept)


@pytest.mark.parametrize("hook", ["observe", "metrics", "state", "policy", "after_validation"])
def test_a_mistake_in_any_hook_is_one_line(hook):
    faulty = type("Faulty", (AddOn,), {hook: lambda *_: 1 / 0})
    keys = {"agent.algorithm": extended(Maddpg, faulty), "env.num_envs": 4, "agent.hidden": [4]}
    with pytest.raises(maddpg.MaddpgError, match=rf"{hook}\(\) of Extended failed: ZeroDivision"):
        quick_train(Budget, 80, keys | {"train.eval_every": 40})

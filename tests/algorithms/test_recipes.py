"""The settings that the reference recipes need, each apart from the others."""

import numpy as np
import pytest
import torch

import maddpg
from tests import probes
from tests.helpers import build, first_algorithm, quick_train, weights
from tests.learners import first_critic, targets_of
from tests.learning.test_targets import first_targets
from tests.learning.test_update import Crowd


@pytest.mark.parametrize(("time_limits", "target"), [("bootstrap", 6), ("terminal", 1)])
def test_a_time_limit_may_count_as_the_end(time_limits, target):
    class Timed(probes.Probe):
        def pay(self, agent, actions):
            return 1

        def step(self, actions):
            observations, rewards, ended, never, infos = super().step(actions)
            return observations, rewards, never, ended, infos

    assert first_targets(Timed, 2, 10, time_limits=time_limits)[0] == [target, target]


def test_hidden_weights_may_start_by_fan_out_and_alike_for_all():
    settings = {"agent.hidden": [100, 4], "agent.weight_init": "fan_out", "agent.same_start": True}
    learner = first_algorithm(build(Crowd, settings | {"agent.atoms": None}))
    for network in (learner.actors[0], first_critic(learner)):
        tensors = network.state()
        largest = [tensors[f"body.layers.{n}.weight"].abs().max().item() for n in range(3)]
        assert largest[:2] == pytest.approx([0.1, 0.5], rel=0.03) and largest[2] <= 3e-3
        assert (network.flat == network.flat[0]).all()
        assert targets_of(learner)[network].flat.equal(network.flat)
    assert tensors["action_weight"].abs().max().item() == pytest.approx(0.1, rel=0.03)


@pytest.mark.parametrize(("clock", "rounds"), [("run", 6), ("episode", 10)])
def test_an_episodes_own_clock_also_strikes_at_its_first_step(clock, rounds):
    """Five episodes of four steps. By their own clock, steps 0 and 3 of each are due."""
    settings = {"update_every": 3, "updates": 2, "warmup_steps": 0, "update_clock": clock}
    settings = {f"agent.{key}": value for key, value in settings.items()} | {"env.num_envs": 1}
    assert quick_train(Crowd, 20, settings).summary["updates"] == 2 * rounds


def noisy(**noise):
    settings = {"agent.noise": {"start": 1, "end": 1} | noise, "agent.warmup_steps": 0}
    parts = build(Crowd, settings | {"env.num_envs": 500}, steps=1)
    learner, collector = first_algorithm(parts), parts.collector
    return learner, collector, lambda: collector.joint_behaviour.act(collector.current, None).mean()


def test_uniform_noise_drifts_one_way_until_an_update_resets_it():
    learner, _, act = noisy(kind="ou", theta=0.5, sigma=0.2, draws="uniform", reset="update")
    assert [act(), act()] == pytest.approx([0.15, 0.175], abs=0.015)  # after 0.1, the first
    learner.updates += 1
    assert [act(), act()] == pytest.approx([0.1, 0.15], abs=0.015)


def test_a_schedule_may_count_updates():
    learner, _, act = noisy(draws="uniform", end=0, duration=4, unit="updates")
    assert act() == pytest.approx(0.5, abs=0.03)
    learner.updates += 3
    assert act() == pytest.approx(0.125, abs=0.03)


@pytest.mark.parametrize("stored", ["clipped", "unclipped"])
def test_only_the_replay_ever_holds_an_unclipped_action(stored):
    learner, collector, _ = noisy(stored=stored)
    assert (torch.as_tensor(learner.replay.tables["actions"][:500]).abs().max() > 2) == (
        stored == "unclipped"
    )
    assert np.abs(collector.history[-1]).max() == 1


@pytest.mark.parametrize("experiment", ["tennis_maddpg", "tennis_ddpg"])
def test_a_recipe_resumes_exactly(experiment):
    small = {"agent.hidden": [8, 8], "agent.warmup_steps": 8, "train.eval_episodes": 0}
    whole, part = (quick_train(None, n, small, experiment=experiment).run_dir for n in (60, 22))
    maddpg.train(steps=60, resume=part, quiet=True)
    assert weights(part) == weights(whole)

"""Learning on tasks with a known optimum, with the default settings of env=custom.

PROBE_STEPS=30000 PROBE_SEEDS=3 runs the ladder at full length.
"""

import os

import numpy as np
import pytest
import torch

import maddpg
from maddpg.core import presets
from maddpg.data.batch import Batch
from maddpg.envs.config import EnvConfig
from maddpg.envs.factory import make_parallel
from maddpg.networks.observations import Observations
from tests import probes
from tests.helpers import ON_POLICY, build, first_algorithm, slow

STEPS = int(os.environ.get("PROBE_STEPS", 1400))
SEEDS = range(int(os.environ.get("PROBE_SEEDS", 1)))
LONG = {
    probes.Signal: 6000,
    probes.Nested: 3000,
    probes.Pixels: 3000,
    probes.Unlike: 3000,
}  # steps
SLOW = {*LONG, probes.DiscreteStart, probes.MaskInObservation, probes.ReusedArray, probes.Bits}
SLOW |= {probes.MaskInInfo, probes.Delayed, probes.MultiChoice, probes.aec_only}


def learn(probe, steps=STEPS, seed=0, agent=None, **overrides):
    if agent not in ON_POLICY:  # as so small a budget gets, once its task is probed
        overrides = {"update_every": 1} | overrides
    settings = {f"agent.{key}": value for key, value in overrides.items()}
    run = maddpg.train(probe, steps, seed=seed, agent=agent, overrides=settings, quiet=True)
    return maddpg.Policy.load(run.run_dir / "policies" / "last")


def mean_return(policy, probe, luck=lambda env: 0):
    """Through the public interface alone, on fresh episodes."""
    env, total = make_parallel(EnvConfig(), probe), 0
    for seed in range(100):
        observations, infos = env.reset(seed=seed)
        policy.reset()
        total -= luck(env)
        while env.agents:
            actions = policy.act({name: observations[name] for name in env.agents}, infos)
            observations, rewards, _, _, infos = env.step(actions)
            total += sum(rewards.values()) / len(env.possible_agents)
    return total / 100


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "probe",
    [slow(probe) if probe in SLOW else probe for probe in probes.LADDER],
    ids=lambda probe: probe.__name__,
)
def test_the_ladder_is_learned(probe, seed):
    steps = max(STEPS, LONG.get(probe, 0))
    assert mean_return(learn(probe, steps, seed), probe) >= 0.9


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "agent",
    [
        name if name in ("dqn", "maddpg", "mappo") else slow(name)
        for name in sorted({*presets.names("agent")} - {"random", "maddpg_paper"})
    ],
)
def test_every_algorithm_waits_only_when_that_pays(agent, seed):
    """One-step returns, so that the wait is valued by the target alone."""
    own = {"rollout_steps": 128} if agent in ON_POLICY else {"n_step": 1, "warmup_steps": 400}
    steps = 3072 if agent in ON_POLICY else 900
    policy = learn(probes.Patience, steps, seed, agent, gamma=0.5, **own)
    seen = dict.fromkeys("ab", np.eye(5, dtype=np.float32))
    infos = {name: {"action_mask": np.ones((5, 2), np.int8)} for name in seen}
    for actions in policy.act(seen, infos, sample=False).values():
        assert actions.tolist() == [*probes.Patience.BEST, 1, 1]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_a_critic_that_sees_the_state_learns_through_hidden_luck(seed):
    policy = learn(probes.HiddenLuck, seed=seed, critic_state=True)
    assert mean_return(policy, probes.HiddenLuck, lambda env: env.luck) >= 0.9


@pytest.mark.slow
def test_a_task_that_needs_the_central_critic():
    central, local = (
        mean_return(
            learn(probes.PartnersLuck, 5000, agent=agent, reward_scale=0.05, logit_penalty=0),
            probes.PartnersLuck,
            lambda env: 100 * (env.luck - 0.5),
        )
        for agent in ("maddpg", "ddpg")
    )
    assert central >= 0.95
    assert local < 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"agent": "matd3", "steps": 1800},
        {"share_parameters": True, "critic": "invariant"},
        {"priority": {"enabled": True}},
        {"infer_policies": True},
        {"ensemble": 3},
        {"precision": "bf16"},
        {"actor_norm": "batch", "dropout": 0.05, "steps": 1600},
        {
            "critic_norm": "batch",
            "action_layer": 1,
            "critic_hidden": [64, 64, 64],
            "steps": 2400,
        },
        {"agent": "ddpg", "share_parameters": True, "agent_id": False, "batch_of": "agents"},
    ],
    ids=lambda settings: ",".join(settings),
)
def test_variants_learn(settings):
    assert (
        mean_return(learn(probes.BoxBounds, **{"steps": 1300} | settings), probes.BoxBounds) >= 0.9
    )


@pytest.mark.parametrize(
    ("probe", "settings"),
    [
        slow(probes.Pixels, {}),
        slow(probes.MaskInInfo, {"priority": {"enabled": True}}),
        slow(probes.Delayed, {"double_dqn": True, "n_step": 1, "tau": 1, "target_every": 20}),
    ],
)
def test_dqn_learns(probe, settings):
    assert mean_return(learn(probe, 1400, agent="dqn", **settings), probe) >= 0.9


@pytest.mark.slow
def test_shared_actors_with_one_observation_tell_themselves_apart_by_id():
    class Roles(probes.Probe):
        def observe(self, agent):
            return np.zeros(3, np.float32)

        def pay(self, agent, actions):
            return float(actions[agent] == self.possible_agents.index(agent))

    assert mean_return(learn(Roles, 1400, share_parameters=True), Roles) == 1


@pytest.mark.parametrize(("max_steps", "value"), [(None, 1.0), (1, 2.0)])
def test_a_time_limit_bootstraps_and_a_termination_does_not(max_steps, value):
    class Constant(probes.Probe):
        length = 1 if max_steps is None else 100

        def pay(self, agent, actions):
            return self.length  # 1 a step

    settings = {"agent.gamma": 0.5, "agent.tau": 0.2, "env.max_steps": max_steps}
    parts = build(Constant, settings, steps=30)
    for _ in range(250):
        first_algorithm(parts).step()
    assert first_algorithm(parts).metrics()["q/a"] == pytest.approx(value, abs=0.05)


@pytest.mark.slow
def test_inferred_models_come_to_predict_the_other_agent():
    class Blind(probes.Probe):
        """`b` is forced by its mask, so what it does is known."""

        def info(self, agent):
            return {"action_mask": self.observe(agent)} if agent == "b" else {}

    parts = build(Blind, {"agent.infer_policies": True}, steps=40)
    learner = first_algorithm(parts)
    for _ in range(200):
        learner.step()
    joint = Observations(torch.eye(3).repeat(50, 2))
    own = torch.full((150, 6), 0.25)
    batch, seen = Batch(None, None, joint, None, False), learner.nets.critic.view(joint)
    (expected,) = learner.target.inferred(batch, seen, own, torch.Generator())
    assert (expected[0, :, :3] == 0.25).all()  # `a` knows its own action
    assert (expected[0, :, 3:] * joint.features[:, 3:]).sum(1).mean() > 0.9

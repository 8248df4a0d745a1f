"""MASAC, mixers and curiosity; and what every algorithm has in common."""

import math
from collections import Counter

import numpy as np
import pytest
import torch

import maddpg
from maddpg import MaddpgError
from maddpg.benchmark.comparison import cell
from maddpg.benchmark.games import TwoStep
from maddpg.networks.mixer import MonotonicMixer
from maddpg.networks.observations import Observations
from tests import probes
from tests.algorithms.test_learning import learn, mean_return
from tests.helpers import build, command, first_algorithm, metrics, slow, weights, whole_and_part
from tests.learners import batch_at, figures_for, first_critic, targets_of
from tests.learning.test_targets import OneLeaves
from tests.networks.test_memory import GRU, Pauses
from tests.training.test_resume import timeless

OFF_POLICY = {"agent.warmup_steps": 64, "agent.batch_size": 16, "agent.update_every": 16}
PLAIN = {"env.num_envs": 1, "agent.reward_scale": 1, "agent.gamma": 0.5, "agent.n_step": 1}


class Small(torch.nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(torch.nn.Linear(inputs, 8), torch.nn.Tanh(), torch.nn.Linear(8, outputs))


def train(env, agent, steps=200, overrides=None, **arguments):
    settings = {"agent.rollout_steps": 64} if "ppo" in agent else OFF_POLICY
    settings = settings | {"train.eval_episodes": 2, "train.log_every": 40} | (overrides or {})
    return maddpg.train(env, steps, agent=agent, overrides=settings, quiet=True, **arguments)


def fix_output(network, value):
    network.state()["body.layers.2.weight"].zero_()
    network.state()["body.layers.2.bias"].copy_(torch.tensor(value))


def first_figures(learner):
    return figures_for(learner, batch_at(learner, np.zeros(2, int)))


class TwoSteps(probes.MaskInInfo):
    def pay(self, agent, actions):
        return 2.0  # 1 a step


def test_masacs_target_and_losses():
    settings = {"agent.temperature": 0.1, "agent.choice_entropy": 0.5, "agent.discrete_penalty": 0}
    learner = first_algorithm(build(TwoSteps, PLAIN | settings, "masac", steps=2))
    fix_output(learner.actors[0], 0.0)
    for critic, value in zip(learner.nets.critic.each[0], (10.0, 6.0), strict=True):
        fix_output(critic, 3.0)
        fix_output(targets_of(learner)[critic], value)
    target = 1 + 0.5 * (6 + 0.1 * math.log(2))  # the second step allows two actions
    assert first_figures(learner)["targets"].flatten().tolist() == pytest.approx([target] * 4)

    fix_output(learner.actors[0], [math.log(2), 0, 0])  # a half and two quarters
    figures, entropy = first_figures(learner), 1.5 * math.log(2)
    assert figures["actor_loss"].tolist() == pytest.approx([-3 - 0.1 * entropy] * 2)
    loss = math.log(0.1) * (entropy - 0.5 * math.log(3))
    assert figures["temperature_loss"].tolist() == pytest.approx([loss] * 2)


def test_under_a_mixer_actors_weigh_value_and_entropy_as_the_target_does():
    settings = {"agent.temperature": 0.1, "agent.discrete_penalty": 0, "agent.mixer": "sum"}
    learner = first_algorithm(build(TwoSteps, PLAIN | settings, "masac", steps=2))
    fix_output(learner.actors[0], 0.0)
    for critic in learner.nets.critic.each[0]:
        fix_output(critic, 3.0)
        fix_output(targets_of(learner)[critic], 3.0)
    figures = first_figures(learner)  # both are of the sum over two agents of Q + alpha * H
    assert figures["targets"][0, 0].item() == pytest.approx(2 + 0.5 * 2 * (3 + 0.1 * math.log(2)))
    assert figures["actor_loss"].tolist() == pytest.approx([-2 * (3 + 0.1 * math.log(3))] * 2)


@pytest.mark.slow
def test_masac_learns_and_its_temperature_brings_the_entropy_to_its_target():
    settings = {"agent.temperature_lr": 0.02, "agent.actor_lr": 5e-3, "agent.warmup_steps": 200}
    settings |= {"agent.hidden": [32, 32], "agent.critic_lr": 3e-3}
    run = maddpg.train(probes.Unlike, 2000, agent="masac", overrides=settings, quiet=True)
    assert mean_return(run.policy, probes.Unlike) >= 0.9
    last = metrics(run.run_dir)[-1]
    assert last["entropy/7"] == pytest.approx(0.5 * math.log(3), abs=0.25)
    assert last["entropy/rover/1.é"] == pytest.approx(-1, abs=0.4)  # it starts at 0.7


def test_the_monotonic_mixer():
    mixer, generator = (
        MonotonicMixer(3, 4, torch.Generator(), torch.device("cpu")),
        torch.Generator().manual_seed(0),
    )
    mixer.flat.normal_(0, 0.3, generator=generator)
    values, state = torch.randn(3, 50, generator=generator), torch.randn(50, 4, generator=generator)
    mixed = mixer(values.requires_grad_(), state)
    assert (torch.autograd.grad(mixed.sum(), values)[0] > 0).all()

    w1, b1, w2, b2 = (x.detach().numpy()[0] for x in mixer.parameters())
    hyper = np.maximum(state[0].numpy() @ w1 + b1[0], 0) @ w2 + b2[0]
    x = values.detach().numpy()[:, 0] @ np.abs(hyper[:96]).reshape(3, 32) + hyper[96:128]
    expected = np.where(x > 0, x, np.expm1(x)) @ np.abs(hyper[128:160]) + hyper[160]
    assert mixed[0].item() == pytest.approx(expected, rel=1e-4)


class DiscreteLeaver(OneLeaves):
    done = probes.Probe.done


@pytest.mark.parametrize(("agent", "env"), [("vdn", DiscreteLeaver), ("maddpg", OneLeaves)])
def test_a_summed_value_counts_only_those_who_act(agent, env):
    keys = {"agent.mixer": "sum"} | ({} if agent == "vdn" else {"agent.twin_critics": False})
    learner = first_algorithm(build(env, PLAIN | keys, agent, steps=3))
    network = learner.actors[0] if agent == "vdn" else first_critic(learner)
    fix_output(network, [[[1.0]], [[4.0]]])
    fix_output(targets_of(learner)[network], [[[100.0]], [[10.0]]])
    figures = first_figures(learner)
    # Both earn 3 together, and `b` alone goes on: y = 3 + 10 / 2, against Q = 1 + 4.
    loss = 3**2 / 2 if agent == "vdn" else 3**2
    assert [figures[key].tolist() for key in ("critic_loss", "q")] == [[loss] * 2, [5] * 2]


def test_a_mixed_team_bootstraps_as_soon_as_any_of_it_acts():
    ends = {}
    for mixer in ("none", "sum"):
        learner = first_algorithm(build(Pauses, PLAIN | {"agent.mixer": mixer}, steps=5))
        rows, rng = np.ones(50, int), learner.context.rng  # `b` waits in row 2
        ends[mixer] = set(learner.replay.links.look_ahead(rows, learner.rule, rng).ends)
    assert ends == {"none": {2, 3}, "sum": {2}}


@pytest.mark.slow
@pytest.mark.parametrize("mixer", ["sum", "monotonic"])
def test_facmac_learns(mixer):
    policy = learn(probes.BoxBounds, 1500, agent="facmac", mixer=mixer)
    assert mean_return(policy, probes.BoxBounds) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "best"), [("qmix", 8), ("vdn", 7)])
def test_the_two_step_game(agent, best):
    uniform = {"start": 1.0, "end": 1.0}  # as in the paper
    assert mean_return(learn(TwoStep, 8000, agent=agent, epsilon=uniform), TwoStep) == best


def test_curiosity_pays_for_what_is_new_and_nothing_on_average():
    curiosity = first_algorithm(build(probes.Probe, {"agent.curiosity": 1})).active_add_ons[
        "curiosity"
    ]
    old, new = torch.eye(3)[[0, 1] * 16].repeat(1, 2), torch.eye(3)[[2]].repeat(1, 2)
    for _ in range(100):
        curiosity.reward_bonus(Observations(old), torch.ones(32, 2))
    seen = torch.ones(33, 2)
    seen[0] = 0
    bonus = curiosity.reward_bonus(Observations(torch.cat([old, new])), seen)
    assert (bonus[-1] > 1).all() and (bonus[1:-1] < 0).all() and not bonus[0].any()


@pytest.mark.parametrize("agent", ["maddpg", "mappo"])
def test_curiosity_changes_what_is_learned_and_never_a_score(agent):
    curious, plain = (train(TwoSteps, agent, 200, {"agent.curiosity": w}) for w in (5, 0))
    assert weights(curious.run_dir) != weights(plain.run_dir)
    assert {curious.eval_score, *(line["score"] for line in metrics(curious.run_dir))} == {2}


MORE = {"agent.curiosity": 0.5} | GRU
OWN = {"agent.actor_network": Small, "agent.critic_network": Small}
COMBINATIONS = [
    ("mappo", probes.Nested, MORE | OWN),
    slow("mappo", "classic/tictactoe", GRU | {"env.num_envs": 4, "agent.share_parameters": True}),
    slow("ippo", probes.Pixels, MORE | {"env.frame_stack": 2}),
    ("mappo", probes.ComeAndGo, {"agent.share_parameters": True, "agent.critic": "invariant"}),
    ("mappo", probes.HiddenLuck, {"agent.critic_state": True, "agent.team_reward": True}),
    slow("mappo", "tennis_versus", GRU | {"env.num_envs": 8, "teams.right.pool_every": 64}),
    slow("masac", probes.Unlike, MORE | OWN | {"agent.ensemble": 2}),
    ("masac", Pauses, {"agent.mixer": "sum", "agent.priority.enabled": True} | GRU),
    slow("facmac", probes.Pixels, MORE),
    ("qmix", probes.MaskInObservation, MORE | {"agent.buffer_size": 100}),
    slow("qmix", probes.HiddenLuck, {"agent.critic_state": True}),
    slow("maddpg", Pauses, GRU | {"agent.infer_policies": True}),
    slow("ddpg", "reacher", MORE | {"env.kwargs.arms": 3, "env.max_steps": 20}),
    slow(
        "maddpg",
        "mpe/tag",
        {"env.num_envs": 8, "teams.prey": {"agent": "mappo", "memory": "gru", "rollout_steps": 64}},
    ),
]


@pytest.mark.parametrize(
    ("agent", "env", "settings"),
    COMBINATIONS,
)
def test_it_trains_and_resumes_exactly(agent, env, settings):
    whole, part = whole_and_part(lambda: train(env, agent, 280, settings), 160)
    before = weights(part)
    code = {key: value for key, value in settings.items() if key in OWN}
    maddpg.train(env if callable(env) else None, 280, resume=part, overrides=code, quiet=True)
    assert weights(part) == weights(whole) != before
    assert timeless(part)[-1] == timeless(whole)[-1]


@pytest.mark.parametrize(
    ("agent", "env", "settings", "message"),
    [
        ("mappo", probes.Probe, {"agent.mixer": "sum"}, "agent=mappo .* agent.mixer"),
        ("ippo", probes.Probe, {"agent.dropout": 0.1}, "agent=ippo cannot have agent.dropout"),
        ("qmix", Pauses, {}, "agent=qmix needs Discrete .* agent=facmac"),
        ("facmac", Pauses, {"agent.infer_policies": True}, "agent.infer_policies needs"),
        ("facmac", "reacher", {}, "agent.mixer .* agent.batch_of"),
        ("dqn", probes.Probe, {"train.eval_sample": True}, "needs a stochastic policy"),
    ],
)
def test_a_pair_that_cannot_work_is_refused_by_name(agent, env, settings, message):
    with pytest.raises(MaddpgError, match=message):
        train(env, agent, overrides=settings)


def test_sample_draws_within_the_mask(capsys):
    run, seen = train(probes.MaskInInfo, "mappo"), {"a": np.ones((300, 3), np.float32)}
    infos = {"a": {"action_mask": np.tile(np.int8([1, 0, 1]), (300, 1))}}
    assert len(set(run.policy.act(seen, infos)["a"])) == 1
    counts = Counter(run.policy.act(seen, infos, sample=True)["a"].tolist())
    assert counts.keys() == {0, 2} and min(counts.values()) > 30
    scores = [
        maddpg.evaluate(run.policy, probes.MaskInInfo, sample=sample).score
        for sample in (False, True, True, False)
    ]
    assert scores[0] == scores[3] != scores[1] == scores[2]
    command("evaluate", f"run={run.run_dir}", "sample=true", "env.id=tests.probes:MaskInInfo")
    assert f"{scores[1]:.3f}" in capsys.readouterr().out


def test_sample_refuses_a_deterministic_policy():
    with pytest.raises(MaddpgError, match="sample=True needs a stochastic policy"):
        train(Pauses, "maddpg", 16).policy.act({"a": np.ones(3)}, sample=True)


def test_one_algorithm_starts_from_anothers_policy():
    seen, first = {"a": np.ones(3, np.float32)}, train(Pauses, "maddpg")
    second = train(Pauses, "mappo", 8, init=first.run_dir)
    third = train(Pauses, "maddpg", 8, init=second.run_dir)
    assert first.policy.act(seen) == second.policy.act(seen) == third.policy.act(seen)


@pytest.mark.slow
def test_the_table_has_a_cell_for_each_pair_that_can_work(capsys):
    keys = "tasks=[two_step]", "algorithms=[mappo,vdn]", "seeds=[0,1]"
    command("benchmark", "what=algorithms", *keys, "overrides={train:{steps:8}}")
    *_, header, row = shown = capsys.readouterr().out.splitlines()
    assert header.split() == ["task", "vdn"] and row.split()[::2] == ["two_step", "+-"]
    assert any("agent.epsilon.end would have no effect" in line for line in shown)
    assert cell([1, 2, 3]) == "2.00 +- 2.48"  # t(0.975, 2) = 4.303, over the root of 3

"""Agents that update one after another, and a team that decides in turn."""

import numpy as np
import pytest
import torch

import maddpg
from maddpg.benchmark.teams import Relay, Swerve
from maddpg.learning.sequential import MOVED, TURN
from maddpg.networks.observations import Observations
from tests.acting.teams import Follow
from tests.helpers import build, first_algorithm, quick_train, slow, weights, whole_and_part
from tests.learners import spy_on

OFF_POLICY = {"agent.warmup_steps": 16, "agent.batch_size": 16}
DRAWS = {"train.eval_sample": True}
OFTEN = {"agent.rollout_steps": 256}
ON_POLICY = {"agent.rollout_steps": 128, "agent.epochs": 1, "agent.minibatches": 2}


@pytest.mark.parametrize(
    ("agent", "keys", "compiled"),
    [
        ("happo", ON_POLICY, False),
        ("hasac", OFF_POLICY, False),
        ("hatd3", OFF_POLICY | {"agent.ensemble": 2}, True),
    ],
)
def test_each_update_moves_the_one_agent_whose_turn_it_is(agent, keys, compiled, monkeypatch):
    parts = build(Relay, keys | {"train.compile": compiled}, agent)
    learner, moves = first_algorithm(parts), []
    (actor,), engine = learner.actors, type(learner.engine).__call__

    def watched(own, plan, batch):
        before, metrics = actor.flat.clone(), engine(own, plan, batch)
        own.stream.finish()
        moved = (before != actor.flat).view(-1, 4, before.shape[1]).any(2).any(0)
        assert torch.equal(moved, batch.extras.get(TURN, moved & False))
        if moved.any() and (not moves or not torch.equal(moves[-1][1], batch.extras[MOVED])):
            moves.append((int(moved.int().argmax()), batch.extras[MOVED]))
        return metrics

    monkeypatch.setattr(type(learner.engine), "__call__", watched)
    while len(moves) < 16:
        parts.step()
        parts.learn(overlap=False)
    orders = np.reshape([agent for agent, _ in moves[:16]], (4, 4))
    assert (np.sort(orders) == range(4)).all() and len({*map(tuple, orders)}) > 1
    for turn, (_, earlier) in enumerate(moves[:16]):
        assert np.flatnonzero(earlier).tolist() == sorted(orders[turn // 4, : turn % 4])


def swerving(learner):
    """Each agent's chance to."""
    (policy,) = learner.nets.actor(Observations(torch.ones(1, 2))).groups
    return policy.chances()[:, 0, 1].detach().numpy()


def test_happo_weighs_an_advantage_by_the_ratio_of_those_who_have_moved(monkeypatch):
    keys = {"agent.actor_lr": 0.05, "agent.normalize_observations": False}
    parts = build(Swerve, ON_POLICY | keys, "happo", steps=16)
    learner = first_algorithm(parts)
    before, seen = swerving(learner), spy_on(monkeypatch, learner, "reweighted")
    weighed = spy_on(monkeypatch, learner, "actor_loss")
    parts.learn()
    (batch, _), after = seen[-1], swerving(learner)
    first = int(batch.extras[MOVED].int().argmax())
    swerved = batch.groups[0].actions[first, :, 1].numpy() > 0
    ratio = np.where(
        swerved, after[first] / before[first], (1 - after[first]) / (1 - before[first])
    )
    assert abs(ratio - 1).min() > 0.01
    expected = batch.groups[0].advantages.numpy() * ratio
    assert weighed[-1][0].advantages.numpy() == pytest.approx(expected, rel=1e-3)


def test_an_actor_meets_its_teammates_present_choices_and_not_the_played_ones():
    found = {}
    for agent in "hatd3", "matd3":
        learner = first_algorithm(build(Swerve, OFF_POLICY, agent, steps=8))
        batch = learner.source.sample(16, learner.context.rng)
        own = [torch.tensor([0.0, 1]).expand(2, 16, 2)]
        found[agent] = learner.nets.critic.teammates_actions(batch, own)[:, 1::2].mean().item()
    assert found["hatd3"] == 1 > found["matd3"]


@pytest.mark.parametrize(
    ("agent", "steps"), [("happo", 3000), slow("hasac", 10_000), slow("hatd3", 10_000)]
)
def test_the_game_in_which_both_must_not_move_ends_at_its_optimum(agent, steps):
    keys = OFTEN if agent == "happo" else {}
    result = maddpg.train(Swerve, steps, agent=agent, seed=1, overrides=keys, quiet=True)
    assert result.summary["eval_score"] == 2


@pytest.mark.parametrize("agent", ["happo", "hasac", "mat"])
def test_a_run_resumes_exactly(agent):
    keys = {"agent.rollout_steps": 32, "agent.epochs": 1} if agent != "hasac" else {}
    keys |= {"env.num_envs": 2, "train.compile": False}
    whole, part = whole_and_part(lambda: quick_train(Swerve, 112, keys, agent=agent), 80)
    assert weights(part) != weights(whole)
    maddpg.train(Swerve, resume=part, quiet=True)
    assert weights(part) == weights(whole)


@pytest.mark.parametrize(
    ("agent", "keys", "cause"),
    [
        ("happo", {"agent.share_parameters": True}, "share_parameters=false"),
        ("hasac", {"agent.communication": "attention"}, "communication=none"),
        ("hatd3", {"agent.actor_network": "tests.acting.teams:Messages"}, "no team policy"),
        ("mat", {"agent.share_parameters": False}, "share_parameters=true"),
        ("mat", {"agent.actor_network": "tests.acting.teams:Messages"}, "whole policy"),
    ],
)
def test_what_cannot_work_is_refused(agent, keys, cause):
    with pytest.raises(maddpg.MaddpgError, match=cause):
        build(Swerve, keys, agent)


def test_agents_who_update_in_turn_start_from_copies_of_a_shared_actor():
    shared = quick_train(Relay, 256, ON_POLICY | DRAWS, agent="mappo")
    keys, seen = {"init": str(shared.run_dir)}, {f"agent_{n}": 1 for n in range(4)}
    own = quick_train(Relay, 8, keys | ON_POLICY | DRAWS, agent="happo").policy
    before, after = (np.array([*x.probabilities(seen).values()]) for x in (shared.policy, own))
    assert np.ptp(before, axis=0).max() > 1e-4 and after == pytest.approx(before, abs=1e-6)
    with pytest.raises(maddpg.MaddpgError, match="no messages, and this run's is agent=mat's"):
        quick_train(Relay, 8, keys, agent="mat")


def test_a_transformers_agent_reads_all_who_act_and_only_the_earlier_actions():
    (actor,) = first_algorithm(build(Relay, agent="mat")).actors
    actor.flat.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    given = [torch.randn(4, 1, 4, requires_grad=True) for _ in range(2)]
    acting = torch.tensor([True, False, True, True])[:, None, None]
    logits = actor.logits(Observations(given[0], acting=acting), given[1])
    for agent, earlier in (0, []), (2, [0]), (3, [0, 2]):
        gradients = torch.autograd.grad(logits[agent].square().sum(), given, retain_graph=True)
        seen, done = (np.flatnonzero(x.any(2)).tolist() for x in gradients)
        assert (seen, done) == ([0, 2, 3], earlier)


def test_a_transformer_learns_what_only_one_agent_sees():
    result = maddpg.train(Follow, 1500, agent="mat", seed=1, overrides=OFTEN, quiet=True)
    assert result.summary["eval_score"] > 0.9

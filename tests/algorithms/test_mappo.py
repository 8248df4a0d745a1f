"""MAPPO's maths against values worked out separately, and what it learns."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions

import maddpg
from maddpg.benchmark.probe import Probe
from maddpg.core.spaces.actions import ActionCodec
from maddpg.data.advantages import lambda_returns
from maddpg.data.returns import ACTING, GONE, TRUNCATED, WAITING, ReturnRule
from maddpg.data.rollout import PADDING, Steps
from maddpg.networks.distribution import Distribution
from maddpg.networks.head import ActionHead
from maddpg.networks.mlp import tanh
from tests import probes
from tests.algorithms.test_learning import learn, mean_return
from tests.helpers import build, first_algorithm, metrics, slow
from tests.learners import spy_on
from tests.networks.test_memory import GRU, Pauses


def mixed_distribution():
    """A Box, a bit and a choice of three, whose last option is forbidden."""
    space = spaces.Tuple([probes.UNIT, spaces.MultiBinary(1), spaces.Discrete(3)])
    head = ActionHead(ActionCodec(space, ""), torch.device("cpu"))
    logits = torch.tensor([0.4, -0.5, 1.0, 0.2, 3.0]).expand(1, 20_000, 5)
    masks = torch.tensor([True] * 4 + [False]).expand_as(logits)
    box, bit = distributions.Normal(0.4, 0.5), distributions.Bernoulli(logits=-0.5)
    choice = distributions.Categorical(logits=torch.tensor([1.0, 0.2]))
    return Distribution(head, logits, masks, torch.full((1, 1, 5), math.log(0.5))), box, bit, choice


def test_the_distribution_agrees_with_torchs():
    ours, box, bit, choice = mixed_distribution()
    drawn = ours.sample(torch.Generator().manual_seed(0))
    before_tanh, bits, choices = drawn[0, :, 0].atanh(), drawn[0, :, 1], drawn[0, :, 2:].argmax(1)
    found = before_tanh.mean(), before_tanh.std(), bits.mean(), choices.float().mean()
    np.testing.assert_allclose(found, [0.4, 0.5, bit.probs, choice.probs[1]], atol=0.01)
    discrete = bit.log_prob(bits) + choice.log_prob(choices)
    torch.testing.assert_close(ours.log_probability(drawn)[0], box.log_prob(before_tanh) + discrete)
    squashed = distributions.TransformedDistribution(box, distributions.TanhTransform())
    entropy = -(squashed.log_prob(drawn[0, :, 0]) + discrete).mean()
    assert abs(ours.entropy(drawn).mean() - entropy) < 0.02
    torch.testing.assert_close(ours.discrete_entropy()[0, 0], bit.entropy() + choice.entropy())


@pytest.mark.parametrize(
    ("statuses", "goes_on", "expected"),
    [
        ([ACTING, ACTING, GONE], [1, 1, 0], [5.5, 8, 4]),  # 2 + (20 + 4) / 4; 1 + (10 + 8) / 4
        ([ACTING, ACTING, TRUNCATED], [1, 1, 0], [6.4375, 11.75, 19]),
        ([ACTING, ACTING, ACTING], [1, 1, 0], [6.4375, 11.75, 19]),  # the rollout ends
        ([WAITING, ACTING, GONE], [1, 1, 0], [5, 8, 4]),  # its value during the wait is not asked
        ([TRUNCATED, ACTING, GONE], [0, 1, 0], [6, 8, 4]),  # nothing leaks from the next episode
    ],
)
def test_lambda_returns(statuses, goes_on, expected):
    rewards, values, status = (
        np.reshape(x, (3, 1, 1)) for x in ([1, 2, 4], [10, 20, 30], statuses)
    )
    rule = ReturnRule(1, 0.5, np.arange(1))
    returns = lambda_returns(rewards, values, status, np.reshape(goes_on, (3, 1)), rule, 0.5)
    assert returns.ravel().tolist() == expected
    if statuses[-1] == TRUNCATED:
        rule, goes_on = rule._replace(past_limits=False), np.reshape(goes_on, (3, 1))
        terminal = lambda_returns(rewards, values, status, goes_on, rule, 0.5)
        assert terminal.ravel().tolist() == [5.5, 8, 4]


@pytest.mark.parametrize(("team", "expected"), [(np.arange(2), [5, 5]), (None, [3, 5])])
def test_one_who_has_left_shares_in_its_teams_return(team, expected):
    rewards, status = np.array([[[3, 3]], [[4, 4]]]), np.array([[[GONE, ACTING]], [[GONE, GONE]]])
    rule = ReturnRule(1, 0.5, np.arange(2), team)
    returns = lambda_returns(rewards, np.ones((2, 1, 2)), status, np.array([[1], [0]]), rule, 1)
    assert returns[0, 0].tolist() == expected


def test_the_losses():
    settings = {"agent.entropy_bonus": 0.1, "agent.logit_penalty": 0.5}
    learner, ones = first_algorithm(build(Pauses, settings, "mappo")), torch.ones(1, 5)
    acted, advantages = torch.tensor([[1.0, 1, 1, 1, 0]]), torch.tensor([[1.0, 1, -1, -1, 9]])
    batch = Steps(None, None, acted, ones, None, advantages, None, ["a"])
    ratios = torch.tensor([[1.5, 0.5, 1.5, 0.5, 1]])
    gain = 1.2 + 0.5 - 1.5 - 0.8  # clipped only where that is the worse
    loss = learner.actor_loss(batch, ratios, 2 * ones, 3 * ones[..., None])
    assert loss.item() == pytest.approx((4 * 0.5 * 9 - gain - 4 * 0.1 * 2) / 5)
    assert learner.critic_loss(batch, ratios, ones).item() == pytest.approx(4 * 0.25 / 5)


@pytest.mark.parametrize("length", [1, 4, 50])
def test_a_rollout_is_cut_within_episodes_and_loses_no_step(length):
    parts = build(Pauses, {"agent.rollout_steps": 60, "env.num_envs": 3}, "mappo", steps=20)
    numbers = first_algorithm(parts).source.rollout.cut(length)
    assert sorted(numbers[numbers != PADDING]) == list(range(60))
    assert len(numbers) == min(length, 9)
    for run in (run[run != PADDING] for run in numbers.T):
        assert (np.diff(run) == 3).all() and len(set(run // 3 // 9)) == 1


@pytest.mark.parametrize("settings", [{}, GRU | {"agent.ensemble": 2}], ids=str)
def test_the_old_probabilities_are_those_that_played(settings, monkeypatch):
    keys = {"agent.rollout_steps": 96, "agent.epochs": 1, "agent.minibatches": 1}
    keys |= {"agent.actor_lr": 0.05}
    parts = build(Pauses, keys | settings | ({"agent.burn_in": 2} if settings else {}), "mappo")
    learner, drawn = first_algorithm(parts), spy_on(monkeypatch, Distribution, "sample")
    learner.actors[0].flat.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    updates = spy_on(monkeypatch, learner, "update")
    for _ in range(3):  # the weights and the input statistics move, in the middle of episodes
        played = []
        while not learner.source.rollout.is_full:
            parts.step()
            rows = learner.source.rollout.rows[len(played)]
            actions = learner.agent_groups.groups[0].actions.take(
                learner.replay.tables["actions"][rows]
            )
            acted = torch.from_numpy(learner.replay.links.status[rows] == ACTING).T
            played.append(drawn[-1][0].log_probability(actions)[acted])
        learner.learn()
        batch = updates[-1][1]
        old = batch.log_probabilities[batch.weights > 0]
        torch.testing.assert_close(old.sort().values, torch.cat(played).sort().values)
        assert abs(learner.metrics()["kl/b"]) < 1e-6


def test_actors_that_stray_rest_and_slow_down():
    def steps_and_pace(max_kl):
        keys = {"agent.rollout_steps": 160, "agent.epochs": 10, "agent.actor_lr": 5e-3}
        learner = first_algorithm(build(Pauses, keys | {"agent.max_kl": max_kl}, "mappo", steps=20))
        learner.learn()
        return learner.optimizers["actor/a"].weights.steps.item(), learner.actor_lr_factor[0]

    steps, pace = steps_and_pace(1e-4)
    assert 1 <= steps < 5 and pace == 0.8
    assert steps_and_pace(None) == (40, 1)


def test_one_shared_value_serves_a_team_with_one_reward():
    settings = {
        "agent.share_parameters": True,
        "agent.team_reward": True,
        "agent.rollout_steps": 16,
    }
    learner = first_algorithm(build(Pauses, settings, "mappo", steps=16))
    learner.learn()
    (seen,), actions = learner.replay.read([np.arange(30)], None)
    (values,) = learner.nets.critic(seen, actions[:, :0]).twins
    assert values.shape == (2, 30) and values[0].equal(values[1]) and values.std() > 0


def test_the_fast_tanh_is_tanh():
    x = torch.linspace(-12, 12, 20_000, requires_grad=True)
    torch.testing.assert_close(tanh(x), x.tanh(), atol=1e-6, rtol=0)
    slopes = (torch.autograd.grad(f(x).square().sum(), x) for f in (tanh, torch.tanh))
    torch.testing.assert_close(*slopes)


@pytest.mark.slow
def test_the_units_of_rewards_change_nothing():
    def actions(**units):
        settings = {"env.kwargs": units, "agent.rollout_steps": 256, "train.eval_episodes": 0}
        policy = maddpg.train(Probe, 1024, agent="mappo", overrides=settings, quiet=True).policy
        seen = np.linspace(-1, 1, 15, dtype="f4").reshape(5, 3)
        return policy.act({"dial": seen}, sample=False)["dial"]

    usual = actions()
    assert np.ptp(usual) > 0.1
    for unit in (1e-3, 1e6):
        np.testing.assert_allclose(actions(reward_unit=unit), usual, atol=2e-3)


@pytest.mark.slow
def test_its_values_come_to_match_real_returns_in_the_environments_units():
    settings = {"env.kwargs.reward_unit": 100, "agent.rollout_steps": 512}
    record = metrics(
        maddpg.train(Probe, 8192, agent="ippo", overrides=settings, quiet=True).run_dir
    )
    predicted, real = (record[-1][f"{kind}_return/switch"] for kind in ("predicted", "real"))
    assert 50 < real < 70 and predicted == pytest.approx(real, rel=0.1)  # 70 is the best
    assert record[-1]["explained_variance/switch"] > 0.5 and record[-1]["saturation/dial"] < 0.2


QUICK_RUNGS = probes.BoxBounds, slow(probes.Bits), slow(probes.ComeAndGo)


@pytest.mark.parametrize("probe", QUICK_RUNGS, ids=lambda probe: probe.__name__)
def test_it_learns_quickly_from_short_rollouts(probe):
    assert mean_return(learn(probe, 3072, agent="mappo", rollout_steps=256), probe) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "steps"), [("mappo", 30_000), ("masac", 12_000)])
@pytest.mark.parametrize("probe", probes.LADDER, ids=lambda probe: probe.__name__)
def test_the_ladder_is_learned(probe, agent, steps):
    keys = {"rollout_steps": 300} if agent == "mappo" else {}  # as the budget sets it after a probe
    assert mean_return(learn(probe, steps, agent=agent, **keys), probe) >= 0.9

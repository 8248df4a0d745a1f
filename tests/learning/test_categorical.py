"""Categorical critics, against a plain implementation and on games with a known answer."""

import math
from itertools import count, product

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from maddpg import MaddpgError
from maddpg.algorithms import Maddpg
from maddpg.benchmark.games import Game
from maddpg.core.spaces.layout import Agent
from maddpg.data.batch import Extras
from maddpg.learning.actors import Policies
from maddpg.learning.categorical import mean_of_draws, project
from maddpg.learning.optimizer import Optimizer
from maddpg.learning.sources import ALIKE
from maddpg.learning.step import Nets
from maddpg.networks.distribution import Distribution
from maddpg.networks.head import ActionHead
from tests import probes
from tests.helpers import build, first_algorithm, quick_train, weights
from tests.learners import figures_for, spy_on
from tests.learning.test_update import Crowd, a_batch, learner_on
from tests.plain_maddpg import sequential

ATOMS = torch.linspace(-5, 5, 11)
SMALL = {"agent.hidden": [16, 16], "agent.update_every": 1, "train.eval_episodes": 0}
SMALL |= {"agent.actor_lr": 0.01, "agent.critic_lr": 0.01, "agent.batch_size": 32}


def categorical_on(env, agent=None, **settings):
    keys = {"reward_scale": "auto", "atoms": 11, "critic_norm": "layers", "hidden": [16, 16]}
    parts, learner = learner_on(env, agent, **keys | {"twin_critics": True} | settings)
    for critic in learner.nets.critic.critics:  # so that either twin may be the lower
        critic.state()["body.layers.2.bias"].zero_()
    return parts, learner


def gradients_for(learner, batch, monkeypatch):
    with monkeypatch.context() as patch:
        steps = spy_on(patch, Optimizer, "step")
        figures = figures_for(learner, batch)
    return figures, {own.network: gradient for own, _, gradient, _ in steps}


def test_a_return_is_shared_between_the_atoms_around_it():
    returns, chances = torch.tensor([[-9.0, 1.25, 5.0]]), torch.tensor([[0.2, 0.4, 0.4]])
    assert_close(project(returns, chances), torch.tensor([[0.2, 0.3, 0.5]]))  # at -5, 0 and 5


def of_two_bits(logits, drawn):
    codec = Agent("a", spaces.Discrete(2), spaces.MultiBinary(2)).action
    policy = Distribution(ActionHead(codec, logits.device), logits, None, None)
    paid = {(0, 0): 1.0, (0, 1): 0.0, (1, 0): 2.0, (1, 1): 5.0}
    draws = [torch.tensor([[bits]], dtype=torch.float32) for bits in drawn]
    return mean_of_draws(policy, draws, torch.tensor([[[paid[bits]] for bits in drawn]])).sum()


def test_draws_give_the_gradient_of_the_expectation_on_average():
    logits = torch.tensor([[[math.log(3), 0.0]]], requires_grad=True)  # chances of 3/4 and 1/2
    chances, worst = {(0, 0): 1 / 8, (0, 1): 1 / 8, (1, 0): 3 / 8, (1, 1): 3 / 8}, (0, 1)
    expected = sum(
        math.prod(map(chances.get, drawn)) * of_two_bits(logits, [*drawn, worst])
        for drawn in product(chances, repeat=3)
    )
    assert expected.item() == pytest.approx(2.75)
    # p(1 - p) times what a bit adds: 3.5 - 0.5 for the first, and 3.75 - 1.75 for the second.
    assert_close(torch.autograd.grad(expected, logits)[0], torch.tensor([[[9 / 16, 1 / 2]]]))


def test_a_better_option_that_the_policy_never_draws_is_raised():
    logits = torch.tensor([[[30.0, -30.0]]], requires_grad=True)
    value = of_two_bits(logits, [(1, 0), (1, 0), (1, 0), (1, 1)])
    assert value == 2
    assert_close(torch.autograd.grad(value, logits)[0], torch.tensor([[[0, 0.1 * (5 - 2)]]]))


def plain_twins(learner, critics, name, features, actions):
    """(twins, B, atoms): one agent's log-chances, by one ordinary module for each twin."""
    layout, settings, names = learner.context.layout, learner.settings, learner.agent_groups.names
    group, seen = next(g for g in layout.groups(names) if name in g), layout.names
    if settings.critic_scope == "own":
        seen = [name]
    elif settings.share_parameters:
        seen = sorted(seen, key=lambda other: (other != name, other not in group))
    x = torch.cat(
        [
            features[:, layout.columns("features", seen)],
            actions[:, layout.columns("actions", seen)],
        ],
        1,
    )
    critic = critics.networks[f"critic/{(names if settings.has_heads() else group)[0]}"]
    twins = []
    for twin in range(2):
        index = twin * critic.copies + (group.index(name) if critic.copies > 1 else 0)
        network = sequential(critic.state(), index, "layers")
        if settings.has_heads():
            network[-1].weight.data += critics.heads.weight[twin, names.index(name)].T
            network[-1].bias.data += critics.heads.bias[twin, names.index(name), 0]
        twins.append(network(x).log_softmax(1))
    return torch.stack(twins)


@pytest.mark.parametrize(
    ("settings", "lengths_vary", "climbed"),
    [
        ({}, True, torch.amin),
        ({"critic": "mlp", "teammate_actions": "played", "climbs": "lower"}, False, torch.amin),
        ({"share_parameters": True, "agent_id": False, "climbs": "mean"}, True, torch.mean),
        ({"critic_scope": "own"}, False, torch.mean),
    ],
)
def test_losses_and_the_actors_gradients_equal_a_plain_c51(
    settings, lengths_vary, climbed, monkeypatch
):
    parts, learner = categorical_on(Crowd, logit_penalty=0, grad_clip=None, **settings)
    parts.context.progress.lengths_vary = lengths_vary
    batch, layout, names = a_batch(parts), parts.context.layout, learner.agent_groups.names
    batch.returns.mul_(3)  # some then reach beyond the last atom
    figures, gradients = gradients_for(learner, batch, monkeypatch)

    def acting(observations, who):
        logits = dict(zip(names, learner.nets.actor(observations).by_agent(), strict=True))
        return {n: logits[n][1].tanh() * who[:, [i]] for i, n in enumerate(layout.names)}

    following = torch.cat([*acting(batch.next_observations, batch.acts_next).values()], 1)
    current, lower_twins, total = acting(batch.observations, batch.weights), set(), 0
    for row, name in enumerate(names):
        reward, discount, weights = (x[:, layout.index[name]] for x in batch.outcomes[:3])
        now, after = batch.observations.features, batch.next_observations.features
        chances = plain_twins(learner, learner.target.critic, name, after, following).exp()
        lower = (chances @ ATOMS).argmin(0)
        chances, lower_twins = chances[lower, torch.arange(32)], {*lower_twins, *lower.tolist()}
        returns = (reward[:, None] + discount[:, None] * ATOMS).clamp(-5, 5)
        wanted = (chances[..., None] * (1 - (returns[..., None] - ATOMS).abs()).relu()).sum(1)
        predicted = plain_twins(learner, learner.nets.critic, name, now, batch.actions)
        losses = -(weights * (wanted * predicted).sum(2)).mean(1)
        assert_close(torch.stack([figures["critic_loss"][row], figures["twin_loss"][row]]), losses)

        joint = {n: batch.actions[:, layout.span("actions", n)] for n in layout.names}
        if learner.settings.teammate_actions == "current":
            joint = {n: x.detach() for n, x in current.items()}
        joint = torch.cat([*(joint | {name: current[name]}).values()], 1)
        values = plain_twins(learner, learner.nets.critic, name, now, joint).exp() @ ATOMS
        loss = -(weights * climbed(values, 0)).mean()
        assert_close(figures["actor_loss"][row], loss)
        total += loss / (3 if settings.get("share_parameters") and name != "odd" else 1)
    assert lower_twins == {0, 1}
    for actor in learner.actors:
        slopes = torch.autograd.grad(total, [*actor.trainable.values()], retain_graph=True)
        assert_close(gradients[actor], actor.join(iter(slopes)), atol=1e-6, rtol=1e-3)


def test_the_choice_of_twin_reaches_a_box_among_other_parts_and_needs_atoms():
    runs = (quick_train(probes.Nested, overrides={"agent.climbs": x}) for x in ("lower", "mean"))
    assert weights(next(runs).run_dir) != weights(next(runs).run_dir)
    with pytest.raises(MaddpgError, match=r"agent\.climbs.*agent\.atoms"):
        quick_train(probes.Nested, overrides={"agent.climbs": "mean", "agent.atoms": None})


class Team(Crowd):
    def playing(self):
        return probes.Probe.playing(self)


class FirstCounts(Maddpg):
    def actor_loss(self, batch, values, actions, logits):
        only = torch.tensor([name == "a" for name in batch.agents])
        return only * super().actor_loss(batch, values, actions, logits)


@pytest.mark.parametrize(
    ("env", "keys"),
    [(Team, {}), (Team, {"algorithm": FirstCounts}), (probes.MaskInInfo, {"choice_entropy": None})],
)
def test_one_pass_for_a_team_with_one_reward_equals_a_pass_for_each(env, keys, monkeypatch):
    parts, learner = categorical_on(env, team_reward=True, grad_clip=None, **keys)
    for nets in (learner.nets, learner.target):
        nets.critic.heads.flat.zero_()  # as they are while rewards have been alike
    batch, results = learner.source.sample(32, parts.context.rng), []
    assert ALIKE in batch.extras
    for extras in (batch.extras, Extras()):
        parts.context.generator.manual_seed(0)
        figures, gradients = gradients_for(learner, batch._replace(extras=extras), monkeypatch)
        assert gradients.pop(learner.nets.critic.heads, torch.zeros(1)).any() == (not extras)
        results.append([figures, *gradients.values()])
    assert_close(*results, atol=1e-5, rtol=1e-4)


def test_a_shared_critic_reads_a_teams_samples_from_each_agents_side_in_turn():
    parts, learner = categorical_on(probes.Probe, share_parameters=True, team_reward=True)
    batch, critic = a_batch(parts), learner.nets.critic
    once, each = (critic(batch.observations, batch.actions, alike) for alike in (True, False))
    for agent in range(2):
        assert_close(once.twins[1][0, agent::2], each.twins[1][agent, agent::2])
    assert not torch.allclose(*each.twins[1])


@pytest.mark.parametrize("shared", [False, True])
def test_rewards_that_are_alike_only_at_first_are_told_apart(shared):
    class Rivals(Game):
        length, sees, acts = 1, spaces.Discrete(1), spaces.Box(-1, 1, (1,))
        played = 0

        def advance(self, actions):  # by their sum, or by a's alone, b would play -1
            a, b = np.ravel(actions)
            self.played += 1
            return [a - 3 * b, b - 3 * a] if self.played > 12 else [0.0, 0.0]

        def views(self):
            return [0, 0]

    keys = SMALL | {"agent.share_parameters": shared, "agent.buffer_size": 256}
    policy = quick_train(Rivals, 560, keys).policy
    assert min(np.ravel([*policy.act({"a": 0, "b": 0}).values()])) > 0.7


def test_a_target_of_your_own_moves_each_agents_distribution():
    class Favours(Maddpg):
        def td_target(self, batch, next_values):
            return super().td_target(batch, next_values) + torch.tensor([[1.0], [-1.0]])

    class Nothing(probes.Probe):
        length = 1

        def pay(self, agent, actions):
            return 0

    keys = {"agent.algorithm": Favours, "agent.hidden": [16, 16], "agent.critic_lr": 0.03}
    learner = first_algorithm(build(Nothing, keys | {"agent.batch_size": 16}, steps=10))
    for _ in range(100):
        learner.step()
    assert [learner.metrics()[f"q/{name}"] for name in "ab"] == pytest.approx([1, -1], abs=0.05)


class Lottery(probes.Probe):
    draws = count()

    def pay(self, agent, actions):
        return float(agent == "a" and next(self.draws) % 50 == 0)


@pytest.mark.parametrize("keys", [{"curiosity": 1}, {"critic_norm": "batch"}, {"rare_share": 0}])
def test_what_takes_a_batchs_statistics_gets_uniform_samples(keys):
    learner = first_algorithm(build(Lottery, {"agent": keys}, steps=25))
    assert (learner.source.sample(500, np.random.default_rng(0)).weights == 1).all()


def test_a_rare_prize_is_replayed_often_and_valued_at_its_true_chance():
    keys = {"agent.hidden": [8, 8], "agent.critic_lr": 0.02, "agent.batch_size": 256}
    parts = build(Lottery, keys, steps=100)
    learner = first_algorithm(parts)
    for _ in range(120):
        learner.step()
    batch = learner.source.sample(4000, np.random.default_rng(0))
    assert (batch.returns[:, 0] > 0).float().mean() == pytest.approx(0.25 + 0.75 / 50, abs=0.03)
    assert learner.metrics()["q/a"] == pytest.approx(1 / 50, abs=0.01)


def test_a_critic_loss_of_your_own_gets_scalar_critics():
    class Absolute(Maddpg):
        def critic_loss(self, batch, values, targets):
            return 7 + 0 * values.mean(1)

    learner = first_algorithm(build(probes.Probe, {"agent.algorithm": Absolute}, steps=10))
    learner.step()
    assert learner.metrics()["critic_loss/a"] == 7
    with pytest.raises(MaddpgError, match=r"agent.atoms would have no effect.*critic_loss"):
        quick_train(probes.Probe, 8, {"agent.algorithm": Absolute, "agent.atoms": 21})


def test_the_atoms_reach_a_prize_that_a_sample_of_returns_misses():
    parts = build(probes.Probe, {"agent.gamma": 0.5}, steps=10)
    learner, links = first_algorithm(parts), parts.context.replay.links
    links.rewards[0, 0] = 1000
    learner.measure_returns(np.arange(1, 9))
    assert learner.to_env_units("a", 5.0) == pytest.approx(1000, abs=2)
    assert learner.to_env_units("b", 5.0) < 10


def test_entropy_beyond_a_cap_earns_maddpg_little_and_masac_as_much():
    """Uniform play has 1.0986, and chances of 0.9, 0.05 and 0.05 have 0.3944. The cap is 0.758."""
    logits = torch.tensor([[1, 1, 1], [0.9, 0.05, 0.05]]).log().expand(2, 2, 3)
    for agent, uniform in ("maddpg", 0.07580 + 0.001 * 0.3406), ("masac", 0.10986):
        learner = first_algorithm(build(probes.Probe, {"agent.temperature": 0.1}, agent))
        policy = Policies([Distribution(learner.actors[0].head, logits, None, None)])
        nets = Nets(learner.nets, learner.nets, learner.target)
        bonus = learner.with_entropy(nets, torch.zeros(2, 2), policy, [logits.exp()])
        np.testing.assert_allclose(bonus.detach(), [[uniform, 0.03944]] * 2, atol=1e-5)


def test_discrete_actors_keep_their_target_entropy():
    keys = {"agent.choice_entropy": 0.7, "agent.temperature_lr": 0.05, "agent.hidden": [16, 16]}
    keys |= {"agent.actor_lr": 0.01, "agent.critic_lr": 0.01, "agent.batch_size": 32}
    keys |= {"agent.temperature": 0.3, "agent.policy_delay": 1}
    learner = first_algorithm(build(probes.Probe, keys, steps=30))
    entropies = []
    for _ in range(400):
        learner.step()
        entropies.append(learner.latest["entropy"].mean().item())
    assert np.mean(entropies[250:]) == pytest.approx(0.7 * math.log(3), abs=0.1)

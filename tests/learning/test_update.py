"""The update's maths, against a plain implementation and against numbers worked out by hand."""

import copy
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from maddpg.core.schedules import Progress, Schedule
from maddpg.core.spaces.actions import Segment
from maddpg.data.batch import Batch
from maddpg.learning.inferred import inference_loss
from maddpg.learning.optimizer import Optimizer
from maddpg.learning.settings import Settings
from maddpg.learning.step import Plan
from maddpg.networks.critics import MlpCritic
from maddpg.networks.linear import linear, linear_of_one_input
from maddpg.networks.mlp import Mlp
from maddpg.networks.network import Network
from maddpg.networks.random_generator import RandomGenerator
from tests import probes
from tests.helpers import build, first_algorithm, quick_train, weights
from tests.learners import BOTH, batch_at, figures_for, first_critic, spy_on, targets_of
from tests.plain_maddpg import PlainMaddpg, unstack

CPU = torch.device("cpu")


class Crowd(probes.Probe):
    """Two interleaved groups with Box actions. One agent leaves early."""

    possible_agents = ["a", "odd", "b", "c"]
    length = 4

    def observation_space(self, agent):
        return spaces.Box(-9, 9, (5 if agent == "odd" else 22,))

    def action_space(self, agent):
        return spaces.Box(-1, 1, (3 if agent == "odd" else 2,))

    def observe(self, agent):
        return self.rng.normal(size=self.observation_space(agent).shape).astype(np.float32)

    def pay(self, agent, actions):
        return self.rng.normal()

    def playing(self):
        return [agent for agent in super().playing() if agent != "b" or self.time < 2]


def learner_on(env, agent=None, **settings):
    plain = {"normalize_observations": False, "reward_scale": 1, "critic_norm": "none"}
    plain |= {"hidden": [64, 64], "actor_norm": "none"}
    if agent is None:  # one scalar critic, which its actors climb in every update
        plain |= {"twin_critics": False, "policy_delay": 1}
    if agent in ("dqn", "qmix") or "critic_network" in settings:
        del plain["critic_norm"]
    overrides = {f"agent.{key}": value for key, value in (plain | settings).items()}
    parts = build(env, overrides, agent, steps=20)
    learner, generator = first_algorithm(parts), torch.Generator().manual_seed(0)
    for source, target in targets_of(learner).items():  # away from the start, where errors hide
        source.flat += 0.1 * torch.randn(source.flat.shape, generator=generator)
        target.flat.copy_(source.flat)
    return parts, learner


def a_batch(parts, size=32):
    learner, rng = first_algorithm(parts), parts.context.rng
    rows = learner.replay.uniform(size, rng)
    return batch_at(learner, rows, n_step=1, gamma=0.9)


@pytest.mark.parametrize(
    "settings",
    [
        {"critic_norm": "layers", "actor_norm": "layers"},
        {"critic": "mlp", "target_actor": True},
        {"critic_norm": "layer", "teammate_actions": "played"},
        {"batch_size": 600},  # large enough for the tuned kernels
        {"share_parameters": True},
        {"share_parameters": True, "batch_size": 600, "critic_norm": "layer"},
        {"critic_scope": "own", "actor_norm": "layer"},
        {"critic_scope": "own", "share_parameters": True},
        {"twin_critics": True, "target_actor": False, "weight_decay": 0.1},
        {"critic_first": True, "critic_lr": 0.01},
        {"critic_first": True, "share_parameters": True, "twin_critics": True},
        {"grad_clip_by": "value", "grad_clip": 1e-4, "grad_clip_of": "critics"},
        {"grad_clip_by": "value", "grad_clip": 0.01, "priority": {"enabled": True}},
    ],
    ids=str,
)
def test_losses_gradients_and_updates_equal_a_plain_maddpg(settings, monkeypatch):
    base = {"grad_clip": 0.5, "logit_penalty": 0.1, "tau": 0.3, "batch_size": 32}
    base |= {"agent_id": False} if "share_parameters" in settings else {}
    _, learner = learner_on(Crowd, **base | settings)
    plain, config, gradients, step = PlainMaddpg(learner), learner.settings, {}, Optimizer.step
    updates = spy_on(monkeypatch, learner, "update")

    def noting(optimizer, weights, gradient, lr):
        gradients[optimizer.network] = gradient.clone()
        return step(optimizer, weights, gradient, lr)

    monkeypatch.setattr(Optimizer, "step", noting)
    families = [(learner.actors, config.actor_norm, plain.actors, plain.target_actors)]
    for index, critics in enumerate(zip(*learner.nets.critic.each, strict=True)):
        families += [
            (critics, config.critic_norm, plain.critics[index], plain.target_critics[index])
        ]

    for _ in range(3):
        learner.step()
        expected = plain.update(updates[-1][1])
        used, record = dict(gradients), learner.metrics()
        assert {key: record[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
        for networks, norm, live, targets in families:
            ours, our_targets, slopes = (
                unstack(stacks, plain.groups, norm)
                for stacks in (
                    [network.state() for network in networks],
                    [targets_of(learner)[network].state() for network in networks],
                    [network.split(used[network]) for network in networks],
                )
            )
            for name in live:
                wanted = plain.gradients[live[name]]
                assert_close(list(slopes[name].parameters()), wanted, atol=2e-5, rtol=1e-3)
                # Adam magnifies the rounding of a gradient that is nearly 0.
                for got, want in ((ours, live), (our_targets, targets)):
                    assert_close(got[name].state_dict(), want[name].state_dict(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"share_parameters": True}, {"ensemble": 2}])
def test_an_actor_cannot_depend_on_another_agents_observation(settings):
    parts, learner = learner_on(Crowd, **settings)
    joint, layout = a_batch(parts).observations, parts.context.layout
    joint.features.requires_grad_()
    for index, group in enumerate(learner.agent_groups.groups):
        for row, name in enumerate(group.names):
            logits = learner.nets.actor(joint).logits[index][row]
            (slope,) = torch.autograd.grad(logits.sum(), joint.features)
            seen = slope.any(0).nonzero()[:, 0]
            assert seen.tolist() == layout.columns("features", [name]).tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"action_layer": 1},
        {"share_parameters": True},
        {"share_parameters": True, "critic": "invariant"},
        {"critic_network": torch.nn.Linear},
        {"critic_network": torch.nn.Linear, "share_parameters": True},
    ],
)
def test_swapping_in_an_agents_own_action_equals_a_full_pass(settings):
    parts, learner = learner_on(Crowd, **settings)
    batch, critic, own = a_batch(parts), first_critic(learner), torch.rand(3, 32, 2)
    quick = critic.with_own(
        critic.encode(batch.observations.features, batch.actions), batch.actions, own
    )
    for row, name in enumerate(learner.actors[0].names):
        actions = batch.actions.clone()
        actions[:, parts.context.layout.span("actions", name)] = own[row]
        assert_close(quick[row], critic(batch.observations.features, actions)[row])


def test_the_invariant_critic_ignores_the_order_of_teammates_but_not_what_they_do():
    parts, learner = learner_on(Crowd, share_parameters=True, critic="invariant", agent_id=False)
    batch, critic, layout = a_batch(parts), first_critic(learner), parts.context.layout

    def values(order, actions=batch.actions):
        features = batch.observations.features[:, layout.columns("features", order)]
        return critic(features, actions[:, layout.columns("actions", order)])

    assert_close(values(["a", "odd", "c", "b"]), values(layout.names)[[0, 2, 1]])
    changed = batch.actions.clone()
    changed[:, layout.span("actions", "c")] += 1
    assert not torch.allclose(values(layout.names, changed)[0], values(layout.names)[0])


@pytest.mark.parametrize(("scope", "sees"), [("own", "a"), ("team", "ac"), ("everyone", "abc")])
def test_a_critics_scope(scope, sees):
    teams = {"env.teams": {"us": ["a", "c"], "them": ["b", "odd"]}, "agent.critic_scope": scope}
    teams |= {"agent.atoms": None}
    parts = build(Crowd, teams, steps=5)
    critic, batch, layout = (
        first_critic(first_algorithm(parts)),
        a_batch(parts),
        parts.context.layout,
    )
    joint = batch.observations.features.requires_grad_(), batch.actions.requires_grad_()
    slopes = torch.autograd.grad(critic(*joint)[0].sum(), joint)
    for kind, slope in zip(("features", "actions"), slopes, strict=True):
        assert "".join(n for n in "abc" if slope[:, layout.span(kind, n)].any()) == sees


def test_masks_hold_in_the_target_and_in_the_actor_loss(monkeypatch):
    parts, learner = learner_on(probes.MaskInInfo)
    batch, encoded = a_batch(parts, 256), spy_on(monkeypatch, MlpCritic, "encode")
    losses = spy_on(monkeypatch, learner, "actor_loss")
    figures_for(learner, batch)
    played = {"next": encoded[1][2], "own": losses[0][2]}
    for actions, seen in (
        (played["next"], batch.next_observations),
        (played["own"].transpose(0, 1).flatten(1), batch.observations),
    ):
        assert not seen.masks.all() and actions[seen.masks].any() and not actions[~seen.masks].any()


def test_matd3_delays_its_actors_and_smooths_its_targets():
    parts, learner = learner_on(Crowd, "matd3", target_noise=5.0, target_noise_clip=0.2)
    moved, actor = [], learner.actors[0]
    for _ in range(4):
        before = actor.flat.clone()
        learner.step()
        moved.append(not torch.equal(before, actor.flat))
    assert moved == [False, True, False, True]
    policy = learner.nets.actor(a_batch(parts).next_observations).groups[0]
    shift = learner.target_actions(policy, torch.Generator()) - policy.logits.tanh()
    assert shift.abs().max().item() == pytest.approx(0.2)


def test_an_ensemble_member_learns_only_from_its_own_episodes():
    parts, learner = learner_on(Crowd, ensemble=3)
    batch, flat = a_batch(parts), learner.actors[0].flat
    before = flat.clone()
    batch.observations.member_draws[:] = 4  # member 1
    learner.update(learner.plan(), batch)
    assert (flat != before).any(1).view(3, 3).tolist() == [[False] * 3, [True] * 3, [False] * 3]


def test_hard_targets_are_copied_on_schedule():
    _, learner = learner_on(probes.Probe, "dqn", tau=1, target_every=3)
    copied, (actor,) = [], learner.actors
    for _ in range(6):
        learner.step()
        copied.append(torch.equal(targets_of(learner)[actor].flat, actor.flat))
    assert copied == [False, False, True] * 2


@pytest.mark.parametrize(
    ("schedule", "updates"),
    [
        ({"update_every": 20, "updates": 10}, 120),
        ({"update_every": None, "update_every_episodes": 2}, 32),
    ],
)
def test_updates_follow_their_schedule(schedule, updates):
    overrides = {f"agent.{key}": value for key, value in schedule.items()}
    result = quick_train(Crowd, 320, overrides | {"agent.warmup_steps": 80})
    assert result.summary["updates"] == updates  # 240 steps and 64 episodes follow the warm-up


def test_rewards_are_clipped_summed_over_the_team_and_scaled(monkeypatch):
    class Fixed(probes.Probe):
        def pay(self, agent, actions):
            return {"a": 5.0, "b": -0.25}[agent]

    _, learner = learner_on(Fixed, reward_clip=1, team_reward=True, reward_scale=10)
    updates = spy_on(monkeypatch, learner, "update")
    learner.step()
    assert (updates[0][1].returns == 7.5).all()


def test_losses_by_hand():
    t, (_, maddpg) = torch.tensor, learner_on(probes.Probe, discrete_penalty=0.15)
    outcomes = t([[1.0, 2, 0], [0.5, 0, 1], [1, 0.5, 0]])[:, None]  # returns, discounts, weights
    batch = Batch(None, None, None, outcomes, False, ("a",), spent=t(0.5))
    assert maddpg.td_target(batch, t([[4.0, 9, 1]])).tolist() == [[3, 2, 1]]
    with pytest.raises(ValueError, match="must have the shape"):
        maddpg.td_target(batch, torch.ones(3, 1))
    values, targets = t([[1.0, 5, 7]]), t([[1.5, 2, 0]])
    assert maddpg.critic_loss(batch, values, targets).item() == pytest.approx((0.25 + 4.5) / 3)
    for huber, large in ((False, 2.25), (True, 1.25)):
        dqn = learner_on(probes.Probe, "dqn", huber=huber)[1]
        assert dqn.critic_loss(batch, values, targets).item() == pytest.approx((0.125 + large) / 3)
    logits = t([[[1.0, 3, 0], [0, 0, 0], [9, 9, 9]]])
    assert maddpg.actor_loss(batch, values, None, logits).item() == pytest.approx((-0.5 - 2.5) / 3)
    boxes, two = learner_on(probes.BoxBounds)[1], torch.full((1, 3, 1), 2.0)
    loss = boxes.actor_loss(batch, 0 * values, None, two.expand(1, 3, boxes.heads["a"].width))
    assert loss.item() == pytest.approx((5e-4 + 0.01 / 64) * 4 * 1.5 / 3)
    varied = learner_on(probes.Probe, discrete_penalty=0, discrete_variety=0.9)[1]
    # The options' shares are 2/3, 1/3 and 0, since the third sample has no weight.
    loss = varied.actor_loss(batch, 0 * values, torch.eye(3)[None], logits)
    assert loss.item() == pytest.approx(0.9 * 5 / 9 * 1.5 / 3)


@pytest.mark.parametrize(
    ("double", "allowed", "value"), [(False, 3, 9), (False, 2, 5), (True, 3, 1)]
)
def test_double_dqn_chooses_with_one_network_and_values_with_the_other(double, allowed, value):
    parts, learner = learner_on(probes.MaskInInfo, "dqn", double_dqn=double)
    (actor,), batch = learner.actors, a_batch(parts)
    for network, values in (
        (actor, [8.0, 2, 0]),
        (targets_of(learner)[actor], [1.0, 5, 9]),
    ):
        network.flat.zero_()
        network.state()["body.layers.2.bias"][:] = torch.tensor(values)
    batch.next_observations.masks[:] = torch.arange(6) % 3 < allowed
    batch.returns[:], batch.discounts[:] = 0, 1
    assert (figures_for(learner, batch)["targets"] == value).all()


def test_inference_loss_by_hand():
    segments = [Segment("choice", 0, 2), Segment("box", 2, 3), Segment("bits", 3, 4)]
    outputs = torch.tensor([[[math.log(3), 0, 0, 0, 0, 0, math.log(2), 0]]])
    likelihood = math.log(0.25) + (-0.125 - math.log(2)) + math.log(0.5)
    entropy = -(0.75 * math.log(0.75) + 0.25 * math.log(0.25)) + math.log(2) + math.log(2)
    loss = inference_loss(
        outputs, torch.tensor([[[0.0, 1, 1, 1]]]), torch.ones(1, 1), segments, 0.1
    )
    assert loss.item() == pytest.approx(-likelihood - 0.1 * entropy)


def test_centred_rmsprop_by_hand():
    network = Network()
    network.w = torch.nn.Parameter(torch.ones(1, 1))
    network.pack(1, CPU)
    optimizer = Optimizer(network, Settings(optimizer="rmsprop"), "critic", 0.1)
    after = optimizer.step(optimizer.weights, torch.tensor([[2.0]]), torch.tensor(0.1))
    assert after.flat.item() == pytest.approx(1 - 0.1 * 2 / math.sqrt(0.2 - 0.1**2 + 0.01))


@torch.no_grad()
def test_batch_norm_equals_torchs_and_dropout_is_for_updates_only():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1, 4000, 4, generator=generator) * 3 + 1
    mlp, reference = Mlp((2, 4, 1), 1, generator, norm="batch"), torch.nn.BatchNorm1d(4)
    for training in (True, False):
        expected = mlp.layers[1](reference.train(training)(x[0]).relu()[None])
        assert_close(mlp.train(training).finish(x), expected, atol=1e-5, rtol=1e-3)
    dropping = Mlp((2, 4, 1), 1, generator, dropout=0.5)
    dropping.layers[1].weight.fill_(1)
    exact, noisy = (dropping.train(mode).finish(torch.ones_like(x)) for mode in (False, True))
    assert exact.std() < 1e-4 and noisy.std().item() == pytest.approx(2, abs=0.15)
    assert noisy.mean().item() == pytest.approx(exact.mean().item(), abs=0.2)


@pytest.mark.parametrize(
    ("sets", "inputs", "outputs"), [(1, 128, 64), (3, 70, 1), (3, 5, 64), (3, 64, 64), (2, 0, 4)]
)
def test_tuned_kernels_equal_plain_products(sets, inputs, outputs):
    shapes = (600, inputs), (sets, inputs, outputs), (sets, 1, outputs)
    x, weight, bias = leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    slope, expected = torch.randn(sets, 600, outputs), x @ weight + bias
    wanted = expected, torch.autograd.grad(expected, leaves, slope)
    for result in (linear(x.repeat(sets, 1, 1), weight, bias), linear_of_one_input(*leaves)):
        assert_close(
            (result, torch.autograd.grad(result, leaves, slope)), wanted, atol=1e-3, rtol=1e-4
        )


def test_schedules():
    assert [Schedule(1, 0.2, 100).value(Progress(step)) for step in (0, 50, 900)] == pytest.approx(
        [1, 0.6, 0.2]
    )
    decaying = Schedule(2, 0.3, decay=0.5, unit="episodes")
    assert [decaying.value(Progress(999, episode)) for episode in (0, 2, 9)] == [2, 0.5, 0.3]


@pytest.mark.parametrize(
    ("kind", "spread", "memory"),
    [("gaussian", 0.1, 0), ("ou", 0.1 * 0.2 / math.sqrt(1 - 0.85**2), 0.85)],
)
def test_noise_has_its_spread_and_its_memory(kind, spread, memory):
    noise = {
        "agent.noise": {"kind": kind, "start": 0.1, "end": 0.1},
        "agent.warmup_steps": 0,
        "env.num_envs": 200,
    }
    collector = build(Crowd, noise).collector
    joint_behaviour, seen = collector.joint_behaviour, collector.current
    draws = torch.stack([torch.tensor(joint_behaviour.act(seen, None)) for _ in range(40)])
    draws -= draws.mean((0, 1))
    assert draws[-1].std().item() == pytest.approx(spread, rel=0.1)
    assert torch.corrcoef(draws[-2:].flatten(1))[0, 1].item() == pytest.approx(memory, abs=0.1)
    joint_behaviour.start_episodes(np.arange(200))
    assert not any(noise.any() for carry in joint_behaviour.carries for noise in carry.values())


def test_observations_are_standardised_without_counting_absent_agents():
    class Shifted(Crowd):
        def observe(self, agent):
            return 3 * super().observe(agent) + 50

    learner = first_algorithm(build(Shifted, steps=200))
    learner.measure()
    for standardizer in (learner.actors[0].input, learner.nets.critic.view.standardizer):
        mean, scale = standardizer.mean, standardizer.scale
        assert (mean - 50).abs().max() < 0.5 and (3 * scale - 1).abs().max() < 0.12


@pytest.mark.parametrize("env", ["tennis", probes.Nested])
def test_one_seed_gives_one_set_of_weights(env):
    first, again, other = (weights(quick_train(env, seed=seed).run_dir) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("agent", ["matd3", "dqn", "masac", "facmac", "qmix"])
def test_an_update_is_a_pure_function_that_never_reads_a_value_back_to_the_host(agent):
    calls = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    parts, learner = learner_on(probes.MaskInInfo, agent, actor_norm="batch")
    step, noise = learner.engine.step, RandomGenerator(torch.Generator())
    given = Plan(learner.objective, BOTH, 0.5), step.state, step.rates, a_batch(parts)
    before = copy.deepcopy(step.state)
    with Spy():
        first = step.apply(*given, noise)
        again = step.apply(*given, RandomGenerator(None, noise.tensors))
    assert not calls & {"_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh"}
    assert_close(again, first, atol=0, rtol=0)
    assert_close(step.state, before, atol=0, rtol=0)
    assert "baddbmm" in calls and not first[0].targets[0].equal(before.targets[0])

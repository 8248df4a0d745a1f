"""The update's maths, against a plain implementation and against numbers worked out by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from maddpg.algorithms import losses
from maddpg.algorithms.optimizer import Optimizer
from maddpg.core.spaces.actions import Segment
from maddpg.networks.frames import Frames
from maddpg.networks.linear import linear, linear_of_one_input
from maddpg.networks.mlp import Mlp, Training
from maddpg.networks.weights import Weights
from maddpg.runs.config import AgentConfig, Schedule
from tests import probes
from tests.helpers import build, quick_train, weights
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
    overrides = {f"agent.{key}": value for key, value in settings.items()}
    parts = build(env, {"agent.normalize_observations": False} | overrides, agent, steps=20)
    learner = parts.learners[0]
    generator = torch.Generator().manual_seed(0)
    for target, source in learner.targets:  # away from the near-zero start, where errors hide
        source.flat += 0.1 * torch.randn(source.flat.shape, generator=generator)
        target.flat.copy_(source.flat)
    return parts, learner


def a_batch(parts, size=32):
    replay = parts.world.replay
    return replay.gather(replay.plan(replay.uniform(size, parts.world.rng), 1, 0.9))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"critic_norm": "layer"},
        {"batch_size": 600},  # large enough for the tuned kernels
        {"share_parameters": True},
        {"share_parameters": True, "batch_size": 600, "critic_norm": "layer"},
        {"critic_scope": "own", "actor_norm": "layer"},
        {"critic_scope": "own", "share_parameters": True},
        {"twin_critics": True, "target_actor": False, "weight_decay": 0.1},
        {"grad_clip_by": "value", "grad_clip": 0.01, "priority": {"enabled": True}},
    ],
    ids=str,
)
def test_losses_gradients_and_updates_equal_a_plain_maddpg(settings, monkeypatch):
    base = {"agent_id": False, "grad_clip": 0.5, "logit_penalty": 0.1, "tau": 0.3, "batch_size": 32}
    parts, learner = learner_on(Crowd, **base | settings)
    plain, config, batches, gradients = PlainMaddpg(learner), learner.config, [], {}
    update, step = learner.update, Optimizer.step
    monkeypatch.setattr(learner, "update", lambda b, move: (batches.append(b), update(b, move))[1])
    monkeypatch.setattr(
        Optimizer, "step", lambda o, g: (gradients.update({o.weights: g.clone()}), step(o, g))
    )

    def networks(stacks, norm, values=lambda weights: weights.flat):
        copies = [weights.copy() for weights in stacks]
        for copy, weights_ in zip(copies, stacks, strict=True):
            copy.flat.copy_(values(weights_))
        return unstack([copy.frozen for copy in copies], learner.groups, config, norm)

    for _ in range(3):
        learner.step(parts.collector.progress)
        expected = plain.update(batches[-1])
        assert {key: learner.metrics()[key] for key in expected} == pytest.approx(
            expected, rel=1e-3, abs=1e-5
        )
        target_of = {source: target for target, source in learner.targets}
        families = [
            (
                [a.weights for a in learner.actors],
                config.actor_norm,
                plain.actors,
                plain.target_actors,
            )
        ]
        for index, twin in enumerate(zip(*learner.critics, strict=True)):
            families.append(
                (
                    [c.weights for c in twin],
                    config.critic_norm,
                    plain.critics[index],
                    plain.target_critics[index],
                )
            )
        for stacks, norm, live, targets in families:
            ours = networks(stacks, norm), networks(stacks, norm, lambda w, t=target_of: t[w].flat)
            slopes = networks(stacks, norm, gradients.get)
            for name in live:
                assert_close(
                    list(slopes[name].parameters()),
                    plain.gradients[live[name]],
                    atol=2e-5,
                    rtol=1e-3,
                )
                assert_close(ours[0][name].state_dict(), live[name].state_dict(), atol=5e-5, rtol=0)
                assert_close(
                    ours[1][name].state_dict(), targets[name].state_dict(), atol=5e-5, rtol=0
                )


@pytest.mark.parametrize("settings", [{}, {"share_parameters": True}, {"ensemble": 2}])
def test_an_actor_cannot_depend_on_another_agents_observation(settings):
    parts, learner = learner_on(Crowd, **settings)
    frames, layout = a_batch(parts).before, parts.world.layout
    frames.features.requires_grad_()
    for actor, place in zip(learner.actors, learner.places, strict=True):
        for row, name in enumerate(actor.names):
            (slope,) = torch.autograd.grad(
                actor.logits(place.own(frames))[row].sum(), frames.features
            )
            assert (
                slope.any(0).nonzero()[:, 0].tolist() == layout.columns("features", [name]).tolist()
            )


@pytest.mark.parametrize(
    "settings",
    [
        {"action_layer": 1},
        {"share_parameters": True},
        {"share_parameters": True, "critic": "invariant"},
    ],
)
def test_swapping_in_an_agents_own_action_equals_a_full_pass(settings):
    parts, learner = learner_on(Crowd, **settings)
    batch, critic, training = a_batch(parts), learner.critics[0][0], learner.training
    params, change = critic.weights.frozen, torch.rand(3, 32, 2)
    quick = critic.value(
        params,
        critic.encode(params, batch.before.features, batch.actions, training),
        training,
        change,
    )
    for row, name in enumerate(learner.groups[0]):
        actions = batch.actions.clone()
        actions[:, parts.world.layout.span("actions", name)] += change[row]
        full = critic.value(
            params, critic.encode(params, batch.before.features, actions, training), training
        )
        assert_close(quick[row], full[row])


def test_the_invariant_critic_ignores_the_order_of_teammates_but_not_what_they_do():
    parts, learner = learner_on(Crowd, share_parameters=True, critic="invariant", agent_id=False)
    batch, critic, layout = a_batch(parts), learner.critics[0][0], parts.world.layout

    def values(order, actions=batch.actions):
        params, training = critic.weights.frozen, learner.training
        joint = (
            batch.before.features[:, layout.columns("features", order)],
            actions[:, layout.columns("actions", order)],
        )
        return critic.value(params, critic.encode(params, *joint, training), training)

    assert_close(values(["a", "odd", "c", "b"]), values(layout.names)[[0, 2, 1]])
    changed = batch.actions.clone()
    changed[:, layout.span("actions", "c")] += 1
    assert not torch.allclose(values(layout.names, changed)[0], values(layout.names)[0])


@pytest.mark.parametrize(("scope", "sees"), [("own", "a"), ("team", "ac"), ("everyone", "abc")])
def test_a_critics_scope(scope, sees):
    teams = {"env.teams": {"us": ["a", "c"], "them": ["b", "odd"]}, "agent.critic_scope": scope}
    parts = build(Crowd, teams, steps=5)
    critic, batch, layout = parts.learners[0].critics[0][0], a_batch(parts), parts.world.layout
    joint = batch.before.features.requires_grad_(), batch.actions.requires_grad_()
    encoded = critic.encode(critic.weights.frozen, *joint, None)
    slopes = torch.autograd.grad(critic.value(critic.weights.frozen, encoded, None)[0].sum(), joint)
    for kind, slope in zip(("features", "actions"), slopes, strict=True):
        assert "".join(n for n in "abc" if slope[:, layout.span(kind, n)].any()) == sees


def test_masks_hold_in_the_target_and_in_the_actor_loss(monkeypatch):
    parts, learner = learner_on(probes.MaskInInfo)
    batch, critic, played = a_batch(parts, 256), learner.critics[0][0], {}
    encode, value = critic.encode, critic.value
    monkeypatch.setattr(
        critic, "encode", lambda p, o, a, t: (played.setdefault("next", a), encode(p, o, a, t))[1]
    )
    monkeypatch.setattr(
        critic, "value", lambda p, e, t, c=None: (played.update(change=c), value(p, e, t, c))[1]
    )
    learner.update(batch, True)
    proposed = batch.actions + played["change"].transpose(0, 1).flatten(1)
    for actions, masks in ((played["next"], batch.after.masks), (proposed, batch.before.masks)):
        assert not masks.all() and actions[masks].any() and not actions[~masks].any()


def test_matd3_delays_its_actors_and_smooths_its_targets():
    parts, learner = learner_on(Crowd, "matd3", target_noise=5.0, target_noise_clip=0.2)
    moved = []
    for _ in range(4):
        before = learner.actors[0].weights.flat.clone()
        learner.step(parts.collector.progress)
        moved.append(not torch.equal(before, learner.actors[0].weights.flat))
    assert moved == [False, True, False, True]
    frames, smooth, exact = a_batch(parts).after, torch.zeros(32, 9), torch.zeros(32, 9)
    learner.act_next(frames, smooth)
    learner.config = replace(learner.config, target_noise=0)
    learner.act_next(frames, exact)
    assert (smooth - exact).abs().max().item() == pytest.approx(0.2)


def test_an_ensemble_member_learns_only_from_its_own_episodes():
    parts, learner = learner_on(Crowd, ensemble=3)
    batch, flat = a_batch(parts), learner.actors[0].weights.flat
    before = flat.clone()
    batch.before.tickets[:] = 4  # member 1
    learner.update(batch, True)
    assert (flat != before).any(1).view(3, 3).tolist() == [[False] * 3, [True] * 3, [False] * 3]


def test_hard_targets_are_copied_on_schedule():
    parts, learner = learner_on(probes.Probe, "dqn", tau=1, target_every=3)
    copied = []
    for _ in range(6):
        learner.step(parts.collector.progress)
        copied.append(torch.equal(learner.target_actors[0].flat, learner.actors[0].weights.flat))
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

    parts, learner = learner_on(Fixed, reward_clip=1, team_reward=True, reward_scale=10)
    batches = []
    monkeypatch.setattr(learner, "update", lambda batch, move: batches.append(batch))
    learner.step(parts.collector.progress)
    assert (batches[0].returns == 7.5).all()


def test_losses_by_hand():
    t = torch.tensor
    assert losses.td_target(t([[1.0, 2]]), t([[0.5, 0]]), t([[4.0, 9]])).tolist() == [[3, 2]]
    with pytest.raises(ValueError, match="one shape"):
        losses.td_target(torch.ones(4), torch.ones(4), torch.ones(4, 1))
    values, targets, weights_ = t([[1.0, 5, 7]]), t([[1.5, 2, 0]]), t([[1.0, 0.5, 0]])
    assert losses.critic_loss(values, targets, weights_).item() == pytest.approx((0.25 + 4.5) / 3)
    assert losses.dqn_loss(values, targets, weights_).item() == pytest.approx((0.125 + 1.25) / 3)
    logits = t([[[1.0, 3], [0, 0], [9, 9]]])
    assert losses.actor_loss(values, logits, weights_, t([0.05, 0.05])).item() == pytest.approx(
        (-0.5 - 2.5) / 3
    )


def test_double_dqn_chooses_with_one_network_and_values_with_the_other():
    target, live = torch.tensor([[[1.0, 5, 9]]]), torch.tensor([[[8.0, 2, 0]]])
    assert losses.best_next_value(target, target, None).item() == 9
    assert losses.best_next_value(target, target, torch.tensor([[[True, True, False]]])).item() == 5
    assert losses.best_next_value(target, live, None).item() == 1


def test_inference_loss_by_hand():
    segments = [Segment("choice", 0, 2), Segment("box", 2, 3), Segment("bits", 3, 4)]
    outputs = torch.tensor([[[math.log(3), 0, 0, 0, 0, 0, math.log(2), 0]]])
    likelihood = math.log(0.25) + (-0.125 - math.log(2)) + math.log(0.5)
    entropy = -(0.75 * math.log(0.75) + 0.25 * math.log(0.25)) + math.log(2) + math.log(2)
    loss = losses.inference_loss(
        outputs, torch.tensor([[[0.0, 1, 1, 1]]]), torch.ones(1, 1), segments, 0.1
    )
    assert loss.item() == pytest.approx(-likelihood - 0.1 * entropy)


def test_centred_rmsprop_by_hand():
    stack = Weights({"w": torch.ones(1, 1)}, CPU)
    Optimizer(stack, AgentConfig(optimizer="rmsprop"), lr=0.1).step(torch.tensor([[2.0]]))
    assert stack.flat.item() == pytest.approx(1 - 0.1 * 2 / math.sqrt(0.2 - 0.1**2 + 0.01))


def test_batch_norm_equals_torchs_and_dropout_is_for_updates_only():
    generator = torch.Generator().manual_seed(0)
    mlp, x = Mlp((2, 4, 1), "batch"), torch.randn(1, 4000, 4, generator=generator) * 3 + 1
    params, reference = mlp.initial(1, generator), torch.nn.BatchNorm1d(4)
    running = {"norm.mean": torch.zeros(1, 1, 4), "norm.variance": torch.ones(1, 1, 4)}
    for training in (Training(generator), None):
        expected = mlp.layer(params, 1, reference.train(bool(training))(x[0]).relu()[None])
        assert_close(
            mlp.after(params, x, training, running=running), expected, atol=1e-5, rtol=1e-3
        )
    dropping, params["1.weight"] = Mlp((2, 4, 1), dropout=0.5), torch.ones(1, 4, 1)
    exact, noisy = (
        dropping.after(params, torch.ones_like(x), t) for t in (None, Training(generator))
    )
    assert exact.std() < 1e-4 and noisy.std().item() == pytest.approx(2, abs=0.1)
    assert noisy.mean().item() == pytest.approx(exact.mean().item(), abs=0.1)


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
    assert [Schedule(1, 0.2, 100).value(step, 0) for step in (0, 50, 900)] == pytest.approx(
        [1, 0.6, 0.2]
    )
    decaying = Schedule(2, 0.3, decay=0.5, unit="episodes")
    assert [decaying.value(999, episode) for episode in (0, 2, 9)] == [2, 0.5, 0.3]


@pytest.mark.parametrize(
    ("kind", "spread", "memory"),
    [("gaussian", 0.1, 0), ("ou", 0.1 * 0.2 / math.sqrt(1 - 0.85**2), 0.85)],
)
def test_noise_has_its_spread_and_its_memory(kind, spread, memory):
    noise = {
        "agent.noise": {"kind": kind, "start": 0.1},
        "agent.warmup_steps": 0,
        "env.num_envs": 200,
    }
    learner = build(Crowd, noise).learners[0]
    explorer, own = learner.explorers[0], Frames(torch.zeros(3, 200, 22))
    draws = torch.stack([explorer.act(own, 0, 0, learner.generator) for _ in range(40)])
    assert draws[-1].std().item() == pytest.approx(spread, rel=0.1)
    assert torch.corrcoef(draws[-2:].flatten(1))[0, 1].item() == pytest.approx(memory, abs=0.1)
    explorer.start_episodes(np.arange(200))
    assert not explorer.drift.any()


def test_observations_are_standardised_without_counting_absent_agents():
    class Shifted(Crowd):
        def observe(self, agent):
            return 3 * super().observe(agent) + 50

    parts = build(Shifted, steps=200)
    learner = parts.learners[0]
    learner.standardize()
    for mean, scale in (
        learner.actors[0].statistics.values(),
        (learner.view.mean, learner.view.scale),
    ):
        assert (mean - 50).abs().max() < 0.5 and (3 * scale - 1).abs().max() < 0.12


@pytest.mark.parametrize("env", ["tennis", probes.Nested])
def test_one_seed_gives_one_set_of_weights(env):
    first, again, other = (weights(quick_train(env, seed=seed).run_dir) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("agent", ["matd3", "dqn"])
def test_the_update_never_reads_a_value_back_to_the_host(agent):
    from torch.utils._python_dispatch import TorchDispatchMode

    calls = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    parts, learner = learner_on(probes.MaskInInfo, agent)
    draw = parts.world.replay.plan(parts.world.replay.uniform(8, parts.world.rng), 3, 0.9)
    with Spy():
        learner._update(draw, True)
    assert "_fused_adam_" in calls
    assert not calls & {"_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh"}

"""The model's arithmetic, against a linear system whose weights are set by hand."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from maddpg.algorithms.masvg import LEAST_SLOPE, TRUST_RADIUS, local_value
from maddpg.benchmark.games import Game
from maddpg.model_based import windows
from maddpg.model_based.dynamics import RARELY
from maddpg.model_based.regressor import MEMBERS, WIDTH
from maddpg.networks.observations import Observations
from tests.helpers import build, first_algorithm
from tests.model_based.tasks import UNIT, Leaves, Track, Unequal, box, rows

GAMMA, STEPS = 0.9, 4


class Linear(Game):
    length, truncates, sees, acts = 8, True, box(2), UNIT

    def __init__(self, shared=False):
        self.shared = shared

    def start(self):
        self.level, self.weather = self.rng.normal(3, 1, (2, 2))

    def advance(self, actions):
        pushes = np.ravel(actions)
        rewards, self.wear = pay(self.level, pushes, self.shared), wear(self.level, pushes)
        self.level = 0.8 * self.level + 0.3 * pushes + self.rng.normal(0.2 * self.weather, 0.1)
        self.weather = self.rng.normal(3, 1, 2)
        return rewards

    def views(self):
        return rows(self.level, self.weather)

    def infos(self):
        return [{"cost": {"wear": own}} for own in self.wear]


def pay(level, pushes, shared):
    own = 2 * level - pushes
    return own + (own[[1, 0]] if shared else 0.5 * pushes[[1, 0]])


def wear(level, pushes):
    return level + 0.25 * pushes


def collected(task, keys=None, steps=20):
    keys = {"env.num_envs": 2, "agent.hidden": [8]} | (keys or {})
    return first_algorithm(build(task, keys, "masvg", steps))


def read_all(learner):
    replay = learner.replay
    return windows.read_steps(replay, replay.uniform(200, np.random.default_rng(0)), learner.rule)


@torch.no_grad()
def exact_learner(keys, shared=False):
    """Its model is `Linear`, but for constants. Its actors and critics depend on what they see."""
    learner = collected(lambda: Linear(shared), {"agent.gamma": GAMMA} | keys)
    learner.measure()
    for optimizer in learner.optimizers.values():
        optimizer.network.flat.uniform_(-0.4, 0.4, generator=learner.context.generator)
    world = learner.imagination.world
    world.range.all[:] = torch.tensor([-99, 99, -99, 99]).view(4, 1, 1, 1)
    model = world.model
    model.measure(read_all(learner))
    model.flat.zero_()
    model.controlled[..., 0] = 1
    level, push, outcome = 0, 2, model.outcome  # the places of those inputs
    for agent in range(2):
        own, std = slice(agent * MEMBERS, (agent + 1) * MEMBERS), model.std[agent, 0, 0]
        change, reward = std * model.change_std[agent, 0, 0], model.reward_std[agent, 0]
        model.transition.linear[own, [level, push], 0] = torch.tensor([-0.2 * std, 0.3]) / change
        size = reward / 2**0.5 if shared else reward
        outcome.linear[own, [level, push], 0] = torch.tensor([2 * std, -1]) / size
        if learner.context.limits:
            size = model.cost_std[0, 0] / 2**0.5
            outcome.linear[own, [level, push], 2] = torch.tensor([std, 0.25]) / size
        if not shared:  # one hidden unit passes on the other's action
            outcome.first[own, push, 2 * WIDTH] = outcome.heard[own, 0, 0] = 1
            outcome.first_bias[own, 0, [0, WIDTH]] = torch.tensor([2.0, 1.0])
            outcome.last[own, 0, 0] = 0.5 / reward
    return learner


def unrolled(learner, actors=None):
    """Two whole windows, and two that the episode's end cuts short."""
    world = learner.imagination.world
    stretches = windows.following(learner.replay, np.array([0, 12, 5, 15]), STEPS)
    assert stretches.real.sum(0).tolist() == [4, 2, 4, 1]
    run = world.unroll(stretches)
    nudges = torch.zeros_like(run.by_time(run.real.actions), requires_grad=True)
    run.play(actors(run) if actors else learner.nets.actor, nudges, world.range)
    return run, nudges, stretches


def true_gradients(learner, steps, critic, scale, outcome):
    """(agents, steps, agents): of each one's discounted `outcome`, by each action of a window."""
    survival = GAMMA * torch.tensor(-RARELY).sigmoid()
    nudges = torch.zeros(len(steps.features), 2, requires_grad=True)
    level, totals = steps.features[0, ::2], 0

    def act(level, real):
        seen = Observations(torch.stack([level, real[1::2]], 1).view(1, 4))
        return seen, learner.nets.actor(seen).logits[0].tanh().flatten()

    for time, (now, played, after) in enumerate(zip(*steps[:3], strict=True)):
        pushes = act(level, now)[1] + nudges[time]
        totals = totals + survival**time * outcome(level, pushes)
        level = after[::2] + 0.8 * (level - now[::2]) + 0.3 * (pushes - played)
    seen, pushes = act(level, after)
    values = critic(seen, pushes[None]).twins[0].flatten() * torch.tensor(scale)
    totals = totals + survival ** len(nudges) * values
    return torch.stack([torch.autograd.grad(x, nudges, retain_graph=True)[0] for x in totals])


def test_the_played_actions_give_back_the_real_episode():
    learner = collected(Linear, {"env.limits.wear": 9})  # even with a model that knows nothing
    model = learner.imagination.world.model
    model.measure(read_all(learner))
    model.controlled[..., 0] = 1

    def as_played(run):
        each = iter(run.by_time(run.real.actions).double().atanh())
        return lambda _: SimpleNamespace(logits=[next(each).float()])

    learner.imagination.world.range.measure(model.read(read_all(learner)))
    run, _, stretches = unrolled(learner, as_played)
    real = windows.read_steps(learner.replay, stretches.rows, learner.rule)
    close = {"atol": 1e-4, "rtol": 0}
    torch.testing.assert_close(run.features.flatten(0, 1), real.features, **close)
    torch.testing.assert_close(run.last_features(), real.next_features[-4:], **close)
    torch.testing.assert_close(run.outcomes().costs.flatten(), real.costs[:, 0], **close)


@pytest.mark.parametrize("case", ["own", "team", "shared", "cost", "fixed scale"])
def test_action_gradients_are_those_of_the_true_system(case):
    keys = {
        "team": {"agent.team_reward": True},
        "cost": {"env.limits.wear": 9},
        "fixed scale": {"agent.reward_scale": 0.25},
    }
    learner = exact_learner(keys.get(case, {}), shared=case == "shared")
    units = np.full(2, 4.0) if case == "fixed scale" else learner.scale.unit()
    if limits := learner.active_add_ons.get("limits"):
        limits.steer = lambda *_: np.array([1.5])
    found = 0
    for sign in (1, -1):  # what the other's return adds must cancel
        run, nudges, stretches = unrolled(learner)
        rng = SimpleNamespace(choice=lambda *_, sign=sign: np.repeat([[1], [sign]], 4, 1))
        found += learner.imagination._gradients(run, nudges, rng)[..., 0] / 2

    def rewards(level, pushes):
        own = pay(level, pushes, case == "shared")
        return own.sum() if case == "team" else own

    for window, (path, real) in enumerate(zip(*(x.T for x in stretches), strict=True)):
        steps = windows.read_steps(learner.replay, path[real], learner.rule)
        each = true_gradients(learner, steps, learner.nets.critic, units, rewards)
        expected = each.mean(0) if case in ("team", "shared") else each.diagonal(0, 0, 2)
        if limits:
            critic = learner.nets.cost_0, learner.scales[0].unit()
            costs = true_gradients(learner, steps, *critic, lambda *x: wear(*x).sum())
            expected = expected - 1.5 * costs.mean(0)
        own = found[..., window].numpy() * units
        np.testing.assert_allclose(own[real], expected, rtol=1e-3, atol=1e-4)
        assert not own[~real].any()


def test_local_value_by_hand():
    actions, imagined = (
        torch.tensor([0.5, 0.98, 0.98, 0.995]),
        torch.tensor([0.4, 0.98, 0.98, 0.995]),
    )
    gradients, sizes = torch.tensor([3.0, 1, -1, 0]), torch.full((4,), 2.0)
    logits = actions.atanh().requires_grad_()
    local_value(*(x[None, None] for x in (logits, imagined, gradients, sizes))).sum().backward()
    expected = [
        (3 - 2 * 0.1 / TRUST_RADIUS) * 0.75,  # held back toward the imagined action
        1 - 0.98**2,  # outward, by tanh's own slope
        -LEAST_SLOPE,  # inward
        -0.1 * 2 * 2 * (np.arctanh(0.995) - 2.5),  # too far out
    ]
    assert logits.grad.tolist() == pytest.approx(expected, abs=1e-3)


def test_unequal_agents_are_padded_and_joined_again():
    keys = {"env.teams.x": ["a"], "env.teams.y": ["b"], "teams.x.agent": "random"}
    model = collected(Unequal, keys, 0).imagination.world.model  # the learner comes first
    features, actions = torch.arange(1.0, 9)[None], torch.arange(1.0, 4)[None]
    assert model.by_agent(features, model.features).tolist() == [
        [[4, 5, 6, 7, 8]],
        [[1, 2, 3, 0, 0]],
    ]
    assert model.by_agent(actions, model.actions).tolist() == [[[2, 3]], [[1, 0]]]
    for joint, columns in ((features, model.features), (actions, model.actions)):
        assert model.joint(model.by_agent(joint, columns), columns).equal(joint)


@pytest.mark.parametrize(("task", "parts"), [(Track, [12]), (Leaves, [5, 12])])
def test_windows_stop_at_ends_and_leavers_in_a_ring_that_has_wrapped(task, parts):
    class Stamped(task):
        def views(self):
            return rows(*np.full((3, 2), self.time))

    played, rng = 43, np.random.default_rng(0)
    learner = collected(Stamped, {"agent.buffer_size": 50, "agent.warmup_steps": 40}, played)
    replay = learner.replay
    starts = np.unique(replay.uniform(500, rng))
    assert replay.written[0] > replay.capacity == 50

    def times(chosen):
        return windows.read_steps(replay, chosen, learner.rule).features[:, -1].long().numpy()

    found = windows.following(replay, starts, 20)
    is_last_episode = (replay.written[0] - 1 - starts) % 50 < 2 * (played % 12 + 1)
    for path, real, is_last in zip(found.rows.T, found.real.T, is_last_episode, strict=True):
        first = times(path)[0]
        stop = min(end for end in [*parts, *[played % 12] * int(is_last)] if end > first)
        assert times(path[real]).tolist() == [*range(first, stop)]
        assert (path[~real] == path[real][-1]).all()
    around = windows.around(replay, starts, 6, rng)
    assert (around.rows == starts).any(0).all() and (around.rows[0] != starts).any()
    assert (np.diff(times(around.rows).reshape(around.rows.shape), axis=0) == around.real[1:]).all()

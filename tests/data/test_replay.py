"""The replay against a list of everything that was played."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from maddpg.core.spaces.layout import Agent, Layout
from maddpg.data.priorities import Priorities, PrioritySettings
from maddpg.data.rare_rewards import oversample
from maddpg.data.replay import Replay, bytes_needed, table_spec
from maddpg.data.returns import ReturnRule
from maddpg.data.trajectory import Transition
from maddpg.envs import Observation, Step
from tests import probes
from tests.helpers import build, first_algorithm

LAYOUT = Layout([Agent(name, probes.UNIT, probes.UNIT) for name in "ab"])


def sample(replay, rows, n_step):
    rule, rng = ReturnRule(n_step, 0.9, np.arange(2)), np.random.default_rng(0)
    return replay.gather(rows, replay.links.look_ahead(rows, rule, rng))


def play_at_random(seed, copies, capacity, steps):
    """Each observation is a serial number. Returns the replay and the step taken from each."""
    rng, taken, serial = np.random.default_rng(seed), {}, iter(range(1, 10**6))

    def observe(alive):
        numbers = np.array([next(serial) for _ in alive], np.float32)
        return Observation(np.stack([numbers, -numbers], 1), alive)

    current = observe(np.ones((copies, 2), bool))
    replay = Replay(
        LAYOUT, table_spec(LAYOUT, current, 1, False), capacity, copies, 1, torch.device("cpu")
    )
    replay.priorities.append(Priorities(capacity, PrioritySettings()))
    for time in range(steps):
        if (idle := ~current.acting.any(1)).any():
            first = observe(np.ones((idle.sum(), 2), bool))
            current.features[idle], current.acting[idle] = first.features, True
        leaving = current.acting & (rng.random((copies, 2)) < 0.15)
        cut = leaving & (rng.random((copies, 2)) < 0.5)
        rewards, actions = rng.normal(size=(2, copies, 2)).astype(np.float32)
        step = Step(observe(current.acting & ~leaving), rewards, leaving & ~cut, cut)
        for copy in range(copies):
            taken[current.features[copy, 0]] = {
                "next": step.observation.features[copy, 0],
                "acted": current.acting[copy].copy(),
                "present": step.observation.acting[copy] | cut[copy],
                "someone_left": leaving[copy].any(),
                "rewards": rewards[copy],
                "actions": actions[copy],
            }
        replay.add([Transition(current, np.where(idle, 0, time), None, actions, step)])
        current = step.observation
    return replay, taken


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 1000),
    copies=st.integers(1, 4),
    capacity=st.integers(16, 70),
    steps=st.integers(1, 60),
    n_step=st.integers(1, 6),
)
def test_n_step_returns_stop_at_episode_ends_and_survive_the_wrap(
    seed, copies, capacity, steps, n_step
):
    replay, taken = play_at_random(seed, copies, capacity, steps)
    rng = np.random.default_rng(0)
    rows = np.unique(replay.uniform(2000, rng))
    batch = sample(replay, rows, n_step)
    starts = batch.observations.features[:, 0].tolist()
    assert sorted(starts) == sorted(n for n in taken if n > replay.written[0] - capacity)
    assert set(replay.priorities[0].sample(2000, 1, rng)[0]) == set(rows)
    for row, number in enumerate(starts):
        first, total = taken[number], np.zeros(2)
        for k in range(n_step):
            last = taken[number]
            total, number = total + 0.9**k * last["rewards"], last["next"]
            if last["someone_left"] or number not in taken:
                break
        assert batch.next_observations.features[row].tolist() == [number, -number]
        np.testing.assert_allclose(batch.returns[row], total, atol=1e-5)
        np.testing.assert_allclose(batch.discounts[row], 0.9 ** (k + 1) * last["present"], 1e-6)
        np.testing.assert_array_equal(batch.actions[row], first["actions"])
        np.testing.assert_array_equal(batch.weights[row], first["acted"])


def test_uniform_draws_are_uniform():
    replay, _ = play_at_random(0, 2, 40, 50)
    counts = np.unique(replay.uniform(200_000, np.random.default_rng(0)), return_counts=True)[1]
    assert counts.max() / counts.min() < 1.1


def test_rare_rewards_are_drawn_often_and_weighed_back():
    """One episode of 400 steps, of which the 3rd, 100th and 102nd pay. That marks 3 + 4 + 4."""
    start, rng = (
        Observation(np.zeros((1, 2), "f4"), np.ones((1, 2), bool)),
        np.random.default_rng(0),
    )
    replay = Replay(LAYOUT, table_spec(LAYOUT, start, 1, False), 500, 1, 1, torch.device("cpu"))
    for time in range(400):
        rewards = np.array([{2: [1, 1], 99: [0, -1], 101: [2, 0]}.get(time, [0, 0])], "f4")
        step = Step(start, rewards, *np.zeros((2, 1, 2), bool))
        replay.add([Transition(start, np.array([time]), None, np.zeros((1, 2), "f4"), step)])
    rows, weights = oversample(replay, replay.uniform(400_000, rng), 0.25, 401, rng)
    for row, marks in {0: 1, 2: 1, 3: 0, 95: 0, 96: 1, 98: 2, 99: 2, 101: 1, 102: 0}.items():
        chance = 0.75 / 400 + 0.25 * marks / 11
        assert (rows == row).mean() == pytest.approx(chance, rel=0.1)
        np.testing.assert_allclose(weights[rows == row], 1 / 400 / chance, 1e-6)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 1000), steps=st.integers(40, 150), latest=st.integers(100, 300))
def test_oversampling_leaves_every_step_its_share_of_the_loss(seed, steps, latest):
    (replay, _), rng = play_at_random(seed, 3, 200, steps), np.random.default_rng(seed)
    uniform = replay.uniform(200_000, rng, latest)
    assert oversample(replay, uniform, 0.25, latest, rng) == (uniform, None)  # every step pays
    kept = rng.choice(uniform, 2)
    replay.links.rewards[np.setdiff1d(np.arange(200), kept)] = 0
    rows, weights = oversample(replay, uniform, 0.25, latest, rng)
    assert set(rows) == set(uniform) and np.isin(rows, kept).mean() > 0.06
    shares = np.bincount(rows, weights)[np.unique(rows)] / len(rows)
    np.testing.assert_allclose(shares, 1 / len(shares), rtol=0.2)


def test_priorities_draw_in_proportion_and_weigh_in_inverse():
    priorities, rows = (
        Priorities(500, PrioritySettings(alpha=0.5, beta=0.5, floor=1)),
        np.array([3, 64, 65, 499]),
    )
    priorities.learn(rows, np.array([0, -3, 8, 15]))  # priorities 1, 2, 3, 4
    drawn, weights = priorities.sample(40_000, 0, np.random.default_rng(0))
    np.testing.assert_allclose(
        [(drawn == row).mean() for row in rows], [0.1, 0.2, 0.3, 0.4], atol=0.01
    )
    np.testing.assert_allclose(
        [weights[drawn == row][0] for row in rows], np.arange(1, 5) ** -0.5, 1e-6
    )
    assert priorities.highest == 4


def test_an_update_gives_its_samples_their_errors_as_priorities():
    class Fixed(probes.Probe):
        def pay(self, agent, actions):
            return {"a": 3.0, "b": -5.0}[agent]

    parts = build(
        Fixed, {"agent.priority": {"enabled": True, "alpha": 0.5}, "agent.reward_scale": 1}, steps=1
    )
    first_algorithm(parts).step()  # Q starts near 0, so the mean error is 4
    np.testing.assert_allclose(first_algorithm(parts).source.priorities.blocks[0, :8], 2, atol=0.02)


def test_stacked_frames_are_stored_once_and_come_back_as_they_were_played():
    class Film(probes.Pixels):
        length = 99

    overrides = {
        "env.frame_stack": 3,
        "env.max_steps": 5,
        "env.num_envs": 2,
        "agent.buffer_size": 1000,
    }
    parts, played = build(Film, overrides), {}
    for _ in range(12):
        before = parts.collector.current.pixels.copy(), parts.context.replay.latest.copy()
        fresh = not parts.collector.current.acting.any()
        parts.step()
        if not fresh:
            played |= {
                row: (before[0][i], parts.collector.current.pixels[i].copy())
                for i, row in enumerate(before[1])
            }
    replay = parts.context.replay
    assert replay.tables["pixels"].shape[1] == 2 * 12 * 12 * 3
    assert replay.tables["pixels"].dtype == torch.uint8
    batch = sample(replay, np.array(list(played)), 1)
    np.testing.assert_array_equal(batch.observations.pixels, [pair[0] for pair in played.values()])
    np.testing.assert_array_equal(
        batch.next_observations.pixels, [pair[1] for pair in played.values()]
    )


def test_a_million_atari_frames_fit_in_8_gb():
    layout = Layout([Agent("a", spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(18))])
    example = Observation(np.zeros((1, 0)), np.ones((1, 1), bool), masks=np.ones((1, 18), bool))
    assert bytes_needed(layout, table_spec(layout, example, 4, False), 10**6) == pytest.approx(
        7.16e9, rel=0.01
    )


def test_a_move_that_awaits_its_reply_keeps_its_priority():
    keys = {"agent.priority.enabled": True, "agent.batch_size": 256, "agent.n_step": 1}
    parts = build("classic/tictactoe", keys | {"env.num_envs": 8}, "dqn", steps=3)
    learner, links = first_algorithm(parts), parts.context.replay.links
    learner.step()
    answered, replies, waiting = learner.source.priorities.blocks.ravel()[:24].reshape(3, 8)
    assert (links.status[16:24, 0] == 1).all() and (waiting == 1).all() and (answered < 1).all()
    np.testing.assert_allclose(replies, 1e-3**0.6)  # the other player's, with nothing to learn from

"""The replay against a list of everything that was played."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from maddpg.core.spaces.layout import Agent, Layout
from maddpg.data.priorities import Priorities
from maddpg.data.replay import Replay, bytes_needed, table_spec
from maddpg.envs import Observation, Step
from tests import probes
from tests.helpers import build

LAYOUT = Layout([Agent(name, probes.UNIT, probes.UNIT) for name in "ab"])


def play_at_random(seed, copies, capacity, steps):
    """Each observation is a serial number. Returns the replay and the step taken from each."""
    rng, taken, serial = np.random.default_rng(seed), {}, iter(range(1, 10**6))

    def observe(alive):
        numbers = np.array([next(serial) for _ in alive], np.float32)
        return Observation(np.stack([numbers, -numbers], 1), alive)

    current = observe(np.ones((copies, 2), bool))
    replay = Replay(LAYOUT, table_spec(LAYOUT, current, 1, False), capacity, 1, torch.device("cpu"))
    replay.priorities.append(Priorities(capacity, 0.6, 1e-3))
    rows = replay.add(current, None)
    for _ in range(steps):
        if (idle := ~current.alive.any(1)).any():
            first = observe(np.ones((idle.sum(), 2), bool))
            current.features[idle], current.alive[idle] = first.features, True
            rows[idle] = replay.add(first, None)
        leaving = current.alive & (rng.random((copies, 2)) < 0.15)
        cut = leaving & (rng.random((copies, 2)) < 0.5)
        rewards, actions = rng.normal(size=(2, copies, 2)).astype(np.float32)
        step = Step(observe(current.alive & ~leaving), rewards, leaving & ~cut, cut)
        for copy in range(copies):
            taken[current.features[copy, 0]] = {
                "next": step.observation.features[copy, 0],
                "acted": current.alive[copy].copy(),
                "present": step.observation.alive[copy] | cut[copy],
                "someone_left": leaving[copy].any(),
                "rewards": rewards[copy],
                "actions": actions[copy],
            }
        rows, current = replay.extend(rows, actions, step, None), step.observation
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
    batch = replay.gather(replay.plan(rows, n_step, 0.9))
    starts = batch.before.features[:, 0].tolist()
    assert sorted(starts) == sorted(n for n in taken if n > replay.written[0] - capacity)
    assert set(replay.priorities[0].draw(2000, 1, rng)[0]) == set(rows)
    for sample, number in enumerate(starts):
        first, total = taken[number], np.zeros(2)
        for k in range(n_step):
            last = taken[number]
            total, number = total + 0.9**k * last["rewards"], last["next"]
            if last["someone_left"] or number not in taken:
                break
        assert batch.after.features[sample].tolist() == [number, -number]
        np.testing.assert_allclose(batch.returns[sample], total, atol=1e-5)
        np.testing.assert_allclose(batch.discounts[sample], 0.9 ** (k + 1) * last["present"], 1e-6)
        np.testing.assert_array_equal(batch.actions[sample], first["actions"])
        np.testing.assert_array_equal(batch.weights[sample], first["acted"])


def test_uniform_draws_are_uniform():
    replay, _ = play_at_random(0, 2, 40, 50)
    counts = np.unique(replay.uniform(200_000, np.random.default_rng(0)), return_counts=True)[1]
    assert counts.max() / counts.min() < 1.1


def test_priorities_draw_in_proportion_and_weigh_in_inverse():
    priorities, rows = Priorities(500, alpha=0.5, floor=1), np.array([3, 64, 65, 499])
    priorities.learn(rows, np.array([0, -3, 8, 15]))  # priorities 1, 2, 3, 4
    drawn, weights = priorities.draw(40_000, 0.5, np.random.default_rng(0))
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

    parts = build(Fixed, {"agent.priority": {"enabled": True, "alpha": 0.5}}, steps=1)
    parts.learners[0].step(parts.collector.progress)  # Q starts near 0, so the mean error is 4
    np.testing.assert_allclose(parts.learners[0].priorities.blocks[0, :8], 2, atol=0.02)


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
        before = parts.collector.current.pixels.copy(), parts.collector.rows.copy()
        fresh = not parts.collector.current.alive.any()
        parts.collector.step()
        if not fresh:
            played |= {
                row: (before[0][i], parts.collector.current.pixels[i].copy())
                for i, row in enumerate(before[1])
            }
    replay = parts.world.replay
    assert replay.tables["pixels"].shape[1] == 2 * 12 * 12 * 3
    assert replay.tables["pixels"].dtype == torch.uint8
    batch = replay.gather(replay.plan(np.array(list(played)), 1, 1.0))
    np.testing.assert_array_equal(batch.before.pixels, [pair[0] for pair in played.values()])
    np.testing.assert_array_equal(batch.after.pixels, [pair[1] for pair in played.values()])


def test_a_million_atari_frames_fit_in_8_gb():
    layout = Layout([Agent("a", spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(18))])
    example = Observation(np.zeros((1, 0)), np.ones((1, 1), bool), masks=np.ones((1, 18), bool))
    assert bytes_needed(table_spec(layout, example, 4, False), 10**6) == pytest.approx(
        7.16e9, rel=0.01
    )

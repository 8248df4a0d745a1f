import numpy as np
import pytest
from pettingzoo.test import parallel_api_test, parallel_seed_test

import maddpg
from maddpg.envs.tasks.tennis import Tennis
from maddpg.envs.tasks.tennis_court import Body, Court
from maddpg.evaluation.rollout import play

IDLE = {"player_0": np.zeros(2), "player_1": np.zeros(2)}


@pytest.mark.parametrize("name", ["tennis", "tennis_versus"])
def test_pettingzoos_api_and_seed_tests(name):
    parallel_api_test(maddpg.envs.make(name), num_cycles=200)
    parallel_seed_test(lambda: maddpg.envs.make(name))


def test_random_play_matches_the_specification():
    env = Tennis(100)
    played = play(env, dict.fromkeys(env.agents), np.arange(3000))
    scores = played.returns.max(1)
    assert scores.mean() == pytest.approx(0.019, abs=0.003)
    assert scores.std() == pytest.approx(0.039, abs=0.004)
    assert np.median(played.lengths[scores == 0]) == 15
    assert np.median(played.lengths[(scores > 0.05) & (scores < 0.15)]) == pytest.approx(32, abs=1)


@pytest.mark.parametrize("ball_velocity", [True, False])
def test_observations_are_three_mirrored_frames_oldest_first(ball_velocity):
    env = maddpg.envs.make("tennis", ball_velocity=ball_velocity)
    first, _ = env.reset(seed=3)
    second = env.step(IDLE | {"player_1": np.array([0.1, 0])})[0]
    left, right, ball = env.state().reshape(3, 4)
    assert not first["player_0"][:16].any()
    np.testing.assert_array_equal(second["player_0"][:16], first["player_0"][8:])
    assert right[2] == pytest.approx(-3) and ball[3] == pytest.approx(-0.981)
    for name, racket, mirror in (("player_0", left, 1), ("player_1", right, [-1, 1, -1, 1])):
        seen = ball if ball_velocity else np.append(ball[:2], racket[2:])
        np.testing.assert_allclose(second[name][16:], np.append(racket * mirror, seen * mirror))


@pytest.mark.parametrize(
    ("ball", "cooperative", "versus"),
    [
        (Body(0.2, 3, 9, 0), (0.1, 0), (0, 0)),  # crosses
        (Body(0.2, 11, 9, 0), (0, 0), (0, 0)),  # too high
        (Body(-0.9, -1.5, 9, 0), (-0.01, 0), (-1, 1)),  # net
        (Body(11.5, 3, 9, 0), (-0.01, 0), (-1, 1)),  # wall
        (Body(3, -2.5, 0, -9), (0, -0.01), (1, -1)),  # the other side's floor
    ],
)
def test_rewards_after_a_hit_by_player_0(ball, cooperative, versus):
    for name, expected in (("tennis", cooperative), ("tennis_versus", versus)):
        env = maddpg.envs.make(name)
        env.reset(seed=0)
        court = env.batched.courts[0]
        court.ball, court.hitter, court.side = Body(*ball.seen_by(0)), 0, int(ball.x > 1)
        _, rewards, terminated, truncated, _ = env.step(IDLE)
        assert tuple(rewards.values()) == expected
        assert terminated["player_0"] == (min(cooperative) < 0) and not truncated["player_0"]


@pytest.mark.parametrize(("speed", "restitution"), [(4, 1), (1, 0)])
def test_a_hit_is_an_impulse_between_two_masses(speed, restitution):
    court, normal = Court(0), np.array([0.574, 0.819])
    court.rackets[0].x, court.rackets[0].y = -6, 0
    court.ball = Body(*(np.array([-6, 0]) + 0.55 * normal), *(-speed * normal))
    court.advance([0, 0, 0, 0])
    ball = np.array([court.ball.vx, court.ball.vy + 9.81 * 0.02])  # less this step's gravity
    np.testing.assert_allclose(ball, speed * ((1 + restitution) * 4 / 4.75 - 1) * normal, atol=0.01)
    assert court.hitter == 0


def test_the_shipped_policy_rallies_until_the_time_limit():
    env, policy = maddpg.envs.make("tennis"), maddpg.Policy.load("pretrained/tennis")
    observations, _ = env.reset(seed=0)
    steps, total = 0, np.zeros(2)
    while env.agents:
        observations, rewards, terminated, truncated, _ = env.step(policy.act(observations))
        steps, total = steps + 1, total + list(rewards.values())
    assert steps == 1000 and truncated["player_0"] and not terminated["player_0"]
    assert 2.55 < total.max() < 2.75


def test_the_default_settings_learn_to_rally():
    """Another processor gives this seed another run, so it ends as soon as the policy is good."""
    keys = {"train.compile": False, "train.eval_every": 2000, "train.eval_episodes": 8}
    rallies = [lambda record, policy: record.get("eval_score", 0) >= 0.5]
    result = maddpg.train("tennis", overrides=keys, callbacks=rallies, quiet=True)
    assert result.eval_score > 0.2  # ten times random play's


@pytest.mark.slow
def test_the_default_settings_solve_it():
    result = maddpg.train("tennis", overrides={"train.stop_when_solved": True}, quiet=True)
    assert 100 <= result.summary["solved_episode"] <= 526
    assert result.summary["score"] >= 0.5

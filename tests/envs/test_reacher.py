import numpy as np
import pytest
from pettingzoo.test import parallel_api_test, parallel_seed_test
from scipy.spatial.transform import Rotation

from maddpg.core.errors import MaddpgError
from maddpg.envs.adapters.view import ParallelView
from maddpg.envs.tasks.reacher import Reacher
from maddpg.envs.tasks.reacher_render import LIT_GOAL

pytest.importorskip("mujoco")

DOWN = np.array([0, -1, 0])


class Arms:
    """One copy's observations, by name. Link values are (arm, link, ...)."""

    def __init__(self, observation):
        rows = observation.features[0].reshape(-1, 33).astype(float)
        links = rows[:, :26].reshape(-1, 2, 13)
        self.centre, self.quaternion, self.spin, self.velocity = np.split(links, [3, 7, 10], -1)
        self.goal, self.hand, self.goal_speed = rows[:, 26:29], rows[:, 29:32], rows[:, 32]
        self.elbow = self.centre[:, 0] * 7 / 4
        self.direction = np.stack([self.elbow / 7, (self.hand - self.elbow) / 6], 1)


def start(env, seed=0):
    return env.reset(np.array([0]), np.array([seed]))


def play(env, policy, actions=1000, seed=0):
    observation, steps = start(env, seed), []
    for _ in range(actions):
        steps.append(env.step(np.float32(policy(Arms(observation))).reshape(1, -1)))
        observation = steps[-1].observation
    return steps


def scores(steps):
    return sum(step.rewards[0] for step in steps)


def random_policy(seed=0):
    rng = np.random.default_rng(seed)
    return lambda arms: rng.uniform(-1, 1, (len(arms.hand), 4))


def follow_goal(arms):
    """Steer each link to an elbow-down pose that reaches the goal, and cancel gravity."""
    outward = arms.goal * (1, 0, 1) / 8
    wanted = np.stack([0.59 * outward + 0.81 * DOWN, 0.68 * outward - 0.73 * DOWN], 1)
    orbit = np.radians(arms.goal_speed)[:, None, None] / 0.02 * DOWN
    wanted_spin = np.cross(arms.direction, np.cross(orbit, wanted))
    push = 2.5 * np.cross(arms.direction, wanted) + wanted_spin - arms.spin
    # Lagrange's mass matrix turns the wanted accelerations of the links into torques on them.
    swing = np.cross(5 * push, arms.direction)
    force = np.einsum("ij,ajk->aik", [[68, 21], [21, 12]], swing) - [[11], [3]] * DOWN * 9.81
    torque = np.cross(arms.direction, force)
    # A torque along a link does little, so add what is needed of one to cancel the y part.
    lift = arms.direction[..., 1:2]
    torque -= arms.direction * torque[..., 1:2] * lift / (lift**2 + 0.05)
    return torque[..., ::2].reshape(-1, 4) / 150


def test_arms_start_hanging_below_goals_of_their_own():
    arms = Arms(start(Reacher(1, arms=200)))
    np.testing.assert_allclose(arms.centre - [[0, -4, 0], [0, -10, 0]], 0, atol=1e-6)
    np.testing.assert_allclose(arms.hand - [0, -13, 0], 0, atol=1e-6)
    np.testing.assert_allclose(arms.quaternion - [0, 0, 0, 1], 0, atol=1e-6)
    np.testing.assert_allclose(np.hypot(arms.goal[:, 0], arms.goal[:, 2]), 8, rtol=1e-6)
    assert (arms.goal[:, 1] == -1).all()
    assert np.abs(arms.goal[:, ::2].mean(0)).max() < 1.2
    assert -1 <= arms.goal_speed.min() < -0.9 < 0.9 < arms.goal_speed.max() <= 1


def test_goals_turn_at_their_speed_in_degrees_a_physics_step():
    first, second = (Arms(s.observation) for s in play(Reacher(1), random_policy(), actions=2))
    turn = (second.goal @ [1, 0, 1j]) / (first.goal @ [1, 0, 1j])
    np.testing.assert_allclose(np.angle(turn, deg=True), 4 * first.goal_speed, atol=1e-3)


def test_steady_torques_balance_gravity_where_statics_says():
    # Gravity's torques are 9.81 * (4 + 7) * sin on the upper link and 9.81 * 3 * sin on the other.
    upper, forearm = 9.81 * 11 * 0.5 / 150, 9.81 * 3 * -0.6 / 150
    actions = [[upper, 0, forearm, 0], [0, upper, 0, forearm]]
    last = Arms(play(Reacher(1, arms=2), lambda _: actions, actions=600)[-1].observation)
    np.testing.assert_allclose(last.direction[0, :, 2], [-0.5, 0.6], atol=0.01)
    np.testing.assert_allclose(last.direction[1, :, 0], [0.5, -0.6], atol=0.01)


def test_observations_agree_with_each_other():
    seen = [Arms(step.observation) for step in play(Reacher(1), follow_goal, actions=60)]
    arms = seen[-1]
    upper, forearm = (Rotation.from_quat(arms.quaternion[:, link]) for link in (0, 1))
    np.testing.assert_allclose(upper.apply(DOWN), arms.direction[:, 0], atol=1e-5)
    np.testing.assert_allclose(forearm.apply(DOWN), arms.direction[:, 1], atol=1e-5)
    for joint in (upper, upper.inv() * forearm):
        np.testing.assert_allclose(joint.as_quat()[:, 1], 0, atol=1e-5)  # no twist
    relative_spin = np.diff(arms.spin, axis=1, prepend=0)
    np.testing.assert_allclose((relative_spin * arms.direction).sum(-1), 0, atol=1e-3)
    moved = (seen[-1].centre - seen[-3].centre) / 0.16
    assert np.abs(moved).max() > 3
    np.testing.assert_allclose(seen[-2].velocity, moved, atol=0.3)


def test_random_play_scores_next_to_nothing_and_is_truncated_after_1000_actions():
    steps = play(Reacher(1, arms=60), random_policy())
    assert scores(steps).mean() < 0.3
    assert not any(step.terminated.any() for step in steps)
    assert all(step.observation.acting.all() and not step.truncated.any() for step in steps[:-1])
    assert steps[-1].truncated.all() and not steps[-1].observation.acting.any()


def test_a_scripted_controller_holds_every_goal():
    steps = play(Reacher(1), follow_goal)
    assert 37 < scores(steps).min() <= scores(steps).max() <= 40
    assert steps[-1].metrics["time_in_goal"][0] == pytest.approx(scores(steps).mean() / 40)


def test_reward_needs_the_hand_within_3_5_of_the_goal():
    def let_goals_drift_past(arms):
        arms.goal[:], arms.goal_speed[:] = (8, -1, 0), 0
        return follow_goal(arms)

    steps = play(Reacher(1), let_goals_drift_past, actions=500)
    seen = [Arms(step.observation) for step in steps]
    distance = np.array([np.linalg.norm(arms.hand - arms.goal, axis=1) for arms in seen])
    rewards = np.array([step.rewards[0] for step in steps])
    assert distance[rewards == 0].min() == pytest.approx(3.5, abs=0.05)
    assert distance[rewards == 0.04].max() == pytest.approx(3.5, abs=0.05)


def test_saturated_torques_stay_stable_and_under_the_speed_cap(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo logs here when it resets an unstable simulation
    rng = np.random.default_rng(0)
    corners = np.array(list(np.ndindex(2, 2, 2, 2))) * 2 - 1

    def abuse(arms):
        pumping = np.sign(arms.spin[-8:, :, ::2] + rng.normal(0, 0.1, (8, 2, 2))).reshape(8, 4)
        return np.concatenate([corners, rng.choice([-1, 1], (8, 4)), pumping])

    steps = play(Reacher(1, arms=32), abuse)
    speeds = np.linalg.norm([Arms(step.observation).spin for step in steps], axis=-1)
    assert speeds.max() == pytest.approx(7, abs=1e-4)
    assert not list(tmp_path.iterdir())


def test_an_episode_depends_only_on_its_own_seed_and_actions():
    rng = np.random.default_rng(0)
    actions = rng.choice(np.float32([-1, 1]), (20, 1, 12)).repeat(10, 0)
    alone, crowd = Reacher(1, arms=3), Reacher(3, arms=3)
    crowd.reset(np.arange(3), np.arange(3))
    for _ in range(30):
        crowd.step(np.ones((3, 12), np.float32))
    first = crowd.reset(np.array([1]), np.array([7]))
    np.testing.assert_array_equal(first.features, start(alone, 7).features)
    for action in actions:
        crowd.reset(np.array([2]), np.array([0]))
        rows = np.concatenate([np.ones_like(action), action, -action])
        np.testing.assert_array_equal(
            crowd.step(rows).observation.features[1], alone.step(action).observation.features[0]
        )


def test_actions_are_clipped_and_bad_input_is_refused():
    env = Reacher(1, arms=1)
    full, beyond = (play(env, lambda _, a=a: [a] * 4, actions=3)[-1] for a in (1, 50))
    np.testing.assert_array_equal(full.observation.features, beyond.observation.features)
    with pytest.raises(MaddpgError, match="NaN"):
        env.step(np.full((1, 4), np.nan, np.float32))
    for arms in (0, 2.5, "3"):
        with pytest.raises(MaddpgError, match=f"arms={arms} is not valid"):
            Reacher(1, arms=arms)


def test_goals_light_up_when_reached():
    env = Reacher(1, arms=3)
    start(env)
    assert not (env.render() == LIT_GOAL).all(-1).any()
    play(env, follow_goal, actions=50)
    frame = env.render()
    assert frame.dtype == np.uint8 and (frame == LIT_GOAL).all(-1).any()


@pytest.mark.slow
def test_it_is_a_pettingzoo_environment():
    parallel_api_test(ParallelView(Reacher(1, arms=3)), num_cycles=1001)
    parallel_seed_test(lambda: ParallelView(Reacher(1)))

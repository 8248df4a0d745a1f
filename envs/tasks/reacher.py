"""Reacher: double-jointed arms that each keep a hand inside a moving goal.

A rebuild on MuJoCo of the Unity ML-Agents 0.4 task, with y up. Its modelling choices:

- Joints are ball joints whose twist rate is held at zero. Two hinges would lock whenever a link
  lay along the first one's axis, and goals pass there. Links are round, so the orientations
  reported are those of pure swings, as unit quaternions in Unity's order (x, y, z, w).
- Unity caps angular speed at 7 rad/s. Here an arm with a faster link is slowed as a whole, which
  keeps its joints together and never adds energy.
- Besides Unity's angular drag, joints have viscous damping: about the least that keeps random
  play, uniform or Gaussian, under Unity's 0.3. With none it scores 0.7. Full torque still brings
  a link to the cap.
- Nothing collides and no joint has a limit.
"""

import numpy as np
from gymnasium import spaces

from maddpg.core.checks import Count
from maddpg.core.errors import EnvError, require
from maddpg.envs.protocol import BatchedEnv, Observation, Step
from maddpg.envs.tasks import check_option
from maddpg.envs.tasks.reacher_render import draw_arms

PHYSICS_STEP = 0.02
STEPS_PER_ACTION = 4
EPISODE_ACTIONS = 1000
MAX_TORQUE = 150.0
MAX_ANGULAR_SPEED = 7.0
ANGULAR_DRAG = 0.05
JOINT_DAMPING = 25.0
TWIST_DAMPING = 1e6  # MuJoCo integrates damping implicitly, so this is a stable lock
UPPER_LENGTH, FOREARM_LENGTH = 7.0, 6.0  # pivot to elbow, and elbow to hand
UPPER_CENTRE, FOREARM_CENTRE = 4.0, 3.0  # each link's centre, from its own joint
GOAL_ORBIT, GOAL_HEIGHT = 8.0, -1.0
GOAL_REACH = 3.5
REWARD = 0.01

_ARM = f"""
<body><joint/><geom pos="0 -{UPPER_CENTRE} 0"/>
  <body pos="0 -{UPPER_LENGTH} 0"><joint/><geom pos="0 -{FOREARM_CENTRE} 0"/></body>
</body>"""
_WORLD = f"""
<mujoco>
  <option timestep="{PHYSICS_STEP}" gravity="0 -9.81 0"><flag constraint="disable"/></option>
  <default>
    <joint type="ball" damping="{{damping}}"/>
    <geom type="capsule" size="0.5 2.5" zaxis="0 1 0" mass="1" contype="0" conaffinity="0"/>
  </default>
  <worldbody>{{arms}}</worldbody>
</mujoco>"""


class Reacher(BatchedEnv):
    """Every arm in the batch hangs from the origin of one model, so one call steps them all."""

    render_fps = 1 / (PHYSICS_STEP * STEPS_PER_ACTION)
    _limit = EPISODE_ACTIONS

    def __init__(self, num_envs: int, arms: int = 20) -> None:
        check_option("arms", arms, Count)
        mujoco = require("mujoco", "mujoco")
        self.num_envs, self.arms = num_envs, arms
        self.agents = [f"arm_{index}" for index in range(arms)]
        self.observation_spaces = {
            name: spaces.Box(-np.inf, np.inf, (33,), np.float32) for name in self.agents
        }
        self.action_spaces = {name: spaces.Box(-1, 1, (4,), np.float32) for name in self.agents}

        self._integrate, self._place_links = mujoco.mj_step, mujoco.mj_kinematics
        xml = _WORLD.format(damping=JOINT_DAMPING, arms=_ARM * (num_envs * arms))
        self._model = mujoco.MjModel.from_xml_string(xml)
        self._model.dof_damping[1::3] = TWIST_DAMPING
        self._drag = ANGULAR_DRAG * self._model.body_inertia[1].max()
        self._data = data = mujoco.MjData(self._model)

        # Views of MuJoCo's arrays, indexed by (environment, arm, link). Body 0 is the world.
        links = (num_envs, arms, 2)
        self._joint_angles = data.qpos.reshape(*links, 4)
        self._joint_speeds = data.qvel.reshape(*links, 3)
        self._frames = data.xmat[1:].reshape(*links, 3, 3)
        self._joints = data.xpos[1:].reshape(*links, 3)
        self._centres = data.xipos[1:].reshape(*links, 3)
        self._torques = data.xfrc_applied[1:].reshape(*links, 6)[..., 3:]

        self._goal_degrees = np.zeros((num_envs, arms))
        self._goal_speeds = np.zeros((num_envs, arms))  # degrees a physics step
        self._actions_played = np.zeros(num_envs, int)
        self._steps_in_goal = np.zeros((num_envs, arms), int)
        self._measure()

    def reset(self, indices: np.ndarray, seeds: np.ndarray) -> Observation:
        for index, seed in zip(indices, seeds, strict=True):
            samples = np.random.default_rng(int(seed)).uniform((0, -1), (360, 1), (self.arms, 2))
            self._goal_degrees[index], self._goal_speeds[index] = samples.T
        # With constraints off there is no solver, so no warm start outlives an episode.
        self._joint_angles[indices] = (1, 0, 0, 0)
        self._joint_speeds[indices] = 0
        self._actions_played[indices] = 0
        self._steps_in_goal[indices] = 0
        self._measure()
        return Observation(self._features()[indices], np.ones((len(indices), self.arms), bool))

    def step(self, actions: np.ndarray) -> Step:
        # MuJoCo would answer a NaN by quietly resetting every arm in the batch.
        if not np.isfinite(actions).all():
            raise EnvError("Reacher was given an action that is NaN or infinite.")
        torques = np.zeros(self._torques.shape)
        torques[..., ::2] = MAX_TORQUE * actions.clip(-1, 1).reshape(self.num_envs, -1, 2, 2)
        hits = np.zeros_like(self._steps_in_goal)
        for _ in range(STEPS_PER_ACTION):
            self._torques[:] = torques - self._drag * self._spins
            self._integrate(self._model, self._data)
            self._goal_degrees += self._goal_speeds
            self._measure()
            self._cap_speeds()
            hits += self._in_goal
        self._actions_played += 1
        self._steps_in_goal += hits
        over = (self._actions_played >= self._limit)[:, None].repeat(self.arms, 1)
        share = self._steps_in_goal.mean(1) / (STEPS_PER_ACTION * self._actions_played)
        observation = Observation(self._features(), ~over)
        return Step(observation, REWARD * hits, np.zeros_like(over), over, {"time_in_goal": share})

    def lengthen(self, steps: int) -> None:
        self._limit = max(EPISODE_ACTIONS, steps)

    def render(self) -> np.ndarray:
        elbows, scores = self._joints[0, :, 1], REWARD * self._steps_in_goal[0]
        return draw_arms(elbows, self._hands[0], self._goals[0], self._in_goal[0], scores)

    def _measure(self) -> None:
        """Work out all that follows from the joints' state and the goals' angles."""
        self._place_links(self._model, self._data)  # a step leaves them where they were before it
        # A ball joint's speed is relative to its parent, and in the child's own frame.
        self._spins = np.einsum("...ij,...j->...i", self._frames, self._joint_speeds)
        self._spins[:, :, 1] += self._spins[:, :, 0]
        self._hands = self._joints[:, :, 1] - FOREARM_LENGTH * self._frames[:, :, 1, :, 1]
        angles = np.radians(self._goal_degrees)
        self._goals = np.full(self._hands.shape, GOAL_HEIGHT)
        self._goals[..., 0] = GOAL_ORBIT * np.cos(angles)
        self._goals[..., 2] = GOAL_ORBIT * np.sin(angles)
        offsets = self._hands - self._goals
        self._in_goal = _dot(offsets, offsets) <= GOAL_REACH**2

    def _cap_speeds(self) -> None:
        squared = _dot(self._spins, self._spins)
        if squared.max() > MAX_ANGULAR_SPEED**2:
            excess = np.sqrt(squared.max(-1)) / MAX_ANGULAR_SPEED
            self._joint_speeds /= np.maximum(excess, 1)[..., None, None]
            self._measure()

    def _features(self) -> np.ndarray:
        directions = -self._frames[..., 1]
        tangents = _cross(self._spins, directions)
        velocities = tangents * [[UPPER_CENTRE], [FOREARM_CENTRE]]
        velocities[:, :, 1] += UPPER_LENGTH * tangents[:, :, 0]
        links = np.concatenate(
            [self._centres, _orientations(directions), self._spins, velocities], -1
        ).reshape(self.num_envs, self.arms, -1)
        parts = [links, self._goals, self._hands, self._goal_speeds[..., None]]
        return np.concatenate(parts, -1, dtype=np.float32).reshape(self.num_envs, -1)


def _orientations(directions: np.ndarray) -> np.ndarray:
    """(E, N, 2, 4) quaternions of links that swung, without twisting, to point in `directions`."""
    parents = np.empty_like(directions)
    parents[:, :, 0], parents[:, :, 1] = (0, -1, 0), directions[:, :, 0]
    swings = np.concatenate(
        [_cross(parents, directions), 1 + _dot(parents, directions)[..., None]], -1
    )
    swings[..., 0] += 1e-12  # a half turn has no axis of its own
    swings /= np.sqrt(_dot(swings, swings))[..., None]
    # The forearm has made both swings. The elbow's axis is in the world's frame, so it goes left.
    (u, a), (v, b) = ((swings[:, :, link, :3], swings[:, :, link, 3:]) for link in (1, 0))
    swings[:, :, 1] = np.concatenate(
        [a * v + b * u + _cross(u, v), a * b - _dot(u, v)[..., None]], -1
    )
    return swings


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", a, b)


def _cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """As `np.cross`, which takes several times as long on arrays this small."""
    after, before = (1, 2, 0), (2, 0, 1)
    return a.take(after, -1) * b.take(before, -1) - a.take(before, -1) * b.take(after, -1)

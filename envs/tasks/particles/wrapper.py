"""The paper's task metrics, measured on a real mpe2 environment."""

from collections.abc import Callable
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper

from maddpg.envs.tasks.particles.physics import Body, Particles
from maddpg.envs.tasks.particles.task import SUMMED, Metrics


class MetricsWrapper(BaseParallelWrapper):
    """Adds `infos[agent]["metrics"]` on an episode's last step.

    Until then it only notes where the agents are. The episode is scored in one go, as a `Particles`
    with a row for each step.
    """

    def __init__(self, env: ParallelEnv, score: Callable[[Particles], Metrics]) -> None:
        super().__init__(env)
        self._score = score
        self._real: Any = env.unwrapped.world  # type: ignore[attr-defined]
        self._trail: list[np.ndarray] = []

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self._trail = []
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        self._trail.append(np.array([agent.state.p_pos for agent in self._real.agents], float))
        if not self.env.agents:
            metrics = {
                name: float(values.sum() if name in SUMMED else values[-1])
                for name, values in self._score(self._episode()).items()
            }
            infos = {name: {**info, "metrics": dict(metrics)} for name, info in infos.items()}
        return observations, rewards, terminated, truncated, infos

    def _episode(self) -> Particles:
        agents, landmarks = self._real.agents, self._real.landmarks
        bodies = [Body(entity.name, entity.size, entity.collide) for entity in agents + landmarks]
        count = len(agents)
        world = Particles(len(self._trail), bodies[:count], bodies[count:], self._real.dim_c)
        world.positions[:, :count] = np.array(self._trail).view(complex)[..., 0]
        world.positions[:, count:] = [complex(*landmark.state.p_pos) for landmark in landmarks]
        world.utterances[-1] = [agent.state.c for agent in agents]
        # The speaker's `goal_a` is the listener and its `goal_b` the landmark.
        goal = getattr(agents[0], "goal_b", None) or getattr(agents[0], "goal_a", None)
        if goal is not None:
            world.goal[:] = landmarks.index(goal)
        world.measure()
        return world

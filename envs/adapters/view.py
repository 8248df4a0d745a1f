"""A batched environment seen as a plain PettingZoo `ParallelEnv`."""

from itertools import compress
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from pettingzoo import ParallelEnv

from maddpg.core.errors import EnvError
from maddpg.core.spaces.layout import Agent, Layout
from maddpg.envs.adapters.older import refuse_options
from maddpg.envs.costs import COST
from maddpg.envs.messages import NEIGHBOURS
from maddpg.envs.protocol import BatchedEnv, Observation
from maddpg.envs.tensors import OnHost
from maddpg.envs.window import Window


class ParallelView(ParallelEnv):
    """Wraps a `BatchedEnv` with `num_envs=1`."""

    convention = "maddpg's BatchedEnv"

    def __init__(self, env: BatchedEnv, render_mode: str | None = None) -> None:
        self.batched, self._simulator = env, OnHost(env)
        self.layout = Layout.of(env)
        env.give_neighbours()
        self.metadata = {
            "name": type(env).__name__.lower(),
            "render_modes": ["rgb_array", "human"],
            "render_fps": env.render_fps,
        }
        self.render_mode = render_mode
        self.possible_agents = list(env.agents)
        self.agents: list[str] = []
        self.state_space = env.state_space or spaces.Box(
            -np.inf, np.inf, (self.layout.width("features"),), np.float32
        )
        self._window = Window() if render_mode == "human" else None
        self._seeds = np.random.default_rng()

    def observation_space(self, agent: str) -> Space:
        return self.batched.observation_spaces[agent]

    def action_space(self, agent: str) -> Space:
        return self.batched.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        refuse_options(options, "a BatchedEnv")
        if seed is None:
            seed = int(self._seeds.integers(2**31))
        else:
            self._seeds = np.random.default_rng(seed)
        self._present = np.zeros(len(self.possible_agents), bool)
        return self._show(self._simulator.reset(np.array([0]), np.array([seed])))

    def step(self, actions: dict[str, Any]) -> tuple[dict, dict, dict, dict, dict]:
        if not self.agents:
            raise EnvError("No episode is in progress. Call reset() before step().")
        row = np.zeros((1, self.layout.width("actions")), np.float32)
        for name in self.agents:
            flat: Any = spaces.flatten(self.action_space(name), actions[name])
            row[0, self.layout.span("actions", name)] = flat
        step = self._simulator.step(row)
        observations, infos = self._show(step.observation)
        for name, info in infos.items() if step.costs else ():
            info[COST] = {key: x[0, self.layout.index[name]] for key, x in step.costs.items()}
        if not self.agents and step.metrics:
            for info in infos.values():
                info["metrics"] = {key: float(value[0]) for key, value in step.metrics.items()}
        rewards, terminated, truncated = (
            {name: values[0, self.layout.index[name]].item() for name in observations}
            for values in (step.rewards, step.terminated, step.truncated)
        )
        return observations, rewards, terminated, truncated, infos

    def state(self) -> np.ndarray:
        return (self._last.features if self._last.state is None else self._last.state)[0].copy()

    def render(self) -> np.ndarray | None:
        frame = self.batched.render()
        if self._window is None or frame is None:
            return frame
        self._window.show(frame, self.batched.render_fps)
        return None

    def close(self) -> None:
        self.batched.close()
        if self._window is not None:
            self._window.close()

    def _own(self, rows: np.ndarray | None, kind: str, name: str) -> Any:
        return None if rows is None else rows[0, self.layout.span(kind, name)]

    def _info(self, agent: Agent, seen: Observation) -> dict:
        allowed, discrete = self._own(seen.masks, "actions", agent.name), ~agent.action.continuous
        if allowed is None or not discrete.any() or self._own(seen.unmasked, "agents", agent.name):
            return {}
        bits = isinstance(agent.action.space, spaces.MultiBinary)  # in Gymnasium a free bit is a 2
        return {"action_mask": allowed[discrete].astype(np.int8) * (1 + bits)}

    def _show(self, observation: Observation) -> tuple[dict, dict]:
        """The observations and infos of everyone who was, or now is, in play."""
        self._last = observation
        before, self._present = self._present, observation.in_world[0].copy()
        self.agents = list(compress(self.possible_agents, observation.acting[0]))
        observations, infos = {}, {}
        for agent in compress(self.layout.agents, before | self._present):
            features = self._own(observation.features, "features", agent.name)
            pixels = self._own(observation.pixels, "pixels", agent.name)
            observations[agent.name] = agent.observation.decode(features, pixels)
            infos[agent.name] = self._info(agent, observation)
            if observation.neighbours is not None:
                hears = observation.neighbours[0, self.layout.index[agent.name]]
                infos[agent.name][NEIGHBOURS] = [*compress(self.possible_agents, hears)]
        if self._window is not None:
            self.render()
        return observations, infos

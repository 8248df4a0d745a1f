"""The wrappers that `env.wrappers`, `env.frame_stack` and `env.max_steps` ask for."""

import re
from collections.abc import Container
from typing import Any

import numpy as np
import pettingzoo.utils.wrappers
from gymnasium import Space, spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

from maddpg.core.errors import MaddpgError, refuse_if, suggest
from maddpg.core.spaces.layout import Agent
from maddpg.core.spaces.masks import MASK_KEYS
from maddpg.core.spaces.observations import ImageFormat, ObservationCodec
from maddpg.envs.adapters.base import Adapter
from maddpg.envs.adapters.layers import layers, mask_in
from maddpg.envs.adapters.normalisers import running_normaliser
from maddpg.envs.adapters.repeats import keep_costs
from maddpg.envs.config import EnvConfig
from maddpg.envs.contract import Watch

# Wrappers are looked up by name in these two lists alone, so a run folder cannot name code.
SUPERSUIT = (
    *("agent_indicator_v0", "black_death_v3", "clip_actions_v0", "clip_reward_v0"),
    *("color_reduction_v0", "delay_observations_v0", "dtype_v0", "flatten_v0", "frame_skip_v0"),
    *("frame_stack_v1", "frame_stack_v2", "max_observation_v0", "normalize_obs_v0"),
    *("pad_action_space_v0", "pad_observations_v0", "reshape_v0", "resize_v1"),
    *("scale_actions_v0", "sticky_actions_v0"),
)
PETTINGZOO = (
    *(name for name in pettingzoo.utils.wrappers.__all__ if "ParallelV" in name),
    "FrameStackV3",
)
# Words in the names of those that would carry something from one holder of a slot to the next.
CARRY_OVER = "frame_stack|frame_?skip|delay|max_?observation|sticky|black_?death"


def apply(env: ParallelEnv, config: EnvConfig, watch: Watch) -> ParallelEnv:
    for adapter in (layer for layer in layers(env) if isinstance(layer, Adapter)):
        keep_costs(adapter)
        adapter.watch = watch
        if name := running_normaliser(adapter):
            watch.note("running statistics", what=name)
    if config.wrappers or config.frame_stack > 1:
        env = masks = MasksInInfos(env)
        for entry in config.wrappers:
            for name, kwargs in ({entry: None} if isinstance(entry, str) else entry).items():
                _check_slots(name, config)
                # YAML has no tuples, and SuperSuit demands one for a shape.
                given = (kwargs or {}).items()
                env = _find(name)(env, **{k: tuple(v) if type(v) is list else v for k, v in given})
        keep_costs(env, above=masks)
        masks.outer_spaces = {key: env.action_space(key) for key in env.possible_agents}
    if config.frame_stack > 1:
        _check_slots("env.frame_stack", config)
        env = StackFrames(env, config.frame_stack, watch)
    return TimeLimit(env, config.max_steps, watch) if config.max_steps else env


def _check_slots(name: str, config: EnvConfig) -> None:
    refuse_if(
        config.max_agents and re.search(CARRY_OVER, name.lower()),
        f"{name} would pass one agent's past to the next in its slot, so it cannot go with "
        "env.max_agents. Use agent.memory=gru, or the wrapper FrameStackV3.",
    )


def _find(name: str) -> Any:
    if name == "black_death_v3":  # SuperSuit's would turn a time limit into a termination
        name = "BlackDeathParallelV4"
    if name in PETTINGZOO:
        return getattr(pettingzoo.utils.wrappers, name)
    if name in SUPERSUIT:
        import supersuit

        return getattr(supersuit, name)
    known = (*SUPERSUIT, *PETTINGZOO)
    raise MaddpgError(f"Unknown wrapper '{name}' in env.wrappers. {suggest(name, known)}")


class MasksInInfos(BaseParallelWrapper):
    """Puts every mask in the infos, which the wrappers above it pass on as they are."""

    outer_spaces: dict  # the action spaces above those wrappers, which may be padded

    def __init__(self, env: ParallelEnv) -> None:
        super().__init__(env)
        self._agents = {
            key: Agent(str(key), env.observation_space(key), env.action_space(key))
            for key in env.possible_agents
        }

    def reset(self, seed: int | None = None, options: dict | None = None) -> Any:
        return self._moved(*self.env.reset(seed=seed, options=options))

    def step(self, actions: dict) -> Any:
        observations, *outcome, infos = self.env.step(actions)
        observations, infos = self._moved(observations, infos)
        return observations, *outcome, infos

    def _moved(self, observations: dict, infos: dict) -> tuple[dict, dict]:
        observations, infos = {**observations}, {**infos}
        for key in observations.keys() & self._agents.keys():
            agent, info = self._agents[key], infos.get(key) or {}
            seen = observations[key]
            observations[key] = agent.observation.without_extras(seen)
            if key not in self.env.agents or (mask := agent.mask(seen, info)) is None:
                continue
            if mask.fixed_on is not None and mask.fixed_on.any():  # booleans cannot say that
                if (given := mask_in(seen)) is not None:
                    infos[key] = {"action_mask": given, **info}
            else:
                given = mask.allowed[~agent.action.continuous]
                if isinstance(outer := self.outer_spaces[key], spaces.Discrete):
                    given = np.pad(given, (0, outer.n - len(given)))
                others = {name: value for name, value in info.items() if name not in MASK_KEYS}
                infos[key] = others | {"action_mask": given}
        return observations, infos


class TimeLimit(BaseParallelWrapper):
    def __init__(self, env: ParallelEnv, max_steps: int, watch: Watch) -> None:
        super().__init__(env)
        self._max_steps, self._watch = max_steps, watch

    def reset(self, seed: int | None = None, options: dict | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        self._steps, self.agents, self.goes_on = 0, self.env.agents, False
        return result

    def step(self, actions: dict) -> Any:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        self._steps += 1
        self.agents = self.env.agents
        self.goes_on = getattr(self.env, "goes_on", False) and self._steps < self._max_steps
        if self._steps >= self._max_steps:
            waiting: dict = getattr(self.env, "waiting", dict)() if self.agents else {}
            observations = {**waiting, **observations}
            truncated = {**truncated} | dict.fromkeys([*self.agents, *waiting], True)
            self.agents = []
        elif (
            not (self.agents or self.goes_on)
            and any(truncated.values())
            and not any(terminated.values())
        ):
            self._watch.note("own limit", what=self._steps)
        return observations, rewards, terminated, truncated, infos


class StackFrames(BaseParallelWrapper):
    """An agent's last images as (frames x channels, H, W) uint8: oldest first, zeros before any.

    The replay relies on this layout to store each frame once.
    """

    def __init__(self, env: ParallelEnv, frames: int, watch: Watch) -> None:
        super().__init__(env)
        self._watch = watch
        self._codecs: dict[Any, ObservationCodec] = {}
        self._spaces: dict[Any, spaces.Box] = {}
        for agent in env.possible_agents:
            image = ImageFormat.of(env.observation_space(agent))
            if image is None or frames * image.shape[0] >= image.shape[2]:
                raise MaddpgError(
                    f"env.frame_stack needs images wider than the stack is deep, but '{agent}' "
                    f"observes {env.observation_space(agent)}. Use env.wrappers=[FrameStackV3]."
                )
            shape = (frames * image.shape[0], *image.shape[1:])
            self._codecs[agent] = ObservationCodec(env.observation_space(agent), str(agent))
            self._spaces[agent] = spaces.Box(0, 255, shape, np.uint8)

    def observation_space(self, agent: Any) -> Space:
        return self._spaces[agent]

    def reset(self, seed: int | None = None, options: dict | None = None) -> Any:
        self._stacks = {a: np.zeros(space.shape, np.uint8) for a, space in self._spaces.items()}
        observations, infos = self.env.reset(seed=seed, options=options)
        return self._push(observations), infos

    def step(self, actions: dict) -> Any:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        return self._push(observations, actions), rewards, terminated, truncated, infos

    def waiting(self) -> dict:
        return {agent: self._stacks[agent] for agent in getattr(self.env, "waiting", dict)()}

    def _push(self, observations: dict, acted: Container = ()) -> dict:
        for agent, stack in self._stacks.items():
            codec = self._codecs[agent]
            frame = np.zeros(codec.images[0], np.uint8)  # as the replay holds for one that waits
            if agent in observations and (agent in self.env.agents or agent in acted):
                codec.encode(observations[agent], np.empty(0), frame.reshape(-1))
                self._watch.precision(codec, observations[agent], frame.reshape(-1))
            self._stacks[agent] = np.concatenate([stack[len(frame) :], frame])
        return {agent: stack for agent, stack in self._stacks.items() if agent in observations}

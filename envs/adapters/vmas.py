"""VMAS scenarios, which are batched already, behind the batched protocol."""

import random
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from maddpg.core.errors import EnvError, MaddpgError, describe, require, suggest
from maddpg.core.spaces.layout import Layout
from maddpg.envs.adapters.older import upgrade_space
from maddpg.envs.adapters.vmas_starts import BLOCK, Block
from maddpg.envs.costs import COST
from maddpg.envs.protocol import CONSECUTIVE, BatchedEnv, Observation, Step

# These sample one goal for the whole batch, and only when all are reset together.
SHARED_GOAL = ("simple_adversary", "simple_push", "simple_reference", "simple_speaker_listener")
MANY = 64  # environments, from which episodes start in blocks
KEPT_BLOCKS = 4
# These cannot: their state is not all in tensors, or a whole reset samples once for the batch.
ONE_BY_ONE = ["ball_trajectory", "football", "give_way", "het_mass"]
ONE_BY_ONE += ["road_traffic", "wind_flocking"]


class VmasEnv(BatchedEnv):
    """`kwargs` go to `vmas.make_env`, and from there to the scenario.

    A dict observation is flattened to a Box. A run repeats exactly, but one episode replayed
    alone may not: noise is sampled for the whole batch, and a few scenarios (football, buzz_wire,
    simple_crypto) depend on more than the episode's seed. With a `neighbour_range`, an agent hears
    only those within that distance.
    """

    def __init__(
        self, scenario: str, num_envs: int, neighbour_range: float | None = None, **kwargs: Any
    ) -> None:
        if not (neighbour_range is None or isinstance(neighbour_range, int | float)):
            raise MaddpgError(f"neighbour_range must be a distance, not {neighbour_range!r}.")
        self._neighbour_range = neighbour_range
        vmas = require("vmas", "vmas")
        known = [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]
        if scenario not in known:
            raise MaddpgError(f"VMAS has no scenario '{scenario}'. {suggest(scenario, known)}")
        if scenario in SHARED_GOAL:
            raise MaddpgError(
                f"VMAS's '{scenario}' samples no new goal when one environment is reset, so "
                f"agents would only memorise it. Use mpe2's version, mpe/{scenario}."
            )
        self._shared_streams = vmas.simulator.environment.Environment.vmas_random_state
        self._streams = _seeded_streams(0)
        self._limit_is_default = "max_steps" not in kwargs
        options = {"max_steps": 100, "clamp_actions": True} | kwargs
        self._make = partial(
            vmas.make_env, scenario, dict_spaces=False, terminated_truncated=True, **options
        )
        try:
            with self._own_streams(), warnings.catch_warnings():
                # VMAS only warns of an option that nothing reads, which would hide a typo.
                warnings.filterwarnings("error", "Scenario kwargs")
                self._env = self._make(num_envs)
                first = _observe(self._env)
        except Exception as error:
            raise MaddpgError(
                f"VMAS could not build '{scenario}' with {kwargs}. {describe(error)}"
            ) from error
        self.num_envs, self._in_blocks = num_envs, scenario not in ONE_BY_ONE
        self.consecutive_seeds = self._in_blocks and num_envs >= MANY
        self.render_fps = 1 / self._env.world.dt
        self.agents = [agent.name for agent in self._env.agents]
        self.observation_spaces = {
            name: spaces.Box(-np.inf, np.inf, (_flatten(observation).shape[1],))
            for name, observation in zip(self.agents, first, strict=True)
        }
        self.action_spaces = {
            name: upgrade_space(space)
            for name, space in zip(self.agents, self._env.action_space, strict=True)
        }
        self._layout = Layout.of(self)
        self._block = lru_cache(KEPT_BLOCKS)(self._new_block)

    def reset(self, indices: np.ndarray, seeds: np.ndarray) -> Observation:
        device, seeds = self._env.device, np.asarray(seeds)
        features: Any = torch.empty(len(indices), self._layout.width("features"), device=device)
        if (alone := (seeds < CONSECUTIVE) | (not self._in_blocks)).any():
            features[alone] = self._reset_each(indices[alone], seeds[alone])
        blocks, rows = np.divmod(seeds, BLOCK)
        for number in np.unique(blocks[~alone]).tolist():
            own = (blocks == number) & ~alone
            places = torch.as_tensor(indices[own], device=device), torch.as_tensor(rows[own])
            features[own] = self._block(number).start(self._env, *places)
        acting = np.ones((len(indices), len(self.agents)), bool)
        return Observation(features, acting, neighbours=self._neighbours(indices))

    def step(self, actions: Tensor) -> Step:
        with self._own_streams():
            observations, rewards, done, timed_out, infos = self._env.step(
                [self._action(name, actions) for name in self.agents]
            )
        terminated, truncated = (x[:, None].repeat(1, len(self.agents)) for x in (done, timed_out))
        observation = Observation(_join(observations), ~(terminated | truncated))
        observation.neighbours = self._neighbours(slice(None))
        step = Step(observation, _join(rewards), terminated, truncated & ~terminated)
        for agent, info in enumerate(infos):
            given = info.get(COST, {})
            for name, cost in given.items() if isinstance(given, Mapping) else [(COST, given)]:
                costs = step.costs.setdefault(name, torch.zeros_like(step.rewards))
                costs[:, agent] = _flatten(cost).sum(1)
        return step

    def lengthen(self, steps: int) -> None:
        if self._limit_is_default:
            self._env.max_steps = max(self._env.max_steps, steps)

    def render(self) -> np.ndarray:
        try:
            with self._own_streams():
                return np.ascontiguousarray(self._env.render(mode="rgb_array"))
        except Exception as error:
            raise EnvError(
                "VMAS could not draw. It needs OpenGL and a display; on a server, put `xvfb-run` "
                f"before the command. {describe(error)}"
            ) from error

    def close(self) -> None:
        if self._env.viewer is not None:
            self._env.viewer.close()

    def _neighbours(self, envs: Any) -> Tensor | None:
        if self._neighbour_range is None:
            return None
        places = torch.stack([agent.state.pos[envs] for agent in self._env.agents], 1)
        return (places[:, None] - places[:, :, None]).norm(dim=3) <= self._neighbour_range

    def _reset_each(self, indices: np.ndarray, seeds: np.ndarray) -> Tensor:
        for index, seed in zip(indices.tolist(), seeds.tolist(), strict=True):
            # VMAS's own `seed` would also reseed the GPU's generators, and never restore them.
            self._streams = _seeded_streams(seed)
            with self._own_streams():
                self._env.reset_at(index, return_observations=False)
        with self._own_streams():
            return _join(_observe(self._env))[indices]

    @cached_property
    def _spare(self) -> Any:
        return self._make(BLOCK, device="cpu")  # whose random streams can be lent

    def _new_block(self, number: int) -> Block:
        playing = self._streams
        with self._own_streams():
            spare = self._spare
        self._streams = _seeded_streams(number)
        with self._own_streams():
            features = _join(spare.reset())
        self._streams = playing
        return Block.of(spare, features)

    def _action(self, name: str, actions: Tensor) -> Tensor:
        rows = actions[:, self._layout.span("actions", name)]
        if self._env.continuous_actions:
            return rows
        segments = self._layout[name].action.segments
        return torch.stack([rows[:, part.start : part.stop].argmax(1) for part in segments], 1)

    @contextmanager
    def _own_streams(self) -> Iterator[None]:
        """Lend VMAS this environment's random streams.

        VMAS keeps off the global streams, but shares one set among all its environments, through
        which an evaluation would disturb training.
        """
        others, self._shared_streams[:] = self._shared_streams[:], self._streams
        try:
            yield
        finally:
            self._streams, self._shared_streams[:] = self._shared_streams[:], others


def _seeded_streams(seed: int) -> list[Any]:
    return [
        torch.Generator().manual_seed(seed).get_state(),
        np.random.RandomState(seed % 2**32).get_state(),
        random.Random(seed).getstate(),
    ]


def _observe(env: Any) -> list[Any]:
    return env.get_from_scenario(
        get_observations=True, get_rewards=False, get_infos=False, get_dones=False
    )[0]


def _flatten(value: Any) -> Tensor:
    if isinstance(value, Mapping):
        return torch.cat([_flatten(part) for part in value.values()], 1)
    return value.reshape(len(value), -1).float()


def _join(values: list[Any]) -> Tensor:
    """One value for each agent, as joint rows."""
    return torch.cat([_flatten(value) for value in values], 1)

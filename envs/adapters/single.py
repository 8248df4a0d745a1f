"""A Gymnasium environment with one agent, or a vector environment of size 1."""

from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

from maddpg.core.errors import EnvError
from maddpg.envs.adapters import older
from maddpg.envs.adapters.base import FINAL_KEYS, Adapter, Result, is_a

AGENT = "agent_0"


class TeamOfOne(Adapter):
    convention, is_guess = "Gymnasium, with one agent", True

    def __init__(self, env: Any, render_mode: str | None) -> None:
        self._is_vector = is_a(env, "VectorEnv")
        if self._is_vector and env.num_envs != 1:
            raise EnvError(
                f"env.id gave a vector environment of {env.num_envs} copies. Return one plain "
                "environment, and set env.num_envs."
            )
        if is_a(env, "VecEnv"):
            raise EnvError(
                "env.id gave a VecEnv of Stable-Baselines3. Return the plain environment, and set "
                "env.num_envs. Leave out VecNormalize too, whose statistics would not be saved "
                "with the policy: training normalises observations and rewards by itself."
            )
        super().__init__(env, [AGENT], render_mode)
        seen = self.observation_spaces[AGENT]
        self._second = seen[1] if isinstance(seen, spaces.Tuple) and len(seen) == 2 else None
        self._in_parts = all(
            isinstance(space, spaces.Tuple) for space in (seen, self.action_spaces[AGENT])
        )
        if self._in_parts:
            self.convention += ". If each entry of its Tuples is an agent, set env.tuple_of=agents"

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        observation, info = older.with_info(self._reset(seed, options), self._second)
        self.agents = [AGENT]
        return {AGENT: observation}, self._with_masks({AGENT: info})

    def step(self, actions: dict) -> Result:
        result = self.env.step(self._allowed(actions)[AGENT])
        if self._in_parts and np.size(result[1]) > 1:
            raise EnvError("step() gave a list of rewards. Set env.tuple_of=agents.")
        if isinstance(result, tuple | list):
            result = [{AGENT: part} for part in result]
        observations, rewards, terminated, truncated, infos = self._read_step(result)
        if terminated[AGENT] or truncated[AGENT]:
            self.agents = []
            resets = self.metadata.get("autoreset_mode") == AutoresetMode.SAME_STEP
            if resets and infos[AGENT].keys().isdisjoint(FINAL_KEYS):
                observations = {}  # it is the next episode's
        return observations, rewards, terminated, truncated, self._with_masks(infos)

    def _declared(self, kind: str, key: Any) -> Any:
        return getattr(self.env, f"{kind}_space")

    def _each(self, observations: Any) -> dict:
        return {AGENT: observations}

    def _own_final(self, final: Any, key: Any) -> Any:
        if not self._is_vector:
            return final
        space = older.upgrade_space(self.env.single_observation_space)
        return concatenate(space, final, create_empty_array(space))  # type: ignore[arg-type]

    def _infos(self, infos: Any) -> dict:
        return infos if AGENT in infos else {AGENT: infos}

"""Gymnasium with an entry for each agent, in a Tuple or a list: lbforaging, RWARE, highway-env."""

from typing import Any

import numpy as np
from gymnasium import spaces

from maddpg.envs.adapters import older
from maddpg.envs.adapters.base import Adapter, Result, attribute, end_all, idle_action, is_a


def entries(env: Any, kind: str) -> Any:
    """The Tuple or the list that holds this kind of space, if one does."""
    held = older.upgrade_space(getattr(env, f"{kind}_space", None))
    held = attribute(env, f"{kind}_spaces") if held is None else held
    return held if isinstance(held, spaces.Tuple | list | tuple) else None


class Tuples(Adapter):
    convention, is_guess = "Gymnasium, with an entry for each agent", True

    def __init__(self, env: Any, render_mode: str | None) -> None:
        count = len(held := entries(env, "action"))
        super().__init__(env, [f"agent_{index}" for index in range(count)], render_mode)
        self._container = tuple if isinstance(held, spaces.Tuple) else list
        self._second = self.observation_spaces["agent_1"] if count == 2 else None
        self.pays_each = False  # a step has given a reward for each agent

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        if is_a(self.unwrapped, "ForagingEnv"):
            # lbforaging spawns nobody where a player stood when the last episode ended.
            for player in self.unwrapped.players:
                player.position = (-1, -1)
        observations, infos = self._read_reset(self._reset(seed, options), self._second)
        self.agents = list(self.possible_agents)
        return observations, self._with_masks(infos)

    def step(self, actions: dict) -> Result:
        actions = self._allowed(actions)
        result = self.env.step(
            self._container(
                actions[key] if key in actions else idle_action(space)
                for key, space in self.action_spaces.items()
            )
        )
        if isinstance(info := result[-1], dict) and "agents_rewards" in info:  # highway-env
            result = (result[0], info["agents_rewards"], *result[2:])
        if not self.pays_each:
            self.pays_each = np.iterable(result[1]) and len([*result[1]]) > 1
        observations, rewards, terminated, truncated, infos = self._read_step(result)
        terminated, truncated = end_all(terminated, truncated, self.agents)
        self.agents = [k for k in self.agents if not (terminated.get(k) or truncated.get(k))]
        return observations, rewards, terminated, truncated, self._with_masks(infos)

    def _declared(self, kind: str, key: Any) -> Any:
        return entries(self.env, kind)[self._id(key)]

    def _own_final(self, final: Any, key: Any) -> Any:
        return final[self._id(key)]

    def _id(self, key: Any) -> int:
        return self.possible_agents.index(key)

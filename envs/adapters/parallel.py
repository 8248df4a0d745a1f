"""PettingZoo's parallel API, in which `env.agents` says who acts."""

from typing import Any

import numpy as np

from maddpg.core.errors import EnvError
from maddpg.envs.adapters.base import ALL, Adapter, Result, attribute, end_all


class Parallel(Adapter):
    convention = "PettingZoo's parallel API"

    def __init__(self, env: Any, render_mode: str | None) -> None:
        if not attribute(env, "possible_agents"):  # some know their agents only after a reset
            env.reset()
        agents = attribute(env, "possible_agents") or getattr(env, "agents", ())
        super().__init__(env, agents, render_mode)
        self._unity = any(k.__module__.startswith("mlagents_envs") for k in type(env).__mro__)

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        observations, infos = self._read_reset(self._reset(seed, options))
        self.agents = list(getattr(self.env, "agents", observations))
        if not self.agents:
            raise EnvError("env.agents is empty after reset(). Fill it with those who start.")
        return self._observed(observations), self._with_masks(infos)

    def step(self, actions: dict) -> Result:
        observations, rewards, terminated, truncated, infos = self._read_step(
            self.env.step(self._allowed(actions))
        )
        acted, self.agents = self.agents, list(getattr(self.env, "agents", observations))
        if ALL in terminated or ALL in truncated:
            present = [*acted, *self.agents, *observations]
            if terminated.get(ALL) or truncated.get(ALL):
                self.agents = []
            terminated, truncated = end_all(terminated, truncated, present)
        return self._observed(observations), rewards, terminated, truncated, self._with_masks(infos)

    def _observed(self, observations: dict) -> dict:
        if not self._unity:
            return observations
        return {key: _from_unity(seen) for key, seen in observations.items()}


def _from_unity(seen: Any) -> Any:
    """Unity's masks are true where an option is forbidden."""
    if not isinstance(seen, dict):
        return seen
    return seen | {"action_mask": ~np.concatenate(seen["action_mask"])}

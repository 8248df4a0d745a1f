"""The two conventions that grew from SMAC: EPyMARL's, and that of HARL and on-policy.

In both, every agent is given an action until the episode ends, and all end together.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from maddpg.core.errors import EnvError
from maddpg.envs.adapters import older
from maddpg.envs.adapters.base import Adapter, Result, idle_action
from maddpg.envs.costs import COST, share_cost

TIME_LIMITS = ("episode_limit", "bad_transition", "TimeLimit.truncated")  # marks in an info
NO_METRICS = {*TIME_LIMITS, COST}


class _Team(Adapter):
    own_state = True

    def __init__(self, env: Any, count: int, render_mode: str | None) -> None:
        super().__init__(env, [f"agent_{index}" for index in range(count)], render_mode)

    def _show(self, observations: Any, masks: Any, infos: Any = None) -> tuple[dict, dict]:
        """`infos` is one for all or one for each. Its numbers, as battle_won, are metrics."""
        names = self.possible_agents
        if infos is None or isinstance(infos, Mapping):
            common = dict(infos or {})
            costs = share_cost(common.pop(COST), names, names) if COST in common else {}
            infos = [common | ({COST: costs[name]} if name in costs else {}) for name in names]
        each = {name: dict(info or {}) for name, info in self._by_agent(infos, "infos").items()}
        for info in each.values():
            numbers = {key: x for key, x in info.items() if key not in NO_METRICS}
            info["metrics"] = numbers | dict(info.get("metrics") or {})
        for name, mask in (
            self._by_agent(masks, "available actions").items() if masks is not None else ()
        ):
            if mask is not None and not isinstance(self.action_spaces[name], spaces.Box):
                each[name]["action_mask"] = np.asarray(mask) != 0
        return self._by_agent(observations, "observations"), each

    def _finish(self, shown: tuple[dict, dict], rewards: Any, over: bool, cut: bool) -> Result:
        observations, infos = shown
        paid = self._numbers(self._by_agent(rewards, "rewards", shared=True))
        cut = cut or (over and any(info.get(k) for info in infos.values() for k in TIME_LIMITS))
        names, self.agents = self.possible_agents, [] if over or cut else self.agents
        flags = (dict.fromkeys(names, bool(flag)) for flag in (over and not cut, cut))
        return observations, paid, next(flags), next(flags), infos

    def _id(self, key: Any) -> int:
        return self.possible_agents.index(key)


class Epymarl(_Team):
    convention = "EPyMARL's MultiAgentEnv"

    def __init__(self, env: Any, render_mode: str | None) -> None:
        facts = env.get_env_info() if hasattr(env, "get_env_info") else {}
        facts = facts or {}
        self._seen = facts.get("obs_shape") or env.get_obs_size()
        self._options = facts.get("n_actions") or env.get_total_actions()
        self._limit = facts.get("episode_limit") or getattr(env, "episode_limit", None) or np.inf
        super().__init__(env, facts.get("n_agents") or env.n_agents, render_mode)

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self._reset(seed, options)
        self.agents, self._steps = list(self.possible_agents), 0
        return self._show(self.env.get_obs(), self.env.get_avail_actions())

    def step(self, actions: dict) -> Result:
        result = self.env.step([int(actions[name]) for name in self.possible_agents])
        if len(result) not in (3, 5):
            raise EnvError(f"step() must return three values or five, not {len(result)}.")
        reward, over, cut, info = (
            result[1:] if len(result) == 5 else (*result[:2], False, result[2])
        )
        self._steps += 1
        over = bool(np.all(over))
        # A runner of PyMARL's has no room for a longer episode.
        cut = not over and bool(np.all(cut) or self._steps >= self._limit)
        shown = self._show(self.env.get_obs(), self.env.get_avail_actions(), info)
        return self._finish(shown, reward, over, cut)

    def state(self) -> np.ndarray:
        return self.env.get_state()

    def _declared(self, kind: str, key: Any) -> Any:
        return spaces.Discrete(int(self._options)) if kind == "action" else _unbounded(self._seen)


class Harl(_Team):
    convention = "the lists of HARL and on-policy"
    _shared: Any  # the latest shared observations

    def __init__(self, env: Any, render_mode: str | None) -> None:
        super().__init__(env, len(env.action_space), render_mode)
        self.reset(0)
        self._all_differ = any(not np.array_equal(row, self._shared[0]) for row in self._shared)

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        observations, self._shared, masks = self._reset(seed, options)
        self.agents = list(self.possible_agents)
        return self._show(observations, masks)

    def step(self, actions: dict) -> Result:
        rows = [
            np.atleast_1d(actions[name] if name in actions else idle_action(space))
            for name, space in self.action_spaces.items()
        ]
        result = self.env.step(np.stack(rows) if len({row.shape for row in rows}) == 1 else rows)
        if len(result) != 6:
            raise EnvError(f"step() must return six values, not {len(result)}.")
        observations, self._shared, rewards, dones, infos, masks = result
        done = self._by_agent(dones, "dones", shared=True)
        # One who is done still shares its team's reward, so it waits and keeps its value.
        self.agents = [name for name in self.possible_agents if not np.all(done.get(name, True))]
        shown = self._show(observations, masks, infos)
        self._latest = shown[0]
        paid = (
            self._by_agent(rewards, "rewards")
            if np.size(rewards) > 1
            else np.ravel(rewards).repeat(len(rows))
        )
        return self._finish(shown, paid, not self.agents, False)

    def waiting(self) -> dict:
        return {name: seen for name, seen in self._latest.items() if name not in self.agents}

    def state(self) -> np.ndarray:
        rows = self._shared if self._all_differ else self._shared[:1]
        return np.concatenate([np.ravel(row) for row in rows])

    def _declared(self, kind: str, key: Any) -> Any:
        space = getattr(self.env, f"{kind}_space")[self._id(key)]
        return (
            _unbounded(space[0]) if isinstance(space, list) else space
        )  # SMAC's: a size, then parts


def is_harl(env: Any) -> bool:
    """on-policy's particle tasks declare shared observations too, and return none."""
    if hasattr(env, "share_observation_space"):
        with suppress(Exception):
            first = older.resetter(env)(0, None)
            count = len(env.action_space)
            lists = all(len(part) == count and np.ndim(part[0]) for part in first[:2])
            return isinstance(first, tuple) and len(first) == 3 and lists
    return False


def _unbounded(shape: Any) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, tuple(map(int, np.atleast_1d(shape))), np.float32)

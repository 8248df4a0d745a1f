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
from maddpg.envs.adapters.layers import layers
from maddpg.envs.costs import COST, share_cost, share_costs, with_costs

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
            infos = [infos or {}] * len(names)
        given = share_costs(self._by_agent(infos, "infos"), names, names)
        each = {name: dict(info or {}) for name, info in given.items()}
        for info in each.values():
            numbers = {k: x for k, x in info.items() if k not in NO_METRICS and x is not None}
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
        count = facts.get("n_agents") or env.n_agents
        # Beside "action_spaces", as in the first Multi-Agent MuJoCo, "n_actions" is only a width.
        self._actions = facts.get("action_spaces") or count * [
            spaces.Discrete(int(facts.get("n_actions") or env.get_total_actions()))
        ]
        self._limit = facts.get("episode_limit") or getattr(env, "episode_limit", None) or np.inf
        super().__init__(env, count, render_mode)

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self._reset(seed, options)
        self.agents, self._steps = list(self.possible_agents), 0
        return self._show(self.env.get_obs(), self.env.get_avail_actions())

    def step(self, actions: dict) -> Result:
        result = self.env.step(
            [
                int(actions[name]) if isinstance(space, spaces.Discrete) else actions[name]
                for name, space in self.action_spaces.items()
            ]
        )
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
        return self._actions[self._id(key)] if kind == "action" else _unbounded(self._seen)


class Harl(_Team):
    convention = "the lists of HARL and on-policy"
    _shared: Any  # the latest shared observations

    def __init__(self, env: Any, render_mode: str | None, reset: "Seeder") -> None:
        super().__init__(env, len(env.action_space), render_mode)
        self._reset = reset
        self.reset(0)
        self._all_differ = any(not np.array_equal(row, self._shared[0]) for row in self._shared)

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        observations, self._shared, masks = self._reset(seed, options)
        self.agents = list(self.possible_agents)
        return self._show(observations, masks)

    def step(self, actions: dict) -> Result:
        actions = self._allowed(actions)
        rows = [
            np.atleast_1d(actions[name] if name in actions else idle_action(space))
            for name, space in self.action_spaces.items()
        ]
        result = self.env.step(np.stack(rows) if len({row.shape for row in rows}) == 1 else rows)
        if len(result) not in (6, 7):
            raise EnvError(f"step() must return six values, or seven, not {len(result)}.")
        observations, self._shared, rewards, *costs, dones, infos, masks = result
        done = self._by_agent(dones, "dones", shared=True)
        # One who is done still shares its team's reward, so it waits and keeps its value.
        self.agents = [name for name in self.possible_agents if not np.all(done.get(name, True))]
        shown = self._show(observations, masks, infos)
        if costs:  # as in SafePO
            names = self.possible_agents
            shown = shown[0], with_costs(shown[1], share_cost(costs[0], names, names))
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


class Seeder:
    """`reset`. HARL's SMACv2 builds a new game in `seed()`, so only one episode's seed is given."""

    def __init__(self, env: Any) -> None:
        self._env, self._reset = env, older.resetter(env)
        self._rebuilds = self._is_seeded = False

    def __call__(self, seed: int | None, options: dict | None) -> Any:
        if self._rebuilds and (self._is_seeded or not seed):  # our probes use 0, which it has
            return self._reset(None, options)
        if self._rebuilds:
            self._is_seeded = True
            with suppress(AttributeError, NotImplementedError):
                self._env.close()
            return self._reset(seed, options)
        before = self._game()
        seeding = seed is not None and not older.takes(self._env.reset, "seed")
        if seeding:
            older.give_seed(self._env, seed)
            self._rebuilds = self._game() is not before
        if self._rebuilds and before is not self._env and hasattr(before, "close"):
            before.close()
        return self._reset(None if seeding else seed, options)

    def _game(self) -> Any:
        return layers(self._env, held_too=True)[-1]


def is_harl(env: Any, reset: Seeder) -> bool:
    """on-policy's particle tasks declare shared observations too, and return none."""
    # HARL's SMACv2 has no spaces, nor anything else to know it by, until it is seeded.
    known = ("action_space", "action_spaces", "get_obs", "agent_iter")
    unbuilt = hasattr(env, "seed") and not any(hasattr(env, name) for name in known)
    if unbuilt or hasattr(env, "share_observation_space"):
        with suppress(Exception):
            first = reset(0, None)
            count = len(env.action_space)
            lists = all(len(part) == count and np.ndim(part[0]) for part in first[:2])
            return isinstance(first, tuple) and len(first) == 3 and lists
    return False


def _unbounded(shape: Any) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, tuple(map(int, np.atleast_1d(shape))), np.float32)

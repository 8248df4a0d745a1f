"""What the adapters share. Each shows one convention as a PettingZoo parallel environment.

Its `agents` are those who must act now. One that leaves them with neither flag set is waiting.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from pettingzoo import AECEnv, ParallelEnv

from maddpg.core.errors import EnvError
from maddpg.core.spaces.layout import Agent
from maddpg.core.spaces.masks import share_out
from maddpg.core.spaces.simplex import Simplex, normalise, with_simplexes
from maddpg.core.spaces.tree import as_numbers
from maddpg.envs.adapters import layers, older
from maddpg.envs.adapters.bounds import bounds_of, nearest
from maddpg.envs.contract import Watch
from maddpg.envs.costs import COST, cost_of, share_cost, share_costs, with_costs

ALL = "__all__"
UNLISTED = "If names are not known in advance, set env.max_agents."
# Where an environment that resets itself puts the last observation of an episode.
FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
PLAIN = frozenset({int, float, np.float32, np.float64, np.int64})  # rewards that need no reading
Result = tuple[dict, dict, dict, dict, dict]


def attribute(env: Any, name: str) -> Any:
    """None if it has none. Gymnasium's wrappers do not pass attributes on."""
    value = getattr(env, name, None)
    return getattr(older.innermost(env), name, None) if value is None else value


def is_a(env: Any, kind: str) -> bool:
    """By the name of a class, whose library need not be installed."""
    return any(each.__name__ == kind for each in type(env).__mro__)


def has_slots(env: Any) -> bool:
    return getattr(type(env), "has_slots", False) is True


class Adapter(ParallelEnv):
    convention: str  # as `check_env` names it
    is_guess = False  # nothing but its spaces spoke for that
    own_state = False  # its critics are meant to see `state()`
    goes_on = False  # nobody is in the world, but some will come back

    def __init__(self, env: Any, agents: Iterable[Any], render_mode: str | None) -> None:
        self.env, self.possible_agents = env, list(agents)
        self.agents: list[Any] = []
        self.metadata = getattr(env, "metadata", None) or {}
        self.render_mode = render_mode or getattr(env, "render_mode", None)
        self.watch = Watch()
        self.older_api = False  # so far as has been seen
        self._keys = {str(key): key for key in self.possible_agents}
        if not self._keys or len(self._keys) < len(self.possible_agents):
            raise EnvError(f"possible_agents must name each agent once: {self.possible_agents}.")
        self._agents, self._known = {*self.possible_agents}, {*self.possible_agents, ALL}
        self._reset, self._mask_method, self._hidden = older.resetter(env), None, None
        if not has_slots(env):  # which asks for masks by the names that it alone knows
            self._mask_method, first = layers.mask_method(env), self.possible_agents[0]
            self._hidden = None if self._mask_method else layers.hidden_observations(env, first)
        self.observation_spaces, self.action_spaces = (
            {key: self._space(kind, key) for key in self.possible_agents}
            for kind in ("observation", "action")
        )
        self._bounds = {key: bounds_of(self._declared("action", key)) for key in self._agents}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def observation_space(self, agent: Any) -> Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: Any) -> Space:
        return self.action_spaces[agent]

    def waiting(self) -> dict:
        """An observation for each agent that waits, for a time limit to bootstrap from."""
        return {}

    def state(self) -> np.ndarray:
        if is_a(self.unwrapped, "magent_parallel_env"):
            return _magent_state(self.env)
        state = attribute(self.env, "state")
        state = (
            state if isinstance(getattr(type(self.unwrapped), "state", 0), property) else state()
        )
        if not isinstance(state, Mapping | tuple):
            return state
        space = older.upgrade_space(attribute(self.env, "state_space"))
        if not isinstance(space, spaces.Dict | spaces.Tuple):
            return _joined(state)
        try:
            return np.asarray(spaces.flatten(space, state))
        except (LookupError, TypeError, ValueError, AssertionError) as error:
            raise EnvError(f"state() does not fit state_space, {space}: {error!r}") from error

    def render(self) -> Any:
        return older.render(self.env, self.render_mode) if hasattr(self.env, "render") else None

    def close(self) -> None:
        if hasattr(self.env, "close"):
            with suppress(NotImplementedError):  # as in PyMARL's base class
                self.env.close()

    def random_steps(self, seed: int) -> Iterator[Result]:
        """The steps of an episode at random."""
        rng = np.random.default_rng(seed)
        agents = {
            key: Agent(str(key), self.observation_space(key), space)
            for key, space in self.action_spaces.items()
        }
        seen, infos = self.reset(seed=seed)
        while self.agents:
            actions = {k: agents[k].random_action(rng, seen[k], infos.get(k)) for k in self.agents}
            seen, *_, infos = result = self.step(actions)
            yield result

    @property
    def unwrapped(self) -> Any:
        return older.innermost(self.env)

    def _space(self, kind: str, key: Any) -> Any:
        space = with_simplexes(self._upgraded(self._declared(kind, key)))
        return deepcopy(space) if kind == "action" else space  # its bounds may change in place

    def _allowed(self, actions: dict) -> dict:
        """The actions, within the bounds that their spaces have now."""
        for key in self._agents.intersection(actions):
            if bounds_of(self._declared("action", key)) != self._bounds[key]:
                self.watch.note("changing bounds", key)
                actions = {**actions, key: nearest(self._space("action", key), actions[key])}
        return actions

    def _declared(self, kind: str, key: Any) -> Any:
        """From a method, a dict or a list by agent, or one space for all."""
        name = f"{kind}_space"
        single, inherited = getattr(self.env, name, None), getattr(type(self.env), name, None)
        defaults = getattr(ParallelEnv, name), getattr(AECEnv, name)
        if callable(single) and inherited not in defaults:
            return single(key)
        held = self._upgraded(attribute(self.env, f"{name}s") or single)
        if isinstance(held, list | tuple) and len(held) == len(self.possible_agents):
            return held[self.possible_agents.index(key)]
        if isinstance(held, Mapping) and key in held.keys():  # noqa: SIM118 (a Dict's `in` differs)
            return held[key]
        if not isinstance(held, Space):
            raise EnvError(f"There is no {kind} space for '{key}'. Define {name}(agent).")
        return held

    def _upgraded(self, space: Any) -> Any:
        upgraded = older.upgrade_space(space)
        self.older_api |= upgraded is not space
        return upgraded

    def _read_reset(self, result: Any, second: Any = None) -> tuple[dict, dict]:
        observations, infos = older.with_info(result, second)
        self.older_api |= observations is result
        return self._by_agent(observations, "observations"), self._infos(infos)

    def _read_step(self, result: Any) -> Result:
        if not isinstance(result, tuple | list) or len(result) not in (4, 5, 6):
            found = len(result) if isinstance(result, tuple | list) else type(result).__name__
            raise EnvError(
                "step() must return five values: observations, rewards, terminations, truncations "
                "and infos; or six, with costs third; or the older API's four. It returned "
                f"{found}."
            )
        observations, infos = self._by_agent(result[0], "observations"), self._infos(result[-1])
        if len(result) == 6:
            if not isinstance(result[-1], Mapping | list | tuple):
                raise EnvError("step() returned six values, but the last is no info.")
            infos, result = with_costs(infos, self._costs(result[2])), (*result[:2], *result[3:])
        terminated = self._by_agent(result[2], "terminations", shared=True)
        if len(result) == 4:
            self.older_api = True
            terminated, truncated = older.split_dones(terminated, infos)
        else:
            truncated = self._by_agent(result[3], "truncations", shared=True)
        rewards = self._numbers(self._by_agent(result[1], "rewards", shared=True))
        for key in (key for key, cut in truncated.items() if cut and infos.get(key)):
            for name in (name for name in FINAL_KEYS if infos[key].get(name) is not None):
                observations = {**observations, key: self._own_final(infos[key][name], key)}
        for key in (k for k, x in infos.items() if hasattr(x, "keys") and "final_info" in x):
            if isinstance(final := infos[key]["final_info"], Mapping):  # it has reset itself
                last = {name: final[name] for name in (COST, "metrics") if name in final}
                infos = {**infos, key: {**infos[key], **last}}
        return observations, rewards, terminated, truncated, infos

    def _costs(self, cost: Any) -> dict:
        """By agent, from a cost that stands beside their infos."""
        if is_a(self.env, "SafeMAEnv"):  # Safety-Gymnasium gives each limb the robot's one cost
            cost = cost[self.possible_agents[0]]
        payers = self.agents or [*self.waiting()] or self.possible_agents
        return share_cost(cost, self.possible_agents, payers)

    def _by_agent(self, value: Any, what: str, shared: bool = False) -> dict:
        """From a dict, a sequence in the agents' order or, if `shared`, one value for all."""
        if hasattr(value, "keys"):
            if self._known.issuperset(value):
                return value
            return {self._keys.get(str(key), key): each for key, each in value.items()}
        sized = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        if sized and len(value) == len(self.possible_agents):
            return dict(zip(self.possible_agents, value, strict=True))
        if shared and (not sized or np.size(value) == 1):
            return dict.fromkeys(self.agents, value[0] if sized else value)
        found = f"{len(value)} values" if sized else f"a {type(value).__name__}"
        raise EnvError(
            f"The {what} came as {found}, and there are {len(self.possible_agents)} agents. Give "
            "a dict by agent, or one value for each in order."
        )

    def _numbers(self, rewards: dict) -> dict:
        if not self._agents.issuperset(rewards):
            rewards = self._agents_only(rewards)
        if PLAIN.issuperset(map(type, rewards.values())):
            return rewards
        numbers = {}
        for key, reward in rewards.items():
            try:
                numbers[key] = float(as_numbers(reward).item())
            except ValueError as error:
                raise EnvError(
                    f"The reward of '{key}' must be one number, but {reward!r:.60} came."
                ) from error
        return numbers

    def _agents_only(self, rewards: dict) -> dict:
        """A total under "__all__" may stand beside the agents' own rewards."""
        own = {key: reward for key, reward in rewards.items() if key != ALL}
        strangers = [key for key in own if key not in self._agents]
        if strangers or (rewards[ALL] and not any(own.values())):
            raise EnvError(
                f"step() pays {strangers or [ALL]}, but the agents are {self.possible_agents}, so "
                "those rewards would be lost. Pay each agent under its name in possible_agents. "
                f"{UNLISTED}"
            )
        return own

    def _infos(self, infos: Any) -> dict:
        if infos is None:
            return {}
        infos = self._by_agent(infos, "infos")
        own = share_costs(infos, self.possible_agents, self.agents)
        if self._known.issuperset(infos) and cost_of(infos.get(ALL)) is None:
            return own
        each = share_out(own, self.possible_agents)
        common = {**infos, **infos.get(ALL, {}), **infos.get("__common__", {})}
        if COST in common and COST not in self._agents:  # it would count once for each agent
            shares = self._costs(common[COST])
            for key, info in each.items():
                info[COST] = (own.get(key) or {}).get(COST, shares.get(key))
        return each

    def _with_masks(self, infos: dict) -> dict:
        """Add the masks that the environment gives only when it is asked, or a wrapper hides."""
        if self._mask_method is None and self._hidden is None:
            return infos
        name, (method, arguments, in_wrapper) = "action_mask", self._mask_method or (None, 0, False)
        # A wrapper may forbid more than the info does.
        asked = [k for k in self.agents if in_wrapper or (infos.get(k) or {}).get(name) is None]
        if not asked:
            return infos
        if method is None:
            seen = self._each(self._hidden())  # type: ignore[misc]
            masks = {key: layers.mask_in(seen.get(key)) for key in asked}
        elif arguments:
            masks = {key: method(self._id(key)) for key in asked}
        else:
            masks = {key: own.get(name) for key, own in self._infos({name: method()}).items()}
        infos = {**infos}
        for key in asked:
            own = infos[key] = {**(infos.get(key) or {})}
            own[name if own.get(name) is None else "action_masks"] = masks.get(key)
        return infos

    def _each(self, observations: Any) -> dict:
        return self._by_agent(observations, "observations")

    def _own_final(self, final: Any, key: Any) -> Any:
        """An agent's part of the last observation in its info, which may be everyone's."""
        return final[key] if isinstance(final, Mapping) and key in final else final

    def _id(self, key: Any) -> Any:
        """What the environment itself calls an agent."""
        return key


def _magent_state(env: Any) -> np.ndarray:
    """MAgent2 cannot draw an army that has no survivor, so that one is left out."""
    game = older.innermost(env)
    armies = game._all_handles
    game._all_handles = [army for army in armies if game.env.get_num(army)]
    try:
        return env.state()
    finally:
        game._all_handles = armies


def _joined(value: Any) -> np.ndarray:
    if isinstance(value, Mapping):
        value = tuple(value[key] for key in sorted(value, key=str))
    return np.concatenate([*map(_joined, value)]) if isinstance(value, tuple) else np.ravel(value)


def end_all(terminated: dict, truncated: dict, present: Iterable[Any]) -> tuple[dict, dict]:
    """The flags without "__all__", which ends everyone who is `present`."""
    terminated, truncated = dict(terminated), dict(truncated)
    ended, cut = terminated.pop(ALL, False), truncated.pop(ALL, False)
    for key in present if ended or cut else ():
        if not (terminated.get(key) or truncated.get(key)):
            terminated[key], truncated[key] = bool(ended), not ended
    return terminated, truncated


def idle_action(space: Any) -> Any:
    """For an agent that has left an environment which still wants an action from everyone."""
    if isinstance(space, spaces.Dict):
        return {key: idle_action(child) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(idle_action, space.spaces))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return space.start.copy()
    zeros = np.zeros(space.shape, space.dtype)
    if isinstance(space, Simplex):
        return normalise(zeros)
    return zeros.clip(space.low, space.high) if isinstance(space, spaces.Box) else zeros

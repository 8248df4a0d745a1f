"""Agents that are not listed in advance, shown as a fixed list of slots.

Each kind of agent has twice `env.max_agents` slots: at one step, all may leave and as many arrive,
and a slot stays empty for a step so that no return or memory passes to its next holder.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from gymnasium import Space

from maddpg.core.errors import EnvError, refuse_if
from maddpg.envs.adapters import layers, older
from maddpg.envs.adapters.base import ALL, attribute
from maddpg.envs.config import EnvConfig
from maddpg.envs.costs import COST
from maddpg.envs.messages import NEIGHBOURS, SPELLINGS, named_neighbours

NO_AGENTS = (ALL, "__common__", COST, "metrics")  # keys beside those of agents
NAMING = (
    "With env.max_agents and several kinds or teams, what is left of a name without its digits "
    "must show its team and its spaces, as in car_1 and bus_2. env.teams takes patterns: car_*."
)


class Kind(NamedTuple):
    """Agents that can take each other's slots."""

    teams: list[str]
    observation_space: Space
    action_space: Space
    stem: str = ""  # of their names, if a policy must tell them from others by it


class Slots:
    """It follows its environment's convention, which is PettingZoo's parallel one or RLlib's."""

    has_slots = True

    def __init__(self, env: Any, config: EnvConfig, lists_agents: bool) -> None:
        """If it `lists_agents`, `env.agents` says who acts, and otherwise the observations do."""
        self.env, self._config, self._lists_agents = env, config, lists_agents
        self._reset, self._mask_method = older.resetter(env), layers.mask_method(env)
        self._held: dict[Any, str] = {}  # by name: the slot of each agent that is alive
        self._absent: dict[Any, str | None] = {}  # those listed or gone, and the slot they had
        first = older.with_info(self._reset(0, None))[0]
        refuse_if(not isinstance(first, Mapping), "env.max_agents needs observations by name.")
        self._listed = [*(attribute(env, "possible_agents") or ())]
        names = [*first, *self._listed]
        refuse_if(not names, "reset() gave no observations. Give one to each agent that starts.")
        self._by_stem = False  # names may be anything while all agents are alike
        one = Kind([], self._space("observation", names[0]), self._space("action", names[0]))
        self._by_stem = any(self._kind_of(name) != one for name in names)
        self._kinds = self._name_slots(names)
        self.possible_agents, self.agents = list(self._kinds), list[str]()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    @property
    def unwrapped(self) -> Any:
        return older.innermost(self.env)

    def observation_space(self, slot: str) -> Space:
        return self._kinds[slot].observation_space

    def action_space(self, slot: str) -> Space:
        return self._kinds[slot].action_space

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        observations, infos = older.with_info(self._reset(seed, options))
        self._held, self._absent = {}, dict.fromkeys(self._listed)
        slots = self._seat(observations, ended=set())
        return _renamed(observations, slots), self._infos(infos, slots)

    def step(self, actions: dict) -> Any:
        own = {name: actions[slot] for name, slot in self._held.items() if slot in actions}
        result = self.env.step(own)
        if not (isinstance(result, tuple | list) and len(result) in (4, 5, 6)):
            return result  # the adapter says what is wrong with it
        observations, rewards, *rest, infos = result
        if not all(isinstance(each, Mapping) for each in (observations, rewards, *rest[-2:])):
            raise EnvError("With env.max_agents, step() must return dicts by name.")
        ended = {name for flags in rest[-2:] for name, flag in flags.items() if flag}
        slots = self._seat(observations, ended)
        late = [name for name in rewards if name not in (*slots, *NO_AGENTS) and rewards[name]]
        paid = slots | {name: self._empty_slot(name, {*slots.values()}) for name in late}
        costs = [_renamed(each, paid) for each in rest[:-2]]
        flags = [_renamed(each, slots) for each in rest[-2:]]
        seen, earned = _renamed(observations, slots), _renamed(rewards, slots)
        for name in late:
            earned[paid[name]] = earned.get(paid[name], 0) + rewards[name]
        return seen, earned, *costs, *flags, self._infos(infos, paid)

    def _empty_slot(self, name: Any, taken: set[str]) -> str:
        """A reward after an agent's end counts in its team's score, and for no other agent."""
        if name not in self._absent:
            raise EnvError(f"step() pays '{name}', who has not been in this episode.")
        own = self._absent[name]
        slot = own if own and own not in taken else self._free_slot(name, taken)
        if slot is None:
            raise EnvError(f"step() pays '{name}', who has left. Raise env.max_agents for room.")
        return slot

    def _free_slot(self, name: Any, taken: set[str]) -> str | None:
        kind = self._kind_of(name)
        return next((s for s, own in self._kinds.items() if s not in taken and own == kind), None)

    def _name_slots(self, names: list) -> dict[str, Kind]:
        """A policy finds the actor for a new name by that name less its digits."""
        kinds: dict[str, Kind] = {}
        for name in names:
            if (kind := self._kind_of(name)) in kinds.values():
                continue
            start, *rest = re.split(r"\d+", str(name) if self._by_stem else "slot_0")
            own = [f"{start}{n}{''.join(rest)}" for n in range(2 * (self._config.max_agents or 0))]
            refuse_if(
                own[0] in kinds or self._config.teams_of(own[0]) != kind.teams,
                f"'{name}' does not show its kind. {NAMING}",
            )
            kinds |= dict.fromkeys(own, kind)
        return kinds

    def _kind_of(self, name: Any) -> Kind:
        spaces = self._space("observation", name), self._space("action", name)
        stem = re.sub(r"\d+", "", str(name)) if self._by_stem else ""
        return Kind(self._config.teams_of(str(name)), *spaces, stem)

    def _space(self, kind: str, name: Any) -> Space:
        env = self.env
        own = getattr(type(env), f"get_{kind}_space", None)
        if own is not None and not own.__module__.startswith("ray."):
            return older.upgrade_space(own(env, name))
        space = getattr(env, f"{kind}_space", None)
        if callable(space):
            return older.upgrade_space(space(name))
        space = older.upgrade_space(attribute(env, f"{kind}_spaces") or space)
        if isinstance(space, Mapping) and name in space.keys():  # noqa: SIM118 (a Dict's `in` differs)
            return space[name]
        if not isinstance(space, Space):
            raise EnvError(f"There is no {kind} space for '{name}'. Define {kind}_space(agent).")
        return space

    def _seat(self, observations: Mapping, ended: set) -> dict[Any, str]:
        """The slots of all who were alive before this step, or are now."""
        listed = getattr(self.env, "agents", None) if self._lists_agents else None
        acting = [
            name for name in (observations if listed is None else listed) if name not in ended
        ]
        slots = dict(self._held)
        # One that drops out of env.agents with no flag is waiting, and keeps its slot.
        alive = dict.fromkeys([*(name for name in slots if name not in ended), *acting])
        arriving = [name for name in alive if name not in slots]
        if len(alive) > (most := self._config.max_agents or 0):
            raise EnvError(
                f"With '{arriving[-1]}', {len(alive)} agents are alive, but env.max_agents is "
                f"{most}. Raise it, or terminate each agent that leaves."
            )
        for name in arriving:
            if (slot := self._free_slot(name, {*slots.values()})) is None:
                raise EnvError(
                    f"'{name}' is of another kind than all who start. List one name of each kind "
                    f"in possible_agents. {NAMING}"
                )
            slots[name] = slot
        self._held = {name: slots[name] for name in alive}
        self._absent |= {name: slots.get(name, self._absent.get(name)) for name in ended}
        self.agents = [slots[name] for name in acting]
        return slots

    def _infos(self, infos: Any, slots: Mapping[Any, str]) -> dict:
        """Names of neighbours become slots too, and masks come along from wherever they are."""
        by_text = {str(name): slot for name, slot in self._held.items()}
        gone = set[str]()
        infos, (ask, arguments, _) = {**(infos or {})}, self._mask_method or (None, 0, False)
        masks = ask() if ask and not arguments else infos.pop("action_mask", {})
        for name in slots:
            info = infos[name] = {**(infos.get(name) or {})}
            if info.get("action_mask") is None and slots[name] in self.agents:
                mask = ask(name) if ask and arguments else masks.get(name)
                info |= {} if mask is None else {"action_mask": mask}
            try:
                heard = named_neighbours(name, info)
            except EnvError:  # it is a fault only where agents exchange messages
                continue
            if heard is not None:
                infos[name] = {key: x for key, x in info.items() if key not in SPELLINGS}
                infos[name][NEIGHBOURS] = [by_text[each] for each in heard if each in by_text]
                for each in (each for each in heard if each not in by_text):
                    gone = gone or {*map(str, self._absent), *self._kinds}
                    if each not in gone:  # to be refused, if neighbours are read
                        infos[name][NEIGHBOURS].append(each)
        return _renamed(infos, slots)


def _renamed(values: Any, slots: Mapping[Any, str]) -> Any:
    if not isinstance(values, Mapping):
        return values
    return {slots.get(key, key): x for key, x in values.items() if key in slots or key in NO_AGENTS}

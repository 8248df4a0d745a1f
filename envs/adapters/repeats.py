"""Wrappers that repeat a step, such as a frame skip, add up rewards but keep only the last info.

So each wrapper that may repeat is watched, and the costs that it would drop are added back.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import reduce
from itertools import pairwise, takewhile
from typing import Any

from maddpg.envs.adapters.layers import layers
from maddpg.envs.costs import COST, add, add_costs, cost_of, named, read_once, share_costs

LIBRARIES = ("gymnasium.", "gym.", "pettingzoo.", "supersuit.", "maddpg.")
REPEATS = re.compile("skip|repeat|atari", re.IGNORECASE)  # in the names of those of theirs that do
WHOLE, THIRD = object(), object()  # where a cost is no agent's: in one info, or beside the reward


def keep_costs(env: Any, above: Any = None) -> None:
    """For each layer of a PettingZoo parallel environment, or for those `above` one of them."""
    pairs = takewhile(lambda pair: pair[0] is not above, pairwise(layers(env, held_too=True)))
    for outer, inner in reversed([*pairs]):
        repeats = REPEATS.search(type(outer).__name__)
        source = getattr(getattr(type(outer), "step", None), "__module__", None)
        if not (source and hasattr(outer, "__dict__") and hasattr(inner, "__dict__")):
            continue
        if hasattr(inner, "agent_iter"):
            if repeats:
                _Turns(env, inner)
        elif repeats or not source.startswith(LIBRARIES):
            _Steps(outer, inner)


class _Tap(ABC):
    """Stands in for `step` in two layers, and keeps what the inner one cost during the outer's."""

    def __init__(self, outer: Any, inner: Any) -> None:
        self._outer_step, self._inner_step, self._inner = outer.step, inner.step, inner
        self._costs: list[dict] = []
        vars(outer)["step"], vars(inner)["step"] = self.outer_step, self.inner_step

    def outer_step(self, *arguments: Any, **keywords: Any) -> Any:
        self._costs = []
        return self._restored(self._outer_step(*arguments, **keywords))

    def inner_step(self, *arguments: Any, **keywords: Any) -> Any:
        result = self._inner_step(*arguments, **keywords)
        self._costs.append(self._read(result))
        return result

    @abstractmethod
    def _read(self, result: Any) -> dict:
        """The costs of one inner step."""

    @abstractmethod
    def _restored(self, result: Any) -> Any:
        """The outer step's result, with all of those."""


class _Turns(_Tap):
    """An AEC environment's costs are taken from its infos after each turn."""

    def _read(self, result: Any) -> dict:
        game = self._inner
        return read_once(share_costs(game.infos, game.possible_agents, game.agents), game.infos)

    def _restored(self, result: Any) -> Any:
        return *result[:-1], reduce(add_costs, self._costs, result[-1])


class _Steps(_Tap):
    def _read(self, result: Any) -> dict:
        """A copy of each cost, by its place."""
        if not isinstance(result, tuple) or len(result) < 3:
            return {}
        infos = result[_info_index(result)]
        costs = {key: cost_of(info) for key, info in _entries(infos) if isinstance(info, Mapping)}
        costs.pop(COST, None)
        costs[WHOLE] = cost_of(infos)
        if len(result) == 7 or (len(result) == 6 and isinstance(result[-1], Mapping)):
            costs[THIRD] = result[len(result) - 4]
        return {place: add(None, cost) for place, cost in costs.items()}

    def _restored(self, result: Any) -> Any:
        totals = {}
        for place, cost in self._read(result).items() if len(self._costs) > 1 else ():
            each = [costs[place] for costs in self._costs if place in costs]
            # Any other value shows that the wrapper has seen to the costs itself.
            if each and named(cost) == named(each[-1]) != named(total := reduce(add, each)):
                totals[place] = total
        if not totals:
            return result
        parts, index = list(result), _info_index(result)
        if THIRD in totals:
            parts[len(result) - 4] = totals[THIRD]
        if isinstance(result[index], Mapping | list | tuple):
            infos: Any = (dict if isinstance(result[index], Mapping) else list)(result[index])
            replaced: dict[int, dict] = {}  # so that an info which agents share stays shared
            for key, info in _entries(result[index]):
                if key in totals:
                    infos[key] = replaced.setdefault(id(info), {**info, COST: totals[key]})
            parts[index] = {**infos, COST: totals[WHOLE]} if WHOLE in totals else infos
        return tuple(parts)


def _info_index(result: tuple) -> int:
    """In HARL's convention the available actions come last."""
    return -2 if len(result) > 5 and not isinstance(result[-1], Mapping) else -1


def _entries(infos: Any) -> Any:
    if isinstance(infos, Mapping):
        return infos.items()
    return enumerate(infos) if isinstance(infos, list | tuple) else ()

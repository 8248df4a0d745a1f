"""Finding an agent's action mask, and reading it by Gymnasium's conventions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from maddpg.core.errors import EnvError
from maddpg.core.spaces.tree import Path, as_numbers, leaves, pick

MASK_KEYS = ("action_mask", "action_masks")
LIKELY_KEYS = ("avail_actions", "available_actions")  # masks, if they have a mask's size
LIST_KEYS = ("legal_actions", "legal_moves")  # the options themselves, if there is no mask
ALL_KEYS = frozenset(MASK_KEYS + LIKELY_KEYS + LIST_KEYS)
FORBIDDEN, ALLOWED, FIXED_ON = range(3)


class Mask(NamedTuple):
    """Over an action's columns. A bit that is fixed at 1 is no choice, so it is not `allowed`."""

    allowed: np.ndarray
    fixed_on: np.ndarray | None = None


class _Part:
    """An action space, or a part of one that can have a mask of its own."""

    def __init__(self, space: Any) -> None:
        self.space = space
        self.children: dict[Any, _Part] = {}
        if isinstance(space, spaces.Dict):
            self.children = {key: _Part(child) for key, child in space.spaces.items()}
        elif isinstance(space, spaces.Tuple | spaces.MultiDiscrete) and space.shape != ():
            self.children = {index: _Part(space[index]) for index in range(len(space))}
        self.is_bits = isinstance(space, spaces.MultiBinary)
        self.discrete: np.ndarray = np.concatenate(
            [np.full(spaces.flatdim(s), not isinstance(s, spaces.Box)) for _, s in leaves(space)]
        )
        self.options = int(self.discrete.sum())

    def read(self, mask: Any, can_fix: bool) -> np.ndarray:
        """A mask is nested as for `Space.sample`, or flat over the discrete options."""
        if mask is None:
            return np.full(len(self.discrete), ALLOWED, np.int8)
        if self.children and (parts := self._split(mask)) is not None:
            rows = [child.read(parts.get(key), can_fix) for key, child in self.children.items()]
            return np.concatenate(rows)
        if not self.options:
            raise ValueError(f"cannot be obeyed: {self.space} takes no mask. Give None for it")
        flat = as_numbers(mask).ravel()
        if len(flat) != self.options:
            raise ValueError(
                f"has {len(flat)} entries. Give it one for each of the {self.options} discrete "
                f"options of {self.space}"
            )
        if flat.dtype.kind == "f" and not flat.min() >= 0:
            raise ValueError(f"holds {flat.min()}. Give 1 for an allowed option, and else 0")
        if self.is_bits and can_fix and flat.dtype.kind in "iu":
            return np.select([flat == 0, flat == 1], [FORBIDDEN, FIXED_ON], ALLOWED)
        if self.options == len(self.discrete):
            return flat.astype(bool)
        row = np.ones(len(self.discrete), bool)
        row[self.discrete] = flat != 0
        return row

    def _split(self, mask: Any) -> Mapping | None:
        if isinstance(mask, Mapping):
            if unknown := mask.keys() - self.children.keys():
                raise ValueError(f"has the key {unknown.pop()!r}, which {self.space} lacks")
            return mask
        nested = isinstance(mask, tuple | list) and len(mask) == len(self.children)
        if nested and any(part is None or np.iterable(part) for part in mask):
            return dict(zip(self.children, mask, strict=True))
        return None


class MaskReader:
    def __init__(self, observation_space: Space, action_space: Space, agent: str) -> None:
        self.agent, self._root = agent, _Part(action_space)
        self._has_bits = any(isinstance(s, spaces.MultiBinary) for _, s in leaves(action_space))
        self.path: Path | None = None  # of a mask that the observation space declares
        self.declares_fixing = False  # its bits can be a 2, so a 1 fixes one
        declared = list(leaves(observation_space))
        for key in MASK_KEYS + LIKELY_KEYS:
            found = [(p[: p.index(key) + 1], leaf) for p, leaf in declared if key in p]
            path = min((path for path, _ in found), key=len, default=None)
            parts = [leaf for own, leaf in found if own == path]
            size = sum(int(np.prod(leaf.shape)) for leaf in parts)
            if path and (key in MASK_KEYS or size == self._root.options):
                self.path, self.declares_fixing = path, any(map(_reaches_two, parts))
                break

    def __call__(self, observation: Any, info: Any) -> Mask | None:
        """What the observation's mask and the info's both allow, if there is either."""
        row: np.ndarray | None
        if self.path is not None:
            row = self._read(self.path[-1], pick(observation, self.path), self.declares_fixing)
        else:
            row = self._find(observation)
        if info:
            row = _both(row, self._find(info, listed=row is None))
        if row is None:
            return None
        if not self._has_bits:
            return Mask(row if row.dtype == bool else row == ALLOWED)
        return Mask(row == ALLOWED, row == FIXED_ON)

    def _find(self, source: Any, listed: bool = True) -> np.ndarray | None:
        if not hasattr(source, "keys") or ALL_KEYS.isdisjoint(source):
            return None
        row = None
        for key in MASK_KEYS:
            if (mask := source.get(key)) is not None:
                row = _both(row, self._read(key, mask, True))
        if row is not None:
            return row
        space = self._root.space
        for key in LIKELY_KEYS:
            if (mask := source.get(key)) is not None and self._fits(key, mask):
                return self._read(key, mask, True)
        for key in LIKELY_KEYS + LIST_KEYS if listed and isinstance(space, spaces.Discrete) else ():
            if np.iterable(given := source.get(key)) and (given := [*given]):
                return self._listed(key, np.array(given), space)
        return None

    def _fits(self, key: str, mask: Any) -> bool:
        try:
            self._root.read(mask, True)
        except ValueError:
            return False
        if not isinstance(space := self._root.space, spaces.Discrete):
            return True
        flat = as_numbers(mask).ravel()
        if space.start == 0 and flat.dtype.kind in "iu" and sorted(flat.tolist()) == [0, 1]:
            raise EnvError(
                f"The {key} of '{self.agent}', {flat.tolist()}, has two readings: a mask that "
                f"allows only option {flat.argmax()}, or a list of both options. Name it "
                "action_mask if it is a mask, or legal_actions if it is a list."
            )
        return bool(flat.min() >= 0 and flat.max() <= 1)

    def _listed(self, key: str, given: np.ndarray, space: Any) -> np.ndarray | None:
        if given.dtype.kind not in "biu" or given.ndim > 1:  # the game's own notation
            return None
        options, repeats = space.start + np.arange(space.n), len(np.unique(given)) < len(given)
        if given.dtype == bool or (repeats and len(given) == space.n > 2 and given.max() <= 1):
            return self._read(key, given, False)
        if repeats and len(given) == space.n and given.max() <= 1:
            raise EnvError(
                f"The {key} of '{self.agent}' has two readings: {given.tolist()} is a mask, but "
                "[0, 1] would be a list of both options. Name it action_mask if it is a mask."
            )
        if not np.isin(given, options).all():
            raise EnvError(f"The {key} of '{self.agent}', {given}, are not all options of {space}.")
        return np.isin(options, given)

    def _read(self, key: str, mask: Any, can_fix: bool) -> np.ndarray:
        try:
            return self._root.read(mask, can_fix)
        except ValueError as error:
            raise EnvError(f"The {key} of '{self.agent}' {error}.") from error


def share_out(info: Mapping, agents: list) -> dict[Any, dict]:
    """Each agent's info, from one whose other keys hold for all, or hold a mask for each."""
    shared = {key: value for key, value in info.items() if key not in agents}
    shared |= shared.pop("__common__", {})
    infos = {agent: dict(shared) for agent in agents}
    for key in ALL_KEYS & shared.keys():
        masks = shared[key]
        if hasattr(masks, "keys"):
            masks = masks if any(agent in masks for agent in agents) else None
        elif np.iterable(masks) and [*map(np.iterable, masks)] == [True] * len(agents):
            masks = dict(zip(agents, masks, strict=True))
        else:
            masks = None
        for agent in agents if masks is not None else ():
            infos[agent][key] = masks.get(agent)
    for agent in agents:
        if hasattr(own := info.get(agent), "keys"):
            infos[agent].update(own)  # type: ignore[arg-type]
    return infos


def _both(row: np.ndarray | None, other: np.ndarray | None) -> np.ndarray | None:
    if row is None or other is None:
        return other if row is None else row
    return np.where(row == ALLOWED, other, row)


def _reaches_two(leaf: Any) -> bool:
    """A mask that is declared as 0s and 1s can only say which bits are allowed."""
    if isinstance(leaf, spaces.Box):
        return bool(leaf.high.max() >= 2)
    return isinstance(leaf, spaces.MultiDiscrete) and bool(leaf.nvec.max() > 2)

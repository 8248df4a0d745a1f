"""An action as one row: Box values, one-hot choices and bits."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from maddpg.core.errors import EnvError
from maddpg.core.spaces.tree import assemble, leaves, pick

MAX_BOUND = 1e30  # float32's maximum is a common way to write "unbounded"


class Segment(NamedTuple):
    kind: Literal["box", "choice", "bits"]
    start: int
    stop: int


class ActionCodec:
    """Networks give a Box in [-1, 1]; `unit * scale + offset` is in the environment's units."""

    def __init__(self, space: Space, agent: str) -> None:
        self.space, self.agent = space, agent
        self.leaves: list[tuple[Any, slice]] = []
        self.segments: list[Segment] = []
        self.width = 0
        for _, leaf in leaves(space, f"The action space of '{agent}'"):
            start = self.width
            kind, widths = _parts(leaf)
            for width in widths:
                self.segments.append(Segment(kind, self.width, self.width + width))
                self.width += width
            self.leaves.append((leaf, slice(start, self.width)))
        self.scale, self.offset = np.ones(self.width, np.float32), np.zeros(self.width, np.float32)
        self.continuous = np.zeros(self.width, bool)
        for leaf, columns in self.leaves:
            if isinstance(leaf, spaces.Box):
                low, high = leaf.low.ravel().astype(float), leaf.high.ravel().astype(float)
                if not leaf.is_bounded() or max(-low.min(), high.max()) > MAX_BOUND:
                    raise EnvError(
                        f"The action space of '{agent}' is unbounded: {leaf}. Give it finite "
                        "bounds, such as Box(-1, 1, shape), and rescale inside the environment."
                    )
                self.scale[columns], self.offset[columns] = (high - low) / 2, (high + low) / 2
                self.continuous[columns] = True

    def decode(self, row: np.ndarray) -> Any:
        """The member of the action space that `row`, in the environment's units, stands for."""
        values = [_decode(leaf, row[columns]) for leaf, columns in self.leaves]
        return assemble(self.space, iter(values))

    def encode(self, action: Any) -> np.ndarray:
        """The row that a network would give for `action`. A Box is clipped to its bounds."""
        parts = []
        for path, leaf in leaves(self.space, ""):
            value: Any = np.reshape(pick(action, path), leaf.shape)
            if not isinstance(leaf, spaces.Box):
                if (value % 1).any() or not leaf.contains(value := value.astype(leaf.dtype)):
                    raise ValueError(f"{value} is not in {leaf}")
                value = spaces.flatten(leaf, value)
            parts.append(np.asarray_chkfinite(value, float).ravel())
        row = (np.concatenate(parts) - self.offset) / np.where(self.scale, self.scale, 1)
        return row.clip(-1, 1)

    def mask(self, observation: Any, info: Any) -> np.ndarray | None:
        """The columns allowed by an `action_mask` in the observation or the info, if any."""
        for source in (observation, info):
            if isinstance(source, Mapping) and source.get("action_mask") is not None:
                return self._encode_mask(source["action_mask"])
        return None

    def _encode_mask(self, mask: Any) -> np.ndarray:
        flat, discrete = _flatten_mask(mask, self.space), ~self.continuous
        if len(flat) != discrete.sum():
            raise EnvError(
                f"The action_mask of '{self.agent}' has {len(flat)} entries. Give it one for "
                f"each of the {discrete.sum()} discrete options of {self.space}."
            )
        allowed = np.ones(self.width, bool)
        allowed[discrete] = flat
        return allowed


def _parts(leaf: Any) -> tuple[Literal["box", "choice", "bits"], list[int]]:
    if isinstance(leaf, spaces.MultiDiscrete):
        return "choice", leaf.nvec.ravel().tolist()
    if isinstance(leaf, spaces.Discrete):
        return "choice", [int(leaf.n)]
    return "box" if isinstance(leaf, spaces.Box) else "bits", [spaces.flatdim(leaf)]


def _decode(leaf: Any, row: np.ndarray) -> Any:
    if isinstance(leaf, spaces.Discrete):
        return int(leaf.start + row.argmax())  # mpe2 changes a 0-d array in place
    if isinstance(leaf, spaces.Box):
        value = row if leaf.dtype is None or leaf.dtype.kind == "f" else np.rint(row)
        value = np.minimum(np.maximum(value.reshape(leaf.shape), leaf.low), leaf.high)
        return np.asarray(value, leaf.dtype)
    return spaces.unflatten(leaf, row)


def _flatten_mask(mask: Any, space: Any) -> np.ndarray:
    """A mask is flat, or nested as for `Space.sample`, with None for a part without one."""
    if mask is None:
        return np.ones(sum(sum(_parts(leaf)[1]) for leaf in _discrete_leaves(space)), bool)
    if isinstance(mask, Mapping) and isinstance(space, spaces.Dict):
        parts = [(mask.get(key), child) for key, child in space.spaces.items()]
    elif isinstance(mask, tuple | list) and any(p is None or np.iterable(p) for p in mask):
        children = space.spaces if isinstance(space, spaces.Tuple) else [space] * len(mask)
        parts = list(zip(mask, children, strict=False))
    else:
        return np.asarray(mask).ravel() != 0
    return np.concatenate([_flatten_mask(part, child) for part, child in parts])


def _discrete_leaves(space: Space) -> list[Any]:
    return [leaf for _, leaf in leaves(space, "") if not isinstance(leaf, spaces.Box)]

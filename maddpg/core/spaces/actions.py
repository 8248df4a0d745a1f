"""An action as one row: Box values, one-hot choices and bits."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from maddpg.core.errors import EnvError
from maddpg.core.spaces.simplex import Simplex, normalise
from maddpg.core.spaces.tree import Path, assemble, check_space, leaves, map_leaves, pick

MAX_BOUND = 1e30  # float32's maximum is a common way to write "unbounded"
MAX_WIDTH = 2**20


class Segment(NamedTuple):
    kind: Literal["box", "choice", "bits"]
    start: int
    stop: int


class ActionCodec:
    """Networks give a Box in [-1, 1]; `unit * scale + offset` is in the environment's units."""

    def __init__(self, space: Space, agent: str) -> None:
        check_space(space, f"The action space of '{agent}'", MAX_WIDTH)
        self.space, self.agent = space, agent
        self.leaves: list[tuple[Any, slice]] = []
        self.segments: list[Segment] = []
        self.width = 0
        self._first_option = int(space.start) if isinstance(space, spaces.Discrete) else None
        for _, leaf in leaves(space):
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
                if np.any(_open_sides(leaf)):
                    raise EnvError(
                        f"The action space of '{agent}' is unbounded: {leaf}. Give the range "
                        "to act in, as env.action_range=5 or env.action_range=[0,100]."
                    )
                self.scale[columns], self.offset[columns] = (high - low) / 2, (high + low) / 2
                self.continuous[columns] = True

    def decode(self, row: np.ndarray, fixed_on: np.ndarray | None = None) -> Any:
        """The member of the action space that `row`, in the environment's units, stands for."""
        if self._first_option is not None:
            return self._first_option + int(row.argmax())
        if fixed_on is not None:
            row = np.where(fixed_on, 1, row)
        values = [_decode(leaf, row[columns]) for leaf, columns in self.leaves]
        return assemble(self.space, iter(values))

    def random(self, rng: np.random.Generator, allowed: np.ndarray) -> np.ndarray:
        """A row in the environment's units."""
        row = rng.uniform(-1, 1, self.width)
        for kind, start, stop in self.segments:
            samples, own = row[start:stop], allowed[start:stop]
            if kind == "bits":
                samples[:] = (samples > 0) & own
            elif kind == "choice":
                samples[:] = np.arange(len(samples)) == np.where(own, samples, -2).argmax()
        return row * self.scale + self.offset

    def flatten(self, action: Any) -> np.ndarray:
        """The row for `action`, in the environment's units. A Box is clipped to its bounds."""
        parts = []
        for path, leaf in leaves(self.space):
            value: Any = np.reshape(pick(action, path), leaf.shape)
            if not isinstance(leaf, spaces.Box):
                if (value % 1).any() or not leaf.contains(value := value.astype(leaf.dtype)):
                    raise ValueError(f"{value} is not in {leaf}")
                value = spaces.flatten(leaf, value)
            value = np.asarray_chkfinite(value, float)
            parts.append(value.clip(leaf.low, leaf.high) if isinstance(leaf, spaces.Box) else value)
        return np.concatenate(parts, axis=None)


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
        return np.asarray(normalise(value) if isinstance(leaf, Simplex) else value, leaf.dtype)
    return spaces.unflatten(leaf, row)


def with_range(by_agent: Mapping[Any, Space], given: float | Sequence[float] | None) -> Any:
    """The action spaces, with `env.action_range` in place of each bound that a Box lacks."""
    if given is None:
        return by_agent
    low, high = given if isinstance(given, Sequence) else (-given, given)

    def bounded(agent: Any, _: Path, space: Any) -> Space:
        if not isinstance(space, spaces.Box) or isinstance(space, Simplex):
            return space
        open_below, open_above = _open_sides(space)
        lows, highs = np.where(open_below, low, space.low), np.where(open_above, high, space.high)
        if (lows >= highs)[open_below | open_above].any():
            raise EnvError(f"env.action_range={given} leaves '{agent}' no room in {space}.")
        return spaces.Box(lows.astype(space.dtype), highs.astype(space.dtype), dtype=space.dtype)  # type: ignore[arg-type]

    return {agent: map_leaves(space, partial(bounded, agent)) for agent, space in by_agent.items()}


def _open_sides(box: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    below, above = box.low.astype(float) < -MAX_BOUND, box.high.astype(float) > MAX_BOUND
    return below | ~box.bounded_below, above | ~box.bounded_above

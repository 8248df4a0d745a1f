"""The columns of a table of steps, which `evaluate record=` writes and `init=` reads."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from maddpg.core.errors import refuse_if
from maddpg.core.spaces.layout import Agent
from maddpg.core.spaces.tree import Path, leaves
from maddpg.envs.costs import COST

EPISODE, STEP, AGENT = "episode", "step", "agent"
TIMES, DATE = ("timestamp", "time"), "date"  # which may stand for STEP
REWARD, TERMINATED, TRUNCATED, WAITS = "reward", "terminated", "truncated", "waits"
MAX_ROWS, MAX_COLUMNS = 20_000_000, 30_000


class Field(NamedTuple):
    """A leaf of a space, with a column for each of its numbers."""

    space: Any
    names: list[str]

    @property
    def is_choice(self) -> bool:
        return isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete)

    @property
    def is_whole(self) -> bool:
        return np.dtype(self.space.dtype).kind != "f"

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(space := self.space, spaces.Box):
            return space.low.ravel().astype(float), space.high.ravel().astype(float)
        if not self.is_choice:
            return np.zeros(len(self.names)), np.ones(len(self.names))
        options = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return np.ravel(space.start), np.ravel(space.start + options - 1)

    def flat(self, values: np.ndarray) -> np.ndarray:
        """(rows, names) -> (rows, width), in which a choice is one-hot."""
        if not self.is_choice:
            return values
        each = zip(values.T, *self.bounds, strict=True)
        return np.hstack([x[:, None] == np.arange(low, high + 1) for x, low, high in each])

    def values(self, flat: np.ndarray) -> np.ndarray:
        """The reverse of `flat`."""
        if not self.is_choice:
            return np.rint(flat).astype(np.int64) if self.is_whole else flat
        low, high = self.bounds
        parts = np.split(flat, np.cumsum(high - low + 1)[:-1], 1)
        return np.column_stack([part.argmax(1) for part in parts]) + low


def observation_fields(agent: Agent) -> list[Field]:
    return list(_fields("observation", agent.observation.space))


def action_fields(agent: Agent) -> list[Field]:
    return list(_fields("action", agent.action.space))


def mask_columns(agent: Agent) -> list[str]:
    return [f"action_mask.{option}" for option in range((~agent.action.continuous).sum())]


def cost_column(name: str) -> str:
    return COST if name == COST else f"{COST}.{name}"


def metric_column(name: str) -> str:
    return f"metric.{name}"


def _fields(root: str, space: Any) -> Iterator[Field]:
    every: list[tuple[Path, Any]] = list(leaves(space))
    sizes = [int(np.prod(leaf.shape)) for _, leaf in every]
    refuse_if(
        sum(sizes) > MAX_COLUMNS,
        f"An {root} of {sum(sizes):,} numbers is too large for a table of steps, which takes "
        f"{MAX_COLUMNS:,}.",
    )
    for (path, leaf), size in zip(every, sizes, strict=True):
        name = ".".join(map(str, (root, *path)))
        yield Field(leaf, [f"{name}.{index}" for index in range(size)])

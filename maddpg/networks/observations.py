"""Joint observations as tensors, and the way from joint rows to stacked agents."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maddpg.core.spaces.entities import Part
from maddpg.core.spaces.layout import Layout


class Observations(NamedTuple):
    """Joint rows (B, width), or one group's stack of them (agents, B, width)."""

    features: Tensor
    pixels: Tensor | None = None
    masks: Tensor | None = None
    member_draws: Tensor | None = None  # random, per agent and episode: picks an ensemble's member
    state: Tensor | None = None
    acting: Tensor | None = None  # in play, in a history, and in a team policy's batches
    history: "History | None" = None  # what led up to each, for networks with a memory
    parts: Sequence[Part] | None = None  # in export: the entities, whose numbers are left open
    codes: Tensor | None = None  # of the entities, if a critic has worked them out already
    # (B, N, K) or (agents, B, K): the numbers of those that each hears, padded with its own.
    neighbours: Tensor | None = None
    vacant: Tensor | None = None  # with env.max_agents, in play and in a history: an empty slot

    @staticmethod
    def of(device: torch.device, *arrays: np.ndarray | None) -> "Observations":
        tensors = (None if a is None else torch.from_numpy(a).to(device) for a in arrays)
        return Observations(*tensors)  # type: ignore[arg-type]


class History(NamedTuple):
    """T steps of S sequences, in T * S rows with time first."""

    steps: Observations
    sequences: int
    at: Tensor  # (B,): the row of each observation that this is the history of
    # On-policy actors go on from the memories that they had in play, and not from blank ones.
    start: Tensor | None = None  # (N, members, S, size)
    started: Tensor | None = None  # (T * S, 1): false in the rows before those memories


class Columns:
    """Some columns of a joint row for each of several agents; `index` is (agents, width)."""

    def __init__(self, index: np.ndarray, device: torch.device) -> None:
        self.shape, flat = index.shape, index.ravel()
        start = int(flat[0]) if len(flat) else 0
        adjacent = np.array_equal(flat, np.arange(start, start + len(flat)))
        self.index: slice | Tensor = (
            slice(start, start + len(flat)) if adjacent else torch.from_numpy(flat).to(device)
        )

    def take(self, joint: Tensor) -> Tensor:
        """(B, joint width) -> (agents, B, width), without a copy if the columns are adjacent."""
        return joint[:, self.index].view(joint.shape[0], *self.shape).transpose(0, 1)

    def put(self, joint: Tensor, stacked: Tensor) -> None:
        """The reverse of `take`."""
        joint[:, self.index] = stacked.transpose(0, 1).flatten(1)


class Place:
    """Where a group of agents with the same spaces sits in the joint rows."""

    def __init__(self, layout: Layout, names: Sequence[str], device: torch.device) -> None:
        self.names = tuple(names)
        self.features, self.pixels, self.actions, self.agents = (
            Columns(layout.columns(kind, names).reshape(len(names), -1), device)
            for kind in ("features", "pixels", "actions", "agents")
        )
        numbers = [names.index(name) if name in names else -1 for name in layout.names]
        self._numbers = None if [*names] == layout.names else torch.tensor(numbers, device=device)

    def own(self, joint: Observations) -> Observations:
        """Each agent's own observation, and nobody else's: all that an actor starts from."""
        if (history := joint.history) is not None:
            start = None if history.start is None else history.start[self.agents.index]
            history = history._replace(steps=self.own(history.steps), start=start)
        return Observations(
            self.features.take(joint.features),
            None if joint.pixels is None else self.pixels.take(joint.pixels),
            None if joint.masks is None else self.actions.take(joint.masks),
            None if joint.member_draws is None else self.agents.take(joint.member_draws),
            None,
            None if joint.acting is None else self.agents.take(joint.acting),
            history,
            neighbours=None if joint.neighbours is None else self._neighbours(joint.neighbours),
            vacant=None if joint.vacant is None else self.agents.take(joint.vacant),
        )

    def _neighbours(self, lists: Tensor) -> Tensor:
        """Numbered within the group. Nobody outside it is heard."""
        lists = lists[:, self.agents.index].transpose(0, 1)
        if self._numbers is None:
            return lists
        senders = self._numbers.index_select(0, lists.flatten()).view(lists.shape)
        own = torch.arange(len(lists), device=lists.device)[:, None, None]
        return torch.where(senders < 0, own, senders)

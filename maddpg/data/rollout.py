"""The latest T steps of E parallel environments, which an on-policy algorithm learns from once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from maddpg.data.batch import Extras
from maddpg.data.replay import Replay
from maddpg.data.returns import ACTING
from maddpg.networks.actor import Architecture
from maddpg.networks.observations import Observations, Place

PADDING = -1
EVEN_WIDTH = 8  # sequences, so that minibatches come in few shapes


class Steps(NamedTuple):
    """Joint rows (B, width), or one group's part of them: (G, B, width), and (G, B) for numbers."""

    observations: Observations
    actions: Tensor
    weights: Tensor  # 1 for an agent that acted
    present: Tensor  # 1 for an agent that acted or waited
    returns: Tensor  # lambda-returns, in the critic's units
    advantages: Tensor  # with a mean of 0 and a standard deviation of 1 over the rollout
    log_probabilities: Tensor  # of the actions, under the policy that played them
    agents: Sequence[str] = ()  # of a group's part
    extras: Extras = Extras()  # as in a `Batch`
    strayed: Any = None  # the actors have moved as far from the rollout's as they may
    groups: Sequence["Steps"] = ()  # each group's part, in `losses`

    def of(self, place: Place) -> "Steps":
        """What belongs to one group's own agents."""
        numbers: list[Any] = [x[:, place.agents.index].T for x in self[2:7]] + [place.names]
        own = Steps(place.own(self.observations), place.actions.take(self.actions), *numbers)
        return own._replace(extras=self.extras)


class Rollout:
    """The steps lie in the replay, and this knows where. A step's *number* is time * E + env."""

    def __init__(self, replay: Replay, length: int, actors: Architecture) -> None:
        self.replay = replay
        self.rows = np.zeros((length, len(replay.latest)), np.int64)
        self.filled = np.zeros(1, np.int64)
        shape = *self.rows.shape, replay.links.status.shape[1], actors.ensemble, actors.memory
        self.memories = torch.zeros(shape, device=replay.device)  # with which each step was played

    @property
    def is_full(self) -> bool:
        return bool(self.filled[0] == len(self.rows))

    @property
    def following(self) -> np.ndarray:
        """(T, E): the rows of the next observations."""
        return self.replay.links.forward[self.rows].astype(np.int64)

    @property
    def goes_on(self) -> np.ndarray:
        """(T, E): whether the rollout holds the next step of that episode."""
        return np.pad(self.following[:-1] == self.rows[1:], ((0, 1), (0, 0)))

    def remember(self, place: Place, memory: Tensor) -> None:
        """A group's (members * agents, E, size), before the step that it is about to take."""
        each = memory.unflatten(0, (self.memories.shape[3], -1)).permute(2, 1, 0, 3)
        self.memories[self.filled[0]][:, place.agents.index] = each

    def extend(self) -> None:
        """Take in the step that the replay has just been given."""
        self.rows[self.filled[0]] = self.replay.links.back[self.replay.latest]
        self.filled += 1

    def clear(self) -> None:
        self.filled[0] = 0

    def cut(self, length: int) -> np.ndarray:
        """(up to `length`, S): each step's number once, in runs within an episode, padded."""
        places, goes_on = np.zeros_like(self.rows), self.goes_on
        for time in range(1, len(places) if length > 1 else 0):
            places[time] = (places[time - 1] + 1) % length * goes_on[time - 1]
        runs = (places.T == 0).cumsum().reshape(places.T.shape).T - 1
        numbers = np.full((places.max() + 1, runs.max() + 1), PADDING)
        numbers[places, runs] = np.arange(places.size).reshape(places.shape)
        return numbers

    def deal(
        self, sequences: np.ndarray, count: int, rng: np.random.Generator, even: bool = False
    ) -> list[np.ndarray]:
        """Shuffle them into about so many parts. Those that are `even` are padded to one shape."""
        order = rng.permutation(sequences.shape[1])
        parts = np.array_split(sequences[:, order], min(count, len(order)), 1)
        width = parts[0].shape[1] + -parts[0].shape[1] % (EVEN_WIDTH if len(sequences) > 1 else 1)
        pads = (((0, 0), (0, even * (width - part.shape[1]))) for part in parts)
        return [np.pad(*each, constant_values=PADDING) for each in zip(parts, pads, strict=True)]

    def steps(
        self, numbers: np.ndarray, burn_in: int | None, table: Tensor, extras: list[str], even: bool
    ) -> Steps:
        """`table` is (5 + extras, T * E, N), and holds the numbers of `Steps` in their order."""
        index = torch.from_numpy(numbers.ravel()).to(table.device)
        chosen = table.index_select(1, index.clamp(min=0)) * (index != PADDING)[:, None]
        chosen[:2] /= np.mean(numbers[0] != PADDING)  # so that evening out changes no mean
        own = Steps(*self.read(numbers, burn_in, even), *chosen[:5])
        return own._replace(extras=Extras(zip(extras, chosen[5:], strict=True)))

    def read(
        self, numbers: np.ndarray, burn_in: int | None, even: bool = False
    ) -> tuple[Observations, Tensor]:
        """The observations and actions of these steps, with the memories that played them."""
        (now,), actions = self.replay.read([self.at(numbers, self.rows)], burn_in, even)
        if now.history is None or not self.memories.numel():
            return now, actions
        time, env = np.divmod(numbers[0] % self.rows.size, self.rows.shape[1])
        goes_on = self.goes_on
        back = np.zeros_like(time)  # to the first row of each history that is in the rollout
        for _ in range(burn_in or 0):
            back += goes_on[time - back - 1, env]
        steps, count, at, *_ = now.history
        first = at[:count] // count - torch.from_numpy(back).to(at.device)
        started = torch.arange(len(steps.features) // count, device=at.device)[:, None] >= first
        start = self.memories[time - back, env].permute(1, 2, 0, 3)
        history = now.history._replace(start=start, started=started.view(-1, 1))
        return now._replace(history=history), actions

    def read_next(self, numbers: np.ndarray, burn_in: int | None) -> Observations:
        return self.replay.read([self.at(numbers, self.following)], burn_in)[0][0]

    def acting(self, numbers: np.ndarray, rows: np.ndarray) -> Tensor:
        """(B, N): 1 for who acts in `rows`, at these steps."""
        acts = self.replay.links.status[self.at(numbers, rows).ravel()] == ACTING
        acts &= numbers.reshape(-1, 1) != PADDING
        return torch.from_numpy(acts).float().to(self.replay.device)

    def state(self) -> dict:
        return {"rows": self.rows, "filled": self.filled, "memories": self.memories}

    def at(self, numbers: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return rows.ravel()[np.where(numbers == PADDING, numbers[0], numbers)]

"""The latest T steps of E copies, which an on-policy algorithm learns from once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from maddpg.data.replay import Replay
from maddpg.data.returns import ACTING
from maddpg.networks.observations import Observations, Place

PADDING = -1


class Steps(NamedTuple):
    """Joint rows (B, width), or one group's part of them: (G, B, width), and (G, B) for numbers."""

    observations: Observations
    actions: Tensor
    weights: Tensor  # 1 for an agent that acted
    present: Tensor  # 1 for an agent that acted or waited
    returns: Tensor  # lambda-returns, in the critic's units
    advantages: Tensor  # with a mean of 0 and a spread of 1 over the rollout
    log_probabilities: Tensor  # of the actions, under the policy that played them
    agents: Sequence[str] = ()  # of a group's part

    def of(self, place: Place) -> "Steps":
        """What belongs to one group's own agents."""
        numbers: list[Any] = [x[:, place.agents.index].T for x in self[2:-1]] + [place.names]
        return Steps(place.own(self.observations), place.actions.take(self.actions), *numbers)


class Rollout:
    """The steps lie in the replay, and this knows where. A step's *number* is time * E + copy."""

    def __init__(self, replay: Replay, length: int) -> None:
        self.replay = replay
        self.rows = np.zeros((length, len(replay.latest)), np.int64)
        self.filled = np.zeros(1, np.int64)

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

    def steps(self, numbers: np.ndarray, burn_in: int | None, table: Tensor) -> Steps:
        """`table` is (5, T * E, N), and holds the numbers of `Steps` in their order."""
        index = torch.from_numpy(numbers.ravel()).to(table.device)
        chosen = table[:, index] * (index != PADDING)[:, None]
        return Steps(*self.replay.read(self._at(numbers, self.rows), burn_in), *chosen)

    def read(
        self, numbers: np.ndarray, burn_in: int | None
    ) -> tuple[tuple[Observations, Tensor], Observations]:
        """The observations and actions of these steps, and the next observations."""
        now, after = (self._at(numbers, rows) for rows in (self.rows, self.following))
        return self.replay.read(now, burn_in), self.replay.read(after, burn_in)[0]

    def acting(self, numbers: np.ndarray, rows: np.ndarray) -> Tensor:
        """(B, N): 1 for who acts in `rows`, at these steps."""
        acts = self.replay.links.status[self._at(numbers, rows).ravel()] == ACTING
        acts &= numbers.reshape(-1, 1) != PADDING
        return torch.from_numpy(acts).float().to(self.replay.device)

    def state(self) -> dict:
        return {"rows": self.rows, "filled": self.filled}

    def _at(self, numbers: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return rows.ravel()[np.where(numbers == PADDING, numbers[0], numbers)]

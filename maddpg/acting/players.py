"""Whoever acts for a team without learning: saved actors, random play or a pool of snapshots."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from maddpg.core.errors import MaddpgError
from maddpg.core.spaces.layout import Layout
from maddpg.networks.actor import Actor
from maddpg.networks.frames import Frames, Place
from maddpg.runs.config import TeamConfig


@dataclass
class Progress:
    steps: int = 0
    episodes: int = 0  # finished ones


class Player:
    """Plays fixed actors. The methods that act write the team's columns of the (B, A) `joint`."""

    def __init__(self, actors: Sequence[Actor], layout: Layout, generator: torch.Generator) -> None:
        self.actors, self.generator = list(actors), generator
        self.places = [Place(layout, actor.names, actor.device) for actor in actors]

    def act(self, frames: Frames, joint: Tensor, progress: Progress | None = None) -> None:
        for actor, place in zip(self.actors, self.places, strict=True):
            place.actions.put(joint, self.choose(actor, place.own(frames)))

    def choose(self, actor: Actor, own: Frames) -> Tensor:
        return actor.act(own, self.generator)

    def act_next(self, frames: Frames, joint: Tensor) -> None:
        """The actions that critics' targets expect of this team."""
        Player.act(self, frames, joint)

    def start_episodes(self, copies: np.ndarray) -> None:
        """These copies of the environment have been reset."""

    def learn(self, progress: Progress) -> None:
        """Catch up with `progress`. Calling it twice does no more than calling it once."""

    def policy_actors(self) -> list[Actor]:
        """The actors that stand for this team in a saved policy."""
        return self.actors

    def state(self) -> dict:
        return {}


class Pool(Player):
    """Plays, each episode, one of several past snapshots of another team.

    Snapshots are the members of an ensemble. The first is the newest; the rest are a uniform
    sample of all that were taken.
    """

    def __init__(
        self,
        source: Player,
        names: Sequence[str],
        layout: Layout,
        config: TeamConfig,
        rng: np.random.Generator,
    ) -> None:
        self.source, self.rng = source, rng
        self.size, self.every, self.random_share = (
            config.pool_size,
            config.pool_every,
            config.pool_random,
        )
        groups = [[layout[name] for name in group] for group in layout.groups(names)]
        if len(groups) != len(source.actors) or not all(
            len(group) == len(actor.agents) and group[0].same_spaces(actor.agents[0])
            for group, actor in zip(groups, source.actors, strict=False)
        ):
            raise MaddpgError("A pool needs two teams with the same number of agents and spaces.")
        actors = [
            actor.like(group, self.size * actor.shape.ensemble, actor.device)
            for group, actor in zip(groups, source.actors, strict=True)
        ]
        super().__init__(actors, layout, source.generator)
        self.taken = np.zeros(1, np.int64)
        self._store(slice(None))

    def choose(self, actor: Actor, own: Frames) -> Tensor:
        assert own.tickets is not None
        actions = super().choose(actor, own)
        random = actor.head.random(actions, own.masks, self.generator)
        return torch.where(own.tickets / 2**31 < self.random_share, random, actions)

    def learn(self, progress: Progress) -> None:
        if progress.steps // self.every > self.taken[0]:
            self.taken[0] = taken = progress.steps // self.every
            slot = taken if taken < self.size else 1 + int(self.rng.integers(taken))
            self._store([0, slot] if slot < self.size else [0])

    def policy_actors(self) -> list[Actor]:
        """The other team as it is now, seated on this side."""
        mirrored = []
        for own, source in zip(self.actors, self.source.actors, strict=True):
            mirrored.append(source.like(own.agents, source.shape.ensemble))
            for key, target in mirrored[-1].tensors().items():
                target.copy_(source.tensors()[key])
        return mirrored

    def state(self) -> dict:
        return {"taken": self.taken, "rng": self.rng, "actors": [a.tensors() for a in self.actors]}

    def _store(self, slots: slice | list[int]) -> None:
        for own, source in zip(self.actors, self.source.actors, strict=True):
            for key, value in source.tensors().items():
                own.tensors()[key].unflatten(0, (self.size, -1))[slots] = value

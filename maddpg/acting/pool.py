"""Self-play against past snapshots."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maddpg.acting.behaviour import Greedy
from maddpg.core.schedules import Progress
from maddpg.core.spaces.layout import Layout
from maddpg.networks.actor import Actor
from maddpg.networks.network import Carry
from maddpg.networks.observations import Observations


class Pool(Greedy):
    """Plays, each episode, one of `size` past snapshots of another team's actor.

    Snapshots are the members of an ensemble. The first is the newest; the rest are a uniform
    sample of all that were taken.
    """

    def __init__(
        self,
        learner: Any,  # the other team's algorithm
        group: int,  # which of its actors
        names: Sequence[str],
        layout: Layout,
        generator: torch.Generator,
        rng: np.random.Generator,
        *,
        size: int,
        every: int,
        random_share: float,
    ) -> None:
        source: Actor = learner.actors[group]
        agents, members = [layout[name] for name in names], size * source.architecture.ensemble
        super().__init__(source.like(agents, members, source.device), layout, generator, True)
        self.source, self.learner, self.group, self.rng = source, learner, group, rng
        self.size, self.every, self.random_share = size, every, random_share
        self.taken = np.zeros(1, np.int64)
        self.store(slice(None))

    def act(self, joint: Observations, carry: Carry) -> tuple[Tensor, Carry]:
        (actions, carry), own = super().act(joint, carry), self.place.own(joint)
        assert own.member_draws is not None
        random = self.actor.head.random(actions, own.masks, self.generator)
        return torch.where(own.member_draws / 2**31 < self.random_share, random, actions), carry

    def catch_up(self, progress: Progress) -> None:
        if progress.steps // self.every > self.taken[0]:
            self.taken[0] = taken = progress.steps // self.every
            slot = taken if taken < self.size else 1 + int(self.rng.integers(taken))
            self.store([0, slot] if slot < self.size else [0])

    def store(self, slots: slice | list[int]) -> None:
        tensors = self.actor.state()
        for name, value in self.source.state().items():
            tensors[name].unflatten(0, (self.size, -1))[slots] = value

    def policy(self) -> list[Actor]:
        """The other team as it is now, seated on this side."""
        return [
            self.learner.policy()[self.group].copy_for(self.actor.agents, range(len(self.names)))
        ]

    def state(self) -> dict:
        return {"taken": self.taken, "snapshots": self.actor.state()}

"""Actors that take their entity encoder from the critics, which nearly halves an update's work."""

import numpy as np
import torch
from torch import Tensor

from maddpg.algorithms.actor_critic import ActorCritic
from maddpg.algorithms.learner import Group
from maddpg.networks.observations import Columns, Observations


class BorrowedEncoders:
    """The critics' loss alone trains the encoder, and each actor keeps a copy of it.

    That needs an actor with one set of parameters and no memory. One that starts from a trained
    policy keeps its own encoder, which a new critic would spoil.
    """

    def __init__(self, owner: ActorCritic) -> None:
        view = owner.critic_input
        self.columns: dict[Group, Columns] = {}
        self.pairs: list[tuple[Tensor, Tensor]] = []
        for group in () if owner.context.warm_start else owner.groups:
            actor = group.actor
            if actor.entities is None or actor.sets > 1 or actor.gru is not None:
                continue
            (source,) = (e for e in view.entities.values() if group.names[0] in e.place.names)
            if list(source.place.names) == actor.names:  # or their statistics would differ
                columns = np.stack([view.entity_columns[name] for name in group.names])
                self.columns[group] = Columns(columns, owner.device)
                self.pairs += zip(actor.entities.parameters(), source.parameters(), strict=True)
        self.copy_to_actors()

    def add_codes(self, group: Group, own: Observations, critic_input: Tensor) -> Observations:
        """A group's observations, with the codes that the critics have worked out for them."""
        if group not in self.columns:
            return own
        return own._replace(codes=self.columns[group].take(critic_input.detach()))

    def copy_to_actors(self) -> None:
        with torch.no_grad():
            for own, source in self.pairs:
                own.copy_(source)

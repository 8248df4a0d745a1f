"""Agents that learn one after another, in a random order (Kuba et al., 2022).

Steps that are each a gain against the old teammates can be a loss together. Here an agent takes
its step against the teammates who have taken theirs.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from pydantic import BaseModel
from torch import Tensor

from maddpg.core.errors import refuse_if
from maddpg.learning.algorithm import Algorithm
from maddpg.learning.step import RESTS, Due, Metrics, Nets
from maddpg.networks.random_generator import RandomGenerator

TURN, MOVED = "turn", "moved"  # in `extras`, (N,) bool: who moves now, and who has before it


class SequentialSettings(BaseModel):
    is_sequential: ClassVar[bool] = True

    def check(self: Any, num_envs: int) -> None:
        start = f"agent={self.name} moves one agent at a time, so it needs"
        refuse_if(self.share_parameters, f"{start} agent.share_parameters=false.")
        refuse_if(
            self.communication != "none",
            f"{start} agent.communication=none: a change of message would move its hearers too.",
        )
        super().check(num_envs)  # type: ignore[misc]


class Sequential(Algorithm):
    """With one of `turns` among a batch's extras, only that agent's networks move."""

    def build(self) -> None:
        refuse_if(
            self.context.layout.has_slots,
            f"agent={self.settings.name} gives each agent its own actor, so it cannot go with "
            "env.max_agents, whose slots share one. Use maddpg, masac or mappo.",
        )
        super().build()  # type: ignore[safe-super]
        refuse_if(
            not self.actors[0].independent,
            f"agent={self.settings.name} moves one agent at a time, so it takes no team policy.",
        )
        self._owned: dict[str, tuple[int, int]] = {}  # by optimiser: its group, and its members
        for index, group in enumerate(self.agent_groups.groups):
            for name, optimizer in self.optimizers.items():
                if optimizer.role == "actor" and name.partition("/")[2] == group.names[0]:
                    self._owned[name] = index, optimizer.network.sets // len(group.names)
                    optimizer.count_each_set()

    def turns(self) -> Iterator[dict[str, Tensor]]:
        order = self.context.rng.permutation(len(self.agent_groups.names))
        places = torch.as_tensor(order, device=self.device)
        return ({TURN: places == turn, MOVED: places < turn} for turn in range(len(order)))

    def objective(
        self, nets: Nets, batch: Any, noise: RandomGenerator, due: Due
    ) -> tuple[Tensor, Metrics]:
        loss, metrics = super().objective(nets, batch, noise, due)
        if TURN in batch.extras:
            waiting = self.agent_groups.split(~batch.extras[TURN])
            for name, (group, members) in self._owned.items():
                metrics[RESTS + name] = waiting[group].repeat(members)[:, None]
        return loss, metrics

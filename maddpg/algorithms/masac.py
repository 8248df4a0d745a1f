"""Soft actor-critic (Haarnoja et al., 2018) with MADDPG's centralised critics.

It is MADDPG whose actors draw their actions, and are paid a learned temperature for their entropy.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from maddpg.algorithms.base import Context, lacking
from maddpg.algorithms.learner import Group
from maddpg.algorithms.maddpg import Maddpg
from maddpg.algorithms.optimizer import descend
from maddpg.core.checks import Fraction, Positive
from maddpg.core.spaces.layout import Agent
from maddpg.data.batch import Batch
from maddpg.networks.network import Network

LOG_TEMPERATURE_RANGE = (-12.0, 3.0)  # a target that cannot be met must not send it to infinity


class Temperature(Network):
    def __init__(self, sets: int, start: float, device: torch.device) -> None:
        super().__init__()
        self.log = nn.Parameter(torch.full((sets, 1), math.log(start)))
        self.pack(sets, device)

    def forward(self) -> Tensor:
        return self.log.detach().exp()


class Masac(Maddpg):
    reported = (*Maddpg.reported, "entropy", "temperature")
    draws = "everything"

    class Settings(Maddpg.Settings):
        temperature: Positive = 0.01  # at the start, in the critic's units
        temperature_lr: Positive = 1e-3
        box_entropy: float = -1.0  # the target, for each number in a Box
        choice_entropy: Fraction = 0.5  # the target, as a share of uniform play's

        def unused(self, agents: Sequence[Agent] = ()) -> dict[str, str]:
            unused = super().unused(agents) | lacking(agents, "box_entropy", "choice_entropy")
            return unused | {"noise": "its actors draw their actions"}

    def update(self, batch: Batch) -> list[Tensor]:
        errors = super().update(batch)
        if self.actors_are_due:
            losses = []
            for group in self.groups:
                own, entropy = batch.of(group.place), self._entropies.pop(group).detach()
                losses.append(self.total(self.temperature_loss(own, entropy)))
                group.latest[-2] = (entropy * own.weights).sum(1) / own.weights.sum(1).clamp(min=1)
                group.latest[-1] = self.temperatures[group]()[:, 0]
            descend(losses, self.temperature_optimizers)
            for temperature in self.temperatures.values():
                temperature.flat.clamp_(*LOG_TEMPERATURE_RANGE)
        return errors

    def current_actions(
        self, batch: Batch, batches: Sequence[Batch], observations: Tensor
    ) -> tuple[list[tuple[Tensor, Tensor]], Tensor | None]:
        chosen, joint = super().current_actions(batch, batches, observations)
        for group, own, (actions, logits) in zip(self.groups, batches, chosen, strict=True):
            self._entropies[group] = group.actor.distribution(logits, own.observations).entropy(
                actions
            )
        return chosen, joint

    def actor_loss(self, batch: Batch, values: Tensor, actions: Tensor, logits: Tensor) -> Tensor:
        """MADDPG's, with Q + alpha * H(pi(o)) in place of Q."""
        group = self._group_of[batch.agents[0]]
        # Under a mixer, every agent's loss holds the whole team's value.
        times = 1 if self.settings.mixer == "none" else len(self.names)
        soft = values + times * self.temperatures[group]() * self._entropies[group]
        return super().actor_loss(batch, soft, actions, logits)

    def temperature_loss(self, batch: Batch, entropy: Tensor) -> Tensor:
        """The mean of log(alpha) * (H - the target). (G, B) -> (G,)."""
        group, settings = self._group_of[batch.agents[0]], self.settings
        uniform = group.actor.distribution(torch.zeros_like(batch.actions), batch.observations)
        target = settings.choice_entropy * uniform.discrete_entropy()
        target = target + settings.box_entropy * group.actor.head.continuous.sum()
        return (batch.weights * self.temperatures[group].log * (entropy - target)).mean(1)

    @torch.inference_mode()
    def next_values(self, batch: Batch, batches: Sequence[Batch]) -> list[Tensor]:
        """Q'(x', a') + alpha * H(pi(o')) for each group."""
        soft = []
        for group, own, q in zip(
            self.groups, batches, super().next_values(batch, batches), strict=True
        ):
            after = own.next_observations
            policy = group.actor.distribution(group.actor.logits(after), after)
            soft.append(
                q + self.temperatures[group]() * policy.entropy(policy.sample(self.generator))
            )
        return soft

    def __init__(self, settings: Any, names: Sequence[str], context: Context) -> None:
        super().__init__(settings, names, context)
        known = len(self.optimizers)
        self.temperatures = {
            group: self.add_network(
                f"temperature/{group.names[0]}",
                Temperature(
                    1 if settings.share_parameters else len(group.names),
                    settings.temperature,
                    self.device,
                ),
                settings.temperature_lr,
            )
            for group in self.groups
        }
        self.temperature_optimizers = list(self.optimizers.values())[known:]
        self._group_of = {group.names[0]: group for group in self.groups}
        self._entropies: dict[Group, Tensor] = {}  # from the update under way

"""Independent DQN (Mnih et al., 2015). The "actor" is the Q-network, and acts by argmax.

With a mixer it is VDN or QMIX.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor

from maddpg.acting.behaviour import Behaviour
from maddpg.algorithms.base import Context, without_effect
from maddpg.algorithms.off_policy import OffPolicy
from maddpg.algorithms.optimizer import descend
from maddpg.core.errors import MaddpgError
from maddpg.core.schedules import Noise
from maddpg.core.spaces.layout import Agent
from maddpg.data.batch import Batch
from maddpg.networks.head import FORBIDDEN


class Dqn(OffPolicy):
    family = "dqn"
    reported = ("critic_loss", "q")

    class Settings(OffPolicy.Settings):
        double_dqn: bool = False

        def unused(self, agents: Sequence[Agent] = ()) -> dict[str, str]:
            return super().unused(agents) | without_effect(
                ("critic_state", self.mixer != "monotonic", "only a monotonic mixer reads it")
            )

        def needs_state(self) -> bool:
            return self.critic_state and self.mixer == "monotonic"

    def update(self, batch: Batch) -> list[Tensor]:
        batches = [batch.of(group.place) for group in self.groups]
        with self.autocast():
            targets = self.td_targets(batch, batches)
            estimates = self.mixing.now(self.played_values(batch, batches), batch, batches)
        losses, errors = [], []
        for group, own, values, y in zip(self.groups, batches, estimates, targets, strict=True):
            loss = self.critic_loss(own, values, y)
            group.report([loss, values.detach().mean(1)])
            losses.append(self.total(loss))
            errors.append(values.detach() - y)
        descend(losses, list(self.optimizers.values()))
        return errors

    def critic_loss(self, batch: Batch, values: Tensor, targets: Tensor) -> Tensor:
        """The mean Huber loss, which clips the error's gradient to 1. (G, B) each -> (G,)."""
        return (batch.weights * F.huber_loss(values, targets, reduction="none")).mean(1)

    def played_values(self, batch: Batch, batches: Sequence[Batch]) -> list[Tensor]:
        """Q(o, a) for each group."""
        return [
            (group.actor.logits(own.observations) * own.actions).sum(-1)
            for group, own in zip(self.groups, batches, strict=True)
        ]

    @torch.inference_mode()
    def next_values(self, batch: Batch, batches: Sequence[Batch]) -> list[Tensor]:
        """Q'(o', a') for each group, at the allowed a' that Q' ranks first, or in Double DQN, Q."""
        best = []
        for group, own in zip(self.groups, batches, strict=True):
            after = own.next_observations
            values = ranks = self.targets[group.actor].logits(after)
            if self.settings.double_dqn:
                with group.actor.frozen():
                    ranks = group.actor.logits(after)
            if after.masks is not None:
                ranks = torch.where(after.masks, ranks, FORBIDDEN)
            best.append(values.gather(-1, ranks.argmax(-1, keepdim=True))[..., 0])
        return best

    def __init__(self, settings: Any, names: Sequence[str], context: Context) -> None:
        for name in names:
            if not isinstance(space := context.layout[name].action.space, spaces.Discrete):
                raise MaddpgError(
                    f"agent={settings.name} needs Discrete actions, but '{name}' has {space}. "
                    f"Use agent={'maddpg' if settings.mixer == 'none' else 'facmac'}."
                )
        super().__init__(settings, names, context)
        for actor in self.actors:
            self.add_critic(f"actor/{actor.names[0]}", actor)

    def behaviours(self) -> list[Behaviour]:
        return [self.explorer(actor, Noise(), sample=False) for actor in self.actors]

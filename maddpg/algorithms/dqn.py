"""Independent DQN (Mnih et al., 2015). The "actor" is the Q-network, and acts by argmax.

With a mixer it is VDN or QMIX.
"""

from typing import Annotated

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor

from maddpg.core.errors import refuse_if
from maddpg.data.batch import Batch
from maddpg.learning.context import join
from maddpg.learning.effects import needs
from maddpg.learning.mixing import Mixer
from maddpg.learning.off_policy import OffPolicy
from maddpg.learning.step import Due, Metrics, Nets
from maddpg.networks.random_generator import RandomGenerator


class Dqn(OffPolicy):
    family = "dqn"
    reported = ("critic_loss", "q")
    temperature = 0.02  # its logits are values

    class Settings(OffPolicy.Settings):
        double_dqn: bool = False  # the live network picks the next action
        huber: bool = False  # it clips the error's gradient to 1, so values lean to the median
        critic_state: Annotated[bool, needs("mixer", "monotonic")] = False

    def build(self) -> None:
        settings = self.settings
        for name in self.names:
            refuse_if(
                not isinstance(space := self.context.layout[name].action.space, spaces.Discrete),
                f"agent={settings.name} needs Discrete actions, but '{name}' has {space}. "
                f"Use agent={'maddpg' if settings.mixer == 'none' else 'facmac'}.",
            )
        self.add("mixer", Mixer(settings, self.context, self.agent_groups, self.actors), "critic")
        self.add("actor", self.team_actors, "critic")

    def losses(self, nets: Nets, batch: Batch, noise: RandomGenerator, due: Due) -> Metrics:
        live, fixed, target = nets
        # y is from Q'(o', a'), at the allowed a' that Q' ranks first, or in Double DQN, Q.
        after = ranks = target.actor(batch.next_observations)
        if self.settings.double_dqn:
            ranks = fixed.actor(batch.next_observations)
        best = [each.head.greedy(each.logits, each.masks) for each in ranks.groups]
        y = self.td_targets(batch, target.mixer.next(_chosen(after.logits, best), batch))

        played = [own.actions for own in batch.groups]
        policy = live.actor(batch.observations)
        values = live.mixer(_chosen(policy.logits, played), batch)
        loss = self.by_group(self.critic_loss, batch, values, y)
        return {"critic_loss": loss, "values": values, "targets": y, "policy": policy}

    def critic_loss(self, batch: Batch, values: Tensor, targets: Tensor) -> Tensor:
        """Half the mean of (Q - y)^2, or the Huber loss. (G, B) each -> (G,)."""
        if self.settings.huber:
            return (batch.weights * F.huber_loss(values, targets, reduction="none")).mean(1)
        return (batch.weights * (values - targets).square()).mean(1) / 2


def _chosen(values: list[Tensor], actions: list[Tensor]) -> Tensor:
    """Each group's (G, B, A) values and one-hots -> (N, B)."""
    return join([each.sum(-1) for each in map(torch.mul, values, actions)])

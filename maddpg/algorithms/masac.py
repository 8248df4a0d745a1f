"""Soft actor-critic (Haarnoja et al., 2018) with MADDPG's centralised critics.

It is MADDPG whose actors sample their actions, and earn a learned temperature for their entropy.
"""

import math
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from maddpg.algorithms.maddpg import Maddpg
from maddpg.core.checks import Fraction, NonNegative, Positive
from maddpg.core.schedules import Noise
from maddpg.data.batch import Batch
from maddpg.learning.actors import Policies
from maddpg.learning.context import AgentGroups, join
from maddpg.learning.effects import BOXES, CHOICES, Needs
from maddpg.learning.step import Metrics, Nets
from maddpg.networks.distribution import Distribution
from maddpg.networks.network import Network

LOG_TEMPERATURE_RANGE = (-12.0, 3.0)  # a target that cannot be met must not send it to infinity
SAMPLED = Needs(lambda *_: False, "MASAC's actors sample their own actions")


class Temperatures(nn.ModuleList):
    def __init__(self, settings: Any, agent_groups: AgentGroups, device: torch.device) -> None:
        super().__init__()
        self.sizes = [len(group.names) for group in agent_groups.groups]
        self.networks: dict[str, Any] = {}
        for group in agent_groups.groups:
            network, sets = Network(), 1 if settings.share_parameters else len(group.names)
            network.log = nn.Parameter(torch.full((sets, 1), math.log(settings.temperature)))
            network.pack(sets, device)
            self.networks[f"temperature/{group.names[0]}"] = network
        self.extend(self.networks.values())

    def forward(self) -> Tensor:
        """(N, 1): log(alpha)."""
        each = zip(self.networks.values(), self.sizes, strict=True)
        return join([network.log.expand(size, 1) for network, size in each])


class Masac(Maddpg):
    reported = (*Maddpg.reported, "entropy", "temperature")
    draws = "everything"

    class Settings(Maddpg.Settings):
        temperature: Positive = 0.01  # entropy's first weight, in the critic's units
        temperature_lr: Positive = 1e-3  # the learning rate of its log
        box_entropy: Annotated[float, BOXES] = -1.0  # the target entropy of each number in a Box
        # The target entropy of discrete actions, as a share of uniform play's.
        choice_entropy: Annotated[Fraction, CHOICES] = 0.5
        noise: Annotated[Noise, SAMPLED] = Field(default_factory=Noise)
        target_noise: Annotated[NonNegative, SAMPLED] = 0.0

    def build(self) -> None:
        super().build()
        part = Temperatures(self.settings, self.agent_groups, self.device)
        lr = self.settings.temperature_lr
        self.add("temperature", part, "actor", lr, bounds=LOG_TEMPERATURE_RANGE)

    def soft_value(
        self, nets: Nets, values: Tensor, policy: Policies, actions: list[Tensor]
    ) -> Tensor:
        """Q + alpha * H(pi(o))."""
        return values + nets.fixed.temperature().exp() * policy.entropy(actions)

    def policy_metrics(self, nets: Nets, batch: Batch, policy: Policies, actions: Any) -> Metrics:
        log_alpha, entropy = nets.live.temperature(), policy.entropy(actions).detach()
        loss = self.by_group(self.temperature_loss, batch, log_alpha, entropy, policy.groups)
        acted = self.agent_groups.take(batch.weights)
        mean = (entropy * acted).sum(1) / acted.sum(1).clamp(min=1)
        return {"temperature_loss": loss, "entropy": mean, "temperature": log_alpha[:, 0].exp()}

    def temperature_loss(
        self, batch: Batch, log_alpha: Tensor, entropy: Tensor, policy: Distribution
    ) -> Tensor:
        """The mean of log(alpha) * (H - the target). (G, 1), (G, B) -> (G,)."""
        uniform = policy._replace(logits=torch.zeros_like(batch.actions))
        target = self.settings.choice_entropy * uniform.discrete_entropy()
        target = target + self.settings.box_entropy * policy.head.continuous.sum()
        return (batch.weights * log_alpha * (entropy - target)).mean(1)

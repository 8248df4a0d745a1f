"""The learned weight of an actor's entropy (Haarnoja et al., 2018)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from maddpg.learning.context import AgentGroups, join
from maddpg.networks.network import Network

LOG_TEMPERATURE_RANGE = (-12.0, 3.0)  # a target that cannot be met must not send it to infinity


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

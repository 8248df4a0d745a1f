"""From a value for each of N agents to one for their team."""

import torch
import torch.nn.functional as F
from torch import Tensor

from maddpg.networks.mlp import Mlp
from maddpg.networks.network import Network

HYPER_WIDTH, MIXING_WIDTH = 64, 32


class MonotonicMixer(Network):
    """QMIX (Rashid et al., 2018): two layers whose weights come from the state and are not
    negative. So the best joint action is each agent's own best one. It starts near the sum."""

    def __init__(
        self, agents: int, state_width: int, generator: torch.Generator, device: torch.device
    ) -> None:
        super().__init__()
        self.sizes = [agents * MIXING_WIDTH, MIXING_WIDTH, MIXING_WIDTH, 1]
        self.hyper = Mlp((state_width, HYPER_WIDTH, sum(self.sizes)), 1, generator)
        first, _, second, _ = self.hyper.layers[-1].get_parameter("bias").data.split(self.sizes, -1)
        first.uniform_(0, 1, generator=generator)
        second.fill_(2 / MIXING_WIDTH)
        self.pack(1, device)

    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        """(N, B) and (B, width) -> (B,)."""
        first, bias, second, offset = self.hyper(state[None])[0].float().split(self.sizes, 1)
        first = first.abs().unflatten(1, (len(values), -1))
        hidden = F.elu((values.T[..., None] * first).sum(1) + bias)
        return (hidden * second.abs()).sum(1) + offset[:, 0]

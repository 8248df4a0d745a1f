"""The networks of the model: one for each agent and each member of an ensemble.

Tensors are (N agents, R rows, width). The first of `MEMBERS` equal parts of the rows goes to the
first member, and so on.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maddpg.networks.linear import regroup
from maddpg.networks.network import uniform

MEMBERS, WIDTH, SUMMARY = 2, 32, 4
OTHERS = 3  # the lasso on what others send is heavier: a team would exploit a false effect


class Regressor(nn.Module):
    """An MLP with a linear path beside it.

    It reads its own agent's inputs, and a few learned sums of the others'. So its cost is linear
    in the agents, and a group lasso can shut out what does not matter.
    """

    def __init__(self, agents: int, inputs: int, outputs: int, generator: torch.Generator) -> None:
        super().__init__()
        self.agents, sets = agents, agents * MEMBERS
        self.first = uniform((sets, inputs, 2 * WIDTH + SUMMARY), inputs**-0.5, generator)
        self.first_bias = uniform((sets, 1, 2 * WIDTH + SUMMARY), 1.0, generator)
        self.heard = uniform((sets, SUMMARY, 2 * WIDTH), 0.1 * SUMMARY**-0.5, generator)
        self.second = uniform((sets, WIDTH, WIDTH), (3 / WIDTH) ** 0.5, generator)
        self.second_bias = uniform((sets, 1, WIDTH), 0.1, generator)
        self.last = uniform((sets, WIDTH, outputs), 0.1 * WIDTH**-0.5, generator)
        self.linear = nn.Parameter(torch.zeros(sets, inputs, outputs))

    def layers(self, used: Tensor, outputs: Tensor | None = None) -> "Layers":
        """For the (N, inputs) that are `used`, and the `outputs` at these indices."""
        last: Tensor = self.last
        linear: Tensor = self.linear
        if outputs is not None:
            index = _by_set(outputs)[:, None]
            last, linear = (x.take_along_dim(index, 2) for x in (self.last, self.linear))
        return Layers(self, torch.cat([self.first, linear], 2) * _by_set(used)[..., None], last)

    def lasso(self) -> Tensor:
        own = torch.cat([self.first[..., :-SUMMARY], self.linear], 2)
        groups = own, OTHERS * self.first[..., -SUMMARY:], OTHERS * self.heard
        return torch.cat([x.norm(dim=2) for x in groups], 1).sum() / MEMBERS


class Layers(NamedTuple):
    """The first is linear, so a change of a few inputs costs little once the rest are encoded."""

    net: Regressor
    first: Tensor
    last: Tensor

    def encode(self, x: Tensor) -> Tensor:
        """-> (N * MEMBERS, R / MEMBERS, width)."""
        bias = F.pad(self.net.first_bias, (0, self.last.shape[2]))
        return torch.baddbmm(bias, regroup(x, len(self.first)), self.first)

    def weights_of(self, inputs: Tensor) -> Tensor:
        """By which a change of the `inputs` at these (N, count) indices changes the code."""
        return self.first.take_along_dim(_by_set(inputs)[..., None], 1)

    def finish(self, code: Tensor) -> Tensor:
        net, agents = self.net, self.net.agents
        hidden, sent, linear = code.split([2 * WIDTH, SUMMARY, self.last.shape[2]], 2)
        if agents > 1:
            sent = sent.reshape(agents, -1, SUMMARY)
            others = regroup(sent.sum(0) - sent, len(code))
            hidden = torch.baddbmm(hidden, others, net.heard, alpha=(agents - 1) ** -0.5)
        # Products, as of a price and an amount, and corners, as at a bound, are then exact.
        hidden, gain = hidden.chunk(2, 2)
        hidden = hidden.relu() * gain
        hidden = hidden + torch.baddbmm(net.second_bias, hidden, net.second).relu()
        return regroup(torch.baddbmm(linear, hidden, self.last), agents)


def _by_set(x: Tensor) -> Tensor:
    return x.repeat_interleave(MEMBERS, 0)

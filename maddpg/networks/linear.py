"""Linear layers with a leading axis of sets."""

import numpy as np
import torch
from torch import Tensor, nn

from maddpg.networks.network import uniform

LARGE = 512  # rows, from which one wide product is faster than one for each set


class Linear(nn.Module):
    """`sets` linear layers: (sets, B, inputs) -> (sets, B, outputs)."""

    def __init__(
        self, sets: int, inputs: int, outputs: int, bound: float, generator: torch.Generator | None
    ) -> None:
        super().__init__()
        self.weight = uniform((sets, inputs, outputs), bound, generator)
        self.bias = uniform((sets, 1, outputs), bound, generator)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        return "sets={}, inputs={}, outputs={}".format(*self.weight.shape)


def regroup(x: Tensor, count: int) -> Tensor:
    """(S, B, width) as (count, S * B / count, width)."""
    return x if x.shape[0] == count else x.reshape(count, -1, x.shape[2])


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """(S, B, in) times (S, in, out), plus a bias that broadcasts to (S, B, out)."""
    if torch.compiler.is_compiling():  # an exported graph serves any size
        return x @ weight + bias
    return torch.baddbmm(bias, x, weight)


def linear_of_one_input(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """As `linear`, when all S layers read the same (B, in), which is never copied."""
    sets, inputs, outputs = weight.shape
    if x.shape[0] < LARGE:
        return torch.baddbmm(bias, x.expand(sets, -1, -1), weight)
    wide = weight.transpose(0, 1).reshape(1, inputs, sets * outputs)
    bias = bias.expand(sets, -1, -1).transpose(0, 1).reshape(1, -1, sets * outputs)
    return linear(x[None], wide, bias).view(-1, sets, outputs).transpose(0, 1)


def linear_by_agent(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`linear` for (G, B, in), with a set of weights for each agent or one for all."""
    agents = x.shape[0]
    if weight.shape[0] == agents:
        return linear(x, weight, bias)
    if bias.shape[:2] == (1, 1):
        return regroup(linear(regroup(x, 1), weight, bias), agents)
    return regroup(linear(regroup(x, 1), weight, x.new_zeros(1, 1, 1)), agents) + bias


def keep_freed_memory() -> None:
    """Stop glibc from handing an update's buffers back to the system, only to fault them in again.

    It raises its thresholds for that to the size of the largest block freed, up to 32 MiB.
    """
    np.empty(31 * 2**20, np.uint8)

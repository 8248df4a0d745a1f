"""A multi-layer perceptron over (agents, batch, width) tensors."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maddpg.native.tracing import is_tracing
from maddpg.networks.linear import Linear, regroup
from maddpg.networks.network import IDENTITY_BOUND, uniform
from maddpg.networks.normalization import BatchNorm, LayerNorm

OUTPUT_BOUND = 3e-3  # a small last layer starts with near-zero outputs, as in DDPG
MANY = 2**14  # numbers, above which the way to take a tanh matters

Norm = Literal["none", "layer", "batch", "layers"]  # of the first hidden layer; the last, of all
Activation = Literal["relu", "leaky_relu", "elu", "gelu", "silu", "tanh"]


class Mlp(nn.Module):
    """Layer i maps `sizes[i]` to `sizes[i + 1]`. Agents that share a set are adjacent.

    It calls its layers' `forward` directly: looking for hooks would show in a small update's time.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        sets: int,
        generator: torch.Generator | None,
        activation: Activation = "relu",
        norm: Norm = "none",
        dropout: float = 0.0,
        momentum: float = 0.1,  # of batch norm
        output_bound: float = OUTPUT_BOUND,
    ) -> None:
        super().__init__()
        self.sizes, self.sets, self.dropout = sizes, sets, dropout
        self.activation: Callable[[Tensor], Tensor] = (
            tanh if activation == "tanh" else getattr(F, activation)
        )
        bounds = [*(max(inputs, 1) ** -0.5 for inputs in sizes[:-2]), output_bound]
        self._layers = [
            Linear(sets, inputs, outputs, bound, generator)
            for (inputs, outputs), bound in zip(pairwise(sizes), bounds, strict=True)
        ]
        self.layers = nn.ModuleList(self._layers)
        self.norm: nn.Module | None = None
        if norm != "none":
            width = sizes[1]
            self.norm = (
                BatchNorm(sets, width, momentum) if norm == "batch" else LayerNorm(sets, width)
            )
        later = sizes[2:-1] if norm == "layers" else ()
        self.later_norms = nn.ModuleList(LayerNorm(sets, width) for width in later)
        self._norms = [self.norm, *self.later_norms, *[None] * len(sizes)]
        self.identity: Tensor | None = None

    @property
    def first(self) -> Linear:
        return self._layers[0]

    @property
    def last(self) -> Linear:
        return self._layers[-1]

    def tell_apart(self, agents: int, generator: torch.Generator | None) -> None:
        """Give each of the `agents` that share a set its own first-layer bias."""
        self.identity = uniform((self.sets, agents, self.sizes[1]), IDENTITY_BOUND, generator)

    def forward(self, x: Tensor) -> Tensor:
        agents = x.shape[0]
        x = regroup(self.first.forward(regroup(x, self.sets)), agents)
        if self.identity is not None:
            x = x + self.identity.reshape(agents, 1, -1)
        return self.finish(x)

    def first_bias(self) -> Tensor:
        """(agents or sets, 1, width), for a caller that computes the first layer itself."""
        bias = self.first.bias
        return bias if self.identity is None else bias + self.identity.transpose(0, 1)

    def finish(self, x: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        """From the output of layer `start` to that of layer `stop`, by default the last."""
        stop = len(self._layers) - 1 if stop is None else stop
        if stop <= start:
            return x
        hidden = self.last_hidden(regroup(x, self.sets), start, stop)
        return regroup(self._layers[stop].forward(hidden), x.shape[0])

    def last_hidden(self, x: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        """As `finish` for (sets, B, width), but only as far as the input of layer `stop`."""
        for index in range(start, len(self._layers) - 1 if stop is None else stop):
            given = x
            if index > start:
                x = self._layers[index].forward(x)
            if (norm := self._norms[index]) is not None:
                x = norm.forward(x)
            # In place where that is safe, which saves a large batch an allocation.
            x = x.relu_() if self.activation is F.relu and x is not given else self.activation(x)
            if self.dropout:
                x = F.dropout(x, self.dropout, self.training)
        return x


def tanh(x: Tensor) -> Tensor:
    """torch's own goes through MKL, and takes five times as long on AMD."""
    if torch.compiler.is_compiling() or is_tracing() or not x.is_cpu or x.dtype != torch.float32:
        return x.tanh()
    return (2 * x).sigmoid_().mul(2).sub_(1) if x.numel() > MANY else x.tanh()

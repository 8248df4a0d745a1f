"""A multi-layer perceptron over (sets, batch, width) tensors."""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from maddpg.networks.linear import linear
from maddpg.networks.weights import Params, uniform

OUTPUT_BOUND = 3e-3  # a small last layer starts with near-zero outputs, as in DDPG


@dataclass(frozen=True)
class Training:
    """Marks a pass as part of an update: dropout is on and batch norm uses the batch."""

    generator: torch.Generator


def regroup(x: Tensor, count: int) -> Tensor:
    """(S, B, width) as (count, S * B / count, width)."""
    return x if x.shape[0] == count else x.reshape(count, -1, x.shape[2])


@dataclass(frozen=True)
class Mlp:
    """Layer i maps `sizes[i]` to `sizes[i + 1]`. `norm` applies to layer 0's output."""

    sizes: tuple[int, ...]
    norm: str = "none"
    dropout: float = 0.0

    def initial(self, sets: int, generator: torch.Generator | None) -> Params:
        params = {}
        for index, (inputs, outputs) in enumerate(pairwise(self.sizes)):
            bound = OUTPUT_BOUND if index == len(self.sizes) - 2 else max(inputs, 1) ** -0.5
            params[f"{index}.weight"] = uniform((sets, inputs, outputs), bound, generator)
            params[f"{index}.bias"] = uniform((sets, 1, outputs), bound, generator)
        if self.norm != "none":
            params["norm.weight"] = torch.ones(sets, 1, self.sizes[1])
            params["norm.bias"] = torch.zeros(sets, 1, self.sizes[1])
        return params

    def layer(self, params: Params, index: int, x: Tensor) -> Tensor:
        return linear(x, params[f"{index}.weight"], params[f"{index}.bias"])

    def after(
        self,
        params: Params,
        x: Tensor,
        training: Training | None,
        start: int = 0,
        stop: int | None = None,
        running: Params | None = None,
    ) -> Tensor:
        """From the output of layer `start` to that of layer `stop`, by default the last.

        `x` is (agents, batch, width), where agents that share a set of weights are adjacent.
        """
        agents, sets = x.shape[0], params["0.bias"].shape[0]
        given = x = regroup(x, sets)
        for index in range(start + 1, len(self.sizes) - 1 if stop is None else stop + 1):
            if index == 1 and self.norm != "none":
                x = self._normalize(x, training, running)
                x = torch.addcmul(params["norm.bias"], x, params["norm.weight"])
            x = x.relu() if x is given else x.relu_()
            if self.dropout and training:
                draw = torch.rand(x.shape, generator=training.generator, device=x.device)
                x = x * (draw >= self.dropout) / (1 - self.dropout)
            x = self.layer(params, index, x)
        return regroup(x, agents)

    def _normalize(self, x: Tensor, training: Training | None, running: Params | None) -> Tensor:
        if self.norm == "layer":
            return F.layer_norm(x, (self.sizes[1],))
        if running is not None and not training:
            return (x - running["norm.mean"]) * (running["norm.variance"] + 1e-5).rsqrt()
        mean = x.mean(1, keepdim=True)
        variance = (x - mean).square().mean(1, keepdim=True)
        if running is not None:
            running["norm.mean"].lerp_(mean.detach().float(), 0.1)
            running["norm.variance"].lerp_(variance.detach().float(), 0.1)
        return (x - mean) * (variance + 1e-5).rsqrt()

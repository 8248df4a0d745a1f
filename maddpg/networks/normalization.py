"""Standardising a network's inputs, and normalising its hidden layers."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

OBSERVATION_CLIP = 10.0  # in standard deviations
EPSILON = 1e-5
Statistics = Callable[[np.ndarray], tuple[Tensor, Tensor]]  # of columns, pooled over their rows


def standardize(x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    return (x - mean).mul_(scale).clamp_(-OBSERVATION_CLIP, OBSERVATION_CLIP)


class Standardizer(nn.Module):
    """Its statistics are measured rather than learned: an algorithm sets them."""

    measured = True
    mean: Tensor
    scale: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        return standardize(x, self.mean, self.scale)


class LayerNorm(nn.Module):
    """Over (sets, B, width), with a gain and a bias for each set."""

    def __init__(self, sets: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(sets, 1, width))
        self.bias = nn.Parameter(torch.zeros(sets, 1, width))

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.shape[0] == 1:  # torch's own takes one gain, and is twice as fast with it
            return F.layer_norm(x, x.shape[2:], self.weight.view(-1), self.bias.view(-1), EPSILON)
        return torch.addcmul(self.bias, F.layer_norm(x, x.shape[2:], eps=EPSILON), self.weight)


class BatchNorm(LayerNorm):
    """In evaluation mode it uses running statistics. With `momentum=1`, the latest batch's."""

    changes_buffers = True
    mean: Tensor
    variance: Tensor

    def __init__(self, sets: int, width: int, momentum: float) -> None:
        super().__init__(sets, width)
        self.momentum = momentum
        self.register_buffer("mean", torch.zeros(sets, 1, width))
        self.register_buffer("variance", torch.ones(sets, 1, width))

    def forward(self, x: Tensor) -> Tensor:
        mean, variance = self.mean, self.variance
        if self.training:
            mean = x.mean(1, keepdim=True)
            variance = (x - mean).square().mean(1, keepdim=True)
            self.mean.lerp_(mean.detach().float(), self.momentum)
            self.variance.lerp_(variance.detach().float(), self.momentum)
        return torch.addcmul(self.bias, (x - mean) * (variance + EPSILON).rsqrt(), self.weight)

"""A stack of linear layers, computed by whichever kernel is fastest for its shape."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from maddpg.networks.network import uniform

# Below these, choosing a kernel costs more than it saves.
LARGE = 512  # rows for each set of weights
HEAVY = 2**22  # multiplications
NARROW = 16
# oneDNN uses AVX-512 on every processor that has it. torch's default, MKL, does so on Intel only.
ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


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
    sets, rows, _ = x.shape
    small = rows < LARGE if sets > 1 else rows * weight.numel() < HEAVY
    if small or not x.is_cpu or torch.is_autocast_enabled("cpu"):
        return torch.baddbmm(bias, x, weight)
    return _Linear.apply(x, weight, bias)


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


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        if bias.shape == (x.shape[0], 1, weight.shape[2]):
            return _product(x, weight, bias).detach()
        return _product(x, weight).add_(bias).detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (gradient,), wanted = (
            context.saved_tensors,
            gradients,
            context.needs_input_grad,
        )
        return (
            _product(gradient, weight.mT) if wanted[0] else None,
            _product(x.mT, gradient) if wanted[1] else None,
            gradient if wanted[2] else None,  # autograd sums it down to the bias's shape
        )


def _product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a @ b + bias, where the bias is (S, 1, columns)."""
    (sets, rows, inner), columns = a.shape, b.shape[2]
    flat_bias = None if bias is None else bias.flatten()
    if columns < NARROW:  # BLAS is several times faster with the narrow side first
        result = torch.bmm(b.mT, a.mT).mT.contiguous()
    elif inner == 1:
        result = a * b
    elif ONEDNN and inner and (rows >= LARGE or (sets == 1 and rows > 4 * NARROW)):
        # As a grouped 1x1 convolution.
        image = a.transpose(0, 1).reshape(1, rows, 1, -1).permute(0, 3, 1, 2)
        kernel = b.mT.reshape(-1, inner, 1, 1)
        image = torch.mkldnn_convolution(image, kernel, flat_bias, (0, 0), (1, 1), (1, 1), sets)
        return image.permute(0, 2, 3, 1).reshape(rows, sets, columns).transpose(0, 1)
    else:
        result = torch.bmm(a, b)
    return result if bias is None else result.add_(bias)

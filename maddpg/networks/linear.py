"""A stack of linear layers, computed by whichever kernel is fastest for its shape."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

LARGE = 512  # rows in all, below which choosing a kernel costs more than it saves
NARROW = 16
# oneDNN uses AVX-512 on every processor that has it. torch's default, MKL, does so on Intel only.
ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """(S, B, in) times (S, in, out), plus a bias that broadcasts to (S, B, out)."""
    sets, rows, _ = x.shape
    if sets * rows < LARGE or not x.is_cpu or torch.is_autocast_enabled("cpu"):
        return torch.baddbmm(bias, x, weight)
    return _Linear.apply(x, weight, bias)


def linear_of_one_input(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """As `linear`, when all S layers read the same (B, in): one wide product and no copies."""
    sets, inputs, outputs = weight.shape
    if inputs < 4 * NARROW:
        return linear(x.expand(sets, -1, -1), weight, bias)
    wide = weight.transpose(0, 1).reshape(1, inputs, sets * outputs)
    result = linear(x[None], wide, x.new_zeros(1, 1, 1))
    return result.view(-1, sets, outputs).transpose(0, 1) + bias.to(result.dtype)


def keep_freed_memory() -> None:
    """Stop glibc from handing an update's buffers back to the system, only to fault them in again.

    It raises its thresholds for that to the size of the largest block freed, up to 32 MiB.
    """
    np.empty(31 * 2**20, np.uint8)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return _product(x, weight).contiguous().add_(bias).detach()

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


def _product(a: Tensor, b: Tensor) -> Tensor:
    inner, columns = b.shape[1:]
    if inner == 1:
        return a * b
    if columns < NARROW:  # BLAS is several times faster with the narrow side first
        return torch.bmm(b.mT, a.mT).mT
    if ONEDNN and len(a) == 1 and inner >= NARROW:
        return torch.ops.mkldnn._linear_pointwise.default(a, b[0].T, None, "none", [], "")
    return torch.bmm(a, b)

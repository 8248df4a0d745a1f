"""Convolutional encoders for image observations."""

from collections.abc import Sequence
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maddpg.core.errors import MaddpgError
from maddpg.networks.network import uniform

Layer = tuple[int, int, int, int]  # channels, kernel, stride and padding
NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # channels, kernel, stride: Mnih et al., 2015
NATURE_MIN_SIDE, NATURE_AUTO_SIDE = 36, 64
SMALL_CHANNELS, SMALL_GRID = 16, 5  # the small encoder halves an image until it fits this grid
BOARD_SIDE = 9


class Convolution(nn.Module):
    """`sets` convolutions with ReLU, run as the groups of one."""

    def __init__(
        self, sets: int, inputs: int, layer: Layer, generator: torch.Generator | None
    ) -> None:
        super().__init__()
        outputs, kernel, self.stride, self.padding = layer
        bound = (6 / (inputs * kernel**2)) ** 0.5
        self.weight = uniform((sets, outputs, inputs, kernel, kernel), bound, generator)
        self.bias = nn.Parameter(torch.zeros(sets, outputs))

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.flatten(0, 1), self.bias.flatten()
        return F.conv2d(x, weight, bias, self.stride, self.padding, 1, len(self.bias)).relu()


class Cnn(nn.Module):
    """Encodes each of an agent's images and joins the flattened results."""

    def __init__(
        self,
        images: Sequence[tuple[int, int, int]],
        kind: str,
        sets: int,
        generator: torch.Generator | None,
        standardized: bool = False,  # it is given planes of features, and not bytes
    ) -> None:
        super().__init__()
        self.images, self.width, self.stacks = images, 0, nn.ModuleList()
        self.standardized = standardized
        for image in images:
            (channels, *sides), stack = image, nn.Sequential()
            for layer in _layers(image, kind):
                stack.append(Convolution(sets, channels, layer, generator))
                channels, kernel, stride, padding = layer
                sides = [(side + 2 * padding - kernel) // stride + 1 for side in sides]
            self.stacks.append(stack)
            self.width += channels * prod(sides)

    def forward(self, pixels: Tensor) -> Tensor:
        """(sets, B, pixels) -> (sets, B, width)."""
        sets, codes = pixels.shape[0], []
        pieces = pixels.split([prod(shape) for shape in self.images], -1)
        for piece, shape, stack in zip(pieces, self.images, self.stacks, strict=True):
            x = piece.transpose(0, 1).reshape(-1, sets * shape[0], *shape[1:])
            x = x.contiguous(memory_format=torch.channels_last)
            x = stack(x if self.standardized else x.float().mul_(1 / 255))
            codes.append(x.reshape(x.shape[0], sets, -1).transpose(0, 1))
        return codes[0] if len(codes) == 1 else torch.cat(codes, -1)


def _layers(shape: tuple[int, int, int], kind: str) -> list[Layer]:
    if kind == "grid" and max(shape[1:]) <= BOARD_SIDE:  # every cell of a board matters
        return [(SMALL_CHANNELS, 3, 1, 1)] * 2
    if kind == "nature" or (kind not in ("small", "grid") and min(shape[1:]) >= NATURE_AUTO_SIDE):
        if min(shape[1:]) < NATURE_MIN_SIDE:
            raise MaddpgError(
                f"agent.encoder=nature needs images of {NATURE_MIN_SIDE} pixels a side or more, "
                f"not {shape[1]}x{shape[2]}. Use agent.encoder=small."
            )
        return [(*layer, 0) for layer in NATURE]
    halvings = max(1, ((max(shape[1:]) - 1) // SMALL_GRID).bit_length())
    return [(SMALL_CHANNELS, 3, 2, 1)] * halvings

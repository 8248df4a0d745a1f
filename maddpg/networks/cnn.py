"""Convolutional encoders for image observations."""

from collections.abc import Sequence
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from maddpg.core.errors import MaddpgError
from maddpg.networks.weights import Params, uniform

NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # channels, kernel, stride: Mnih et al., 2015
NATURE_MIN_SIDE, NATURE_AUTO_SIDE = 36, 64
SMALL_CHANNELS, SMALL_GRID = 16, 5  # the small encoder halves an image until it fits this grid


class Cnn:
    """Encodes each of an agent's images and joins the flattened results."""

    def __init__(self, images: Sequence[tuple[int, int, int]], kind: str) -> None:
        self.images = images
        self.layers = [_layers(shape, kind) for shape in images]
        self.width = 0
        for (_, *sides), layers in zip(images, self.layers, strict=True):
            for _, kernel, stride, padding in layers:
                sides = [(side + 2 * padding - kernel) // stride + 1 for side in sides]
            self.width += layers[-1][0] * prod(sides)

    def initial(self, sets: int, generator: torch.Generator | None) -> Params:
        params = {}
        for image, ((inputs, *_), layers) in enumerate(zip(self.images, self.layers, strict=True)):
            for index, (outputs, kernel, _, _) in enumerate(layers):
                name, bound = f"conv.{image}.{index}", (6 / (inputs * kernel**2)) ** 0.5
                shape = (sets, outputs, inputs, kernel, kernel)
                params[f"{name}.weight"] = uniform(shape, bound, generator)
                params[f"{name}.bias"] = torch.zeros(sets, outputs)
                inputs = outputs
        return params

    def __call__(self, params: Params, pixels: Tensor) -> Tensor:
        """(sets, B, pixels) uint8 -> (sets, B, width). Each set is one convolution group."""
        sets, codes = len(pixels), []
        pieces = pixels.split([prod(shape) for shape in self.images], -1)
        for image, (piece, shape) in enumerate(zip(pieces, self.images, strict=True)):
            x = piece.transpose(0, 1).reshape(-1, sets * shape[0], *shape[1:])
            x = x.contiguous(memory_format=torch.channels_last).float().mul_(1 / 255)
            for index, (_, _, stride, padding) in enumerate(self.layers[image]):
                weight, bias = (params[f"conv.{image}.{index}.{p}"] for p in ("weight", "bias"))
                x = F.conv2d(x, weight.flatten(0, 1), bias.flatten(), stride, padding, 1, sets)
                x = x.relu()
            codes.append(x.reshape(x.shape[0], sets, -1).transpose(0, 1))
        return codes[0] if len(codes) == 1 else torch.cat(codes, -1)


def _layers(shape: tuple[int, int, int], kind: str) -> list[tuple[int, int, int, int]]:
    """Channels, kernel, stride and padding of each convolution."""
    if kind == "nature" or (kind == "auto" and min(shape[1:]) >= NATURE_AUTO_SIDE):
        if min(shape[1:]) < NATURE_MIN_SIDE:
            raise MaddpgError(
                f"agent.encoder=nature needs images of {NATURE_MIN_SIDE} pixels a side or more, "
                f"not {shape[1]}x{shape[2]}. Use agent.encoder=small."
            )
        return [(*layer, 0) for layer in NATURE]
    halvings = max(1, ((max(shape[1:]) - 1) // SMALL_GRID).bit_length())
    return [(SMALL_CHANNELS, 3, 2, 1)] * halvings

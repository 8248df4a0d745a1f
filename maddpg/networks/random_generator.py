"""Random numbers as tensors that are given, so that a function which uses them can be pure."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Draw = Callable[..., Tensor]  # torch.rand or torch.randn


class RandomGenerator:
    """Hands out `tensors` in turn. When they run out it draws more, and notes what was asked."""

    def __init__(self, generator: torch.Generator, tensors: Sequence[Tensor] = ()) -> None:
        self.generator, self.tensors, self._given = generator, list(tensors), iter(tensors)
        self._asked: list[tuple[Draw, torch.Size]] = []

    def next(self, draw: Draw, like: Tensor) -> Tensor:
        if (tensor := next(self._given, None)) is None:
            self._asked.append((draw, like.shape))
            self.tensors.append(tensor := random_like(draw, like, self.generator))
        return tensor

    def again(self) -> list[Tensor]:
        """New numbers for all that was asked, as a fresh `Dice` would draw them."""
        generator = self.generator
        return [draw(s, generator=generator, device=generator.device) for draw, s in self._asked]


Source = torch.Generator | RandomGenerator


def random_like(draw: Draw, like: Tensor, source: Source) -> Tensor:
    if isinstance(source, RandomGenerator):
        return source.next(draw, like)
    return draw(like.shape, generator=source, device=like.device)

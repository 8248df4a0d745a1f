"""Random numbers as tensors that are given, so that a function which uses them can be pure."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Sampler = Callable[..., Tensor]  # torch.rand or torch.randn


class RandomGenerator:
    """Hands out `tensors` in turn. When they run out it samples more, and notes what was asked."""

    def __init__(self, generator: torch.Generator, tensors: Sequence[Tensor] = ()) -> None:
        self.generator, self.tensors, self._given = generator, list(tensors), iter(tensors)
        self._asked: list[tuple[Sampler, torch.Size]] = []

    def next(self, sampler: Sampler, like: Tensor) -> Tensor:
        if (tensor := next(self._given, None)) is None:
            self._asked.append((sampler, like.shape))
            self.tensors.append(tensor := random_like(sampler, like, self.generator))
        return tensor

    def again(self) -> list[Tensor]:
        """New numbers for all that was asked, as a fresh one would sample them."""
        options = {"generator": self.generator, "device": self.generator.device}
        return [sampler(shape, **options) for sampler, shape in self._asked]


Source = torch.Generator | RandomGenerator


def random_like(sampler: Sampler, like: Tensor, source: Source) -> Tensor:
    if isinstance(source, RandomGenerator):
        return source.next(sampler, like)
    return sampler(like.shape, generator=source, device=like.device)

"""Several sets of one network's parameters in a single tensor."""

import torch
from torch import Tensor

Params = dict[str, Tensor]  # each (sets, ...)
IDENTITY_BOUND = 0.3  # agents that share weights start out with different first-layer biases


class Weights:
    """`flat` is (sets, parameters), so clipping, Adam and a target update are one call each.

    `live` and `frozen` are named views of it. Gradients reach `live` only.
    """

    def __init__(self, initial: Params, device: torch.device) -> None:
        self.flat = torch.cat([value.flatten(1) for value in initial.values()], 1).to(device)
        pieces = self.flat.split([value[0].numel() for value in initial.values()], 1)
        self.frozen = {
            name: piece.view(value.shape)
            for (name, value), piece in zip(initial.items(), pieces, strict=True)
        }
        self.live = {name: view.detach().requires_grad_() for name, view in self.frozen.items()}

    def copy(self) -> "Weights":
        return Weights(self.frozen, self.flat.device)

    def follow(self, source: "Weights", tau: float) -> None:
        """The soft target update: self <- (1 - tau) * self + tau * source."""
        self.flat.lerp_(source.flat, tau)


def uniform(shape: tuple[int, ...], bound: float, generator: torch.Generator | None) -> Tensor:
    """Initial values. Without a generator only the shape matters, as before loading."""
    if generator is None:
        return torch.zeros(shape)
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)

"""One network's rule for turning a gradient into new weights."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from maddpg.learning.settings import Settings
from maddpg.native.tracing import is_tracing
from maddpg.networks.network import Network

MOMENTUM, EPSILON = 0.9, 1e-8
ADAM: dict = {"eps": EPSILON, "weight_decay": 0, "amsgrad": False, "maximize": False}


class Weights(NamedTuple):
    """A network's (sets, parameters) values, with what its optimiser remembers."""

    flat: Tensor
    mean: Tensor
    square: Tensor
    steps: Tensor
    norms: Tensor  # (sets, 1): of the latest gradient, before clipping


@dataclass(eq=False)
class Optimizer:
    """Each set of parameters is clipped on its own."""

    network: Network
    settings: Settings
    role: str  # it moves when this is due
    lr: float
    decay: float = 0
    clipped: bool = True
    momentum: float = MOMENTUM
    bounds: tuple[float, float] | None = None
    name: str = ""

    def __post_init__(self) -> None:
        flat, zeros = self.network.flat, self.network.flat.new_zeros
        self.weights = Weights(
            flat, zeros(flat.shape), zeros(flat.shape), zeros(()), zeros(len(flat), 1)
        )

    def count_each_set(self) -> None:
        """For sets that do not all move in the same updates."""
        self.weights = self.weights._replace(steps=torch.zeros_like(self.weights.norms))

    def step(self, weights: Weights, gradient: Tensor, lr: Tensor) -> Weights:
        """It changes nothing but `gradient`."""
        settings, (flat, mean, square, count, _) = self.settings, weights
        norms, count = torch.linalg.vector_norm(gradient, dim=1, keepdim=True), count + 1
        if (clip := settings.grad_clip) and self.clipped and settings.grad_clip_by == "value":
            gradient.clamp_(-clip, clip)
        elif clip and self.clipped:
            gradient.mul_(clip / norms.clamp(min=clip))
        if self.decay:
            gradient.add_(flat, alpha=self.decay)

        adam = settings.optimizer == "adam"
        first, second = (
            (self.momentum, settings.adam_decay) if adam else [settings.rmsprop_decay] * 2
        )
        if adam and not (is_tracing() or count.ndim):  # one kernel does all that follows
            flat, mean, square = flat.clone(), mean.clone(), square.clone()
            tensors = [flat], [gradient], [mean], [square], list[Tensor](), [count]
            torch._fused_adam_(*tensors, lr=lr, beta1=first, beta2=second, **ADAM)
        else:
            mean = mean.lerp(gradient, 1 - first)
            square = square * second + (1 - second) * gradient.square()
            if adam:
                unbias = (1 - second**count).sqrt()
                # Stacked, or a compiler would work these two out again for every weight.
                floor, rate = torch.stack([EPSILON * unbias, lr * unbias / (1 - first**count)])
                flat = flat - rate * mean / (square.sqrt() + floor)
            else:  # centred RMSProp with epsilon under the root, as in the DQN paper
                variance = (square - mean.square()).clamp(min=0)
                flat = flat - lr * gradient * (variance + settings.rmsprop_epsilon).rsqrt()
        return Weights(
            flat.clamp_(*self.bounds) if self.bounds else flat, mean, square, count, norms
        )

    def state(self) -> dict:
        _, mean, square, count, norms = self.weights
        split = self.network.split
        return {"mean": split(mean), "square": split(square), "count": count, "norms": norms}

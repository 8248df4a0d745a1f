"""Gradient steps on stacked weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from maddpg.networks.weights import Weights
from maddpg.runs.config import AgentConfig


class Optimizer:
    """Clips each set of weights on its own, then takes one fused step for all of them.

    It calls Adam's kernel directly: `torch.optim` adds a second to start-up, and costs more per
    step than the kernel does on networks of this size.
    """

    def __init__(self, weights: Weights, config: AgentConfig, lr: float, decay: float = 0) -> None:
        self.weights, self.config, self.base_lr, self.decay = weights, config, lr, decay
        self.mean, self.square = torch.zeros_like(weights.flat), torch.zeros_like(weights.flat)
        self.count = weights.flat.new_zeros(())
        self.lr = weights.flat.new_full((), lr)  # a tensor, so that a CUDA graph sees it change

    @torch.inference_mode()
    def step(self, gradient: Tensor) -> None:
        """`gradient` is (sets, parameters), and is overwritten."""
        config, flat = self.config, self.weights.flat
        if config.grad_clip is not None and config.grad_clip_by == "value":
            gradient.clamp_(-config.grad_clip, config.grad_clip)
        elif config.grad_clip is not None:
            norms = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
            gradient.div_(norms.div_(config.grad_clip).clamp_(min=1))
        if self.decay:
            gradient.add_(flat, alpha=self.decay)
        self.count += 1
        if config.optimizer == "adam":
            torch._fused_adam_(
                *([flat], [gradient], [self.mean], [self.square], [], [self.count]),
                lr=self.lr,
                beta1=0.9,
                beta2=0.999,
                weight_decay=0.0,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )
        else:  # centred RMSProp with epsilon under the root, as in the DQN paper
            self.mean.lerp_(gradient, 1 - config.rmsprop_decay)
            self.square.lerp_(gradient.square(), 1 - config.rmsprop_decay)
            variance = self.square.addcmul(self.mean, self.mean, value=-1).clamp_(min=0)
            flat.sub_(gradient.mul_(variance.add_(config.rmsprop_epsilon).rsqrt_()).mul_(self.lr))

    def state(self) -> dict:
        return {
            "flat": self.weights.flat,
            "mean": self.mean,
            "square": self.square,
            "count": self.count,
        }


def descend(losses: Sequence[Tensor], optimizers: Sequence[Optimizer]) -> None:
    """One backward pass for the sum of `losses`, then a step of each optimiser."""
    leaves = [leaf for optimizer in optimizers for leaf in optimizer.weights.live.values()]
    gradients = iter(torch.autograd.grad(losses, leaves))
    for optimizer in optimizers:
        optimizer.step(torch.cat([next(gradients).flatten(1) for _ in optimizer.weights.live], 1))

"""From a network's outputs to actions: Boxes in [-1, 1], one-hot choices and bits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from maddpg.core.spaces.actions import ActionCodec
from maddpg.networks.random_generator import Source, random_like

FORBIDDEN = -1e9  # finite, so that a fully masked agent gives no NaN
CERTAIN = 200.0  # a lead in logits that no sample overturns


class Relaxation(NamedTuple):
    temperature: float
    straight_through: bool


class ActionHead:
    """Every tensor here is (..., action width). A mask is True where an option is allowed."""

    def __init__(self, codec: ActionCodec, device: torch.device) -> None:
        self.segments, self.width = codec.segments, codec.width
        self.continuous = torch.from_numpy(codec.continuous).to(device)
        self.choices = torch.zeros(self.width, device=device)  # 1 at each option of a choice
        for kind, start, stop in self.segments:
            self.choices[start:stop] = kind == "choice"
        self.has_box = bool(codec.continuous.any())
        self.has_discrete = not codec.continuous.all()
        self.is_one_choice = [kind for kind, *_ in self.segments] == ["choice"]

    def greedy(self, logits: Tensor, masks: Tensor | None) -> Tensor:
        return self._squash(logits, masks, None, None)

    def sample(
        self,
        logits: Tensor,
        masks: Tensor | None,
        noise: Source,
        relaxation: Relaxation | None = None,
    ) -> Tensor:
        """Discrete parts are sampled by the Gumbel trick; Boxes stay deterministic.

        With a `relaxation`, the gradient is that of the Gumbel-softmax.
        """
        if not self.has_discrete:
            return logits.tanh()
        uniform = random_like(torch.rand, logits, noise).clamp(min=1e-9)
        return self._squash(logits, masks, uniform, relaxation)

    def random(self, like: Tensor, masks: Tensor | None, generator: Source) -> Tensor:
        """Uniform over the Boxes and over the allowed options."""
        options = self.sample(torch.zeros_like(like), masks, generator)
        return torch.where(
            self.continuous, 2 * random_like(torch.rand, like, generator) - 1, options
        )

    def pruned(self, logits: Tensor, masks: Tensor | None, cutoff: float) -> Tensor:
        """Logits that never sample what is less than `cutoff` times as likely as the best."""
        if not cutoff or not self.has_discrete:
            return logits
        allowed = logits if masks is None else torch.where(masks, logits, FORBIDDEN)
        parts, reach = [], -math.log(cutoff)
        for kind, start, stop in self.segments:
            x = logits[..., start:stop]
            if kind == "choice":
                best = allowed[..., start:stop].amax(-1, keepdim=True)
                x = torch.where(x < best - reach, best - CERTAIN, x)
            elif kind == "bits":
                x = torch.where(x.abs() > reach, x + CERTAIN * x.sign(), x)
            parts.append(x)
        return torch.cat(parts, -1)

    def perturb(self, actions: Tensor, noise: Tensor) -> Tensor:
        """Add `noise` to the Boxes, which may then leave their range."""
        return actions + (noise * self.continuous if self.has_discrete else noise)

    def penalty(self, logits: Tensor, on_boxes: Tensor | float, on_choices: float) -> Tensor:
        """The weighted mean of an action's squared logits."""
        weights = torch.where(self.continuous, on_boxes, on_choices) / self.width
        return (logits.square() * weights).sum(-1)

    def _squash(
        self,
        logits: Tensor,
        masks: Tensor | None,
        uniform: Tensor | None,
        relaxation: Relaxation | None,
    ) -> Tensor:
        if not self.has_discrete:
            return logits.tanh()
        parts = []
        for kind, start, stop in self.segments:
            x = logits[..., start:stop]
            if kind == "box":
                parts.append(x.tanh())
                continue
            if uniform is not None:
                u = uniform[..., start:stop]
                x = x - (-u.log()).log() if kind == "choice" else x + u.logit()
            if masks is not None:
                x = torch.where(masks[..., start:stop], x, FORBIDDEN)
            if kind == "choice":
                options = torch.arange(stop - start, device=x.device)
                action = (x.argmax(-1, keepdim=True) == options).float()
            else:
                action = (x > 0).float()
            if relaxation is not None:
                x = x / relaxation.temperature
                soft = x.softmax(-1) if kind == "choice" else x.sigmoid()
                action = action + (soft - soft.detach()) if relaxation.straight_through else soft
            parts.append(action)
        return torch.cat(parts, -1)

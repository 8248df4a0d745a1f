"""An actor's outputs as a distribution over its actions."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maddpg.networks.head import FORBIDDEN, ActionHead, Relaxation
from maddpg.networks.random_generator import Source, random_like

REACH = 5.0  # before tanh. Up to here, a stored float32 action still tells which sample it was
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Distribution(NamedTuple):
    """Softmax choices, sigmoid bits, and Boxes that are tanh of a Gaussian around the logits.

    Tensors are (G, B, action width), and numbers for whole actions (G, B).
    """

    head: ActionHead
    logits: Tensor
    masks: Tensor | None
    log_std: Tensor | None  # None: Boxes are deterministic

    def sample(self, noise: Source, relaxation: Relaxation | None = None) -> Tensor:
        logits, head = self.logits, self.head
        if self.log_std is not None:
            normal = random_like(torch.randn, logits, noise)
            sampled = torch.addcmul(logits, normal, self.log_std.exp()).clamp(-REACH, REACH)
            logits = torch.where(head.continuous, sampled, logits) if head.has_discrete else sampled
        return head.sample(logits, self.masks, noise, relaxation)

    def chances(self) -> Tensor:
        """That a sample has a 1 in each discrete column."""
        x = self.logits if self.masks is None else torch.where(self.masks, self.logits, FORBIDDEN)
        parts = ((kind, x[..., start:stop]) for kind, start, stop in self.head.segments)
        return torch.cat([x.softmax(-1) if k == "choice" else x.sigmoid() for k, x in parts], -1)

    def log_probability(self, actions: Tensor) -> Tensor:
        """For Boxes it is that of the sample before tanh, whose slope cancels in a ratio."""
        parts = [
            (log_p * torch.stack([1 - actions[..., span], actions[..., span]], -1)).sum((-2, -1))
            if is_bits
            else (log_p[..., 0, :] * actions[..., span]).sum(-1)
            for span, is_bits, log_p in self._discrete()
        ]
        if self.log_std is not None:
            sampled = actions.clamp(-math.tanh(REACH), math.tanh(REACH)).atanh()
            distance = (sampled - self.logits) * (-self.log_std).exp()
            parts.append(self._over_boxes(-0.5 * distance.square() - self.log_std - HALF_LOG_2PI))
        return sum(parts[1:], parts[0])

    def discrete_entropy(self) -> Tensor:
        parts = (-(log_p.exp() * log_p).sum((-2, -1)) for *_, log_p in self._discrete())
        return sum(parts, self.logits.new_zeros(self.logits.shape[:2]))

    def discrete_divergence(self, other: "Distribution") -> Tensor:
        """KL(self, other)."""
        pairs = zip(self._discrete(), other._discrete(), strict=True)
        parts = ((p.exp() * (p - q)).sum((-2, -1)) for (*_, p), (*_, q) in pairs)
        return sum(parts, self.logits.new_zeros(self.logits.shape[:2]))

    def rarity(self) -> Tensor:
        """-log p, summed over a decision's K allowed options and divided by sqrt(2K).

        So two options give their mean, and one among many is still held up.
        """
        means = []
        for *_, log_p in self._discrete():
            allowed = log_p > FORBIDDEN / 2
            means.append(-(log_p * allowed).sum(-1) / (2 * allowed.sum(-1)).sqrt())
        return torch.cat(means, -1).mean(-1) if means else torch.zeros_like(self.logits[..., 0])

    def entropy(self, sampled: Tensor) -> Tensor:
        """Exact for discrete parts. For Boxes it is an estimate, from the actions `sampled`."""
        if self.log_std is None:
            return self.discrete_entropy()
        slope = (1 - sampled.square()).clamp(min=1e-6).log()
        return self.discrete_entropy() + self._over_boxes(self.log_std + 0.5 + HALF_LOG_2PI + slope)

    def _over_boxes(self, x: Tensor) -> Tensor:
        return (x * self.head.continuous if self.head.has_discrete else x).sum(-1)

    def _discrete(self) -> Iterator[tuple[slice, bool, Tensor]]:
        """Log-probabilities (G, B, decisions, options): one decision, or two options for a bit."""
        for kind, start, stop in (s for s in self.head.segments if s[0] != "box"):
            x = self.logits[..., start:stop]
            if self.masks is not None:
                x = torch.where(self.masks[..., start:stop], x, FORBIDDEN)
            if kind == "bits":
                yield slice(start, stop), True, F.logsigmoid(torch.stack([-x, x], -1))
            else:
                yield slice(start, stop), False, x.log_softmax(-1)[..., None, :]

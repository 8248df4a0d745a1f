"""A gated recurrent unit (Cho et al., 2014) over (agents, batch, width) tensors."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maddpg.networks.linear import Linear, regroup
from maddpg.networks.network import uniform

LONGEST_SPAN = 30  # units start out keeping their values for between 1 and so many steps
SHUT = 1e4  # added to the update gate, it keeps the memory exactly


class Gru(nn.Module):
    """An agent's memory moves only at the steps at which it acts, as in `Policy.act`."""

    def __init__(
        self, sets: int, inputs: int, size: int, generator: torch.Generator | None
    ) -> None:
        super().__init__()
        self.sets, self.size = sets, size
        self.input = Linear(sets, inputs, 3 * size, max(inputs, 1) ** -0.5, generator)
        self.weight = uniform((sets, size, 3 * size), size**-0.5, generator)
        with torch.no_grad():  # the gates are reset, update and candidate
            self.input.bias[..., size : 2 * size] = torch.linspace(1, LONGEST_SPAN, size).log()

    def forward(self, x: Tensor, acting: Tensor | None, memory: Tensor) -> Tensor:
        """One step. (A, B, inputs), (A, B, 1) and (A, B, size) -> (A, B, size)."""
        given, split = self._gates(x, acting), 2 * self.size
        recalled = regroup(regroup(memory, self.sets) @ self.weight, x.shape[0])
        reset, keep = (given[..., :split] + recalled[..., :split]).sigmoid().chunk(2, -1)
        candidate = (given[..., split:] + reset * recalled[..., split:]).tanh()
        return (1 - keep) * candidate + keep * memory

    def unroll(self, x: Tensor, acting: Tensor | None, sequences: int) -> Tensor:
        """S sequences of T steps, from blank memories. (A, T * S, inputs) -> (A, T * S, size)."""
        agents, steps = len(x), x.shape[1] // sequences
        gates = self._gates(x, acting).view(agents, steps, sequences, -1).transpose(0, 1)
        memories = _Unroll.apply(gates.reshape(steps, self.sets, -1, 3 * self.size), self.weight)
        return memories.view(steps, agents, sequences, -1).transpose(0, 1).flatten(1, 2)

    def _gates(self, x: Tensor, acting: Tensor | None) -> Tensor:
        gates = regroup(self.input.forward(regroup(x, self.sets)), x.shape[0]).float()
        if acting is None:
            return gates.contiguous()
        shut = F.pad(gates.new_full((self.size,), SHUT), (self.size, self.size))
        return torch.addcmul(gates, (~acting).float(), shut).contiguous()


class _Unroll(torch.autograd.Function):
    """`Gru.forward` in a loop. Autograd would spend most of an update on recording its steps."""

    @staticmethod
    def forward(context: Any, given: Tensor, weight: Tensor) -> Tensor:
        size = weight.shape[1]
        memories = given.new_zeros(len(given) + 1, *given.shape[1:3], size)
        gates, candidates = given[..., : 2 * size].clone(), given[..., 2 * size :].clone()
        recalled = torch.empty_like(given)
        parts = recalled, *recalled.split(2 * size, -1), gates, *gates.chunk(2, -1), candidates
        for before, after, whole, for_gates, for_candidate, both, reset, keep, candidate in zip(
            memories[:-1], memories[1:], *parts, strict=True
        ):
            torch.bmm(before, weight, out=whole)
            both.add_(for_gates).sigmoid_()
            candidate.addcmul_(reset, for_candidate).tanh_()
            torch.lerp(candidate, before, keep, out=after)
        context.save_for_backward(weight, memories, gates, candidates, recalled)
        return memories[1:].clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        weight, memories, gates, candidates, recalled = context.saved_tensors
        (reset, keep), before, size = gates.chunk(2, -1), memories[:-1], weight.shape[1]
        # The slope of a step's memory in each third of what was recalled, for all steps at once.
        by_candidate = (1 - keep) * (1 - candidates.square())
        by_recalled = by_candidate * reset
        by_reset = by_recalled * recalled[..., 2 * size :] * (1 - reset)
        slopes = torch.stack([by_reset, (before - candidates) * keep * (1 - keep), by_recalled], 3)
        totals, flat = gradients[0].contiguous().clone(), slopes.flatten(3)
        steps = [*zip(totals, totals[..., None, :], slopes, flat, keep, strict=True)]
        transposed = weight.mT.contiguous()
        for time in reversed(range(len(steps))):
            total, spread, slope, flat_slope, kept = steps[time]
            slope.mul_(spread)
            if time:
                steps[time - 1][0].addcmul_(total, kept).baddbmm_(flat_slope, transposed)
        by_weight = before.transpose(0, 1).flatten(1, 2).mT @ flat.transpose(0, 1).flatten(1, 2)
        return torch.cat([flat[..., : 2 * size], totals * by_candidate], -1), by_weight

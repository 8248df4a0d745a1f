"""A gated recurrent unit (Cho et al., 2014) over (agents, batch, width) tensors."""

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
        given = regroup(self._gates(x, acting), self.sets).split(2 * self.size, -1)
        weights = self.weight.split(2 * self.size, -1)
        return regroup(_step(regroup(memory, self.sets), *given, *weights), x.shape[0])

    def unroll(
        self,
        x: Tensor,
        acting: Tensor | None,
        sequences: int,
        start: Tensor | None = None,
        vacant: Tensor | None = None,  # as `acting` is shaped: the rows after which it is blank
    ) -> Tensor:
        """S sequences, from `start` or from blank. (A, T * S, inputs) -> (A, T * S, size)."""
        agents, steps, split = len(x), x.shape[1] // sequences, 2 * self.size

        def by_step(rows: Tensor) -> Tensor:
            rows = rows.view(agents, steps, sequences, -1).transpose(0, 1)
            return rows.reshape(steps, self.sets, -1, rows.shape[3])

        gates = by_step(self._gates(x, acting))
        kept = None if vacant is None else by_step((~vacant).float().contiguous())
        start = gates.new_zeros(agents, sequences, self.size) if start is None else start
        memories, weights = [regroup(start, self.sets)], self.weight.split(split, -1)
        for step, given in enumerate(zip(*gates.split(split, -1), strict=True)):
            memory = memories[-1] * kept[step - 1] if kept is not None and step else memories[-1]
            memories.append(_step(memory, *given, *weights))
        each = torch.stack(memories[1:]).view(steps, agents, sequences, -1)
        return each.transpose(0, 1).flatten(1, 2)

    def _gates(self, x: Tensor, acting: Tensor | None) -> Tensor:
        gates = regroup(self.input.forward(regroup(x, self.sets)), x.shape[0]).float()
        if acting is None:
            return gates.contiguous()
        shut = F.pad(gates.new_full((self.size,), SHUT), (self.size, self.size))
        return torch.addcmul(gates, (~acting).float(), shut).contiguous()


def _step(
    memory: Tensor, gates: Tensor, candidate: Tensor, to_gates: Tensor, to_candidate: Tensor
) -> Tensor:
    reset, keep = torch.baddbmm(gates, memory, to_gates).float().sigmoid_().chunk(2, -1)
    candidate = torch.addcmul(candidate, reset, torch.bmm(memory, to_candidate)).tanh_()
    return candidate.lerp(memory, keep)

"""What a learner gets from the replay: B samples of N agents."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from maddpg.networks.frames import Frames


class Draw(NamedTuple):
    """Which rows to read. It is worked out on the host, so the device is never waited for."""

    path: Tensor  # (n, B): the rows whose rewards count; a short path repeats its end
    factors: Tensor  # (n + 1, B): each reward's discount, then that of the bootstrap value
    before: Tensor  # (B, stack): the rows of the observation's frames, oldest first
    after: Tensor  # (B, stack): the same for the observation that is bootstrapped from
    weights: Tensor  # (B,): importance weights


class Batch(NamedTuple):
    before: Frames
    actions: Tensor  # (B, A), zero for an agent that did not act
    returns: Tensor  # (B, N): discounted rewards of up to n steps
    discounts: Tensor  # (B, N): gamma to the number of steps, or 0 for an agent that is gone
    after: Frames
    weights: Tensor  # (B, N): importance weights, or 0 for an agent that did not act
    present: Tensor  # (B, N): 1 for an agent that has an observation in `after`

    def one_agent_each(self, generator: torch.Generator) -> "Batch":
        """Keep one agent, drawn at random, of each sample. All must have the same spaces."""
        (count, agents), device = self.returns.shape, self.returns.device
        samples = torch.arange(count, device=device)
        kept = torch.randint(agents, (count,), generator=generator, device=device)

        def keep(joint: Any) -> Any:
            if isinstance(joint, Frames):
                return Frames(*map(keep, joint._replace(state=None)))._replace(state=joint.state)
            return None if joint is None else joint.view(count, agents, -1)[samples, kept]

        return Batch(*map(keep, self))

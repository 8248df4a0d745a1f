"""What an off-policy algorithm learns from: B samples of N agents."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maddpg.networks.observations import History, Observations, Place


class Tape(NamedTuple):
    """The T * S rows of a `History`."""

    frames: Tensor  # (T * S, stack)
    acting: Tensor  # (T * S, N)
    sequences: int
    at: Tensor  # (2, B): where the observations lie, and the next ones


class Draw(NamedTuple):
    """Which rows to read. It is worked out on the host, so the device is never waited for."""

    before: Tensor  # (B, stack): the rows of the observation's frames, oldest first
    after: Tensor  # (B, stack): the same for the observation that is bootstrapped from
    outcomes: Tensor  # (5, B, N): as in `Batch`
    uneven: bool
    tape: Tape | None = None


class Batch(NamedTuple):
    """Joint rows (B, width), or one group's part of them: (G, B, width), and (G, B) for numbers."""

    observations: Observations
    actions: Tensor  # zero for an agent that did not act
    next_observations: Observations
    outcomes: Tensor  # the five properties below, stacked so that one copy moves them all
    uneven: bool  # in some sample, an agent is done or waits while another acts
    agents: Sequence[str] = ()  # of a group's part

    @property
    def returns(self) -> Tensor:
        """The discounted rewards of up to n steps."""
        return self.outcomes[0]

    @property
    def discounts(self) -> Tensor:
        """Gamma to the number of steps, or 0 where nothing follows."""
        return self.outcomes[1]

    @property
    def weights(self) -> Tensor:
        """How much each sample counts in a loss: 0 for an agent that did not act."""
        return self.outcomes[2]

    @property
    def continues(self) -> Tensor:
        """1 for an agent that has a value of its own at the next observation."""
        return self.outcomes[3]

    @property
    def acts_next(self) -> Tensor:
        """1 for an agent whose next action the others' values should count on."""
        return self.outcomes[4]

    def of(self, place: Place) -> "Batch":
        """What belongs to one group's own agents."""
        return Batch(
            place.own(self.observations),
            place.actions.take(self.actions),
            place.own(self.next_observations),
            self.outcomes[..., place.agents.index].mT,
            self.uneven,
            place.names,
        )

    def one_agent_each(self, generator: torch.Generator) -> "Batch":
        """Keep one agent, drawn at random, of each sample. All must have the same spaces."""
        (count, agents), device = self.returns.shape, self.actions.device
        history = self.observations.history
        draws = count if history is None else history.sequences  # a sequence follows one agent
        kept = torch.randint(agents, (draws,), generator=generator, device=device)

        def keep(joint: Any) -> Any:
            if isinstance(joint, Observations):
                own = Observations(*map(keep, joint._replace(state=None)))
                return own._replace(state=joint.state)
            if isinstance(joint, History):
                return joint._replace(steps=keep(joint.steps))
            if joint is None:
                return None
            rows = torch.arange(len(joint), device=device)
            return joint.view(len(joint), agents, -1)[rows, kept[rows % draws]]

        outcomes = keep(self.outcomes.permute(1, 2, 0)).T[..., None]
        return Batch(*map(keep, self[:3]), outcomes, self.uneven)  # type: ignore[call-arg]

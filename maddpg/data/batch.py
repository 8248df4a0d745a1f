"""What an off-policy algorithm learns from: B samples of N agents."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maddpg.networks.observations import History, Observations, Place


class Anchor(NamedTuple):
    """What holds actors in self-play."""

    logits: Tensor  # (B, A): those of the magnet
    pull: Tensor
    barrier: Tensor


class Batch(NamedTuple):
    """Joint rows (B, width), or one group's part of them: (G, B, width), and (G, B) for numbers."""

    observations: Observations
    actions: Tensor  # zero for an agent that did not act
    next_observations: Observations
    outcomes: Tensor  # the properties below, stacked so that one copy moves them all
    uneven: bool  # in some sample, an agent is done or waits while another acts
    agents: Sequence[str] = ()  # of a group's part
    next_actions: Any = None  # (B, A): those expected of agents outside the learning team
    spent: Any = None  # the share of the run that is gone: a tensor, for a compiled loss to follow
    expert_actions: Any = None  # the actions of a rule or a log; NaN where there are none
    pull: Any = None  # the weight of straying from those
    anchor: Any = None  # an `Anchor`; of a group's part, only its logits
    groups: Sequence["Batch"] = ()  # each group's part, in `losses`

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

    @property
    def prices(self) -> Tensor:
        """For each limit, what a unit of its critic's is worth in the units of the rewards'."""
        return self.outcomes[6::2]

    def of(self, place: Place) -> "Batch":
        """What belongs to one group's own agents."""
        return Batch(
            place.own(self.observations),
            place.actions.take(self.actions),
            place.own(self.next_observations),
            self.outcomes[..., place.agents.index].mT,
            self.uneven,
            place.names,
            spent=self.spent,
            expert_actions=None
            if self.expert_actions is None
            else place.actions.take(self.expert_actions),
            anchor=self.anchor and place.actions.take(self.anchor.logits),
        )

    def of_cost(self, limit: int) -> "Batch":
        """With that limit's costs as its `returns`. They are NaN where they are not known."""
        outcomes = torch.cat([self.outcomes[5 + 2 * limit, None], self.outcomes[1:]])
        return self._replace(outcomes=outcomes, groups=[g.of_cost(limit) for g in self.groups])

    def split(self, count: int) -> list["Batch"]:
        """Into so many equal batches. One with a history cannot be."""

        def chunks(x: Any, axis: int = 0) -> Any:
            if isinstance(x, Observations | Anchor):
                return map(type(x), *map(chunks, x))
            return x.chunk(count, axis) if isinstance(x, Tensor) and x.ndim else [x] * count

        if count == 1:
            return [self]
        return [
            *map(Batch, *map(chunks, self[:3]), chunks(self.outcomes, 1), *map(chunks, self[4:]))
        ]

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
        return Batch(
            *map(keep, self[:3]), outcomes, self.uneven, expert_actions=keep(self.expert_actions)
        )  # type: ignore[call-arg,misc]

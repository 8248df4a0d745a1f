"""What an off-policy algorithm learns from: B samples of N agents."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maddpg.networks.observations import History, Observations, Place


class Extras(dict[str, Any]):
    """What add-ons put in a batch: scalars, or joint rows. It hashes, to name a compiled graph."""

    @classmethod
    def of(cls, parts: Iterable[Mapping[str, Any]]) -> "Extras":
        return cls(item for part in parts for item in part.items())

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))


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
    extras: Extras = Extras()  # the same in each group's part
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
            extras=self.extras,
        )

    def with_returns(self, returns: Tensor) -> "Batch":
        return self._replace(outcomes=torch.cat([returns[None], self.outcomes[1:]]))

    def split(self, count: int) -> list["Batch"]:
        """Into so many equal batches. One with a history cannot be."""

        def chunks(x: Any, axis: int = 0) -> Any:
            if isinstance(x, Observations):
                return map(Observations, *map(chunks, x))
            if isinstance(x, Extras):
                parts = {name: chunks(value) for name, value in x.items()}
                return [Extras({name: parts[name][i] for name in x}) for i in range(count)]
            return x.chunk(count, axis) if isinstance(x, Tensor) and x.ndim else [x] * count

        if count == 1:
            return [self]
        return [
            *map(Batch, *map(chunks, self[:3]), chunks(self.outcomes, 1), *map(chunks, self[4:]))
        ]

    def one_agent_each(self, generator: torch.Generator) -> "Batch":
        """Keep one agent, chosen at random, of each sample. All must have the same spaces."""
        (count, agents), device = self.returns.shape, self.actions.device
        history = self.observations.history
        choices = count if history is None else history.sequences  # a sequence follows one agent
        kept = torch.randint(agents, (choices,), generator=generator, device=device)

        def keep(joint: Any) -> Any:
            if isinstance(joint, Observations):
                own = Observations(*map(keep, joint._replace(state=None)))
                return own._replace(state=joint.state)
            if isinstance(joint, History):
                return joint._replace(steps=keep(joint.steps))
            if joint is None:
                return None
            rows = torch.arange(len(joint), device=device)
            return joint.view(len(joint), agents, -1)[rows, kept[rows % choices]]

        outcomes = keep(self.outcomes.permute(1, 2, 0)).T[..., None]
        now, actions, after = map(keep, self[:3])
        extras = Extras({name: keep(x) if x.ndim else x for name, x in self.extras.items()})
        return Batch(now, actions, after, outcomes, self.uneven, extras=extras)

"""One value for a team, built from a value for each agent that sees only that agent.

`sum` is VDN (Sunehag et al., 2018) and `monotonic` QMIX. Under MADDPG, either gives FACMAC (Peng et
al., 2021).
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from maddpg.data.batch import Batch
from maddpg.networks.mixer import MonotonicMixer
from maddpg.networks.observations import Columns, Observations

if TYPE_CHECKING:
    from maddpg.algorithms.off_policy import OffPolicy


class Mixing:
    """Takes each group's (G, B) values and gives the team's in their place, so that losses need not
    know of it. With `mixer=none` it changes nothing. Only agents that act count."""

    def __init__(self, owner: "OffPolicy") -> None:
        self.owner, self.kind = owner, owner.settings.mixer
        if self.kind == "monotonic":
            self.view = view = owner.add_view("mixer_input", False, False, False)
            columns = view.observation_columns(view.seen)
            self.columns = Columns(columns[None], owner.device)
            for name, network in view.networks.items():
                owner.add_critic(f"mixer/{name}", network)
            parts = len(owner.names), len(columns), owner.context.initializer, owner.device
            self.network = owner.add_critic("mixer", MonotonicMixer(*parts))

    def now(self, values: list[Tensor], batch: Batch, batches: Sequence[Batch]) -> list[Tensor]:
        if self.kind == "none":
            return values
        acted = torch.cat([own.weights for own in batches]) > 0
        return self._mix(values, acted, batch.observations, None)

    def for_actors(
        self, values: list[Tensor], batch: Batch, batches: Sequence[Batch]
    ) -> list[Tensor]:
        """As `now`, but the mixer gets no gradient."""
        if self.kind != "monotonic":
            return self.now(values, batch, batches)
        acted = torch.cat([own.weights for own in batches]) > 0
        with torch.no_grad():
            state = self._state(batch.observations, None)
        with self.network.frozen():
            return _for_each(values, self.network(torch.cat(values) * acted, state))

    @torch.inference_mode()
    def next(self, values: list[Tensor], batch: Batch, batches: Sequence[Batch]) -> list[Tensor]:
        if self.kind == "none":
            return values
        acts = torch.cat([own.acts_next for own in batches]) > 0
        # A team that is cut off while its opponents play on is valued as if it played on too.
        acts |= ~acts.any(0) & (torch.cat([own.continues for own in batches]) > 0)
        return self._mix(values, acts, batch.next_observations, self.owner.targets)

    def _mix(
        self, values: list[Tensor], counts: Tensor, joint: Observations, targets: dict | None
    ) -> list[Tensor]:
        each = torch.cat(values) * counts
        if self.kind == "sum":
            return _for_each(values, each.sum(0))
        network = targets[self.network] if targets else self.network
        return _for_each(values, network(each, self._state(joint, targets)))

    def _state(self, joint: Observations, targets: dict | None) -> Tensor:
        return self.columns.take(self.view(joint, targets))[0]


def _for_each(groups: list[Tensor], team: Tensor) -> list[Tensor]:
    return [team.expand_as(group) for group in groups]

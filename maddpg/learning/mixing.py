"""One value for a team, built from a value for each agent that sees only that agent.

`sum` is VDN (Sunehag et al., 2018) and `monotonic` QMIX. Under MADDPG, either gives FACMAC (Peng et
al., 2021).
"""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from maddpg.data.batch import Batch
from maddpg.learning.context import AgentGroups, Context
from maddpg.learning.settings import Settings
from maddpg.networks.actor import Actor, Architecture
from maddpg.networks.critic_input import CriticInput
from maddpg.networks.mixer import MonotonicMixer
from maddpg.networks.network import Network
from maddpg.networks.observations import Columns, Observations


class Mixer(nn.Module):
    """Takes (N, B) values and gives the team's in their place, so that losses need not know of it.

    With `mixer=none` it changes nothing. Only agents that act count.
    """

    def __init__(
        self,
        settings: Settings,
        context: Context,
        agent_groups: AgentGroups,
        actors: Sequence[Actor],
    ) -> None:
        super().__init__()
        self.kind, self.networks = settings.mixer, dict[str, Network]()
        self.agent_groups = agent_groups
        self.views: dict[str, CriticInput] = {}
        if self.kind == "monotonic":
            self.view = view = new_view(
                settings, context, agent_groups, actors[0].architecture, memory=0
            )
            columns = view.observation_columns(view.seen)
            self.columns = Columns(columns[None], context.device)
            self.network = MonotonicMixer(
                len(agent_groups.names), len(columns), context.initializer, context.device
            )
            self.networks = {f"mixer/{name}": each for name, each in view.networks.items()}
            self.networks["mixer"], self.views["mixer_input"] = self.network, view

    def forward(self, values: Tensor, batch: Batch) -> Tensor:
        if self.kind == "none":
            return values
        return self._mix(values, self.agent_groups.take(batch.weights) > 0, batch.observations)

    def next(self, values: Tensor, batch: Batch) -> Tensor:
        if self.kind == "none":
            return values
        acts = self.agent_groups.take(batch.acts_next) > 0
        # A team that is cut off while its opponents play on is valued as if it played on too.
        acts = acts | ~acts.any(0) & (self.agent_groups.take(batch.continues) > 0)
        return self._mix(values, acts, batch.next_observations)

    def _mix(self, values: Tensor, counts: Tensor, joint: Observations) -> Tensor:
        if self.kind == "sum":
            return (values * counts).sum(0).expand_as(values)
        state = self.columns.take(self.view(joint))[0]
        return self.network(values * counts, state).expand_as(values)


def new_view(
    settings: Settings,
    context: Context,
    agent_groups: AgentGroups,
    plan: Architecture,
    memory: int,
    everyone: bool = False,
    actions: bool = False,
) -> CriticInput:
    """What critics or a mixer see, of `everyone` or of the team. `plan` is the actors'."""
    layout = agent_groups.layout
    seen = [name for name in layout.names if everyone or name in agent_groups.team]
    if not everyone:  # a team's critic reads its agents group by group
        seen = [name for group in layout.groups(seen) for name in group]
    state = context.replay.tables["state"].shape[1] if settings.critic_state else 0
    plan = replace(plan, entities=dict(context.entities), memory=memory)
    return CriticInput(layout, seen, state, plan, actions, context.initializer, context.device)

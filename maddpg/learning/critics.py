"""A team's critics as one part, with their twins and whatever groups they fall into."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from maddpg.core.errors import refuse_if
from maddpg.core.spaces.layout import Layout
from maddpg.core.user_code import resolve
from maddpg.data.batch import Batch
from maddpg.learning.actors import Policies
from maddpg.learning.context import AgentGroups, Context, join
from maddpg.learning.mixing import new_view
from maddpg.networks.actor import Actor, Architecture
from maddpg.networks.critics import Critic, CriticArchitecture, MlpCritic, UserCritic
from maddpg.networks.invariant_critic import InvariantCritic, OptionCritic
from maddpg.networks.network import Network, evaluating
from maddpg.networks.observations import Observations
from maddpg.networks.random_generator import Source

MOST_OPTIONS = 12  # each takes a pass through the critic


def all_discrete(layout: Layout, names: Iterable[str]) -> bool:
    return all(isinstance(layout[name].action.space, spaces.Discrete) for name in names)


class Values(NamedTuple):
    """What the critics make of a batch."""

    seen: Tensor  # (B, W): what they read of the observations
    twins: list[Tensor]  # (N, B) each
    encoded: list[list[Tensor]]  # each group's first critic, as far as the actions


class Critics(nn.Module):
    """Q(x, a), or V(x) without `actions`. Each group has `twins` of them."""

    def __init__(
        self,
        settings: Any,
        context: Context,
        agent_groups: AgentGroups,
        actors: Sequence[Actor],
        actions: bool = True,
        twins: int = 1,
    ) -> None:
        super().__init__()
        local, invariant = settings.is_local(), settings.is_invariant()
        refuse_if(
            invariant and not settings.share_parameters,
            f"agent.critic={settings.critic} needs agent.share_parameters=true.",
        )
        refuse_if(
            invariant and local,
            f"agent.critic={settings.critic} cannot have agent.critic_scope=own, or a mixer.",
        )
        plans = [actor.architecture for actor in actors]
        everyone = settings.critic_scope == "everyone" and not local
        self.view = new_view(
            settings, context, agent_groups, plans[0], plans[0].memory, everyone, actions
        )
        self.places, self.views = agent_groups.groups, {"critic_input": self.view}
        self.owners = torch.from_numpy(agent_groups.layout.owners("actions")).to(context.device)
        boxes = np.concatenate([agent.action.continuous for agent in agent_groups.layout.agents])
        # Teammates' choices stay as played unless they move in turn: redrawing them kept a speaker
        # from learning.
        redrawn = boxes | settings.is_sequential
        self.redrawn = torch.from_numpy(redrawn).to(context.device)
        own = agent_groups.layout.columns("actions", agent_groups.names)
        self.current = not local and len(agent_groups.names) > 1 and redrawn[own].any()
        self.current &= getattr(settings, "teammate_actions", "played") == "current"
        asks = actions and not (local or getattr(settings, "infer_policies", False))
        # Those whose `next_actions` a batch must hold.
        self.outsiders = {*self.view.seen} - {*agent_groups.names} if asks else ()
        self.networks: dict[str, Network] = dict(self.view.networks)
        self._build(settings, context, agent_groups, plans, twins)

    def _build(
        self,
        settings: Any,
        context: Context,
        agent_groups: AgentGroups,
        plans: Sequence[Architecture],
        twins: int,
    ) -> None:
        self.each: list[list[Critic]] = []  # by group, then by twin
        for place, plan in zip(agent_groups.groups, plans, strict=True):
            self.each.append(
                [self._new(settings, context, place.names, plan) for _ in range(twins)]
            )
            names = (f"{kind}/{place.names[0]}" for kind in ("critic", "second_critic"))
            self.networks |= zip(names, self.each[-1], strict=False)
        self.modules_ = nn.ModuleList(critic for own in self.each for critic in own)

    def forward(self, observations: Observations, actions: Tensor) -> Values:
        seen = self.view(observations)
        encoded = [[critic.encode(seen, actions) for critic in own] for own in self.each]
        groups = [
            [critic.finish(x).expand(len(place.names), -1) for critic, x in zip(*own, strict=True)]
            for place, *own in zip(self.places, self.each, encoded, strict=True)
        ]
        return Values(seen, [*map(join, zip(*groups, strict=True))], [own[0] for own in encoded])

    def played(self, batch: Batch) -> Values:
        return self(batch.observations, batch.actions)

    def with_own(
        self,
        q: Values,
        batch: Batch,
        own: Sequence[Tensor],
        policy: Policies | None = None,
        noise: Source | None = None,
    ) -> Tensor:
        """(N, B): each first critic, with its agent's action replaced by `own`.

        The others act as they played, unless teammates' Boxes are `current`: then as in `own`.
        With a `policy`, a choice among few options is valued by its exact expectation instead.
        """
        joint, encoded = self.teammates_actions(batch, own), q.encoded
        if self.current:
            encoded = [critic.encode(q.seen.detach(), joint) for critic, *_ in self.each]
        groups = []
        for index, ((critic, *_), parts) in enumerate(zip(self.each, encoded, strict=True)):
            parts, group = [part.detach() for part in parts], policy and policy.groups[index]
            cheap = group and (critic.options_at_once or group.head.width <= MOST_OPTIONS)
            if group and group.head.is_one_choice and cheap:
                chances, options = group.chances(), critic.of_options(parts, joint)
                value = (chances * options).sum(2)
                groups.append(
                    value + _revival(chances, options) if critic.options_at_once else value
                )
            else:
                groups.append(critic.with_own(parts, joint, own[index]))
        return join(groups)

    def teammates_actions(self, batch: Batch, own: Sequence[Tensor]) -> Tensor:
        """(B, A): the joint action among which an actor tries its own."""
        if not self.current:
            return batch.actions
        joint = batch.actions.clone()
        for place, actions in zip(self.places, own, strict=True):
            place.actions.put(joint, actions.detach())
        redone = (batch.weights > 0).index_select(1, self.owners) & self.redrawn
        return torch.where(redone, joint, batch.actions)

    def joint_actions(self, batch: Batch, own: Sequence[Tensor]) -> Tensor:
        """(B, A) at the next observations: the team's `own`, and what is expected of the others."""
        joint = batch.next_actions.clone()
        for place, actions in zip(self.places, own, strict=True):
            place.actions.put(joint, actions)
        return joint

    def lowest_next(
        self, batch: Batch, seen: Tensor, joint: Tensor, inferred: Sequence[Tensor] = ()
    ) -> Tensor:
        """(N, B): the lower twin at the next observations, which it has `seen`.

        With `inferred`, each group's (G, B, A) stand in for the `joint` action.
        """
        acts_next, groups = batch.acts_next.index_select(1, self.owners), []
        for index, (place, critics) in enumerate(zip(self.places, self.each, strict=True)):
            expected, values = (inferred[index] if inferred else joint) * acts_next, []
            for critic in critics:
                if critic.normalizes_actions:  # by the played ones, or it would not see their mean
                    critic(self.view(batch.observations), batch.actions)
                with evaluating(critic, critic.normalizes_actions):
                    encoded = critic.encode(seen, expected)
                    # One who is cut off alone is valued as if it played on, but not by teammates.
                    values.append(
                        critic.with_own(encoded, expected, place.actions.take(joint))
                        if batch.uneven
                        else critic.finish(encoded)
                    )
            groups.append(reduce(torch.minimum, values))
        return join(groups)

    def _new(
        self, settings: Any, context: Context, names: Sequence[str], actor: Architecture
    ) -> Critic:
        view, local = self.view, settings.is_local()
        # A shared V(x) of the team's reward is the same for every agent, so one serves the group.
        alike = (
            settings.team_reward and settings.share_parameters and not (local or view.with_actions)
        )
        architecture = architecture_of(settings, actor)
        refuse_if(
            architecture.action_layer
            >= (1 if settings.is_invariant() else len(architecture.hidden)),
            "agent.action_layer must be below the number of hidden layers, and 0 with "
            "agent.critic=invariant or options.",
        )
        parts = view, names[:1] if alike else names, architecture, context.initializer
        if settings.critic_network is not None:
            return UserCritic(*parts, resolve(settings.critic_network, "agent.critic_network"))
        if settings.critic == "options":
            refuse_if(
                not (view.with_actions and all_discrete(context.layout, names)),
                "agent.critic=options needs Discrete actions, and a critic that sees them. Use "
                "agent.critic=invariant.",
            )
            return OptionCritic(*parts)
        return InvariantCritic(*parts) if settings.critic == "invariant" else MlpCritic(*parts)


def architecture_of(settings: Any, actor: Architecture) -> CriticArchitecture:
    return CriticArchitecture(
        hidden=settings.critic_hidden or settings.hidden,
        activation=settings.activation,
        norm=settings.critic_norm,
        dropout=settings.dropout,
        action_layer=getattr(settings, "action_layer", 0),
        shared=settings.share_parameters,
        agent_id=bool(actor.identities),
        local=settings.is_local(),
        heads=settings.has_heads(),
    )


def _revival(chances: Tensor, options: Tensor) -> Tensor:
    """Zero, with a gradient that raises the rare options which beat the policy's mean.

    An expectation's gradient is in proportion to an option's chance. So one that is usually bad
    would never come back for the few situations in which it pays.
    """
    allowed = chances > 0
    rare = allowed & (chances * allowed.sum(2, keepdim=True) < 1)
    regrets = (options - (chances * options).sum(2, keepdim=True)).relu() * rare
    rise = (regrets.detach() * chances.clamp(min=1e-20).log()).sum(2)
    return rise - rise.detach()

"""A team's actors as one part, whatever groups they fall into."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from maddpg.acting.policy import Policy, seat
from maddpg.core.errors import MaddpgError, refuse_if
from maddpg.core.spaces.entities import blocks_of, checked_parts
from maddpg.core.user_code import name_of, resolve
from maddpg.learning.context import AgentGroups, Context, join
from maddpg.learning.input_ranges import inherit_range
from maddpg.learning.settings import Settings
from maddpg.networks.actor import Actor, Architecture, Draws
from maddpg.networks.catalogue import KINDS, class_and_factory
from maddpg.networks.critic_input import CriticInput
from maddpg.networks.devices import free_memory
from maddpg.networks.distribution import Distribution
from maddpg.networks.head import ActionHead, Relaxation
from maddpg.networks.observations import Columns, Observations
from maddpg.networks.random_generator import Source

INHERITED_OBSERVATIONS = 100_000  # what a starting policy's input statistics count for
BYTES_A_MESSAGE = 200  # from one entity to another in one sample, with its gradient


class Policies(NamedTuple):
    """Actions are a (G, B, A) tensor for each group, and numbers are (N, B)."""

    groups: list[Distribution]

    @property
    def logits(self) -> list[Tensor]:
        return [group.logits for group in self.groups]

    def by_agent(self) -> list[tuple[ActionHead, Tensor]]:
        """Each learner's action head and (B, A) logits."""
        return [(group.head, logits) for group in self.groups for logits in group.logits]

    def sample(self, noise: Source, relaxation: Relaxation | None = None) -> list[Tensor]:
        return [group.sample(noise, relaxation) for group in self.groups]

    def log_probability(self, actions: Sequence[Tensor]) -> Tensor:
        return join([*map(Distribution.log_probability, self.groups, actions)])

    def entropy(self, sampled: Sequence[Tensor]) -> Tensor:
        return join([*map(Distribution.entropy, self.groups, sampled)])

    def discrete_entropy(self) -> Tensor:
        return join([group.discrete_entropy() for group in self.groups])


class Actors(nn.Module):
    def __init__(
        self,
        settings: Settings,
        context: Context,
        agent_groups: AgentGroups,
        names: Sequence[str],
        draws: Draws,
    ) -> None:
        super().__init__()
        refuse_if(
            context.layout.has_slots and (settings.agent_id or not settings.share_parameters),
            "With env.max_agents, any actor may serve any name, so it needs "
            "agent.share_parameters=true and agent.agent_id=false.",
        )
        self.places = agent_groups.groups
        self.each = [
            _new_actor(settings, context, group, draws) for group in context.layout.groups(names)
        ]
        self.modules_ = nn.ModuleList(self.each)
        self.borrowed: dict[int, Columns] = {}  # by group: its codes, in what the critics read
        self._copies: list[tuple[Tensor, Tensor]] = []  # a borrowed parameter, and its source
        if not self.each[0].independent:
            _check_team(self.each, agent_groups)
            context.replay.with_acting = True
        if settings.encoder == "entities":
            _check_entities(settings, context, self.each, len(names))

    @property
    def networks(self) -> dict[str, Actor]:
        return {f"actor/{actor.names[0]}": actor for actor in self.each}

    def forward(
        self, joint: Observations, seen: Tensor | None = None, actions: Tensor | None = None
    ) -> Policies:
        """`seen` is what the critics read of the same observations.

        Agents that decide in turn need the (B, A) joint `actions` that were taken.
        """
        groups = []
        for index, (actor, place) in enumerate(zip(self.each, self.places, strict=True)):
            own = place.own(joint)
            if seen is not None and index in self.borrowed:
                own = own._replace(codes=self.borrowed[index].take(seen.detach()))
            taken = place.actions.take(actions) if actor.in_turn and actions is not None else None
            groups.append(actor.distribution(actor.logits(own, taken), own))
        return Policies(groups)

    def borrow(self, view: CriticInput) -> None:
        """Take the critics' entity encoder where that can be, which nearly halves an update's work.

        Their loss alone then trains it, and `catch_up` copies it.
        """
        for index, (actor, place) in enumerate(zip(self.each, self.places, strict=True)):
            source, own = view.entities.get(place.names[0]), actor.entities
            if own is None or source is None or actor.sets > 1 or actor.gru is not None:
                continue
            if source.place.names == place.names:  # with others in it, its statistics would differ
                columns = np.stack([view.entity_columns[name] for name in place.names])
                self.borrowed[index] = Columns(columns, view.device)
                self._copies += zip(own.parameters(), source.parameters(), strict=True)
        self.catch_up()

    def catch_up(self) -> None:
        for own, source in self._copies:
            own.detach().copy_(source.detach())

    def set_std(self, std: float) -> None:
        for actor in (actor for actor in self.each if actor.log_std is not None):
            actor.state()["log_std"].fill_(np.log(std))

    def standardize(self, context: Context) -> None:
        """Bring the input statistics up to date. Shared networks get pooled ones."""
        statistics = context.moments.mean_and_scale
        for actor in (actor for actor in self.each if actor.architecture.normalize):
            agents, plan = len(actor.names), actor.architecture
            columns = context.layout.columns("features", actor.names)
            columns = columns.reshape(*((1, agents) if plan.shared else (agents, 1)), -1)
            if (encoder := actor.entities or actor.grid) is not None:
                encoder.measure(statistics, columns)
            elif actor.input is not None:
                mean, scale = statistics(columns.transpose(1, 0, 2)[:, :, None])
                actor.input.mean.copy_(mean.repeat(plan.ensemble, 1, 1))
                actor.input.scale.copy_(scale.repeat(plan.ensemble, 1, 1))

    def start_from(self, policy: Policy, context: Context) -> None:
        """Take over a trained policy's parameters and input statistics."""
        for actor in self.each:
            parts = [[name] for name in actor.names] if actor.independent else [actor.names]
            each = [source for names in parts for source in seat(policy, names, context.layout)]
            if (kind := each[0].architecture.kind) != actor.architecture.kind:
                raise MaddpgError(
                    f"The policy {KINDS[kind]}, and this run's {KINDS[actor.architecture.kind]}. "
                    "Neither can start from the other."
                )
            try:
                if [name for source in each for name in source.names] != actor.names:
                    raise ValueError("its agents come in another order")
                actor.load_agents(each)
            except ValueError as error:
                raise MaddpgError(
                    f"The policy's network for '{actor.names[0]}' is not of the shape that the "
                    f"agent.* keys ask for: {error}. Leave out the keys that shape the actor."
                ) from error
            for source in each:
                for row, name in enumerate(source.names):
                    columns = context.layout.columns("features", [name])
                    if source.architecture.normalize:
                        statistics = source.statistics(row)
                        context.moments.assume(columns, *statistics, INHERITED_OBSERVATIONS)
                    inherit_range(source, row, context)


def _new_actor(settings: Settings, context: Context, names: Sequence[str], draws: Draws) -> Actor:
    own, kind = settings.actor_network, settings.policy_kind
    cls, factory = class_and_factory(kind, own and resolve(own, "agent.actor_network"))
    told_apart = settings.share_parameters and settings.agent_id and len(names) > 1
    architecture = Architecture(
        hidden=settings.hidden,
        activation=settings.activation,
        norm=settings.actor_norm,
        dropout=settings.dropout,
        encoder=settings.encoder,
        normalize=settings.normalize_observations,
        shared=settings.share_parameters,
        identities=len(names) * told_apart,
        ensemble=settings.ensemble,
        network=None if own is None else name_of(own),
        memory=settings.memory_size * (settings.memory != "none"),
        draws=draws,
        kind=kind,
        options={key: getattr(settings, key) for key in cls.keys},
    )
    if settings.encoder == "entities":
        blocks, width = blocks_of(names[0], context.entities), settings.entity_width
        architecture = replace(
            architecture, entities=blocks, entity_width=width, nearest=settings.nearest
        )
    agents = [context.layout[name] for name in names]
    return cls(agents, architecture, context.initializer, context.device, factory)


def _check_team(actors: Sequence[Actor], agent_groups: AgentGroups) -> None:
    refuse_if(
        len(actors) > 1,
        "Teammates who exchange messages or decide together need the same spaces, but "
        f"'{actors[0].names[0]}' and '{actors[-1].names[0]}' differ. Add pad_observations_v0 and "
        "pad_action_space_v0 to env.wrappers.",
    )
    refuse_if(
        agent_groups.names != actors[0].names,
        "A team policy needs all its agents in each sample, so not agent.batch_of=agents.",
    )


def _check_entities(
    settings: Settings, context: Context, actors: Sequence[Actor], agents: int
) -> None:
    parts = (
        part
        for agent in context.layout.agents
        for part in checked_parts(agent.observation, blocks_of(agent.name, context.entities))
    )
    refuse_if(
        not any(part.role == "rows" for part in parts),
        "agent.encoder=entities found no rows. Give the observation a 2-D Box, or divide a flat "
        "one with env.entities.",
    )
    refuse_if(
        settings.nearest and not any(block.position for block in context.entities.values()),
        "agent.nearest needs to know where rows are: set env.entities.NAME.position.",
    )
    samples, agents = settings.batch_shape(agents)
    if settings.memory != "none":
        samples *= 1 + settings.burn_in // settings.sequence_length
    messages = max(actor.entities.messages for actor in actors if actor.entities)
    needed, free = BYTES_A_MESSAGE * messages * samples * agents, free_memory(context.device)
    refuse_if(
        needed > free,
        f"An agent's entities exchange {messages:,} messages, so an update needs "
        f"{needed / 1e9:,.1f} GB, and {free / 1e9:.1f} GB are free. Keep fewer rows with "
        "agent.nearest, or use smaller batches.",
    )

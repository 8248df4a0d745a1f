"""What the training loop asks of any algorithm, and the actors that every one of them trains."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, Field

from maddpg.acting.behaviour import Behaviour
from maddpg.acting.policy import Policy, seat
from maddpg.core.checks import CHECKED
from maddpg.core.errors import MaddpgError
from maddpg.core.schedules import Progress
from maddpg.core.spaces.entities import Blocks, blocks_of, checked_parts
from maddpg.core.spaces.layout import Agent, Layout
from maddpg.core.user_code import Code, name_of, resolve
from maddpg.data.moments import Moments
from maddpg.data.replay import Replay
from maddpg.data.trajectory import Trajectory
from maddpg.networks.actor import Actor, Architecture, Draws
from maddpg.networks.mlp import Activation, Norm

Layers = Annotated[list[Annotated[int, Field(ge=1, le=16_384)]], Field(min_length=1, max_length=32)]
INHERITED_OBSERVATIONS = 100_000  # what a starting policy's input statistics count for
BYTES_A_PARAMETER = 20  # itself, its gradient, its target and two moments
WORK_A_PIXEL = 300  # multiplications in a convolutional encoder, roughly


@dataclass
class Context:
    """What all of a run's algorithms have in common."""

    layout: Layout
    teams: dict[str, list[str]]
    device: torch.device
    progress: Progress
    moments: Moments
    replay: Replay | None  # if any algorithm has a `replay_size`
    initializer: torch.Generator  # on the CPU, so that parameters start the same on any device
    generator: torch.Generator
    rng: np.random.Generator
    warm_start: bool = False  # the actors begin as a trained policy
    cuda_graph: bool = False
    entities: Blocks = field(default_factory=dict)
    behaviours: list[Behaviour] = field(default_factory=list)  # of every team


class Cost(NamedTuple):
    """A rough lower bound, known before anything is built."""

    memory: float = 0  # bytes
    work: float = 0  # multiplications in a forward pass of one update


class Algorithm(ABC):
    """Learns for the agents `names` of one team."""

    family: str = ""  # a task's tuning is for one family: maddpg, dqn or mappo
    draws: Draws = "nothing"  # which parts of an action its policy can draw at random

    class Settings(BaseModel):
        model_config = CHECKED

        name: str = "maddpg"  # the preset, as a label
        algorithm: Any = "maddpg"  # a built-in name, or a subclass

        hidden: Layers = [128, 128]
        activation: Activation = "relu"
        actor_norm: Norm = "none"
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
        actor_network: Code | None = None  # a module of your own in place of those layers
        # Images get nature from 64x64 up and small below, unless one of these two is named.
        encoder: Literal["auto", "nature", "small", "entities"] = "auto"
        entity_width: Annotated[int, Field(ge=1, le=4096)] = 32
        nearest: Annotated[int, Field(ge=1, le=4096)] | None = None  # rows kept of each kind
        memory: Literal["none", "gru"] = "none"  # of actors and critics, within an episode
        memory_size: Annotated[int, Field(ge=1, le=4096)] = 64
        normalize_observations: bool = True
        share_parameters: bool = False  # one network for teammates with the same spaces
        agent_id: bool = True  # shared networks are told which agent they serve
        ensemble: Annotated[int, Field(ge=1, le=64)] = 1  # section 4.3 of the MADDPG paper

        def unused(self, agents: Sequence[Agent] = ()) -> dict[str, str]:
            """Its keys that have no effect, as the others are set or for these agents, and why."""
            blind = agents and not any(agent.observation.images for agent in agents)
            return without_effect(
                ("memory_size", self.memory == "none", "it needs agent.memory=gru"),
                (
                    "entity_width nearest",
                    self.encoder != "entities",
                    "it needs agent.encoder=entities",
                ),
                ("encoder", blind and self.encoder != "entities", "nobody observes an image"),
                ("agent_id", not self.share_parameters, "it needs agent.share_parameters=true"),
                (
                    "hidden activation actor_norm dropout",
                    self.actor_network,
                    "agent.actor_network replaces those layers",
                ),
            )

        def check(self, copies: int) -> None:
            """Refuse keys that cannot go together."""

        def replay_size(self, copies: int, frame_stack: int) -> int:
            return 0

        def needs_state(self) -> bool:
            return False

        def batch_shape(self, agents: int) -> tuple[int, int]:
            """The samples in an update, and how many of the `agents` each holds."""
            return 1, agents

        def cost(self, layout: Layout, names: Sequence[str]) -> Cost:
            (samples, agents), memory, work = self.batch_shape(len(names)), 0.0, 0.0
            recurrent = 3 * self.memory_size**2 * (self.memory != "none")
            for group in layout.groups(names[:agents]):
                widths, sets = layout[group[0]].widths, 1 if self.share_parameters else len(group)
                size = recurrent + parameters_in(
                    widths["features"], *self.hidden, widths["actions"]
                )
                memory += BYTES_A_PARAMETER * self.ensemble * sets * size
                work += self.ensemble * len(group) * (size + WORK_A_PIXEL * widths["pixels"])
            row = 2 * layout.width("features") + self.ensemble * agents * sum(self.hidden)
            return Cost(memory + 8 * samples * row, samples * work)

    def __init__(self, settings: Any, names: Sequence[str], context: Context) -> None:
        self.settings, self.names, self.context = settings, list(names), context
        self.device, self.generator = context.device, context.generator
        self.team = next(members for members in context.teams.values() if names[0] in members)
        if settings.encoder == "entities":
            _check_entities(context, settings.nearest)
        self.actors = [self._new_actor(group) for group in context.layout.groups(names)]
        self.updates = np.zeros(1, np.int64)

    @abstractmethod
    def behaviours(self) -> list[Behaviour]:
        """How its agents play while they learn."""

    def observe(self, trajectory: Trajectory) -> None:  # noqa: B027 (a replay may be enough)
        """Take in what has just been played."""

    @abstractmethod
    def learn(self) -> None:
        """Make the updates that are due. Calling it twice does no more than calling it once."""

    @abstractmethod
    def update(self, batch: Any) -> Any:
        """One gradient step."""

    @abstractmethod
    def state(self) -> dict:
        """Everything that changes, as a tree of live arrays that a checkpoint restores in place."""

    def policy(self) -> list[Actor]:
        """Copies of the actors as they are now."""
        return [actor.snapshot() for actor in self.actors]

    def metrics(self) -> dict[str, float]:
        return {}

    def largest_value(self) -> float:
        """No right value is further from 0, in the environment's units."""
        return np.inf

    def is_finite(self) -> bool:
        return all(actor.flat.isfinite().all() for actor in self.actors)

    def start_from(self, policy: Policy) -> None:
        """Take over a trained policy's parameters and input statistics."""
        layout = self.context.layout
        for actor in self.actors:
            each = [seat(policy, [name], layout)[0] for name in actor.names]
            try:
                actor.load_agents(each)
            except ValueError as error:
                raise MaddpgError(
                    f"The policy's network for '{actor.names[0]}' is not of the shape that the "
                    f"agent.* keys ask for: {error}. Leave out the keys that shape the actor."
                ) from error
            for source in (source for source in each if source.architecture.normalize):
                columns = layout.columns("features", source.names)
                self.context.moments.assume(columns, *source.statistics(), INHERITED_OBSERVATIONS)

    def standardize(self) -> None:
        """Bring the networks' input statistics up to date. Shared networks get pooled ones."""
        statistics = self.context.moments.mean_and_scale
        for actor in (actor for actor in self.actors if actor.architecture.normalize):
            agents, plan = len(actor.names), actor.architecture
            columns = self.context.layout.columns("features", actor.names)
            columns = columns.reshape(*((1, agents) if plan.shared else (agents, 1)), -1)
            if actor.entities is not None:
                actor.entities.measure(statistics, columns)
            elif actor.input is not None:
                mean, scale = statistics(columns.transpose(1, 0, 2)[:, :, None])
                actor.input.mean.copy_(mean.repeat(plan.ensemble, 1, 1))
                actor.input.scale.copy_(scale.repeat(plan.ensemble, 1, 1))

    def _new_actor(self, names: Sequence[str]) -> Actor:
        settings, context = self.settings, self.context
        own = settings.actor_network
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
            draws=self.draws,
        )
        if settings.encoder == "entities":
            architecture = replace(
                architecture,
                entities=blocks_of(names[0], context.entities),
                entity_width=settings.entity_width,
                nearest=settings.nearest,
            )
        factory = None if own is None else resolve(own, "agent.actor_network")
        agents = [context.layout[name] for name in names]
        return Actor(agents, architecture, context.initializer, self.device, factory)


def _check_entities(context: Context, nearest: int | None) -> None:
    parts = (
        part
        for agent in context.layout.agents
        for part in checked_parts(agent.observation, blocks_of(agent.name, context.entities))
    )
    refuse_if(
        (
            not any(part.role == "rows" for part in parts),
            "agent.encoder=entities found no rows. Give the observation a 2-D Box, or divide a "
            "flat one with env.entities.",
        ),
        (
            nearest and not any(block.position for block in context.entities.values()),
            "agent.nearest needs to know where rows are: set env.entities.NAME.position.",
        ),
    )


def parameters_in(*sizes: int) -> int:
    return sum(inputs * outputs for inputs, outputs in pairwise(sizes))


def refuse_if(*rules: tuple[object, str]) -> None:
    for broken, message in rules:
        if broken:
            raise MaddpgError(message)


def without_effect(*rules: tuple[str, object, str]) -> dict[str, str]:
    """Each rule is some keys, whether they have no effect, and why."""
    return {key: why for keys, holds, why in rules if holds for key in keys.split()}


def lacking(agents: Sequence[Agent], for_boxes: str, for_choices: str) -> dict[str, str]:
    """The keys for a kind of action that none of `agents` has."""
    kinds = {bool(kind) for agent in agents for kind in agent.action.continuous}
    return without_effect(
        (for_boxes, kinds == {False}, "no action is a Box"),
        (for_choices, kinds == {True}, "no action is discrete"),
    )

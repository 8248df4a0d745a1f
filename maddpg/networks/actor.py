"""The policy of one group of agents: all that acting, learning, saving and export know of it.

An `Actor` decides for each agent on its own. team_policy.py has the base for those that do not.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from maddpg.core.spaces.entities import Block, Part, same_kinds
from maddpg.core.spaces.layout import Agent
from maddpg.networks.cnn import Cnn
from maddpg.networks.distribution import Distribution
from maddpg.networks.entities import Entities
from maddpg.networks.grid import Grid
from maddpg.networks.gru import Gru
from maddpg.networks.head import ActionHead
from maddpg.networks.input_range import InputRange
from maddpg.networks.linear import regroup
from maddpg.networks.mlp import Activation, Mlp, Norm
from maddpg.networks.network import CPU, Carry, Network
from maddpg.networks.normalization import Standardizer
from maddpg.networks.observations import Observations
from maddpg.networks.random_generator import Source
from maddpg.networks.user_network import Factory, UserNetwork

Draws = Literal["nothing", "choices", "everything"]  # the parts of an action that are stochastic
Choose = Callable[[Tensor], Tensor]  # from (agents, B, action width) logits to actions
MEMORY = "memory"  # its key in a carry
RANGE = "range.values"  # its name in a state
IDENTITIES = "body.identity", "sender.identity"  # these have a row for each agent, not each set
LOG_STD_RANGE = (-5.0, 1.0)


@dataclass(frozen=True)
class Architecture:
    """It is saved with a policy."""

    hidden: list[int] = field(default_factory=list)
    activation: Activation = "relu"
    norm: Norm = "none"
    dropout: float = 0.0
    encoder: str = "auto"
    normalize: bool = False
    shared: bool = False
    identities: int = 0  # how many agents that share parameters were told apart in training
    ensemble: int = 1
    network: str | None = None  # the name of a user's module: a label, never imported
    random: bool = False  # a stand-in that plays uniformly and ignores its parameters
    memory: int = 0  # the size of a GRU, whose memory joins the inputs
    draws: Draws = "nothing"
    entities: dict[str, Block] = field(default_factory=dict)  # these three are for that encoder
    entity_width: int = 0
    nearest: int | None = None
    cutoff: float = 0.0  # never sample an option that is less than this times as likely as the best
    has_range: bool = False  # of its inputs. Only the copies in a policy have one, since format 7
    kind: str = "independent"  # a built-in class, by its name in catalogue.py
    options: dict[str, Any] = field(default_factory=dict)  # the values of that class's `keys`


class Actor(Network):
    """Sets are ordered by ensemble member, then by agent unless they are shared."""

    independent = True  # no agent's action depends on another's observation or action
    decentralised = True  # each agent can run on its own device, with only what it is sent
    in_turn = False  # an agent's logits depend on the actions of the agents before it
    keys: Sequence[str] = ()  # the agent.* settings that it reads from `architecture.options`

    def __init__(
        self,
        agents: Sequence[Agent],
        architecture: Architecture,
        generator: torch.Generator | None = None,
        device: torch.device = CPU,
        factory: Factory | None = None,
    ) -> None:
        super().__init__()
        self.agents, self.architecture, self.device = list(agents), architecture, device
        self.names = [agent.name for agent in agents]
        self._factory, self._initializer = factory, generator
        plan, observation, action = architecture, agents[0].observation, agents[0].action
        self.sets = sets = plan.ensemble * (1 if plan.shared else len(agents))
        self.head = ActionHead(action, device)
        self.input = self.entities = self.grid = self.cnn = None
        inputs = observation.features
        if plan.encoder == "entities":
            self.entities = Entities(
                observation, plan.entities, sets, plan.entity_width, plan.nearest, generator
            )
            inputs = self.entities.width
        elif plan.encoder == "grid":
            self.grid = Grid(observation, sets, generator)
            inputs = self.grid.width
        elif plan.normalize:
            self.input = Standardizer(sets, 1, observation.features)
        whole = [Part("observation", "own", 1, observation.features)]
        self.parts = whole if self.entities is None else self.entities.parts
        self.range = InputRange(self.parts, sets // plan.ensemble) if plan.has_range else None
        if observation.images and not plan.random:
            self.cnn = Cnn(observation.images, plan.encoder, sets, generator)
        inputs += self.cnn.width if self.cnn else 0
        self.gru = Gru(sets, inputs, plan.memory, generator) if plan.memory else None
        inputs += plan.memory
        self.log_std = None
        if plan.draws == "everything" and self.head.has_box:
            self.log_std = nn.Parameter(torch.zeros(sets, 1, action.width))
        self.encoded_width = inputs
        self.build(inputs, action.width)
        self._initializer = None
        self.pack(sets, device)
        self.eval()

    def build(self, inputs: int, outputs: int) -> None:
        """Make the layers that `decide` uses."""
        self.body = self.mlp(inputs, outputs)

    def decide(self, x: Tensor, own: Observations, actions: Tensor | None) -> Tensor:
        """(agents, B, inputs) encoded observations -> (agents, B, outputs) logits."""
        return self.body.forward(x)

    def mlp(self, inputs: int, outputs: int) -> Mlp | UserNetwork:
        """For `build`: layers for each agent, shaped and shared as the agent.* settings say."""
        plan, agents, generator = self.architecture, len(self.agents), self._initializer
        if self._factory is not None:
            return UserNetwork(
                self._factory, inputs, outputs, self.sets, agents, plan.identities, generator
            )
        sizes = (inputs, *plan.hidden, outputs)
        mlp = Mlp(sizes, self.sets, generator, plan.activation, plan.norm, plan.dropout)
        if plan.identities:
            mlp.tell_apart(agents, generator)
        return mlp

    def initial_carry(self, num_envs: int) -> Carry:
        plan, agents = self.architecture, len(self.agents)
        if not plan.memory:
            return {}
        return {MEMORY: self.flat.new_zeros(plan.ensemble * agents, num_envs, plan.memory)}

    def encode(self, own: Observations, carry: Carry) -> tuple[Tensor, Carry]:
        """(members * agents, B, width): each agent's own observation, with its memory."""
        if self.gru is None:
            return self._inputs(own), carry
        if own.history is None:
            x = self._inputs(own)
            memory = self.gru(x, self._by_member(own.acting), carry[MEMORY])
            vacant = self._by_member(own.vacant)
            kept = memory if vacant is None else memory * ~vacant
            return torch.cat([x, memory], -1), {MEMORY: kept}
        steps, sequences, at, start, started = own.history
        x, flags = self._inputs(steps), (steps.acting, steps.vacant)
        if start is not None:
            start = start.transpose(0, 1).flatten(0, 1)
            flags = tuple(None if each is None else each & started for each in flags)  # type: ignore[assignment, operator]
        acting, vacant = map(self._by_member, flags)
        memories = self.gru.unroll(x, acting, sequences, start, vacant)
        return torch.cat([x.index_select(1, at), memories.index_select(1, at)], -1), carry

    def forward(
        self, own: Observations, carry: Carry, actions: Tensor | None = None
    ) -> tuple[Tensor, Carry]:
        """(agents, B, ...) own observations -> (agents, B, action width) logits."""
        x, carry = self.encode(own, carry)
        return self._of_member(self.decide(x, own, actions).float(), own), carry

    def act(self, own: Observations, carry: Carry, choose: Choose) -> tuple[Tensor, Tensor, Carry]:
        """One step: the actions, the logits that they were chosen from, and the next carry."""
        if self.architecture.random:
            logits = own.features.new_zeros(*own.features.shape[:2], self.head.width)
        else:
            logits, carry = self.forward(own, carry)
        return choose(logits), logits, carry

    def logits(self, own: Observations, actions: Tensor | None = None) -> Tensor:
        """For steps taken out of their episodes: the memory comes from their `history`."""
        return self(own, self.initial_carry(own.features.shape[1]), actions)[0]

    def pruned(self, logits: Tensor, masks: Tensor | None) -> Tensor:
        return self.head.pruned(logits, masks, self.architecture.cutoff)

    def choose(self, own: Observations, generator: Source, sample: bool, logits: Tensor) -> Tensor:
        """Greedy or sampled actions. A stand-in plays uniformly."""
        if self.architecture.random:
            return self.head.random(logits, own.masks, generator)
        logits = self.pruned(logits, own.masks)
        if sample and self.is_stochastic:
            return self.distribution(logits, own).sample(generator)
        return self.head.greedy(logits, own.masks)

    def probabilities(self, own: Observations, sample: bool, logits: Tensor) -> Tensor:
        """That `choose` gives a 1 in each discrete column."""
        logits = self.pruned(logits, own.masks)
        if sample or self.architecture.random:
            return Distribution(self.head, logits, own.masks, None).chances()
        return self.head.greedy(logits, own.masks)

    def distribution(self, logits: Tensor, own: Observations) -> Distribution:
        log_std: Tensor | None = self.log_std
        if log_std is not None:
            log_std = log_std.clamp(*LOG_STD_RANGE)
            if self.architecture.ensemble > 1:
                each = log_std.unflatten(0, (self.architecture.ensemble, -1))
                log_std = self._of_member(each.expand(-1, *logits.shape).flatten(0, 1), own)
        return Distribution(self.head, logits, own.masks, log_std)

    @property
    def is_stochastic(self) -> bool:
        draws = self.architecture.draws
        return draws == "everything" or (draws == "choices" and self.head.has_discrete)

    @property
    def plays_for_anyone(self) -> bool:
        """Whether nothing in it belongs to one agent."""
        plan = self.architecture
        return plan.random or (plan.shared and not plan.identities)

    def signature(self) -> Tensor | None:
        """Its outputs for fixed inputs, if a user's code gives them. Weights do not show that."""
        return self.body.signature() if isinstance(self.body, UserNetwork) else None

    def fits(self, agent: Agent) -> bool:
        own = self.agents[0]
        if self.entities is None:
            return own.same_spaces(agent)
        blocks = self.architecture.entities
        return own.same_actions(agent) and same_kinds(own.observation, agent.observation, blocks)

    def statistics(self, row: int = 0) -> tuple[Tensor, Tensor]:
        """The mean and the scale by which its agent number `row` standardises each feature."""
        row = 0 if self.architecture.shared else row
        if self.entities is not None:
            return self.entities.statistics(row)
        own = self.input if self.grid is None else self.grid.input
        assert own is not None
        return own.mean[row, 0], own.scale[row, 0]

    def set_range(self, values: Callable[[np.ndarray, int], np.ndarray]) -> None:
        """`values` takes the pool of each of (agents, features), and how many pools there are."""
        shared, agents = self.architecture.shared, len(self.agents)
        self.architecture = replace(self.architecture, has_range=True)
        self.range = InputRange(self.parts, 1 if shared else agents)
        sets, _, width = self.range.values.shape
        slots, pools = self.range.slots(), np.arange(width)
        for planes in self.grid.planes if self.grid else ():
            pools[planes] = planes[:, :1]
        labels = pools + width * np.arange(sets)[:, None]
        by_feature = np.where(slots < 0, -1, labels[:, slots])
        pooled = values(np.broadcast_to(by_feature, (agents, len(slots))), labels.size)
        self.range.values.copy_(torch.from_numpy(pooled[:, labels]).transpose(0, 1))

    def copy_for(
        self, agents: Sequence[Agent], rows: Sequence[int], device: torch.device = CPU
    ) -> "Actor":
        """A copy in which each of `agents` plays as this actor's agent number `rows[i]` does."""
        actor, tensors = self.like(agents, self.architecture.ensemble, device), self.state()
        for name, value in tensors.items():
            if name in IDENTITIES:
                tensors[name] = value[:, rows]
            elif not self.architecture.shared:
                tensors[name] = value.unflatten(0, (-1, len(self.agents)))[:, rows].flatten(0, 1)
        actor.load(tensors)
        return actor

    def load_agents(self, each: Sequence["Actor"]) -> None:
        """Take over an actor for each of its agents, or one for all. The reverse of `copy_for`."""
        parts, own = [actor.state() for actor in each], self.state()
        for part in parts if not self.architecture.shared else ():
            if "body.identity" in part:  # with a network of its own, that is an agent's bias
                part["body.layers.0.bias"] = part["body.layers.0.bias"] + part.pop("body.identity")
        odd = {name for part in parts for name in part.keys() ^ own.keys()} - {"log_std", RANGE}
        if odd:
            raise ValueError(f"only one of them has {min(odd)}")
        if any(actor.architecture.activation != self.architecture.activation for actor in each):
            raise ValueError("their activations differ")
        for name in (name for name in own if all(name in part for part in parts)):
            values = [part[name] for part in parts]
            if len(values) == 1:
                own[name] = values[0]
            elif name in IDENTITIES:
                own[name] = torch.cat(values, 1)
            elif not self.architecture.shared:
                own[name] = torch.stack(values, 1).flatten(0, 1)
            elif all(torch.equal(values[0], value) for value in values):
                own[name] = values[0]
            else:
                raise ValueError("its agents do not share their parameters")
        self.load(own)

    def snapshot(self) -> "Actor":
        return self.copy_for(self.agents, range(len(self.agents)))

    def like(self, agents: Sequence[Agent], ensemble: int, device: torch.device = CPU) -> "Actor":
        """An untrained actor of this architecture, for other agents."""
        plan = replace(self.architecture, ensemble=ensemble)
        return type(self)(agents, plan, None, device, self._factory)

    def _inputs(self, own: Observations) -> Tensor:
        """(members * agents, B, width)."""
        features = own.features if self.range is None else self.range(own.features, own.parts)
        x = self._by_set(features if own.codes is None else own.codes)
        if self.entities is not None:
            x = self.entities(x, own.parts) if own.codes is None else x
        elif (encoder := self.grid or self.input) is not None:
            x = encoder.forward(x)
        if self.cnn is not None and own.pixels is not None:
            x = torch.cat([x, self.cnn(self._by_set(own.pixels))], -1)
        return regroup(x, self.architecture.ensemble * own.features.shape[0])

    def _by_member(self, flags: Tensor | None) -> Tensor | None:
        return None if flags is None else flags.repeat(self.architecture.ensemble, 1, 1)

    def _of_member(self, x: Tensor, own: Observations) -> Tensor:
        """(members * agents, B, width) -> (agents, B, width), by the member that plays."""
        if (members := self.architecture.ensemble) == 1:
            return x
        assert own.member_draws is not None
        chosen = (own.member_draws.long() % members).expand(1, -1, -1, x.shape[-1])
        return x.unflatten(0, (members, -1)).gather(0, chosen)[0]

    def _by_set(self, x: Tensor) -> Tensor:
        if self.architecture.shared:
            x = x.flatten(0, 1)[None]
        members = self.architecture.ensemble
        return x if members == 1 else x.repeat(members, 1, 1)

"""The decentralised actors of one group of agents."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from maddpg.core.spaces.layout import Agent
from maddpg.networks.cnn import Cnn
from maddpg.networks.frames import Frames
from maddpg.networks.head import ActionHead
from maddpg.networks.mlp import Mlp, Training, regroup
from maddpg.networks.weights import IDENTITY_BOUND, Params, Weights, uniform

OBSERVATION_CLIP = 10.0  # in standard deviations
CPU = torch.device("cpu")


def standardize(x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    return (x - mean).mul_(scale).clamp_(-OBSERVATION_CLIP, OBSERVATION_CLIP)


@dataclass(frozen=True)
class ActorShape:
    """The architecture. It is saved with a policy."""

    hidden: list[int] = field(default_factory=list)
    norm: str = "none"
    dropout: float = 0.0
    encoder: str = "auto"
    normalize: bool = False
    shared: bool = False
    agent_id: bool = False
    ensemble: int = 1
    random: bool = False  # a stand-in that plays uniformly and ignores its weights


class Actor:
    """Weight sets are ordered by ensemble member, then by agent unless they are shared."""

    def __init__(
        self,
        agents: Sequence[Agent],
        shape: ActorShape,
        generator: torch.Generator | None = None,
        device: torch.device = CPU,
    ) -> None:
        self.agents, self.shape, self.device = list(agents), shape, device
        self.names = [agent.name for agent in agents]
        observation, action = agents[0].observation, agents[0].action
        self.sets = sets = shape.ensemble * (1 if shape.shared else len(agents))
        self.head = ActionHead(action, device)
        self.cnn = Cnn([] if shape.random else observation.images, shape.encoder)
        sizes = (observation.features + self.cnn.width, *shape.hidden, action.width)
        self.mlp = Mlp(sizes, shape.norm, shape.dropout)
        initial = self.cnn.initial(sets, generator) | self.mlp.initial(sets, generator)
        if shape.agent_id:
            initial["identity"] = uniform((sets, len(agents), sizes[1]), IDENTITY_BOUND, generator)
        self.weights = Weights(initial, device)
        self.statistics: Params = {}  # measured rather than learned
        if shape.normalize:
            self.statistics["input.mean"] = torch.zeros(
                sets, 1, observation.features, device=device
            )
            self.statistics["input.scale"] = torch.ones(
                sets, 1, observation.features, device=device
            )
        if shape.norm == "batch":
            self.statistics["norm.mean"] = torch.zeros(sets, 1, sizes[1], device=device)
            self.statistics["norm.variance"] = torch.ones(sets, 1, sizes[1], device=device)

    def logits(
        self, own: Frames, params: Params | None = None, training: Training | None = None
    ) -> Tensor:
        """(agents, B, ...) own observations -> (agents, B, action width) outputs."""
        params = params or self.weights.frozen
        agents, members = own.features.shape[0], self.shape.ensemble
        x = self._by_set(own.features)
        if self.shape.normalize:
            x = standardize(x, self.statistics["input.mean"], self.statistics["input.scale"])
        if self.cnn.width and own.pixels is not None:
            x = torch.cat([x, self.cnn(params, self._by_set(own.pixels))], -1)
        x = self.mlp.layer(params, 0, x)
        if self.shape.agent_id:
            x = regroup(x, members * agents) + params["identity"].reshape(members * agents, 1, -1)
        # Passes through target weights must leave batch norm's running statistics alone.
        running = self.statistics if params is self.weights.live or not training else None
        x = regroup(self.mlp.after(params, x, training, running=running), members * agents).float()
        if members == 1:
            return x
        assert own.tickets is not None
        chosen = (own.tickets.long() % members).expand(1, -1, -1, x.shape[-1])
        return x.view(members, agents, -1, x.shape[-1]).gather(0, chosen)[0]

    def act(self, own: Frames, generator: torch.Generator) -> Tensor:
        """Actions without exploration."""
        if self.shape.random:
            blank = own.features.new_zeros(*own.features.shape[:2], self.head.width)
            return self.head.random(blank, own.masks, generator)
        return self.head.greedy(self.logits(own), own.masks)

    def tensors(self) -> Params:
        return self.weights.frozen | self.statistics

    def subset(self, names: Sequence[str], device: torch.device = CPU) -> "Actor":
        """A copy that plays for `names` alone."""
        kept = [self.names.index(name) for name in names]
        actor = Actor([self.agents[index] for index in kept], self.shape, device=device)
        for (key, target), value in zip(
            actor.tensors().items(), self.tensors().values(), strict=True
        ):
            if key == "identity":
                value = value[:, kept]
            elif not self.shape.shared:
                value = value.unflatten(0, (self.shape.ensemble, -1))[:, kept].flatten(0, 1)
            target.copy_(value)
        return actor

    def like(self, agents: Sequence[Agent], ensemble: int, device: torch.device = CPU) -> "Actor":
        """An empty actor of this architecture, for other agents."""
        return Actor(agents, replace(self.shape, ensemble=ensemble), device=device)

    def _by_set(self, x: Tensor) -> Tensor:
        if self.shape.shared:
            x = x.flatten(0, 1)[None]
        return x if self.shape.ensemble == 1 else x.repeat(self.shape.ensemble, 1, 1)

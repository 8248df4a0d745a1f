"""A novelty bonus by random network distillation (Burda et al., 2019)."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from maddpg.algorithms.optimizer import Optimizer, OptimizerSettings, descend
from maddpg.core.spaces.layout import Agent
from maddpg.networks.cnn import Cnn
from maddpg.networks.mlp import Mlp
from maddpg.networks.network import Network
from maddpg.networks.normalization import Standardizer
from maddpg.networks.observations import Observations

if TYPE_CHECKING:
    from maddpg.algorithms.learner import Group, Learner

HIDDEN, CODE, RATE = 64, 32, 1e-3
MOST_NOVEL = 5  # deviations


class Embedding(Network):
    def __init__(
        self, agent: Agent, encoder: str, generator: torch.Generator, device: torch.device
    ) -> None:
        super().__init__()
        images, width = agent.observation.images, agent.observation.features
        self.cnn = Cnn(images, encoder, 1, generator) if images else None
        self.body = Mlp(
            (width + (self.cnn.width if self.cnn else 0), HIDDEN, HIDDEN, CODE), 1, generator
        )
        self.pack(1, device)

    def forward(self, features: Tensor, pixels: Tensor | None) -> Tensor:
        if self.cnn is not None and pixels is not None:
            code = self.cnn(pixels.flatten(0, 1)[None]).reshape(*pixels.shape[:2], -1)
            features = torch.cat([features, code], -1)
        return self.body(features)


class Curiosity:
    """For each group, one network learns to give the outputs of another that stays random. It errs
    where agents have seldom been. The bonus is that error less its mean, so that it gives no
    reason to prolong an episode, in units of its own spread."""

    def __init__(self, owner: "Learner") -> None:
        self.owner, context = owner, owner.context
        self.inputs, self.random, self.optimizers = [], [], []
        for group in owner.groups:
            agent = group.actor.agents[0]
            parts = agent, owner.settings.encoder, context.initializer, owner.device
            random = Embedding(*parts).requires_grad_(False)
            for name, parameter in random.body.named_parameters():  # outputs of about 1
                if name.endswith("weight"):
                    parameter.mul_((2 / parameter.shape[1]) ** 0.5 / parameter.std())
            self.random.append(random)
            self.inputs.append(Standardizer(agent.observation.features).to(owner.device))
            self.optimizers.append(Optimizer(Embedding(*parts), OptimizerSettings(), RATE))

    def standardize(self) -> None:
        context = self.owner.context
        for group, standardizer in zip(self.owner.groups, self.inputs, strict=True):
            columns = context.layout.columns("features", group.actor.names)
            mean, scale = context.moments.mean_and_scale(
                columns.reshape(len(group.actor.names), -1)
            )
            standardizer.mean.copy_(mean)
            standardizer.scale.copy_(scale)

    def bonus(self, joint: Observations, seen: Tensor) -> Tensor:
        """(B, N) for the observations that are `seen`, (B, N), which are then less novel.

        It is in the critic's units, and of a whole horizon: multiply it by 1 - gamma for a step.
        """
        owner, bonus, losses = self.owner, torch.zeros_like(seen), []
        for group, standardize, random, optimizer in self._by_group():
            own = group.place.own(joint)
            x, counts = standardize(own.features), group.place.agents.take(seen)[..., 0]
            guess = optimizer.network(x, own.pixels)
            errors = F.mse_loss(guess, random(x, own.pixels), reduction="none").mean(-1)
            shares = counts / counts.sum().clamp(min=1)
            losses.append((errors * shares).sum())
            errors = errors.detach().sqrt()
            errors = errors - (errors * shares).sum()
            novelty = errors / (errors.square() * shares).sum().sqrt().clamp(min=1e-2)
            group.place.agents.put(bonus, (novelty.clamp(max=MOST_NOVEL) * counts)[..., None])
        descend(losses, self.optimizers)
        if owner.as_team:
            bonus = (bonus.sum(1, keepdim=True) / len(owner.names)).expand_as(bonus)
        return owner.settings.curiosity * bonus

    def state(self) -> dict:
        return {
            group.names[0]: {
                "input": dict(standardizer.named_buffers()),
                "random": random.state(),
                "live": optimizer.network.state(),
                "optimizer": optimizer.state(),
            }
            for group, standardizer, random, optimizer in self._by_group()
        }

    def _by_group(self) -> Iterator[tuple["Group", Standardizer, Embedding, Optimizer]]:
        return zip(self.owner.groups, self.inputs, self.random, self.optimizers, strict=True)

"""A novelty bonus by random network distillation (Burda et al., 2019)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maddpg.core.spaces.layout import Agent
from maddpg.learning.context import AgentGroups, Context
from maddpg.learning.optimizer import Optimizer
from maddpg.learning.settings import Settings
from maddpg.learning.step import Metrics, Nets, Plan, Step
from maddpg.networks.actor import Actor
from maddpg.networks.cnn import Cnn
from maddpg.networks.mlp import Mlp
from maddpg.networks.network import Network
from maddpg.networks.normalization import Standardizer
from maddpg.networks.observations import Observations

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

    def __init__(
        self,
        settings: Settings,
        context: Context,
        agent_groups: AgentGroups,
        actors: Sequence[Actor],
    ) -> None:
        self.settings, self.context, self.agent_groups, self.actors = (
            settings,
            context,
            agent_groups,
            actors,
        )
        self.inputs, self.random, self.optimizers = [], [], []
        for agent, *_ in (actor.agents for actor in actors):
            parts = agent, settings.encoder, context.initializer, context.device
            random = Embedding(*parts).requires_grad_(False)
            for name, parameter in random.body.named_parameters():  # outputs of about 1
                if name.endswith("weight"):
                    parameter.mul_((2 / parameter.shape[1]) ** 0.5 / parameter.std())
            self.random.append(random)
            self.inputs.append(Standardizer(agent.observation.features).to(context.device))
            self.optimizers.append(Optimizer(Embedding(*parts), Settings(), "guess", RATE))
        self.step = Step(
            nn.ModuleList(each.network for each in self.optimizers), self.optimizers, None
        )

    def standardize(self) -> None:
        for actor, standardizer in zip(self.actors, self.inputs, strict=True):
            columns = self.context.layout.columns("features", actor.names)
            mean, scale = self.context.moments.mean_and_scale(columns.reshape(len(actor.names), -1))
            standardizer.mean.copy_(mean)
            standardizer.scale.copy_(scale)

    def bonus(self, joint: Observations, seen: Tensor) -> Tensor:
        """(B, N) for the observations that are `seen`, (B, N), which are then less novel.

        It is in the critic's units, and of a whole horizon: multiply it by 1 - gamma for a step.
        """
        settings, plan = self.settings, Plan(self._errors, (("guess",),))
        bonus = self.step(plan, (joint, seen), self.context.generator)["novelty"]
        if settings.team_reward or settings.mixer != "none":
            agents = sum(len(actor.names) for actor in self.actors)
            bonus = (bonus.sum(1, keepdim=True) / agents).expand_as(bonus)
        return settings.curiosity * bonus

    def state(self) -> dict:
        parts = self.agent_groups.groups, self.inputs, self.random, self.optimizers
        return {
            group.names[0]: {
                "input": dict(standardizer.named_buffers()),
                "random": random.state(),
                "live": optimizer.network.state(),
                "optimizer": optimizer.state(),
            }
            for group, standardizer, random, optimizer in zip(*parts, strict=True)
        }

    def _errors(self, nets: Nets, batch: Any, *_: Any) -> tuple[Tensor, Metrics]:
        (joint, seen), parts = (
            batch,
            (self.agent_groups.groups, self.inputs, self.random, nets.live),
        )
        novelties, loss = torch.zeros_like(seen), seen.new_zeros(())
        for place, standardize, random, guess in zip(*parts, strict=True):
            own = place.own(joint)
            x, counts = standardize(own.features), place.agents.take(seen)[..., 0]
            errors = F.mse_loss(guess(x, own.pixels), random(x, own.pixels), reduction="none").mean(
                -1
            )
            shares = counts / counts.sum().clamp(min=1)
            loss = loss + (errors * shares).sum()
            errors = errors.detach().sqrt()
            errors = errors - (errors * shares).sum()
            novelty = errors / (errors.square() * shares).sum().sqrt().clamp(min=1e-2)
            place.agents.put(novelties, (novelty.clamp(max=MOST_NOVEL) * counts)[..., None])
        return loss, {"novelty": novelties}

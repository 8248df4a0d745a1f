"""A novelty bonus by random network distillation (Burda et al., 2019)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maddpg.core.spaces.layout import Agent
from maddpg.learning.add_on import AddOn
from maddpg.learning.optimizer import Optimizer
from maddpg.learning.settings import Settings
from maddpg.learning.step import Metrics, Nets, Plan, Step
from maddpg.networks.cnn import Cnn
from maddpg.networks.mlp import Mlp
from maddpg.networks.network import Network
from maddpg.networks.normalization import Standardizer
from maddpg.networks.observations import Observations

HIDDEN, CODE, RATE = 64, 32, 1e-3
MOST_NOVEL = 5  # standard deviations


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


class Curiosity(AddOn):
    """For each group, a predictor learns to give the outputs of a network that stays random. It
    errs where agents have seldom been. The bonus is that error, standardised: with a mean of 0, it
    gives no reason to prolong an episode."""

    name = "curiosity"

    @staticmethod
    def is_wanted(learner: Any) -> bool:
        return learner.settings.curiosity > 0

    def __init__(self, learner: Any) -> None:
        super().__init__(learner)
        settings, context = self.settings, self.context
        self.actors, self.places = learner.actors, learner.agent_groups.groups
        self.largest_bonus = MOST_NOVEL * settings.curiosity
        learner.source.one_at_a_time = True  # novelty is measured against the rest of a batch
        self.inputs, self.random, self.optimizers = [], [], []
        for agent, *_ in (actor.agents for actor in self.actors):
            parts = agent, settings.encoder, context.initializer, context.device
            random = Embedding(*parts).requires_grad_(False)
            for name, parameter in random.body.named_parameters():  # outputs of about 1
                if name.endswith("weight"):
                    parameter.mul_((2 / parameter.shape[1]) ** 0.5 / parameter.std())
            self.random.append(random)
            self.inputs.append(Standardizer(agent.observation.features).to(context.device))
            self.optimizers.append(Optimizer(Embedding(*parts), Settings(), "predictor", RATE))
        predictors = nn.ModuleList(each.network for each in self.optimizers)
        self.step = Step(predictors, self.optimizers, None)

    def standardize(self) -> None:
        for actor, standardizer in zip(self.actors, self.inputs, strict=True):
            columns = self.context.layout.columns("features", actor.names)
            mean, scale = self.context.moments.mean_and_scale(columns.reshape(len(actor.names), -1))
            standardizer.mean.copy_(mean)
            standardizer.scale.copy_(scale)

    def reward_bonus(self, reached: Observations, counts: Tensor) -> Tensor:
        """Those observations are then less novel."""
        plan = Plan(self._errors, (("predictor",),))
        bonus = self.step(plan, (reached, counts), self.context.generator)["novelty"]
        if self.learner.as_team:
            bonus = (bonus.sum(1, keepdim=True) / len(self.learner.names)).expand_as(bonus)
        return self.settings.curiosity * bonus

    def state(self) -> dict:
        parts = self.places, self.inputs, self.random, self.optimizers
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
        (joint, seen), parts = batch, (self.places, self.inputs, self.random, nets.live)
        novelties, loss = torch.zeros_like(seen), seen.new_zeros(())
        for place, standardize, random, predictor in zip(*parts, strict=True):
            own = place.own(joint)
            x, counts = standardize(own.features), place.agents.take(seen)[..., 0]
            codes = predictor(x, own.pixels), random(x, own.pixels)
            errors = F.mse_loss(*codes, reduction="none").mean(-1)
            shares = counts / counts.sum().clamp(min=1)
            loss = loss + (errors * shares).sum()
            errors = errors.detach().sqrt()
            errors = errors - (errors * shares).sum()
            novelty = errors / (errors.square() * shares).sum().sqrt().clamp(min=1e-2)
            place.agents.put(novelties, (novelty.clamp(max=MOST_NOVEL) * counts)[..., None])
        return loss, {"novelty": novelties}

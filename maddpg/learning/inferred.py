"""Inferred policies (section 4.2 of the paper): each agent models how the others act."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maddpg.core.errors import refuse_if
from maddpg.core.spaces.actions import Segment
from maddpg.data.batch import Batch
from maddpg.learning.context import AgentGroups, Context
from maddpg.learning.off_policy import OffPolicy
from maddpg.learning.settings import Settings
from maddpg.learning.step import Metrics, Nets, Plan
from maddpg.networks.critic_input import CriticInput
from maddpg.networks.head import ActionHead
from maddpg.networks.mlp import Mlp
from maddpg.networks.network import Network
from maddpg.networks.observations import Columns, Place
from maddpg.networks.random_generator import RandomGenerator


class Models(Network):
    """The models that each of several observers keeps of each agent in one group."""

    def __init__(
        self,
        settings: Settings,
        view: CriticInput,
        observers: int,
        names: Sequence[str],
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self.observers, sets = observers, observers * len(names)
        self.place = Place(view.layout, names, view.device)
        self.inputs = Columns(np.stack([view.columns[name] for name in names]), view.device)
        self.head = ActionHead(view.layout[names[0]].action, view.device)
        sizes = (self.inputs.shape[1], *settings.hidden, 2 * self.head.width)
        self.body = Mlp(sizes, sets, generator, settings.activation)
        self.pack(sets, view.device)

    def forward(self, observations: Tensor) -> Tensor:
        return self.body(self.for_each_observer(self.inputs, observations)).float()

    def for_each_observer(self, columns: Columns, joint: Tensor) -> Tensor:
        return columns.take(joint).repeat(self.observers, 1, 1)


class InferredPolicies(nn.Module):
    def __init__(
        self, settings: Any, context: Context, agent_groups: AgentGroups, view: CriticInput
    ) -> None:
        super().__init__()
        refuse_if(
            settings.is_invariant() or settings.is_local(),
            "agent.infer_policies needs agent.critic=mlp and a critic that sees others.",
        )
        generator = context.initializer
        self.entropy_bonus, layout = settings.infer_entropy, view.layout
        self.each, self.own_columns = [], []
        self.networks: dict[str, Models] = {}
        for own in (group.names for group in agent_groups.groups):
            models = {
                f"model/{own[0]}/of/{names[0]}": Models(settings, view, len(own), names, generator)
                for names in layout.groups(view.seen)
            }
            self.networks |= models
            self.each.append([*models.values()])
            whose = layout.owners("actions") == layout.columns("agents", own)[:, None, None]
            self.own_columns.append(torch.from_numpy(whose).to(view.device))
        self.modules_ = nn.ModuleList(self.networks.values())

    def forward(
        self, batch: Batch, seen: Tensor, joint: Tensor, noise: RandomGenerator
    ) -> list[Tensor]:
        """(G, B, A) for each group: the next joint action as each agent expects it, but its own."""
        masks, groups = batch.next_observations.masks, []
        for each, own in zip(self.each, self.own_columns, strict=True):
            expected = joint.new_zeros(len(own), *joint.shape)
            for models in each:
                columns, logits = models.place.actions, models(seen).chunk(2, -1)[0]
                allowed = None if masks is None else models.for_each_observer(columns, masks)
                actions = models.head.sample(logits, allowed, noise).unflatten(0, (len(own), -1))
                expected[..., columns.index] = actions.transpose(1, 2).flatten(2)
            groups.append(torch.where(own, joint, expected))
        return groups


def fit_to_recent_steps(learner: OffPolicy) -> None:
    """Older ones show older policies."""
    size, rng = learner.settings.batch_size, learner.context.rng
    rows = learner.source.recent_rows(size, size + 4 * len(learner.replay.latest), rng)
    batch = learner.source.batch_at(rows, learner.rule._replace(n_step=1), rng)
    learner.update(Plan(_objective, (("inferred",),)), batch._replace(uneven=True))


def _objective(nets: Nets, batch: Batch, *_: Any) -> tuple[Tensor, Metrics]:
    seen = nets.fixed.critic.view(batch.observations)
    losses = [
        inference_loss(
            models(seen),
            models.for_each_observer(models.place.actions, batch.actions),
            models.for_each_observer(models.place.agents, batch.weights)[..., 0],
            models.head.segments,
            nets.live.inferred.entropy_bonus,
        ).sum()
        for models in nets.live.inferred.networks.values()
    ]
    return sum(losses[1:], losses[0]), {}


def inference_loss(
    outputs: Tensor,
    actions: Tensor,
    weights: Tensor,
    segments: list[Segment],
    entropy_bonus: float,
) -> Tensor:
    """Mean of -log p(a) - bonus * entropy, up to constants. (G, B, 2A), (G, B, A), (G, B) -> (G,).

    `outputs` holds logits, then the log standard deviations of Gaussians around their tanh.
    """
    logits, log_stds = outputs.chunk(2, -1)
    total = torch.zeros_like(weights)
    for kind, start, stop in segments:
        x, taken = logits[..., start:stop], actions[..., start:stop]
        if kind == "box":
            entropy = log_stds[..., start:stop].clamp(-5, 2)
            likelihood = -0.5 * ((taken - x.tanh()) / entropy.exp()).square() - entropy
        else:
            if kind == "bits":
                log_p = torch.cat([F.logsigmoid(x), F.logsigmoid(-x)], -1)
                taken = torch.cat([taken, 1 - taken], -1)
            else:
                log_p = x.log_softmax(-1)
            likelihood, entropy = taken * log_p, -log_p.exp() * log_p
        total = total - (likelihood + entropy_bonus * entropy).sum(-1)
    return (weights * total).mean(1)

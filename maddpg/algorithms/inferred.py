"""Inferred policies (section 4.2 of the paper): each agent models how the others act."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maddpg.algorithms.learner import Group
from maddpg.algorithms.off_policy import OffPolicy
from maddpg.algorithms.optimizer import descend
from maddpg.core.spaces.actions import Segment
from maddpg.networks.critic_input import CriticInput
from maddpg.networks.head import ActionHead
from maddpg.networks.mlp import Mlp
from maddpg.networks.network import Network
from maddpg.networks.observations import Columns, Observations, Place


class Models(Network):
    """The models that each of several observers keeps of each agent in one group."""

    def __init__(
        self, owner: OffPolicy, view: CriticInput, observers: int, names: Sequence[str]
    ) -> None:
        super().__init__()
        self.observers, sets, settings = observers, observers * len(names), owner.settings
        self.place = Place(view.layout, names, view.device)
        self.inputs = Columns(np.stack([view.columns[name] for name in names]), view.device)
        self.head = ActionHead(view.layout[names[0]].action, view.device)
        sizes = (self.inputs.shape[1], *settings.hidden, 2 * self.head.width)
        self.body = Mlp(sizes, sets, owner.context.initializer, settings.activation)
        self.pack(sets, view.device)

    def forward(self, observations: Tensor) -> Tensor:
        return self.body(self.for_each_observer(self.inputs, observations)).float()

    def for_each_observer(self, columns: Columns, joint: Tensor) -> Tensor:
        return columns.take(joint).repeat(self.observers, 1, 1)


class InferredPolicies:
    def __init__(self, owner: OffPolicy, view: CriticInput) -> None:
        self.owner, self.view, known = owner, view, len(owner.optimizers)
        self.models = {
            group: [
                owner.add_network(
                    f"model/{group.names[0]}/of/{names[0]}",
                    Models(owner, view, len(group.names), names),
                    owner.settings.actor_lr,
                )
                for names in view.layout.groups(view.seen)
            ]
            for group in owner.groups
        }
        self.optimizers = list(owner.optimizers.values())[known:]
        whose = view.layout.owners("actions")
        self.own_columns = {
            group: torch.from_numpy(
                whose == view.layout.columns("agents", group.names)[:, None, None]
            ).to(view.device)
            for group in owner.groups
        }

    def predict(self, group: Group, inputs: Tensor, joint: Observations, own: Tensor) -> Tensor:
        """(G, B, A): the joint action that each agent expects, with its own part from `own`."""
        expected = own.new_zeros(len(group.names), *own.shape)
        for models in self.models[group]:
            columns, logits = (
                models.place.actions,
                self.owner.targets[models](inputs).chunk(2, -1)[0],
            )
            masks = None if joint.masks is None else models.for_each_observer(columns, joint.masks)
            actions = models.head.sample(logits, masks, self.owner.generator)
            by_observer = actions.unflatten(0, (len(expected), -1))
            expected[..., columns.index] = by_observer.transpose(1, 2).flatten(2)
        return torch.where(self.own_columns[group], own, expected)

    def fit(self) -> None:
        """On recent steps only, since older ones show older policies."""
        owner, replay, rng = self.owner, self.owner.replay, self.owner.context.rng
        count = owner.settings.batch_size
        rows = owner.recent_rows(count, count + 4 * len(replay.latest), rng)
        batch = replay.gather(owner.draw(rows, owner.rule._replace(n_step=1), rng))
        inputs = self.view(batch.observations).detach()
        losses = [
            inference_loss(
                models(inputs),
                models.for_each_observer(models.place.actions, batch.actions),
                models.for_each_observer(models.place.agents, batch.weights)[..., 0],
                models.head.segments,
                owner.settings.infer_entropy,
            ).sum()
            for each in self.models.values()
            for models in each
        ]
        descend(losses, self.optimizers)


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

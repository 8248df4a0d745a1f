"""Inferred policies (section 4.2 of the paper): each agent models how the others act."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from maddpg.algorithms.losses import inference_loss
from maddpg.algorithms.optimizer import Optimizer, descend
from maddpg.data.batch import Batch
from maddpg.networks.critic_view import CriticView
from maddpg.networks.frames import Columns, Frames, Place
from maddpg.networks.head import ActionHead
from maddpg.networks.mlp import Mlp
from maddpg.networks.weights import Params, Weights
from maddpg.runs.config import AgentConfig


class Models:
    """The models that each of several observers keeps of each agent in one group."""

    def __init__(
        self,
        view: CriticView,
        observers: int,
        names: Sequence[str],
        hidden: Sequence[int],
        generator: torch.Generator,
    ) -> None:
        self.observers = observers
        self.place = Place(view.layout, names, view.device)
        self.inputs = Columns(np.stack([view.columns[name] for name in names]), view.device)
        self.head = ActionHead(view.layout[names[0]].action, view.device)
        self.mlp = Mlp((self.inputs.shape[1], *hidden, 2 * self.head.width))
        self.weights = Weights(self.mlp.initial(observers * len(names), generator), view.device)
        self.target = self.weights.copy()

    def outputs(self, params: Params, observations: Tensor) -> Tensor:
        x = self.mlp.layer(params, 0, self.for_each_observer(self.inputs, observations))
        return self.mlp.after(params, x, None).float()

    def for_each_observer(self, columns: Columns, joint: Tensor) -> Tensor:
        return columns.take(joint).repeat(self.observers, 1, 1)


class InferredPolicies:
    def __init__(
        self,
        view: CriticView,
        groups: Sequence[Sequence[str]],
        config: AgentConfig,
        generator: torch.Generator,
    ) -> None:
        layout, self.entropy_bonus = view.layout, config.infer_entropy
        self.models = [
            [
                Models(view, len(group), names, config.hidden, generator)
                for names in layout.groups(view.seen)
            ]
            for group in groups
        ]
        self.own_columns = [
            view.action_owners
            == torch.tensor([layout.index[n] for n in group], device=view.device)[:, None, None]
            for group in groups
        ]
        self._all = [models for row in self.models for models in row]
        self.optimizers = [
            Optimizer(models.weights, config, config.actor_lr) for models in self._all
        ]
        self.targets = [(models.target, models.weights) for models in self._all]

    def predict(
        self,
        group: int,
        observations: Tensor,
        frames: Frames,
        own: Tensor,
        generator: torch.Generator,
    ) -> Tensor:
        """(G, B, A): the joint action that each agent expects, with its own part from `own`."""
        expected = own.new_zeros(len(self.own_columns[group]), *own.shape)
        for models in self.models[group]:
            columns = models.place.actions
            logits = models.outputs(models.target.frozen, observations).chunk(2, -1)[0]
            masks = (
                None if frames.masks is None else models.for_each_observer(columns, frames.masks)
            )
            actions = models.head.sample(logits, masks, generator).unflatten(0, (len(expected), -1))
            expected[..., columns.index] = actions.transpose(1, 2).flatten(2)
        return torch.where(self.own_columns[group], own, expected)

    def fit(self, observations: Tensor, batch: Batch) -> None:
        objectives = [
            inference_loss(
                models.outputs(models.weights.live, observations),
                models.for_each_observer(models.place.actions, batch.actions),
                models.for_each_observer(models.place.agents, batch.weights)[..., 0],
                models.head.segments,
                self.entropy_bonus,
            ).sum()
            for models in self._all
        ]
        descend(objectives, self.optimizers)

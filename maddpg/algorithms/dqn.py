"""Independent DQN (Mnih et al., 2015). The "actor" is the Q-network, and acts by argmax."""

from collections.abc import Sequence

import torch
from gymnasium import spaces
from torch import Tensor

from maddpg.algorithms import losses
from maddpg.algorithms.learner import Learner, World
from maddpg.algorithms.optimizer import Optimizer, descend
from maddpg.core.errors import MaddpgError
from maddpg.data.batch import Batch
from maddpg.runs.config import AgentConfig


class Dqn(Learner):
    reported = ("critic_loss", "q")

    def __init__(self, config: AgentConfig, names: Sequence[str], world: World) -> None:
        for name in names:
            if not isinstance(space := world.layout[name].action.space, spaces.Discrete):
                raise MaddpgError(
                    f"agent=dqn needs Discrete actions, but '{name}' has {space}. Use agent=maddpg."
                )
        super().__init__(config, names, world)
        self.optimizers = [
            Optimizer(actor.weights, config, config.critic_lr, config.weight_decay)
            for actor in self.actors
        ]

    def update(self, batch: Batch, move_actors: bool) -> list[Tensor]:
        objectives, errors = [], []
        for index, (actor, place) in enumerate(zip(self.actors, self.batch_places, strict=True)):
            returns, discounts, weights = (
                place.agents.take(x)[..., 0]
                for x in (batch.returns, batch.discounts, batch.weights)
            )
            after = place.own(batch.after)
            with self.autocast():
                following = actor.logits(after, self.target_actors[index].frozen, self.training)
                chooser = actor.logits(after) if self.config.double_dqn else following
                options = actor.logits(place.own(batch.before), actor.weights.live, self.training)
            best = losses.best_next_value(following, chooser, after.masks)
            targets = losses.td_target(returns, discounts, best)
            values = (options * place.actions.take(batch.actions)).sum(-1)
            loss = losses.dqn_loss(values, targets, weights)
            objectives.append(self.total(loss))
            errors.append(values.detach() - targets)
            self.latest[index].copy_(torch.stack([loss, values.mean(1)]).detach())
        descend(objectives, self.optimizers)
        return errors

"""MADDPG (Lowe et al., 2017). DDPG and MATD3 are settings of it.

Loops here run over groups, never over agents. Tensors are (G agents, B samples, ...).
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from maddpg.acting.players import Progress
from maddpg.algorithms import losses
from maddpg.algorithms.inferred import InferredPolicies
from maddpg.algorithms.learner import Learner, World
from maddpg.algorithms.optimizer import Optimizer, descend
from maddpg.data.batch import Batch
from maddpg.networks.critic_view import CriticView
from maddpg.networks.critics import CriticShape, InvariantCritic, MlpCritic
from maddpg.networks.frames import Frames
from maddpg.networks.head import Relaxation
from maddpg.runs.config import AgentConfig


class Maddpg(Learner):
    reported = ("critic_loss", "q", "actor_loss")

    def __init__(self, config: AgentConfig, names: Sequence[str], world: World) -> None:
        super().__init__(config, names, world)
        layout = self.batch_layout
        seen = layout.names if config.critic_scope == "everyone" else self.names
        state = world.replay.tables["state"].shape[1] if config.critic_state else 0
        self.view = CriticView(layout, seen, state, config.encoder, world.initializer, self.device)
        self.critics = [
            [self._new_critic(group, actor.shape.agent_id) for _ in range(1 + config.twin_critics)]
            for group, actor in zip(self.groups, self.actors, strict=True)
        ]
        critic_weights = [*self.view.weights, *(c.weights for twins in self.critics for c in twins)]
        self.target_of = {weights: weights.copy() for weights in critic_weights}
        self.targets += [(target, weights) for weights, target in self.target_of.items()]
        self.critic_optimizers = [
            Optimizer(weights, config, config.critic_lr, config.weight_decay)
            for weights in critic_weights
        ]
        actor_optimizers = [Optimizer(a.weights, config, config.actor_lr) for a in self.actors]
        self.optimizers = self.critic_optimizers + actor_optimizers
        self.relaxation = Relaxation(config.gumbel_temperature, config.straight_through)
        self.penalties = [
            torch.where(actor.head.continuous, config.logit_penalty, config.discrete_penalty)
            / actor.head.width
            for actor in self.actors
        ]
        self.inferred = None
        if config.infer_policies:
            self.inferred = InferredPolicies(self.view, self.groups, config, world.initializer)
            self.targets += self.inferred.targets

    def update(self, batch: Batch, move_actors: bool) -> list[Tensor]:
        """Critics and actors take their gradients at the same weights, in one backward pass."""
        objectives, errors = [], []
        with self.autocast():
            with torch.inference_mode():
                targets = self.td_targets(batch)
            observations = self.observe(batch.before)
            for index, place in enumerate(self.batch_places):
                weights = place.agents.take(batch.weights)[..., 0]

                # Each critic regresses on the target, at the actions that were played.
                for critic in reversed(self.critics[index]):
                    live = critic.weights.live
                    encoded = critic.encode(live, observations, batch.actions, self.training)
                    values = critic.value(live, encoded, self.training)
                    critic_loss = losses.critic_loss(values, targets[index], weights)
                    objectives.append(self.total(critic_loss))
                errors.append(values.detach() - targets[index])
                actor_loss = self.latest[index][2]

                # Each actor climbs its first critic, with only its own action replaced.
                if move_actors:
                    actor, own = self.actors[index], place.own(batch.before)
                    logits = actor.logits(own, actor.weights.live, self.training)
                    actions = actor.head.sample(logits, own.masks, self.generator, self.relaxation)
                    change = actions - place.actions.take(batch.actions)
                    gains = critic.value(critic.weights.frozen, encoded, self.training, change)
                    actor_loss = losses.actor_loss(gains, logits, weights, self.penalties[index])
                    objectives.append(self.total(actor_loss))
                with torch.no_grad():
                    self.latest[index].copy_(torch.stack([critic_loss, values.mean(1), actor_loss]))
        descend(objectives, self.optimizers if move_actors else self.critic_optimizers)
        return errors

    def td_targets(self, batch: Batch) -> list[Tensor]:
        """y for each group, from the target critics at everyone's target actions."""
        observations = self.observe(batch.after, target=True)
        joint = torch.zeros_like(batch.actions)
        needs_others = self.config.critic_scope == "everyone" and not self.inferred
        for player in self.world.players if needs_others else [self]:
            player.act_next(batch.after, joint)
        present = batch.present.index_select(1, self.view.action_owners)
        targets = []
        for index, place in enumerate(self.batch_places):
            actions = joint
            if self.inferred:
                actions = self.inferred.predict(
                    index, observations, batch.after, joint, self.generator
                )
            actions = actions * present
            values = []
            for critic in self.critics[index]:
                params = self.target_of[critic.weights].frozen
                encoded = critic.encode(params, observations, actions, self.training)
                values.append(critic.value(params, encoded, self.training))
            returns, discounts = (
                place.agents.take(x)[..., 0] for x in (batch.returns, batch.discounts)
            )
            lowest = torch.minimum(*values) if len(values) == 2 else values[0]
            targets.append(losses.td_target(returns, discounts, lowest))
        return targets

    def act_next(self, frames: Frames, joint: Tensor) -> None:
        config = self.config
        for actor, target, place in zip(
            self.actors, self.target_actors, self.batch_places, strict=True
        ):
            own = place.own(frames)
            params = (target if config.target_actor else actor.weights).frozen
            logits = actor.logits(own, params, self.training)
            actions = actor.head.sample(logits, own.masks, self.generator)
            if config.target_noise:
                noise = torch.randn(actions.shape, generator=self.generator, device=self.device)
                limit = config.target_noise_clip
                actions = actor.head.perturb(
                    actions, (noise * config.target_noise).clamp_(-limit, limit)
                )
            place.actions.put(joint, actions)

    def observe(self, frames: Frames, target: bool = False) -> Tensor:
        params = [self.target_of[w].frozen if target else w.live for w in self.view.weights]
        return self.view(frames, params, self.config.normalize_observations)

    def step(self, progress: Progress) -> None:
        super().step(progress)
        if self.inferred:  # on recent steps only, since older ones show older policies
            replay, count = self.world.replay, self.config.batch_size
            rows = replay.uniform(count, self.world.rng, latest=count + 4 * self.world.num_envs)
            batch = replay.gather(replay.plan(rows, 1, 1.0))
            self.inferred.fit(self.observe(batch.before).detach(), batch)

    def standardize(self) -> None:
        super().standardize()
        layout, moments = self.world.layout, self.world.moments
        pooled = len(layout.names) // len(self.batch_layout.names)
        features = np.arange(layout.width("features")).reshape(pooled, -1)
        state = layout.width("features") + np.arange(len(self.view.state_columns))
        mean, scale = moments.mean_and_scale(np.hstack([features, np.tile(state, (pooled, 1))]))
        self.view.mean.copy_(mean)
        self.view.scale.copy_(scale)

    def state(self) -> dict:
        inferred = (
            [optimizer.state() for optimizer in self.inferred.optimizers] if self.inferred else []
        )
        return super().state() | {"view": [self.view.mean, self.view.scale], "inferred": inferred}

    def _new_critic(self, names: Sequence[str], agent_id: bool) -> MlpCritic | InvariantCritic:
        config = self.config
        shape = CriticShape(
            hidden=config.critic_hidden or config.hidden,
            norm=config.critic_norm,
            dropout=config.dropout,
            action_layer=config.action_layer,
            shared=config.share_parameters,
            agent_id=agent_id,
            local=config.critic_scope == "own",
        )
        kind = InvariantCritic if config.critic == "invariant" else MlpCritic
        return kind(self.view, names, shape, self.world.initializer)

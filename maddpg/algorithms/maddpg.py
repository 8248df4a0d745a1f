"""MADDPG (Lowe et al., 2017). DDPG, MATD3 and FACMAC are settings of it.

Loops here run over groups, never over agents. Tensors are (G agents, B samples, ...).
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial, reduce
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from maddpg.acting.behaviour import Behaviour
from maddpg.algorithms.actor_critic import ActorCritic
from maddpg.algorithms.base import Context, lacking, refuse_if, without_effect
from maddpg.algorithms.borrowed import BorrowedEncoders
from maddpg.algorithms.inferred import InferredPolicies
from maddpg.algorithms.learner import Group
from maddpg.algorithms.off_policy import OffPolicy
from maddpg.algorithms.optimizer import Optimizer, descend
from maddpg.core.checks import Natural, NonNegative, Positive
from maddpg.core.schedules import Noise
from maddpg.core.spaces.layout import Agent
from maddpg.data.batch import Batch
from maddpg.networks.actor import Draws
from maddpg.networks.critics import Values
from maddpg.networks.head import Relaxation
from maddpg.networks.observations import Observations


class Maddpg(ActorCritic, OffPolicy):
    reported: tuple[str, ...] = ("critic_loss", "q", "actor_loss")
    family = "maddpg"
    draws: Draws = "choices"
    critics_see_actions = True

    class Settings(ActorCritic.Settings, OffPolicy.Settings):
        action_layer: Natural = 0  # the critic layer at which actions join
        twin_critics: bool = False
        critic_first: bool = False  # actors climb their critics as those are after their step

        target_actor: bool = True
        target_noise: NonNegative = 0.0
        target_noise_clip: NonNegative = 0.5

        teammate_actions: Literal["played", "current"] = "current"  # of Boxes, in an actor's loss
        discrete_penalty: NonNegative = 0.02  # on squared logits; it keeps options open
        discrete_variety: NonNegative = 0.0  # on an uneven use of the options, over a whole batch
        gumbel_temperature: Positive = 0.3
        straight_through: bool = True  # false shows the critic the soft sample itself
        noise: Noise = Field(default_factory=Noise)

        infer_policies: bool = False  # section 4.2 of the paper
        infer_entropy: NonNegative = 1e-3

        def critic_count(self) -> int:
            return 1 + self.twin_critics

        def unused(self, agents: Sequence[Agent] = ()) -> dict[str, str]:
            for_choices = "discrete_penalty discrete_variety gumbel_temperature straight_through"
            return (
                super().unused(agents)
                | lacking(agents, "noise target_noise teammate_actions", for_choices)
                | without_effect(
                    (
                        "noise.theta noise.sigma noise.reset",
                        self.noise.kind != "ou",
                        "it needs agent.noise.kind=ou",
                    ),
                    ("target_noise_clip", not self.target_noise, "it needs agent.target_noise"),
                    (
                        "infer_entropy",
                        not self.infer_policies,
                        "it needs agent.infer_policies=true",
                    ),
                )
            )

        def check(self, copies: int) -> None:
            super().check(copies)
            layers, invariant = len(self.critic_hidden or self.hidden), self.critic == "invariant"
            refuse_if(
                (
                    self.action_layer >= layers,
                    f"agent.action_layer must be below {layers}, the number of hidden layers.",
                ),
                (
                    invariant and self.action_layer,
                    "agent.critic=invariant needs agent.action_layer=0.",
                ),
                (
                    self.infer_policies and (invariant or self.is_local()),
                    "agent.infer_policies needs agent.critic=mlp and a critic that sees others.",
                ),
            )

    def update(self, batch: Batch) -> list[Tensor]:
        """Unless `critic_first`, critics and actors take their gradients in one backward pass."""
        batches = [batch.of(group.place) for group in self.groups]
        with self.autocast():
            # Each critic regresses on the target, at the actions that were played.
            targets = self.td_targets(batch, batches)
            observations = self.critic_input(batch.observations)
            twins = [
                [critic(observations, batch.actions) for critic in critics]
                for critics in zip(*self.critics.values(), strict=True)
            ]
            played = [self.mixing.now([q.played for q in twin], batch, batches) for twin in twins]
            losses = [[*map(self.critic_loss, batches, values, targets)] for values in played]
        reported = [losses[0], [values.detach().mean(1) for values in played[0]]]
        moving, climbed = self.critic_optimizers, twins[0]

        if self.actors_are_due:
            if self.settings.critic_first:
                self._descend(losses, moving)
                losses, moving = [], []
                with self.autocast(), torch.no_grad():
                    observations = self.critic_input(batch.observations)
                    climbed = [q(observations, batch.actions) for q, *_ in self.critics.values()]
            with self.autocast():
                losses.append(self._actor_losses(batch, batches, observations, climbed))
            reported.append(losses[-1])
            moving = moving + self.actor_optimizers
        for group, *rows in zip(self.groups, *reported, strict=True):
            group.report(rows)
        self._descend(losses, moving)
        return [values.detach() - y for values, y in zip(played[0], targets, strict=True)]

    def _actor_losses(
        self, batch: Batch, batches: Sequence[Batch], observations: Tensor, critics: list[Values]
    ) -> list[Tensor]:
        """Each actor climbs its first critic, by its own action alone."""
        chosen, joint = self.current_actions(batch, batches, observations)
        actions, logits = zip(*chosen, strict=True)
        values = [q.with_own_actions(own, joint) for q, own in zip(critics, actions, strict=True)]
        values = self.mixing.for_actors(values, batch, batches)
        return [*map(self.actor_loss, batches, values, actions, logits)]

    def _descend(self, losses: list[list[Tensor]], optimizers: list[Optimizer]) -> None:
        descend([self.total(loss) for by_group in losses for loss in by_group], optimizers)

    def current_actions(
        self, batch: Batch, batches: Sequence[Batch], observations: Tensor
    ) -> tuple[list[tuple[Tensor, Tensor]], Tensor | None]:
        """Each group's (G, B, a) actions and logits, and the joint action if teammates' count."""
        chosen, joint, local = [], None, self.settings.is_local()
        steerable = len(self.batch_layout.names) > 1 and any(a.head.has_box for a in self.actors)
        if self.settings.teammate_actions == "current" and steerable and not local:
            joint = batch.actions.clone()
        for group, own in zip(self.groups, batches, strict=True):
            logits = group.actor.logits(
                self.borrowed.add_codes(group, own.observations, observations)
            )
            policy = group.actor.distribution(logits, own.observations)
            actions = policy.sample(self.generator, self.relaxation)
            chosen.append((actions, logits))
            if joint is not None:
                played = group.place.actions.take(batch.actions)
                # Discrete ones stay as played: redrawing them kept a speaker from learning.
                redone = (own.weights[..., None] > 0) & group.actor.head.continuous
                group.place.actions.put(joint, torch.where(redone, actions.detach(), played))
        return chosen, joint

    def critic_loss(self, batch: Batch, values: Tensor, targets: Tensor) -> Tensor:
        """The mean of (Q - y)^2. (G, B) each -> (G,)."""
        return (batch.weights * (values - targets).square()).mean(1)

    def actor_loss(self, batch: Batch, values: Tensor, actions: Tensor, logits: Tensor) -> Tensor:
        """The mean of penalty * logits^2 - Q(x, a_i = mu_i(o_i)). (G, B), 2 x (G, B, A) -> (G,)."""
        penalty = logits.square() @ self.penalties[batch.agents[0]]
        if variety := self.settings.discrete_variety:
            acted = batch.weights[..., None]
            shares = (acted * actions).sum(1) / acted.sum(1).clamp(min=1)
            penalty = penalty + variety * shares.square() @ self.choices[batch.agents[0]]
        return (batch.weights * (penalty - values)).mean(1)

    @torch.inference_mode()
    def next_values(self, batch: Batch, batches: Sequence[Batch]) -> list[Tensor]:
        """Q'(x', a') for each group: the lowest of its target critics, at the target actions."""
        observations = self.critic_input(batch.next_observations, self.targets)
        joint = torch.zeros_like(batch.actions)
        for group, own in zip(self.groups, batches, strict=True):
            after = self.borrowed.add_codes(group, own.next_observations, observations)
            group.place.actions.put(joint, self.target_actions(group, after))
        for other in self.others:
            other.columns.put(joint, other.predict(batch.next_observations))
        acts_next = batch.acts_next.index_select(1, self.action_owners)

        lowest = []
        for group in self.groups:
            expected, values = joint, []
            if self.inferred:
                expected = self.inferred.predict(
                    group, observations, batch.next_observations, joint
                )
            for target in (self.targets[critic] for critic in self.critics[group]):
                if target.normalizes_actions:  # by the played ones, or it would not see their mean
                    target(self.critic_input(batch.observations, self.targets), batch.actions)
                with target.frozen() if target.normalizes_actions else nullcontext():
                    q = target(observations, expected * acts_next)
                # One who is cut off alone is valued as if it played on, but not by its teammates.
                own_actions = group.place.actions.take(joint) if batch.uneven else None
                values.append(q.played if own_actions is None else q.with_own_actions(own_actions))
            lowest.append(reduce(torch.minimum, values))
        return lowest

    def played_values(self, batch: Batch, batches: Sequence[Batch]) -> list[Tensor]:
        observations, values = self.critic_input(batch.observations), []
        for critic, *_ in self.critics.values():
            with critic.frozen():
                values.append(critic(observations, batch.actions).played)
        return values

    def target_actions(self, group: Group, own: Observations) -> Tensor:
        """a' = mu'(o'), with TD3's clipped noise if there is any."""
        settings, head = self.settings, group.actor.head
        actor = self.targets[group.actor] if settings.target_actor else group.actor
        actions = actor.distribution(actor.logits(own), own).sample(self.generator)
        if not settings.target_noise:
            return actions
        noise = torch.randn(actions.shape, generator=self.generator, device=self.device)
        limit = settings.target_noise_clip
        return head.perturb(actions, (noise * settings.target_noise).clamp_(-limit, limit)).clamp_(
            -1, 1
        )

    def __init__(self, settings: Any, names: Sequence[str], context: Context) -> None:
        super().__init__(settings, names, context)
        self.borrowed = BorrowedEncoders(self)
        self.action_owners = torch.from_numpy(self.batch_layout.owners("actions")).to(self.device)
        self.relaxation = Relaxation(settings.gumbel_temperature, settings.straight_through)
        self.penalties = {
            actor.names[0]: torch.where(
                actor.head.continuous, settings.logit_penalty, settings.discrete_penalty
            )
            / actor.head.width
            for actor in self.actors
        }
        self.choices = {actor.names[0]: actor.head.choices[:, None] for actor in self.actors}
        self.inferred = (
            InferredPolicies(self, self.critic_input) if settings.infer_policies else None
        )

    @property
    def others(self) -> list[Behaviour]:
        """Those outside this algorithm whose next actions its critics need."""
        if self.inferred or self.settings.is_local():
            return []
        return [
            other
            for other in self.context.behaviours
            if other.predictable
            and other.names[0] not in self.names
            and other.names[0] in self.critic_input.seen
        ]

    def behaviours(self) -> list[Behaviour]:
        explorers = [
            self.explorer(actor, self.settings.noise, sample=True) for actor in self.actors
        ]
        for explorer, group in zip(explorers, self.groups, strict=True):
            explorer.expect = partial(self.target_actions, group)
        return [*explorers]

    def step(self) -> None:
        super().step()
        self.borrowed.copy_to_actors()
        if self.inferred:
            self.inferred.fit()

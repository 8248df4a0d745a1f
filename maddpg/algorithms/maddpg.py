"""MADDPG (Lowe et al., 2017). DDPG and MATD3 are settings of it.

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
from maddpg.algorithms.base import (
    BYTES_A_PARAMETER,
    Context,
    Cost,
    Layers,
    parameters_in,
    refuse_if,
)
from maddpg.algorithms.inferred import InferredPolicies
from maddpg.algorithms.off_policy import Group, OffPolicy
from maddpg.algorithms.optimizer import descend
from maddpg.core.checks import Natural, NonNegative, Positive
from maddpg.core.schedules import Noise
from maddpg.core.spaces.layout import Layout
from maddpg.core.user_code import Code, resolve
from maddpg.data.batch import Batch
from maddpg.networks.critic_input import CriticInput
from maddpg.networks.critics import Critic, CriticArchitecture, MlpCritic, UserCritic
from maddpg.networks.head import Relaxation
from maddpg.networks.invariant_critic import InvariantCritic
from maddpg.networks.mlp import Norm
from maddpg.networks.observations import Observations

WARM_START_UPDATES = 2000  # over which trained actors' rate rises, while new critics catch up


class Maddpg(OffPolicy):
    reported = ("critic_loss", "q", "actor_loss")

    class Settings(OffPolicy.Settings):
        critic: Literal["mlp", "invariant"] = "mlp"
        critic_hidden: Layers | None = None  # null: the same as `hidden`
        critic_norm: Norm = "layer"
        action_layer: Natural = 0  # the critic layer at which actions join
        critic_network: Code | None = None  # a module of your own in place of those layers
        critic_scope: Literal["own", "team", "everyone"] = "everyone"
        critic_state: bool = False  # the critic also sees state()
        twin_critics: bool = False

        target_actor: bool = True
        target_noise: NonNegative = 0.0
        target_noise_clip: NonNegative = 0.5

        actor_lr: Positive = 5e-4
        teammate_actions: Literal["played", "current"] = "current"  # of Boxes, in an actor's loss
        logit_penalty: NonNegative = 0.01  # on the actor's squared outputs before tanh
        discrete_penalty: NonNegative = 0.02  # the same before softmax; it keeps options open
        gumbel_temperature: Positive = 0.3
        straight_through: bool = True  # false shows the critic the soft sample itself
        noise: Noise = Field(default_factory=Noise)

        infer_policies: bool = False  # section 4.2 of the paper
        infer_entropy: NonNegative = 1e-3

        def unused(self) -> set[str]:
            if self.critic_network:
                return super().unused() | {"critic", "critic_hidden", "critic_norm", "action_layer"}
            return super().unused() - {
                "activation",
                "dropout",
                "" if self.critic_hidden else "hidden",
            }

        def check(self, copies: int) -> None:
            super().check(copies)
            layers, local = len(self.critic_hidden or self.hidden), self.critic_scope == "own"
            invariant = self.critic == "invariant"
            refuse_if(
                (
                    self.action_layer >= layers,
                    f"agent.action_layer must be below {layers}, the number of hidden layers.",
                ),
                (
                    invariant and not self.share_parameters,
                    "agent.critic=invariant needs agent.share_parameters=true.",
                ),
                (
                    invariant and self.action_layer,
                    "agent.critic=invariant needs agent.action_layer=0.",
                ),
                (invariant and local, "agent.critic=invariant cannot have agent.critic_scope=own."),
                (
                    self.infer_policies and (invariant or local),
                    "agent.infer_policies needs agent.critic=mlp and a critic that sees others.",
                ),
            )

        def needs_state(self) -> bool:
            return self.critic_state

        def cost(self, layout: Layout, names: Sequence[str], batch: int = 1) -> Cost:
            memory, work = super().cost(layout, names)
            agents = 1 if self.batch_of == "agents" else len(names)
            seen = names if self.critic_scope == "team" else layout.names
            if (
                self.critic_scope == "own"
                or self.critic == "invariant"
                or self.batch_of == "agents"
            ):
                seen = names[:1]
            inputs = sum(layout[n].widths["features"] + layout[n].widths["actions"] for n in seen)
            size = (1 + self.twin_critics) * parameters_in(
                inputs, *(self.critic_hidden or self.hidden)
            )
            # Even a shared critic lays out its first layer, and that gradient, for each agent.
            each = 8 if self.share_parameters else BYTES_A_PARAMETER
            return Cost(memory + each * agents * size, work + self.batch_size * agents * size)

    def update(self, batch: Batch) -> list[Tensor]:
        """Critics and actors take their gradients at the same parameters, in one backward pass."""
        batches = [batch.of(group.place) for group in self.groups]
        with self.autocast():
            targets = self.td_targets(batches, self.next_values(batch, batches))
            observations = self.critic_input(batch.observations)
            losses, errors = [], []
            chosen, joint = self.current_actions(batch, batches)
            for group, own, y in zip(self.groups, batches, targets, strict=True):
                # Each critic regresses on the target, at the actions that were played.
                estimates = [critic(observations, batch.actions) for critic in self.critics[group]]
                critic_losses = [self.critic_loss(own, q.played, y) for q in estimates]
                losses += critic_losses
                errors.append(estimates[0].played.detach() - y)
                reported = [critic_losses[0], estimates[0].played.detach().mean(1)]

                # Each actor climbs its first critic, by its own action alone.
                if self.actors_are_due:
                    actions, logits = chosen[group]
                    values = estimates[0].with_own_actions(actions, joint)
                    actor_loss = self.actor_loss(own, values, actions, logits)
                    losses.append(actor_loss)
                    reported.append(actor_loss)
                group.report(reported)
        moving = self.critic_optimizers + self.actor_optimizers * self.actors_are_due
        descend([self.total(loss) for loss in losses], moving)
        return errors

    def current_actions(
        self, batch: Batch, batches: Sequence[Batch]
    ) -> tuple[dict[Group, tuple[Tensor, Tensor]], Tensor | None]:
        """Each group's (G, B, a) actions and logits, and the joint action if teammates' count."""
        chosen, joint = {}, None
        steerable = len(self.batch_layout.names) > 1 and any(a.head.has_box for a in self.actors)
        if self.settings.teammate_actions == "current" and steerable:
            joint = batch.actions.clone()
        for group, own in zip(self.groups, batches, strict=True) if self.actors_are_due else ():
            logits, masks = group.actor.logits(own.observations), own.observations.masks
            actions = group.actor.head.sample(logits, masks, self.generator, self.relaxation)
            chosen[group] = actions, logits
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
        return (batch.weights * (penalty - values)).mean(1)

    @torch.inference_mode()
    def next_values(self, batch: Batch, batches: Sequence[Batch]) -> list[Tensor]:
        """Q'(x', a') for each group: the lowest of its target critics, at the target actions."""
        encoders = [self.targets[encoder] for encoder in self.critic_input.encoders.values()]
        observations = self.critic_input(batch.next_observations, encoders)
        joint = torch.zeros_like(batch.actions)
        for group, own in zip(self.groups, batches, strict=True):
            group.place.actions.put(joint, self.target_actions(group, own.next_observations))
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
                    target(self.critic_input(batch.observations, encoders), batch.actions)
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
        actions = head.sample(actor.logits(own), own.masks, self.generator)
        if not settings.target_noise:
            return actions
        noise = torch.randn(actions.shape, generator=self.generator, device=self.device)
        limit = settings.target_noise_clip
        return head.perturb(actions, (noise * settings.target_noise).clamp_(-limit, limit))

    def __init__(self, settings: Any, names: Sequence[str], context: Context) -> None:
        super().__init__(settings, names, context)
        layout, everyone = self.batch_layout, settings.critic_scope == "everyone"
        seen = [name for name in layout.names if everyone or name in self.team]
        if not everyone:  # a team's critic reads its agents group by group
            seen = [name for group in layout.groups(seen) for name in group]
        state = self.replay.tables["state"].shape[1] if settings.critic_state else 0
        self.critic_input = CriticInput(
            layout,
            seen,
            state,
            settings.normalize_observations,
            settings.encoder,
            context.initializer,
            self.device,
        )
        add_critic = partial(
            self.add_network, lr=settings.critic_lr, weight_decay=settings.weight_decay
        )
        for name, encoder in self.critic_input.encoders.items():
            add_critic(f"image_encoder/{name}", encoder)
        self.critics = {
            group: [
                add_critic(f"{kind}/{group.names[0]}", self._new_critic(group))
                for kind in ("critic", "second_critic")[: 1 + settings.twin_critics]
            ]
            for group in self.groups
        }
        self.critic_optimizers = list(self.optimizers.values())
        for group in self.groups:
            self.add_network(f"actor/{group.names[0]}", group.actor, settings.actor_lr)
        self.actor_optimizers = list(self.optimizers.values())[len(self.critic_optimizers) :]

        self.action_owners = torch.from_numpy(layout.owners("actions")).to(self.device)
        self.relaxation = Relaxation(settings.gumbel_temperature, settings.straight_through)
        self.penalties = {
            actor.names[0]: torch.where(
                actor.head.continuous, settings.logit_penalty, settings.discrete_penalty
            )
            / actor.head.width
            for actor in self.actors
        }
        self.inferred = (
            InferredPolicies(self, self.critic_input) if settings.infer_policies else None
        )

    @property
    def others(self) -> list[Behaviour]:
        """Those outside this algorithm whose next actions its critics need."""
        if self.inferred or self.settings.critic_scope == "own":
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

    def set_rates(self, scale: float) -> None:
        super().set_rates(scale)
        if self.context.warm_start and self.updates[0] < WARM_START_UPDATES:
            for optimizer in self.actor_optimizers:
                optimizer.lr *= float(self.updates[0] / WARM_START_UPDATES) ** 2

    def step(self) -> None:
        super().step()
        if self.inferred:
            self.inferred.fit()

    def standardize(self) -> None:
        super().standardize()
        self.critic_input.measure(
            self.context.moments.mean_and_scale, self.context.layout, self.settings.share_parameters
        )

    def state(self) -> dict:
        return super().state() | {"critic_input": dict(self.critic_input.named_buffers())}

    def _new_critic(self, group: Group) -> Critic:
        settings = self.settings
        architecture = CriticArchitecture(
            hidden=settings.critic_hidden or settings.hidden,
            activation=settings.activation,
            norm=settings.critic_norm,
            dropout=settings.dropout,
            action_layer=settings.action_layer,
            shared=settings.share_parameters,
            agent_id=bool(group.actor.architecture.identities),
            local=settings.critic_scope == "own",
        )
        parts = self.critic_input, group.names, architecture, self.context.initializer
        if settings.critic_network is not None:
            return UserCritic(*parts, resolve(settings.critic_network, "agent.critic_network"))
        return InvariantCritic(*parts) if settings.critic == "invariant" else MlpCritic(*parts)

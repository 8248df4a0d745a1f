"""MADDPG (Lowe et al., 2017). DDPG, MATD3 and FACMAC are settings of it.

Values are (N agents, B samples). Actions and logits are a (G, B, A) tensor for each group.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from maddpg.acting.behaviour import Behaviour
from maddpg.core.checks import Count, Fraction, Natural, NonNegative, Positive
from maddpg.core.schedules import Noise
from maddpg.data.batch import Batch
from maddpg.learning.actors import Policies
from maddpg.learning.categorical import TRUSTING, CategoricalCritics
from maddpg.learning.context import join
from maddpg.learning.critics import Critics
from maddpg.learning.effects import (
    ATOMS,
    BOXES,
    CHOICES,
    CRITIC_LAYERS,
    HIDDEN,
    OU,
    TEAMMATES,
    needs,
    overrides,
)
from maddpg.learning.inferred import InferredPolicies, fit_to_recent_steps
from maddpg.learning.limits import QLimits
from maddpg.learning.mixing import Mixer
from maddpg.learning.off_policy import OffPolicy
from maddpg.learning.settings import CriticKind, CriticSettings, Layers
from maddpg.learning.step import Due, Metrics, Nets
from maddpg.learning.temperature import LOG_TEMPERATURE_RANGE, Temperatures
from maddpg.networks.actor import Draws
from maddpg.networks.distribution import Distribution
from maddpg.networks.head import Relaxation
from maddpg.networks.mlp import Norm
from maddpg.networks.random_generator import RandomGenerator, Source, random_like

Twin = Literal["lower", "mean", "auto"]
ENTROPY = needs("choice_entropy")
CRITIC_NOISE = 1e-3  # in its units: a preference that is slighter than this is not followed


class Maddpg(OffPolicy):
    reported: tuple[str, ...] = ("critic_loss", "q", "actor_loss")
    roles = ("critic", "actor", "inferred")
    draws: Draws = "choices"
    add_ons = (*OffPolicy.add_ons, QLimits)

    class Settings(CriticSettings, OffPolicy.Settings):
        hidden: Annotated[Layers, HIDDEN] = [64, 64]
        critic: Annotated[CriticKind, CRITIC_LAYERS] = "heads"
        critic_hidden: Annotated[Layers | None, CRITIC_LAYERS] = [128, 128]
        critic_norm: Annotated[Norm, CRITIC_LAYERS] = "layers"
        # The weight of a Box's squared outputs before tanh. auto: from 0.01 down to 0.0005.
        logit_penalty: Annotated[NonNegative | Literal["auto"], BOXES] = "auto"  # type: ignore[assignment]
        tau: Annotated[float, Field(gt=0, le=1)] = 0.1
        policy_delay: Count = 2
        patient_actors: bool = False  # the actors' rate rises at first, and falls sooner
        action_layer: Annotated[Natural, CRITIC_LAYERS] = 0  # the critic layer where actions join
        twin_critics: bool = True  # targets take the lower of two critics
        # The returns over which a critic learns a distribution. null: it regresses on their mean.
        atoms: Annotated[Annotated[int, Field(ge=2, le=1024)] | None, ATOMS] = 64
        # The twin that Boxes climb. auto: their mean, until episodes vary in length.
        climbs: Annotated[Twin, BOXES, needs("twin_critics"), ATOMS, needs("atoms")] = "auto"
        critic_first: bool = False  # actors climb their critics as those are after their step
        target_actor: bool = False  # next actions come from slow copies of the actors
        target_noise: Annotated[NonNegative, BOXES] = 0.0  # the std of noise on those actions
        target_noise_clip: Annotated[NonNegative, needs("target_noise")] = 0.5  # its largest size
        # Teammates' Boxes in an actor's loss: from the replay, or from their actors.
        teammate_actions: Annotated[Literal["played", "current"], BOXES, TEAMMATES] = "current"
        discrete_penalty: Annotated[NonNegative, CHOICES] = 0.0  # the weight of squared logits
        # The target entropy of discrete actions, as a share of uniform play's. null: none.
        choice_entropy: Annotated[Fraction | None, CHOICES] = 0.6
        # Entropy over so many times that target earns next to nothing. null: all of it counts.
        entropy_cap: Annotated[Annotated[float, Field(gt=1)] | None, CHOICES, ENTROPY] = 1.15
        # Entropy's first weight, in the critic's units.
        temperature: Annotated[Positive, CHOICES, ENTROPY] = 0.01
        temperature_lr: Annotated[Positive, CHOICES, ENTROPY] = 1e-3  # the learning rate of its log
        # The weight of an uneven use of the options.
        discrete_variety: Annotated[NonNegative, CHOICES] = 0.0
        # Of the Gumbel-softmax. null: 0.3, where no expectation or draws can take its place.
        gumbel_temperature: Annotated[Positive | None, CHOICES] = None
        straight_through: Annotated[bool, CHOICES] = True  # false: critics see the soft sample
        # The exploration of Boxes, as a share of half their range.
        noise: Annotated[Noise, BOXES, OU] = Field(default_factory=Noise)
        # Regularise toward an equilibrium. True by default if opposed teams learn.
        self_play: Annotated[bool, CHOICES] = False
        infer_policies: bool = False  # targets use fitted models of the other agents
        # Those models' entropy bonus.
        infer_entropy: Annotated[NonNegative, needs("infer_policies")] = 1e-3

    def build(self) -> None:
        settings, parts = self.settings, (self.settings, self.context, self.agent_groups)
        self.add("mixer", Mixer(*parts, self.actors), "critic")
        self.categorical = bool(settings.atoms and ATOMS.holds(settings, ()))
        critics = CategoricalCritics if self.categorical else Critics
        self.add("critic", critics(*parts, self.actors, twins=1 + settings.twin_critics), "critic")
        self.add("actor", self.team_actors, "actor")
        if settings.infer_policies:
            self.add("inferred", InferredPolicies(*parts, self.nets.critic.view), "inferred")
        if not self.context.warm_start:  # new critics would spoil a trained encoder
            self.team_actors.borrow(self.nets.critic.view)
        self.exact = settings.straight_through and settings.gumbel_temperature is None
        self.relaxation = Relaxation(settings.gumbel_temperature or 0.3, settings.straight_through)
        self.soft = self.rewards_entropy()
        if self.soft:
            part = Temperatures(settings, self.agent_groups, self.device)
            lr, bounds = settings.temperature_lr, LOG_TEMPERATURE_RANGE
            self.add("temperature", part, "actor", lr, bounds=bounds)
            self.reported = tuple(dict.fromkeys([*self.reported, "entropy", "temperature"]))
        # A bonus or a target of the user's own may tell agents apart whose rewards are the same.
        apart = self.has_reward_bonus or overrides(type(self), "td_target", "soft_value")
        self.source.alike[0] = self.categorical and self.nets.critic.can_serve_all and not apart

    def rewards_entropy(self) -> bool:
        discrete = any(actor.head.has_discrete for actor in self.actors)
        return discrete and bool(self.settings.choice_entropy)

    def prepare(self, batch: Any, *extras: Mapping[str, Tensor]) -> Any:
        if self.categorical and (climbs := self.settings.climbs) != "lower":
            trusting = climbs == "mean" or not self.context.progress.lengths_vary
            extras += ({TRUSTING: batch.actions.new_full((), trusting)},)
        return super().prepare(batch, *extras)

    def losses(self, nets: Nets, batch: Batch, noise: RandomGenerator, due: Due) -> Metrics:
        live, fixed, _ = nets
        q, metrics = live.critic.played(batch), Metrics()
        if "critic" in due and self.categorical:  # each twin learns the distribution around y
            y, after = self.next_returns(nets, batch, noise)
            errors = live.critic.cross_entropy(q, batch, after, y)
            errors = (self.agent_groups.take(batch.weights) * errors).mean(2)
            metrics |= {"values": q.twins[0], "targets": y}
            metrics |= zip(("critic_loss", "twin_loss"), errors.unbind(), strict=False)
        elif "critic" in due:  # or it regresses on y
            y = self.td_targets(batch, self.next_values(nets, batch, noise))
            twins = [live.mixer(twin, batch) for twin in q.twins]
            metrics |= {"values": twins[0], "targets": y}
            for name, values in zip(("critic_loss", "twin_loss"), twins, strict=False):
                metrics[name] = self.by_group(self.critic_loss, batch, values, y)
        if "actor" in due:  # each actor climbs its critic, by its own action alone
            policy = live.actor(batch.observations, q.seen)
            actions = policy.sample(noise, self.relaxation)
            unrelaxed = policy if self.exact else None
            values = fixed.critic.with_own(q, batch, actions, unrelaxed, noise)
            mixed = fixed.mixer(self.with_entropy(nets, values, policy, actions), batch)
            loss = self.by_group(self.actor_loss, batch, mixed, actions, policy.logits)
            metrics |= {"actor_loss": loss, "policy": policy}
            metrics |= self.entropy_metrics(nets, batch, policy, actions) if self.soft else {}
            metrics |= self.policy_metrics(nets, batch, policy, actions)
        return metrics

    @torch.no_grad()
    def next_returns(
        self, nets: Nets, batch: Batch, noise: RandomGenerator
    ) -> tuple[Tensor, Tensor]:
        """y, and the chances of the atoms of Z'(x', a')."""
        critic = nets.target.critic
        seen, policy, actions = self.next_actions(nets, batch, noise)
        values, after = critic.next_distribution(batch, seen, critic.joint_actions(batch, actions))
        return self.td_targets(batch, self.soft_value(nets, values, policy, actions)), after

    @torch.no_grad()
    def next_values(self, nets: Nets, batch: Batch, noise: RandomGenerator) -> Tensor:
        """Q'(x', a'), of scalar critics."""
        target, infers = nets.target, self.settings.infer_policies
        seen, policy, actions = self.next_actions(nets, batch, noise)
        joint = target.critic.joint_actions(batch, actions)
        inferred = target.inferred(batch, seen, joint, noise) if infers else ()
        values = target.critic.lowest_next(batch, seen, joint, inferred)
        return target.mixer.next(self.soft_value(nets, values, policy, actions), batch)

    def next_actions(
        self, nets: Nets, batch: Batch, noise: RandomGenerator
    ) -> tuple[Tensor, Policies, list[Tensor]]:
        """x' as the critics read it, the policies there, and a' = mu'(o')."""
        seen = nets.target.critic.view(after := batch.next_observations)
        policy = (nets.target if self.settings.target_actor else nets.live).actor(after, seen)
        return seen, policy, [self.target_actions(group, noise) for group in policy.groups]

    def target_actions(self, policy: Distribution, noise: Source) -> Tensor:
        """A group's, with TD3's clipped noise if there is any.

        Entropy that is kept only to explore is left out, or critics would value a sloppy policy.
        """
        limit, explores = self.settings.target_noise_clip, self.soft and self.draws == "choices"
        actions = (
            policy.head.greedy(policy.logits, policy.masks) if explores else policy.sample(noise)
        )
        if not (scale := self.settings.target_noise):
            return actions
        shift = (scale * random_like(torch.randn, actions, noise)).clamp(-limit, limit)
        return policy.head.perturb(actions, shift).clamp(-1, 1)

    def critic_loss(self, batch: Batch, values: Tensor, targets: Tensor) -> Tensor:
        """The mean of (Q - y)^2. (G, B) each -> (G,)."""
        return (batch.weights * (values - targets).square()).mean(1)

    def actor_loss(self, batch: Batch, values: Tensor, actions: Tensor, logits: Tensor) -> Tensor:
        """The mean of penalty * logits^2 - Q(x, a_i = mu_i(o_i)). (G, B), 2 x (G, B, A) -> (G,)."""
        settings, head = self.settings, self.heads[batch.agents[0]]
        penalty = head.penalty(logits, self.logit_penalty(batch), settings.discrete_penalty)
        if variety := settings.discrete_variety:
            acted = batch.weights[..., None]
            shares = (acted * actions).sum(1) / acted.sum(1).clamp(min=1)
            penalty = penalty + variety * shares.square() @ head.choices[:, None]
        return (batch.weights * (penalty - values)).mean(1)

    def logit_penalty(self, batch: Batch) -> Tensor | float:
        if (weight := self.settings.logit_penalty) == "auto":
            return 5e-4 if self.context.imitates else 5e-4 + 1e-2 * (1 - batch.spent) ** 6
        return weight

    def soft_value(
        self, nets: Nets, values: Tensor, policy: Policies, actions: list[Tensor]
    ) -> Tensor:
        """A next action's value in a target: here, its Q.

        A bonus for the entropy to come would make agents put off the end of an episode.
        """
        return values

    def with_entropy(
        self, nets: Nets, values: Tensor, policy: Policies, actions: list[Tensor]
    ) -> Tensor:
        """Q + alpha * H(pi(o)), which actors climb. With no entropy target, Q."""
        if not self.soft:
            return values
        entropy, alpha = policy.entropy(actions), nets.fixed.temperature().exp()
        capped = self.capped(entropy, policy)
        if self.settings.entropy_cap is not None:
            values = values + CRITIC_NOISE * (entropy - capped)
        return values + alpha * capped

    def capped(self, entropy: Tensor, policy: Policies) -> Tensor:
        """With no cap, play would be uniform wherever values differ by little, as they do before a
        reward that has seldom been found. With one, actors follow those small differences too."""
        if self.settings.entropy_cap is None:
            return entropy
        cap = self.settings.entropy_cap * join([*map(self.target_entropy, policy.groups)])
        return torch.where(entropy < cap, entropy, cap)

    def entropy_metrics(self, nets: Nets, batch: Batch, policy: Policies, actions: Any) -> Metrics:
        log_alpha, entropy = nets.live.temperature(), policy.entropy(actions).detach()
        capped = self.capped(entropy, policy)
        loss = self.by_group(self.temperature_loss, batch, log_alpha, capped, policy.groups)
        acted = self.agent_groups.take(batch.weights)
        mean = (entropy * acted).sum(1) / acted.sum(1).clamp(min=1)
        return {"temperature_loss": loss, "entropy": mean, "temperature": log_alpha[:, 0].exp()}

    def temperature_loss(
        self, batch: Batch, log_alpha: Tensor, entropy: Tensor, policy: Distribution
    ) -> Tensor:
        """The mean of log(alpha) * (H - the target). (G, 1), (G, B) -> (G,)."""
        return (batch.weights * log_alpha * (entropy - self.target_entropy(policy))).mean(1)

    def target_entropy(self, policy: Distribution) -> Tensor:
        uniform = policy._replace(logits=torch.zeros_like(policy.logits, dtype=torch.float32))
        return self.settings.choice_entropy * uniform.discrete_entropy()

    def policy_metrics(self, nets: Nets, batch: Batch, policy: Policies, actions: Any) -> Metrics:
        """A subclass's further losses and metrics, from the actors' own actions."""
        return {}

    def measure_returns(self, rows: np.ndarray) -> None:
        super().measure_returns(rows)
        if self.categorical:  # a sample may miss the largest and the smallest reward
            links = self.replay.links
            rewards = links.rewards[: len(self.replay)]
            extremes = np.array([rewards.argmin(), rewards.argmax()]) // rewards.shape[1]
            rows = np.append(rows, extremes[links.forward[extremes] != links.none])
            self.scale.cover(links.look_ahead(rows, self.rule, self.context.rng))

    def after_update(self) -> None:
        if self.settings.infer_policies:
            fit_to_recent_steps(self)

    def behaviours(self) -> list[Behaviour]:
        actors = (self.target if self.settings.target_actor else self.nets).actor.each
        return self.explorers(self.settings.noise, actors, self.target_actions)

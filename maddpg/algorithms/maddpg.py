"""MADDPG (Lowe et al., 2017). DDPG, MATD3 and FACMAC are settings of it.

Values are (N agents, B samples). Actions and logits are a (G, B, A) tensor for each group.
"""

from collections.abc import Collection
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from maddpg.acting.behaviour import Behaviour
from maddpg.core.checks import Natural, NonNegative, Positive
from maddpg.core.schedules import Noise
from maddpg.data.batch import Batch
from maddpg.learning import inferred
from maddpg.learning.actors import Policies, penalties
from maddpg.learning.critics import Critics, Values
from maddpg.learning.mixing import Mixer
from maddpg.learning.off_policy import OffPolicy
from maddpg.learning.settings import (
    BOXES,
    CHOICES,
    CRITIC_LAYERS,
    CriticSettings,
    Needs,
    needs,
    refuse_if,
)
from maddpg.learning.step import Figures, Plan
from maddpg.networks.actor import Draws
from maddpg.networks.dice import Dice, Source, roll
from maddpg.networks.distribution import Distribution
from maddpg.networks.head import Relaxation
from maddpg.networks.observations import Observations

CENTRAL = Needs(lambda s, team: not s.is_local() and len(team) != 1, "no critic sees a teammate")
OU = Needs(
    lambda s, _: s.noise.kind == "ou", "it needs agent.noise.kind=ou", ("theta", "sigma", "reset")
)


class Maddpg(OffPolicy):
    family = "maddpg"
    reported: tuple[str, ...] = ("critic_loss", "q", "actor_loss")
    draws: Draws = "choices"

    class Settings(CriticSettings, OffPolicy.Settings):
        action_layer: Annotated[Natural, CRITIC_LAYERS] = 0  # the critic layer where actions join
        twin_critics: bool = False
        critic_first: bool = False  # actors climb their critics as those are after their step
        target_actor: bool = True
        target_noise: Annotated[NonNegative, BOXES] = 0.0
        target_noise_clip: Annotated[NonNegative, needs("target_noise")] = 0.5
        teammate_actions: Annotated[Literal["played", "current"], BOXES, CENTRAL] = "current"
        discrete_penalty: Annotated[NonNegative, CHOICES] = 0.02  # on squared logits
        discrete_variety: Annotated[NonNegative, CHOICES] = 0.0  # on an uneven use of the options
        gumbel_temperature: Annotated[Positive, CHOICES] = 0.3
        straight_through: Annotated[bool, CHOICES] = True  # false: critics see the soft sample
        noise: Annotated[Noise, BOXES, OU] = Field(default_factory=Noise)
        infer_policies: bool = False  # section 4.2 of the paper
        infer_entropy: Annotated[NonNegative, needs("infer_policies")] = 1e-3

    def build(self) -> None:
        settings, parts = self.settings, (self.settings, self.context, self.roster)
        plans = [actor.architecture for actor in self.actors]
        self.add("mixer", Mixer(*parts, plans[0]), "critic")
        self.add("critic", Critics(*parts, plans, True, 1 + settings.twin_critics), "critic")
        self.add("actor", self.team_actors, "actor")
        view = self.nets.critic.view
        if settings.infer_policies:
            refuse_if(
                settings.critic == "invariant" or settings.is_local(),
                "agent.infer_policies needs agent.critic=mlp and a critic that sees others.",
            )
            models = inferred.InferredPolicies(
                settings, self.roster, view, self.context.initializer
            )
            self.add("inferred", models, "inferred")
        if not self.context.warm_start:  # new critics would spoil a trained encoder
            self.team_actors.borrow(view)
        self.penalties = penalties(self.actors, settings.logit_penalty, settings.discrete_penalty)
        self.choices = {actor.names[0]: actor.head.choices[:, None] for actor in self.actors}

    def losses(
        self, nets: Any, fixed: Any, target: Any, batch: Batch, noise: Dice, due: Collection[str]
    ) -> Figures:
        q, figures = nets.critic(batch.observations, batch.actions), Figures()
        if "critic" in due:  # each critic regresses on y, at the actions that were played
            with torch.no_grad():
                y = self.td_targets(batch, self.next_values(nets, target, batch, noise))
            twins = [nets.mixer(twin, batch) for twin in q.twins]
            figures |= {"values": twins[0], "targets": y}
            for name, values in zip(("critic_loss", "twin_loss"), twins, strict=False):
                figures[name] = self.by_group(self.critic_loss, batch, values, y)
        if "actor" in due:
            policy = nets.actor(batch.observations, q.seen)
            relaxed = Relaxation(self.settings.gumbel_temperature, self.settings.straight_through)
            figures |= self.actor_losses(
                nets, fixed, batch, q, policy, policy.sample(noise, relaxed)
            )
        return figures

    def next_values(self, nets: Any, target: Any, batch: Batch, noise: Dice) -> Tensor:
        """Q'(x', a'), at a' = mu'(o')."""
        seen = target.critic.view(batch.next_observations)
        policy = (target if self.settings.target_actor else nets).actor(
            batch.next_observations, seen
        )
        actions = [self.target_actions(group, noise) for group in policy.groups]
        joint = target.critic.joint_actions(batch, actions)
        expected = (
            target.inferred(batch, seen, joint, noise) if self.settings.infer_policies else ()
        )
        values = target.critic.lowest_next(batch, seen, joint, expected)
        return target.mixer.next(self.worth(nets, values, policy, actions), batch)

    def actor_losses(
        self,
        nets: Any,
        fixed: Any,
        batch: Batch,
        q: Values,
        policy: Policies,
        actions: list[Tensor],
    ) -> Figures:
        """Each actor climbs its first critic, by its own action alone."""
        values = fixed.critic.with_own(
            q, batch, actions, self.settings.teammate_actions == "current"
        )
        values = fixed.mixer(self.worth(fixed, values, policy, actions), batch)
        return {"actor_loss": self.by_group(self.actor_loss, batch, values, actions, policy.logits)}

    def worth(self, nets: Any, values: Tensor, policy: Policies, actions: list[Tensor]) -> Tensor:
        """What an action is worth, in targets and to actors alike: here, its value."""
        return values

    def critic_loss(self, batch: Batch, values: Tensor, targets: Tensor) -> Tensor:
        """The mean of (Q - y)^2. (G, B) each -> (G,)."""
        return (batch.weights * (values - targets).square()).mean(1)

    def actor_loss(self, batch: Batch, values: Tensor, actions: Tensor, logits: Tensor) -> Tensor:
        """The mean of penalty * logits^2 - Q(x, a_i = mu_i(o_i)). (G, B), 2 x (G, B, A) -> (G,)."""
        penalty = (logits.square() * self.penalties[batch.agents[0]]).sum(2)
        if variety := self.settings.discrete_variety:
            acted = batch.weights[..., None]
            shares = (acted * actions).sum(1) / acted.sum(1).clamp(min=1)
            penalty = penalty + variety * shares.square() @ self.choices[batch.agents[0]]
        return (batch.weights * (penalty - values)).mean(1)

    def target_actions(self, policy: Distribution, noise: Source) -> Tensor:
        """A group's, with TD3's clipped noise if there is any."""
        actions, limit = policy.sample(noise), self.settings.target_noise_clip
        if not (scale := self.settings.target_noise):
            return actions
        shift = (scale * roll(torch.randn, actions, noise)).clamp(-limit, limit)
        return policy.head.perturb(actions, shift).clamp(-1, 1)

    def after_update(self) -> None:
        if self.settings.infer_policies:  # on recent steps only: older ones show older policies
            size, rng = self.settings.batch_size, self.context.rng
            rows = self.recent_rows(size, size + 4 * len(self.replay.latest), rng)
            batch = self.sample(rows, self.rule._replace(n_step=1), rng)._replace(uneven=True)
            self.update(Plan(inferred.fit, (("inferred",),)), batch)

    def others(self) -> list[Behaviour]:
        needed = {*self.nets.critic.view.seen} - {*self.names}
        if self.settings.infer_policies or self.settings.is_local():
            return []
        return [
            each for each in self.context.behaviours if each.predictable and each.names[0] in needed
        ]

    def behaviours(self) -> list[Behaviour]:
        def expect(group: int, own: Observations) -> Tensor:
            actor = (self.target if self.settings.target_actor else self.nets).actor.each[group]
            policy = actor.distribution(actor.logits(own), own)
            return self.target_actions(policy, self.context.generator)

        return self.explorers(self.settings.noise, expect)

"""MAPPO (Yu et al., 2022): PPO with a centralised value. IPPO is `critic_scope=own`.

Tensors are (G agents, B samples, ...). Each rollout is learned from once, and then forgotten.
"""

from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from maddpg.acting.behaviour import Behaviour
from maddpg.acting.exploration import OnPolicy
from maddpg.acting.policy import Policy
from maddpg.core.checks import Count, Fraction, NonNegative, Positive
from maddpg.core.errors import refuse_if
from maddpg.core.schedules import Falling
from maddpg.data.rollout import Steps
from maddpg.learning.actors import Policies
from maddpg.learning.algorithm import Algorithm
from maddpg.learning.critics import Critics
from maddpg.learning.diagnostics import DIAGNOSTICS
from maddpg.learning.effects import ACTOR_LAYERS, BOXES, CHOICES, HIDDEN
from maddpg.learning.limits import ValueLimits
from maddpg.learning.rollout_source import RolloutSource
from maddpg.learning.settings import CriticSettings, Decay, Layers
from maddpg.learning.step import Due, Metrics, Nets, Plan
from maddpg.networks.mlp import Norm
from maddpg.networks.random_generator import RandomGenerator

SHORTEST_ROLLOUT = 16  # steps in each environment, however many there are
MOST_LOG_RATIO = 20
SLOWER, FASTER, SLOWEST = 0.8, 1.05, 0.02  # the actors' rate, after a rollout past `max_kl` or not
INITIAL_STD = 0.6


class Mappo(Algorithm):
    family = "mappo"
    reported = ("critic_loss", "actor_loss", "entropy", "kl")
    draws, warm_start_updates = "everything", 200
    actor_loss_scale = 20  # advantages are standardised
    add_ons = (*Algorithm.add_ons, ValueLimits)

    Source = RolloutSource

    class Settings(CriticSettings, Algorithm.Settings):
        hidden: Annotated[Layers, HIDDEN] = [64, 64]
        actor_norm: Annotated[Norm, ACTOR_LAYERS] = "layers"
        share_parameters: bool = True
        actor_lr: Positive = 2e-3
        critic_lr: Positive = 2e-3
        lr_scale: Falling = Field(default_factory=Falling)
        adam_decay: Decay = 0.99
        logit_penalty: Annotated[NonNegative, BOXES] = 1e-3

        # The steps between rounds of updates, in all environments together.
        rollout_steps: Annotated[int, Field(ge=2, le=2**24)] = 4096
        epochs: Annotated[int, Field(ge=1, le=1000)] = 3  # passes over a rollout
        minibatches: Count = 4  # the updates in a pass
        self_play: bool = False  # true by default if opposed teams learn: learning/self_play.py
        clip: Positive = 0.2  # how far a probability's ratio may usefully move from 1
        max_kl: Positive | None = 0.05  # the KL from the rollout's policy past which actors rest
        gae_lambda: Fraction = 0.95  # the λ of returns
        entropy_bonus: Annotated[NonNegative, CHOICES] = 0.02  # for discrete actions
        # The first std of Boxes, before tanh. null: 0.6, or that of the policy given as `init`.
        initial_std: Annotated[Annotated[float, Field(ge=0.01, le=2.5)] | None, BOXES] = None

        def check(self, num_envs: int) -> None:
            name = f"agent={self.name}"
            refuse_if(self.mixer != "none", f"{name} has no action values for agent.mixer to mix.")
            refuse_if(
                self.dropout or "batch" in (self.actor_norm, self.critic_norm),
                f"{name} cannot have agent.dropout or batch normalisation: an action's "
                "probability must be the same when it is played and when it is learned from.",
            )
            refuse_if(
                self.minibatches > self.rollout_steps // 2,
                "agent.minibatches must be at most half of agent.rollout_steps.",
            )

        def rollout_length(self, num_envs: int) -> int:
            return max(
                -(-self.rollout_steps // num_envs), min(SHORTEST_ROLLOUT, self.rollout_steps)
            )

        def replay_size(self, num_envs: int, frame_stack: int) -> int:
            """The rollout is kept there. A step takes two rows if it ends an episode."""
            before = frame_stack + self.burn_in * (self.memory != "none")
            return 2 * num_envs * (self.rollout_length(num_envs) + before)

        def batch_shape(self, agents: int) -> tuple[int, int]:
            return self.rollout_steps // self.minibatches, agents

    def build(self) -> None:
        settings, parts = self.settings, (self.settings, self.context, self.agent_groups)
        self.add("critic", Critics(*parts, self.actors, actions=False), "critic")
        self.add("actor", self.team_actors, "actor")
        self.actor_lr_factor = np.ones(1)
        self.team_actors.set_std(settings.initial_std or INITIAL_STD)

    def learn(self) -> None:
        if self.source.rollout.is_full:
            self.update_round()
            self.check_finite()

    def update_round(self) -> None:
        """All the epochs over one rollout."""
        settings, context, source = self.settings, self.context, self.source
        size, factor = source.rollout.rows.size, self.actor_lr_factor
        self.engine.decide(context.train.steps / size * settings.epochs * settings.minibatches)
        self.returns.measure_rewards()
        self.standardize_critics()
        minibatches = source.assess()
        self.set_rates(factor[0])
        strayed = self.improve(minibatches)
        factor[:] = np.clip(factor * (SLOWER if strayed else FASTER), SLOWEST, 1)
        for add_on in self.each_add_on:
            add_on.after_updates()
        self.team_actors.standardize(context)  # only now, or they would not be those that played
        source.rollout.clear()

    def improve(self, minibatches: int) -> bool:
        """Whether any actor has gone past `max_kl`."""
        return self.passes(minibatches, ("critic", "actor"))

    def passes(self, minibatches: int, roles: tuple[str, ...], *extras: Any) -> bool:
        """The epochs, for these roles and with these `extras` in each batch. As `improve` gives."""
        source, strayed = self.source, torch.zeros((), dtype=torch.bool, device=self.device)
        for _ in range(self.settings.epochs * minibatches):
            size = source.rollout.rows.size // minibatches
            batch = self.prepare(source.sample(size, self.context.rng), *extras)
            # A compiled update goes through the motions for actors that rest: one graph serves.
            due = roles if self.engine.compiles or not strayed else roles[:-1] or roles
            metrics = self.update(Plan(self.objective, (due,)), batch._replace(strayed=strayed))
            strayed = metrics["actor_rests"]
            self.updates += 1
        return bool(strayed)

    def losses(self, nets: Nets, batch: Steps, noise: RandomGenerator, due: Due) -> Metrics:
        metrics = Metrics()
        if "critic" in due:
            (values,) = nets.live.critic(batch.observations, batch.actions[:, :0]).twins
            returns = [own.returns for own in batch.groups]
            metrics["critic_loss"] = self.by_group(self.critic_loss, batch, values, returns)
        policy = nets.live.actor(batch.observations, actions=batch.actions)
        change, bonus = self._log_ratios(policy, batch), policy.discrete_entropy()
        terms = self.reweighted(batch, change), change.exp(), bonus, policy.logits
        metrics["actor_loss"] = self.by_group(self.actor_loss, *terms)
        with torch.no_grad():
            if self.settings.actor_network:  # its dropout's noise is no move of the policy
                fixed = nets.fixed.actor(batch.observations, actions=batch.actions)
                change = self._log_ratios(fixed, batch)
            acted = self.agent_groups.take(batch.weights)
            shares = acted / acted.sum(1, keepdim=True).clamp(min=1)
            kl = ((change.exp() - 1 - change) * shares).sum(1)
            entropy = (policy.entropy([own.actions for own in batch.groups]) * shares).sum(1)
            # Clipping alone lets a sharp policy run away.
            rests = (self.furthest(batch, kl) > (self.settings.max_kl or np.inf)) | batch.strayed
        return metrics | {"entropy": entropy, "kl": kl, "actor_rests": rests, "policy": policy}

    def reweighted(self, batch: Steps, log_ratios: Tensor) -> Steps:
        """The batch as the actors' loss gets it."""
        return batch

    def furthest(self, batch: Steps, kl: Tensor) -> Tensor:
        """From each agent's KL, the one that `max_kl` bounds."""
        return torch.stack([own.mean() for own in self.agent_groups.split(kl)]).max()

    def critic_loss(self, batch: Steps, values: Tensor, targets: Tensor) -> Tensor:
        """The mean of (V - G)^2, over agents that act or wait. (G, B) each -> (G,)."""
        return (batch.present * (values - targets).square()).mean(1)

    def actor_loss(self, batch: Steps, ratios: Tensor, entropy: Tensor, logits: Tensor) -> Tensor:
        """The mean of -min(rho * A, clip(rho) * A) - bonus * H + penalty * logits^2.

        2 x (G, B) and (G, B, A) -> (G,).
        """
        settings = self.settings
        clipped = ratios.clamp(1 - settings.clip, 1 + settings.clip)
        gain = torch.minimum(ratios * batch.advantages, clipped * batch.advantages)
        penalty = self.heads[batch.agents[0]].penalty(logits, self.settings.logit_penalty, 0.0)
        return (batch.weights * (penalty - gain - settings.entropy_bonus * entropy)).mean(1)

    def first_update(self) -> tuple[str, int]:
        rows, wanted = self.source.rollout.rows, self.settings.rollout_steps
        shortest = min(SHORTEST_ROLLOUT, wanted) * rows.shape[1]
        least = {"agent.rollout_steps": wanted, "env.num_envs": shortest}
        late = [key for key, steps in least.items() if steps > self.context.train.steps]
        return " and ".join(late) or "agent.rollout_steps", rows.size

    def behaviours(self) -> list[Behaviour]:
        shared = self.context.layout, self.context.generator, self.source.rollout.remember
        return [OnPolicy(actor, *shared) for actor in self.actors]

    def start_from(self, policy: Policy) -> None:
        super().start_from(policy)
        if self.settings.initial_std:
            self.team_actors.set_std(self.settings.initial_std)

    def diagnose(self) -> dict[str, float]:
        index = self.context.layout.index
        return {
            f"{kind}/{name}": float(row[index[name]])
            for kind, row in zip(DIAGNOSTICS, self.source.diagnostics, strict=True)
            for name in self.names
            if np.isfinite(row[index[name]])
        }

    def state(self) -> dict:
        return super().state() | {"pace": self.actor_lr_factor}

    def _log_ratios(self, policy: Policies, batch: Steps) -> Tensor:
        """(N, B): log pi(a) - log pi_old(a), and 0 for an agent that did not act."""
        take, played = self.agent_groups.take, [own.actions for own in batch.groups]
        change = policy.log_probability(played) - take(batch.log_probabilities)
        return (change * take(batch.weights).sign()).clamp(max=MOST_LOG_RATIO)

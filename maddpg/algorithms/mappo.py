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
from maddpg.data.advantages import lambda_returns
from maddpg.data.returns import ACTING, WAITING
from maddpg.data.rollout import Rollout, Steps
from maddpg.data.trajectory import Trajectory
from maddpg.learning import imitation
from maddpg.learning.actors import Policies
from maddpg.learning.algorithm import Algorithm
from maddpg.learning.context import join
from maddpg.learning.critics import Critics
from maddpg.learning.diagnostics import FIGURES, compare
from maddpg.learning.effects import BOXES, CHOICES
from maddpg.learning.self_play import regularise
from maddpg.learning.settings import CriticSettings
from maddpg.learning.step import Due, Metrics, Nets, Plan
from maddpg.learning.value_scale import ValueScale
from maddpg.networks.random_generator import RandomGenerator

SHORTEST_ROLLOUT = 16  # steps in each copy, however many copies there are
RESCALE_SAMPLES = 1024
MOST_LOG_RATIO = 20
SLOWER, FASTER, SLOWEST = 0.8, 1.05, 0.02  # the actors' pace, after a rollout past `max_kl` or not
INITIAL_STD = 0.6
PULL = 20  # times that of a critic's units: advantages are scaled up to a spread of 1
LIMIT_ROLLOUTS = 5  # in which actors follow a change of price


class Mappo(Algorithm):
    family = "mappo"
    reported = ("critic_loss", "actor_loss", "entropy", "kl")
    draws, warm_start_updates = "everything", 200
    cost_critics = "states"

    class Settings(CriticSettings, Algorithm.Settings):
        # The steps between rounds of updates, in all copies together.
        rollout_steps: Annotated[int, Field(ge=2, le=2**24)] = 2048
        epochs: Annotated[int, Field(ge=1, le=1000)] = 4  # passes over a rollout
        minibatches: Count = 4  # the updates in a pass
        self_play: bool = False  # true by default if opposed teams learn: learning/self_play.py
        clip: Positive = 0.2  # how far a probability's ratio may usefully move from 1
        max_kl: Positive | None = 0.05  # the KL from the rollout's policy past which actors rest
        gae_lambda: Fraction = 0.95  # the λ of returns
        entropy_bonus: Annotated[NonNegative, CHOICES] = 0.01  # for discrete actions
        # The first spread of Boxes, before tanh. null: 0.6, or that of the policy given as `init`.
        initial_std: Annotated[Annotated[float, Field(ge=0.01, le=2.5)] | None, BOXES] = None

        def check(self, copies: int) -> None:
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

        def rollout_length(self, copies: int) -> int:
            return max(-(-self.rollout_steps // copies), min(SHORTEST_ROLLOUT, self.rollout_steps))

        def replay_size(self, copies: int, frame_stack: int) -> int:
            """The rollout is kept there. A step takes two rows if it ends an episode."""
            before = frame_stack + self.burn_in * (self.memory != "none")
            return 2 * copies * (self.rollout_length(copies) + before)

        def batch_shape(self, agents: int) -> tuple[int, int]:
            return self.rollout_steps // self.minibatches, agents

    def build(self) -> None:
        settings, parts = self.settings, (self.settings, self.context, self.agent_groups)
        self.add("critic", Critics(*parts, self.actors, actions=False), "critic")
        self.add("actor", self.team_actors, "actor")
        length = settings.rollout_length(len(self.replay.latest))
        self.rollout = Rollout(self.replay, length, self.actors[0].architecture)
        self.figures = np.full((len(FIGURES), len(self.context.layout.names)), np.nan)
        self.pace = np.ones(1)
        self.team_actors.set_std(settings.initial_std or INITIAL_STD)

    def learn(self) -> None:
        if not self.rollout.is_full:
            return
        settings, context = self.settings, self.context
        rounds = context.train.steps / self.rollout.rows.size
        self.engine.decide(
            rounds * settings.epochs * settings.minibatches, 1, self.burn_in is not None
        )
        self.largest_reward[0] = self.rewards_reach()
        self.standardize_critics()
        sequences = self.rollout.cut(1 if self.burn_in is None else settings.sequence_length)
        numbers = self.assess(sequences)
        self.set_rates(self.pace[0])
        strayed = numbers.new_zeros((), dtype=torch.bool)
        pull = numbers.new_full((), PULL * imitation.pull(context.progress))
        for _ in range(settings.epochs):
            even = self.engine.compiles
            for part in self.rollout.deal(sequences, settings.minibatches, context.rng, even):
                batch = self.rollout.steps(part, self.burn_in, numbers, even)
                # A compiled update goes through the motions for actors that rest: one graph serves.
                due = ("critic", "actor") if even or not strayed else ("critic",)
                plan = Plan(self.objective, (due,))
                anchor = self.self_play and self.self_play.anchor(batch)
                batch = batch._replace(strayed=strayed, pull=pull, anchor=anchor)
                strayed = self.update(plan, batch)["actor_rests"]
                self.updates += 1
        self.pace[:] = np.clip(self.pace * (SLOWER if strayed else FASTER), SLOWEST, 1)
        if self.self_play:
            self.self_play.follow(int(self.updates[0]))
        self.team_actors.standardize(context)  # only now, or they would not be those that played
        self.rollout.clear()
        self.check_finite()

    def losses(self, nets: Nets, batch: Steps, noise: RandomGenerator, due: Due) -> Metrics:
        (values,) = nets.live.critic(batch.observations, batch.actions[:, :0]).twins
        policy = nets.live.actor(batch.observations)
        change, bonus = _log_ratios(policy, batch), policy.discrete_entropy()
        returns = [own.returns for own in batch.groups]
        figures = {
            "critic_loss": self.by_group(self.critic_loss, batch, values, returns),
            "actor_loss": self.by_group(self.actor_loss, batch, change.exp(), bonus, policy.logits),
        }
        with torch.no_grad():
            if self.settings.actor_network:  # its dropout's noise is no move of the policy
                change = _log_ratios(nets.fixed.actor(batch.observations), batch)
            acted = join([own.weights for own in batch.groups])
            shares = acted / acted.sum(1, keepdim=True).clamp(min=1)
            kl = ((change.exp() - 1 - change) * shares).sum(1)
            entropy = (policy.entropy([own.actions for own in batch.groups]) * shares).sum(1)
            # Clipping alone lets a sharp policy run away: on spread it unlearned everything.
            furthest = torch.stack([own.mean() for own in self.agent_groups.split(kl)]).max()
            rests = (furthest > (self.settings.max_kl or np.inf)) | batch.strayed
        figures |= regularise(policy, batch)
        return figures | {"entropy": entropy, "kl": kl, "actor_rests": rests}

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

    def limit_losses(self, nets: Nets, batch: Steps, noise: RandomGenerator, due: Due) -> Metrics:
        """Each limit's critic regresses on its costs. The advantages hold those already."""
        figures, present = Metrics(), join([own.present for own in batch.groups])
        for index, critic in enumerate(self.cost_parts(nets.live)):
            (values,) = critic(batch.observations, batch.actions[:, :0]).twins
            errors = values - join([own.costs[index] for own in batch.groups])
            figures[f"cost_{index}_loss"] = (present * errors.square()).mean(1)
        return figures

    def first_update(self) -> tuple[str, int]:
        return "rollout_steps", self.rollout.rows.size

    def limit_patience(self) -> float:
        return LIMIT_ROLLOUTS * self.rollout.rows.size

    def assess(self, sequences: np.ndarray) -> Tensor:
        """What the losses need for each step of the rollout, before any network changes."""
        rollout, scale, rule, links = self.rollout, self.scale, self.rule, self.replay.links
        self.measure_returns(self.context.rng.choice(rollout.rows.ravel(), RESCALE_SAMPLES))
        status, next_status = links.status[rollout.rows], links.status[rollout.following]
        (log_probabilities, bonus, *valued), outputs = self._replay_networks(sequences)

        def estimate(critic: int, rewards: np.ndarray, own: ValueScale) -> tuple[Any, Any]:
            # Until returns have varied, a critic's outputs are noise in no unit.
            now, after = (own.mean + own.spread * x for x in valued[2 * critic : 2 * critic + 2])
            trace = self.settings.gae_lambda
            return now, lambda_returns(rewards, after, next_status, rollout.goes_on, rule, trace)

        rewards = links.paid(rollout.rows, rule) + (1 - rule.gamma) * scale.unit() * bonus
        values, returns = estimate(0, rewards, scale)
        acted, advantages, cost_targets = status == ACTING, (returns - values) / scale.unit(), []
        if limits := self.limits:
            for index, (own, price) in enumerate(zip(limits.scales, limits.prices(), strict=True)):
                costs = links.paid(rollout.rows, rule._replace(cost=index))
                expected, spent = estimate(1 + index, costs, own)
                advantages -= price * (spent - expected) / scale.unit()
                cost_targets.append((spent - own.mean) / own.unit())
        for pool in (pool for pool in scale.pools if acted[..., pool].any()):
            real = advantages[..., pool][acted[..., pool]]
            advantages[..., pool] = (advantages[..., pool] - real.mean()) / (real.std() + 1e-6)
        for index, head, logits in outputs:
            pair = (x[..., index][acted[..., index]] for x in (values, returns))
            self.figures[:, index] = [*compare(next(pair), next(pair), logits, head).values()]
        targets = (returns - scale.mean) / scale.unit()
        numbers = [acted, acted | (status == WAITING), targets, advantages, log_probabilities]
        numbers += cost_targets
        return torch.from_numpy(np.array(numbers, np.float32)).flatten(1, 2).to(self.device)

    def behaviours(self) -> list[Behaviour]:
        shared = self.context.layout, self.context.generator, self.rollout.remember
        return [OnPolicy(actor, *shared) for actor in self.actors]

    def start_from(self, policy: Policy) -> None:
        super().start_from(policy)
        if self.settings.initial_std:
            self.team_actors.set_std(self.settings.initial_std)

    def observe(self, trajectory: Trajectory) -> None:
        self.rollout.extend()

    def diagnose(self) -> dict[str, float]:
        index = self.context.layout.index
        return {
            f"{kind}/{name}": float(row[index[name]])
            for kind, row in zip(FIGURES, self.figures, strict=True)
            for name in self.names
            if np.isfinite(row[index[name]])
        }

    def state(self) -> dict:
        own = {"rollout": self.rollout.state(), "figures": self.figures, "pace": self.pace}
        return super().state() | own

    def _replay_networks(self, sequences: np.ndarray) -> tuple[np.ndarray, list[tuple]]:
        """(T, E, N) each: log-probabilities of what was played, novelty, values now and next.

        Also, for each agent: its index, its action head, and its logits at some steps.
        """
        rollout, layout, nets = self.rollout, self.context.layout, self.nets
        critics = [nets.critic, *(self.cost_parts(nets) if self.limits else ())]
        kinds = 2 + 2 * len(critics)
        found = torch.zeros(kinds, rollout.rows.size + 1, len(layout.names), device=self.device)
        agents = layout.columns("agents", self.agent_groups.names).tolist()
        # In a random order, since novelty is measured against the rest of each part.
        for part in rollout.deal(sequences, self.settings.minibatches, self.context.rng):
            now, actions = rollout.read(part, self.burn_in)
            after = rollout.read_next(part, self.burn_in)
            numbers = found.new_zeros(kinds, part.size, found.shape[2])
            with torch.no_grad():
                policy = nets.actor(now)
                values = [v(x, actions[:, :0]).twins[0] for v in critics for x in (now, after)]
                played = policy.log_probability(
                    [place.actions.take(actions) for place in self.agent_groups.groups]
                )
            numbers[:, :, agents] = torch.stack([played, torch.zeros_like(played), *values]).mT
            if self.curiosity:
                numbers[1] = self.curiosity.bonus(after, rollout.acting(part, rollout.following))
            found[:, torch.from_numpy(part.ravel()).to(self.device)] = numbers
        acting = rollout.acting(part, rollout.rows) > 0
        each = zip(agents, policy.by_agent(), strict=True)
        outputs = [(i, head, logits[acting[:, i]]) for i, (head, logits) in each]
        return found[:, :-1].cpu().double().numpy().reshape(kinds, *rollout.rows.shape, -1), outputs


def _log_ratios(policy: Policies, batch: Steps) -> Tensor:
    """(N, B): log pi(a) - log pi_old(a), and 0 for an agent that did not act."""
    change = policy.log_probability([own.actions for own in batch.groups])
    change = change - join([own.log_probabilities for own in batch.groups])
    return (change * join([own.weights for own in batch.groups]).sign()).clamp(max=MOST_LOG_RATIO)

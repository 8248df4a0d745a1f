"""Keeping an episode's mean costs within bounds, by a Lagrange multiplier and a critic for each.

A multiplier follows its cost's excess, in proportion and by an integral (Stooke et al., 2020).
It moves in logarithms and by shares of the bound, so no unit matters.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maddpg.core.errors import MaddpgError
from maddpg.data.batch import Batch
from maddpg.data.returns import ReturnRule
from maddpg.data.rollout import Steps
from maddpg.data.trajectory import Trajectory
from maddpg.learning.actors import Policies
from maddpg.learning.add_on import AddOn
from maddpg.learning.critics import Critics, Values
from maddpg.learning.schedule import LATER_EVERY
from maddpg.learning.step import Metrics, Nets
from maddpg.learning.value_scale import ValueScale
from maddpg.networks.random_generator import RandomGenerator

PATIENT_UPDATES, PATIENT_ROLLOUTS = 500, 5  # in which actors follow a change of multiplier
PATIENT_SHARE = 1 / 15  # of a run, at most, for a multiplier to change e-fold
MARGIN = 0.02  # by which it aims below a bound, since the last policy lands on either side
CAUTION, MOST_ALLOWANCE = 1.25, 0.9  # times a gap, and of a bound
PROPORTIONAL = 1.0
FEWEST_EPISODES = 8  # in the running mean, if two rounds hold so many
ROUNDS = 4  # of episodes in every environment, at the least, for a multiplier to change e-fold
REACH = 5.0  # of a multiplier's logarithm, around that at which both critics weigh the same
# It starts so far below that. Much of the rewards' variance is luck, and under a high multiplier
# actors follow the cost critic's errors, which keeps the costs and so the multiplier up.
START = 2.0
DEVIATIONS, LEAST_SHARE = 3, 0.1  # an excess counts by the bound, or by so many std if that is less


class Limits(AddOn):
    """What `QLimits` and `ValueLimits` share. An algorithm that lists neither refuses limits."""

    name = "limits"
    sees_actions = True  # its critics are Q(x, a), and not V(x)

    @staticmethod
    def is_wanted(learner: Any) -> bool:
        return learner.names[0] in learner.context.limited

    def patience(self) -> float:
        """The steps in which the actors follow a change of multiplier."""
        name = self.settings.name
        raise MaddpgError(f"agent={name} cannot keep env.limits. Use maddpg, masac or mappo.")

    def build(self) -> None:
        learner, context = self.learner, self.context
        patience = min(self.patience(), PATIENT_SHARE * context.train.steps)
        self.lagrange = Lagrange(
            context.limits, learner.scale, len(learner.replay.latest), patience
        )
        learner.scales |= enumerate(self.lagrange.scales)
        # A cost is the team's, so its critic sees more than those under a mixer do.
        central = self.settings.model_copy(update={"mixer": "none", "infer_policies": False})
        self.parts = [f"cost_{index}" for index in range(len(context.limits))]
        for name in self.parts:
            critics = Critics(
                central, context, learner.agent_groups, learner.actors, self.sees_actions
            )
            learner.add(name, critics, "critic")

    def observe(self, trajectory: Trajectory) -> None:
        self.lagrange.observe(trajectory)

    def after_validation(self, costs: dict[str, float]) -> None:
        if self.context.train.eval_kwargs:
            self.lagrange.allow_for(costs)

    def metrics(self) -> dict[str, float]:
        return self.lagrange.metrics()

    def state(self) -> dict:
        return self.lagrange.state()


class QLimits(Limits):
    """For `Maddpg`. Limit i's `extras` are (B, agents): "cost_i", and its "cost_i_multiplier"."""

    def patience(self) -> float:
        every = self.settings.update_every
        every = every if isinstance(every, int) else LATER_EVERY
        # Stored runs with scalar critics counted the critics' updates.
        delay = self.settings.policy_delay if self.learner.categorical else 1
        return PATIENT_UPDATES * delay * every / self.settings.updates

    def build(self) -> None:
        super().build()
        # Exploration adds costs that the saved policy will not have, so half play without it.
        if (num_envs := len(self.lagrange.counted)) > 1:
            self.learner.noiseless_envs = self.lagrange.counted = np.arange(num_envs) % 2 == 1

    def read(self, rows: np.ndarray, rule: ReturnRule, rng: np.random.Generator) -> dict:
        """A copy of `rng` takes the same path as the rewards will."""
        replay, costs = self.learner.replay, {}
        for index, scale in enumerate(self.lagrange.scales):
            outcomes = replay.links.look_ahead(rows, rule._replace(cost=index), deepcopy(rng))
            costs[self.parts[index]] = replay.send(scale.to_critic_units(outcomes).astype("f4"))
        return costs

    def prepare(self, batch: Batch) -> dict[str, Tensor]:
        fixed, (count, agents) = self.settings.reward_scale, batch.weights.shape
        units = 1 if fixed == "auto" else fixed * self.learner.scale.unit()
        rows = self.learner.replay.send((self.lagrange.weights() * units).astype("f4"))
        names = (f"{name}_multiplier" for name in self.parts)
        return dict(zip(names, rows[:, None, :agents].repeat(1, count, 1), strict=True))

    def loss_terms(
        self, nets: Nets, batch: Batch, policy: Policies | None, noise: RandomGenerator
    ) -> Metrics:
        """Each limit's critic regresses on its costs, and the actors descend it."""
        learner, metrics, after = self.learner, Metrics(), batch.next_observations
        with torch.no_grad():
            next_policy = (nets.target if self.settings.target_actor else nets.fixed).actor(after)
            next_actions = [learner.target_actions(group, noise) for group in next_policy.groups]
        own = nets.live.actor(batch.observations)
        actions = own.sample(noise, learner.relaxation)
        acted = learner.agent_groups.take(batch.weights)
        for name in self.parts:
            live, fixed, target = (getattr(each, name) for each in nets)
            q, seen = live(batch.observations, batch.actions), target.view(after)
            next_q = target.lowest_next(batch, seen, target.joint_actions(batch, next_actions))
            y = learner.td_targets(learner.grouped(batch.with_returns(batch.extras[name])), next_q)
            errors = torch.where(y.isnan(), 0, q.twins[0] - y)  # a log may lack the cost
            metrics[f"{name}_loss"] = (acted * errors.square()).mean(1)
            if policy is not None:
                metrics |= self.actor_terms(name, fixed, q, batch, own, actions)
        return metrics

    def actor_terms(
        self, name: str, critics: Critics, q: Values, batch: Batch, policy: Policies, actions: list
    ) -> Metrics:
        """How one limit reaches the actors: the mean of multiplier * Q_cost(x, a_i = mu_i(o_i))."""
        take = self.learner.agent_groups.take
        costs = critics.with_own(q, batch, actions, policy if self.learner.exact else None)
        weights = take(batch.weights) * take(batch.extras[f"{name}_multiplier"])
        return {f"{name}_actor_loss": (weights * costs).mean(1)}


class ValueLimits(Limits):
    """For `Mappo`, whose actors meet the costs in their advantages."""

    sees_actions = False

    def patience(self) -> float:
        return PATIENT_ROLLOUTS * self.learner.source.rollout.rows.size

    def shape_advantages(self, advantages: np.ndarray) -> dict[str, np.ndarray]:
        learner, source, targets = self.learner, self.learner.source, {}
        each = zip(self.parts, self.lagrange.scales, self.lagrange.multipliers(), strict=True)
        for index, (name, scale, multiplier) in enumerate(each):
            costs = learner.replay.links.paid(
                source.rollout.rows, learner.rule._replace(cost=index)
            )
            values, returns = source.estimate(getattr(learner.nets, name), costs, scale)
            advantages -= multiplier * (returns - values) / learner.scale.unit()
            targets[name] = (returns - scale.mean) / scale.unit()
        return targets

    def loss_terms(
        self, nets: Nets, batch: Steps, policy: Policies | None, noise: RandomGenerator
    ) -> Metrics:
        """Each limit's critic regresses on its costs."""
        take, metrics = self.learner.agent_groups.take, Metrics()
        for name in self.parts:
            (values,) = getattr(nets.live, name)(batch.observations, batch.actions[:, :0]).twins
            errors = values - take(batch.extras[name])
            metrics[f"{name}_loss"] = (take(batch.present) * errors.square()).mean(1)
        return metrics


class Lagrange:
    """The multipliers, and what steers them."""

    def __init__(
        self, bounds: Mapping[str, float], rewards: ValueScale, num_envs: int, patience: float
    ) -> None:
        """In `patience` steps at the least, a full excess raises a multiplier e-fold."""
        self.names, self.bounds = list(bounds), np.array([*bounds.values()])
        self.rewards, self.patience, count = rewards, patience, len(bounds)
        self.learners = np.concatenate(rewards.pools)
        self.scales = [ValueScale(len(rewards.mean), [self.learners]) for _ in bounds]
        self.running = np.zeros((num_envs, count))  # of the unfinished episodes
        self.counted = np.ones(num_envs, bool)  # the environments that steer the multipliers
        self.episodes, self.length = np.zeros((2, 1))
        self.level, self.variance = np.zeros((2, count))  # of the latest episodes' costs
        self.rate = np.zeros(count)  # the recent cost of a step
        self.allowance = np.zeros(count)  # kept free for a validation on harder terms
        self.integral = np.full(count, np.nan)  # of rewards for a unit of cost, as a logarithm

    def observe(self, trajectory: Trajectory) -> None:
        for transition in trajectory:
            assert transition.costs is not None
            self.running[transition.age == 0] = 0
            self.running += transition.costs
            over = transition.step.observation.over & self.counted
            for costs, length in zip(self.running[over], transition.age[over] + 1, strict=True):
                self._count(costs, length)
            num_envs, excess = len(over), self.excess()
            latest = transition.costs[self.counted].mean(0)
            self.rate += (latest - self.rate) * min(1, 4 * num_envs / self.patience)
            # Episodes that show no sign of ending will be at least as long as they are now.
            if (age := transition.age[self.counted].mean()) > ROUNDS * self.length[0]:
                projected = self._excess_of(self.rate * age)
                excess = np.where(projected > 0, np.maximum(projected, excess), excess)
            # A change shows only after the episodes that it has touched have ended.
            self.integral += (
                excess * num_envs / max(self.patience, ROUNDS * num_envs * self.length[0])
            )
            even = self._even()
            self.integral[:] = np.where(np.isnan(self.integral), even - START, self.integral)
            self.integral.clip(even - REACH, even + REACH, out=self.integral)

    def allow_for(self, validated: Mapping[str, float]) -> None:
        """Aim lower by what these costs have above those of training, and a little more."""
        gaps = np.array([validated.get(name, -np.inf) for name in self.names]) - self.level
        wanted = np.clip(CAUTION * gaps, 0, MOST_ALLOWANCE * np.abs(self.bounds))
        self.allowance[:] = np.maximum(wanted, (wanted + self.allowance) / 2)  # or it would swing

    def excess(self) -> np.ndarray:
        """Of the episodes that have ended, from -1 to 1."""
        return self._excess_of(self.level) * (self.episodes > 0)

    def multipliers(self) -> np.ndarray:
        """Rewards for a unit of each cost. 0 until that has been seen to vary."""
        return np.nan_to_num(np.exp(self.integral + PROPORTIONAL * self.excess()))

    def weights(self) -> np.ndarray:
        """(limits, N): the multipliers between the critics' own units."""
        units = np.array([scale.unit() for scale in self.scales])
        return self.multipliers()[:, None] * units / self.rewards.unit()

    def metrics(self) -> dict[str, float]:
        kinds = {"price": self.multipliers()} | ({"cost": self.level} if self.episodes[0] else {})
        return {
            f"{kind}/{name}": float(value)
            for kind, row in kinds.items()
            for name, value in zip(self.names, row, strict=True)
        }

    def state(self) -> dict:
        own = ("running", "episodes", "length", "level", "variance", "allowance", "integral")
        scales = {str(index): scale.state() for index, scale in enumerate(self.scales)}
        return {name: getattr(self, name) for name in (*own, "rate")} | scales

    def _excess_of(self, costs: np.ndarray) -> np.ndarray:
        bound = np.abs(self.bounds)
        # The more one round of episodes moves the mean, the gentler the answer, or it would swing.
        least = max(LEAST_SHARE, self.counted.sum() / self._window())
        size = np.clip(DEVIATIONS * self.variance**0.5, least * bound, bound)
        over = costs + self.allowance - self.bounds + MARGIN * size
        return over / np.maximum(np.maximum(size, np.abs(over)), 1e-300)

    def _window(self) -> float:
        """The episodes in the running mean. One that lags behind the integral would wind it up."""
        fewest = min(FEWEST_EPISODES, ROUNDS / 2 * self.counted.sum())
        return max(fewest, self.patience / 4 / max(self.length[0], 1))

    def _count(self, costs: np.ndarray, length: int) -> None:
        self.episodes += 1
        self.length += (length - self.length) / min(self.episodes[0], FEWEST_EPISODES)
        share, change = 1 / min(self.episodes[0], self._window()), costs - self.level
        self.level += share * change
        self.variance[:] = (1 - share) * (self.variance + share * change**2)

    def _even(self) -> np.ndarray:
        """The log of the multiplier at which costs vary as much as rewards; NaN if unknown."""
        stds = np.array([scale.std[self.learners[0]] for scale in self.scales])
        rewards = self.rewards.unit()[self.learners].mean()
        return np.log(rewards / np.where(stds > 0, stds, np.nan))

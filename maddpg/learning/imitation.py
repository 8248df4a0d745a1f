"""Behaviour cloning: copying the actions of a rule or a log, and then staying near them."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maddpg.core.schedules import Progress
from maddpg.data.returns import ReturnRule
from maddpg.learning.actors import Policies
from maddpg.learning.add_on import AddOn
from maddpg.learning.context import join
from maddpg.learning.step import Metrics, Nets, Plan
from maddpg.networks.distribution import Distribution
from maddpg.networks.random_generator import RandomGenerator

CLOSE = 0.01  # of a Box's half range. A smaller miss counts by its square
CLONING_RATE, CLONING_BATCH = 3e-3, 128
BOX_PENALTY, CHOICE_PENALTY = 1e-3, 1e-2  # on a clone's squared logits, so that it can still move
CLONE_STD = 0.25  # of a clone that samples its Boxes, before tanh
# The behaviour-cloning weight, in the critic's units. It falls as a run goes on.
FIRST_WEIGHT, LAST_WEIGHT = 2.0, 0.01
LINEAR_SHARE = 0.1


def cloning_weight(progress: Progress) -> float:
    """It stays high while there is only a log, since nothing would correct a wrong value."""
    share = max(progress.share - progress.setback, 0) * (progress.steps > 0)
    return float(FIRST_WEIGHT * (LAST_WEIGHT / FIRST_WEIGHT) ** share)


def cloning_loss(
    policy: Distribution, expert_actions: Tensor, temperature: float, square: float, linear: float
) -> Tensor:
    """(G, B): how far a group is from the `expert_actions`, or 0 where there are none.

    The linear part makes a clone of noisy actions their median, which clipping does not shift.
    """
    head, known, expert = policy.head, ~expert_actions.isnan().any(-1), expert_actions.nan_to_num()
    distance = torch.zeros_like(known, dtype=expert.dtype)
    if head.has_box:
        own = policy.logits.tanh()
        misses = linear * F.smooth_l1_loss(own, expert, reduction="none", beta=CLOSE)
        distance += ((misses + square / 2 * (own - expert).square()) * head.continuous).sum(-1)
    if head.has_discrete:
        choices = policy._replace(logits=policy.logits / temperature, log_std=None)
        distance -= linear * temperature * choices.log_probability(expert)
    return distance * known


class Imitation(AddOn):
    """Keeps learning actors near the expert. Its `extras`: "expert_actions", "cloning_weight"."""

    name = "imitation"

    @staticmethod
    def is_wanted(learner: Any) -> bool:
        return learner.context.imitates

    def read(self, rows: np.ndarray, rule: ReturnRule, rng: np.random.Generator) -> dict:
        return {"expert_actions": self.learner.replay.expert_actions(rows)}

    def prepare(self, batch: Any) -> dict[str, Tensor]:
        weight = self.learner.actor_loss_scale * cloning_weight(self.context.progress)
        return {"cloning_weight": batch.actions.new_full((), weight)}

    def loss_terms(
        self, nets: Nets, batch: Any, policy: Policies | None, noise: RandomGenerator
    ) -> Metrics:
        if policy is None:
            return {}
        actors, expert_actions, losses = nets.live.actor, batch.extras["expert_actions"], []
        groups = actors(batch.observations, actions=expert_actions).groups
        for group, place, own in zip(groups, actors.places, batch.groups, strict=True):
            expert = place.actions.take(expert_actions)
            distance = cloning_loss(group, expert, self.learner.temperature, 1, LINEAR_SHARE)
            losses.append((own.weights * distance).mean(1))
        return {"cloning_loss": batch.extras["cloning_weight"] * join(losses)}


class BehaviourCloning:
    """The first updates, in which an algorithm's actors only clone the expert's actions."""

    def __init__(self, learner: Any) -> None:
        self.learner, self.temperature = learner, learner.temperature
        self.plan = Plan(self._objective, ((learner.actors_role,),), float(bool(learner.target)))

    def update(self, share: float) -> None:
        """With that `share` of the cloning done."""
        own, context, step = self.learner, self.learner.context, self.learner.engine.step
        if not share:
            own.team_actors.standardize(context)
        rows = own.source.recent_rows(CLONING_BATCH, None, context.rng)
        (observations,), _ = own.replay.read([rows], own.source.burn_in)
        rate = CLONING_RATE * (1 - share) * self.temperature**0.5
        step.rates.copy_(torch.tensor([rate * (o.network in own.actors) for o in step.optimizers]))
        step(self.plan, (observations, own.replay.expert_actions(rows)), context.generator)

    def finish(self) -> None:
        own = self.learner
        for optimizer in own.optimizers.values():
            for memory in optimizer.weights[1:]:  # the gradients to come are of another size
                memory.zero_()
        own.team_actors.set_std(getattr(own.settings, "initial_std", None) or CLONE_STD)

    def _objective(self, nets: Nets, batch: Any, *_: Any) -> tuple[Tensor, Metrics]:
        (observations, expert_actions), actors, losses = batch, nets.live.actor, []
        groups = actors(observations, actions=expert_actions).groups
        for policy, place in zip(groups, actors.places, strict=True):
            own, logits = place.actions.take(expert_actions), policy.logits
            penalty = policy.head.penalty(logits, BOX_PENALTY, CHOICE_PENALTY / self.temperature)
            distance = cloning_loss(policy, own, self.temperature, 0, 1)
            losses.append((distance + penalty * ~own.isnan().any(-1)).mean(1))
        return join(losses).sum(), {}

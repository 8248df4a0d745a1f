"""Copying the actions of a rule or a log, and staying near them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maddpg.core.schedules import Progress
from maddpg.learning.context import join
from maddpg.learning.step import Due, Metrics, Nets, Plan
from maddpg.networks.distribution import Distribution
from maddpg.networks.random_generator import RandomGenerator

CLOSE = 0.01  # of a Box's half range. A smaller miss counts by its square
COPYING_RATE, COPYING_BATCH = 3e-3, 128
BOX_PENALTY, CHOICE_PENALTY = 1e-3, 1e-2  # on a copy's squared logits, so that it can still move
COPY_STD = 0.25  # of a copy that draws its Boxes, before tanh
# The pull, in the critic's units. It falls from the first to the last as a run goes on.
FIRST_PULL, LAST_PULL = 2.0, 0.01
LINEAR_SHARE = 0.1


def pull(progress: Progress) -> float:
    """It stays firm while there is only a log, since nothing would correct a wrong value."""
    share = max(progress.share - progress.setback, 0) * (progress.steps > 0)
    return float(FIRST_PULL * (LAST_PULL / FIRST_PULL) ** share)


def cloning_loss(
    policy: Distribution, expert_actions: Tensor, temperature: float, square: float, linear: float
) -> Tensor:
    """(G, B): how far a group is from the `advice`, or 0 where there is none.

    The linear part makes a copy of noisy actions their median, which clipping does not shift.
    """
    head, known, expert_actions = (
        policy.head,
        ~expert_actions.isnan().any(-1),
        expert_actions.nan_to_num(),
    )
    distance = torch.zeros_like(known, dtype=expert_actions.dtype)
    if head.has_box:
        own = policy.logits.tanh()
        misses = linear * F.smooth_l1_loss(own, expert_actions, reduction="none", beta=CLOSE)
        distance += ((misses + square / 2 * (own - expert_actions).square()) * head.continuous).sum(
            -1
        )
    if head.has_discrete:
        choices = policy._replace(logits=policy.logits / temperature, log_std=None)
        distance -= linear * temperature * choices.log_probability(expert_actions)
    return distance * known


def pull_loss(nets: Nets, batch: Any, temperature: float) -> Tensor:
    groups = zip(nets.live.actor(batch.observations).groups, batch.groups, strict=True)
    return batch.pull * join(
        [
            (
                own.weights * cloning_loss(policy, own.expert_actions, temperature, 1, LINEAR_SHARE)
            ).mean(1)
            for policy, own in groups
        ]
    )


class BehaviourCloning:
    """Updates in which an algorithm's actors only copy the replay's advice."""

    def __init__(self, algorithm: Any) -> None:
        self.algorithm, self.temperature = algorithm, algorithm.temperature
        self.plan = Plan(
            self._objective, ((algorithm.actors_role,),), float(bool(algorithm.target))
        )

    def update(self, share: float) -> None:
        """With that `share` of the copying done."""
        own, context, step = self.algorithm, self.algorithm.context, self.algorithm.engine.step
        rows = own.recent_rows(COPYING_BATCH, None, context.rng)
        (observations,), _ = own.replay.read([rows], own.burn_in)
        rate = COPYING_RATE * (1 - share) * self.temperature**0.5
        step.rates.copy_(torch.tensor([rate * (o.network in own.actors) for o in step.optimizers]))
        step(self.plan, (observations, own.replay.expert_actions(rows)), context.generator)

    def finish(self) -> None:
        own = self.algorithm
        for optimizer in own.optimizers.values():
            for memory in optimizer.weights[1:]:  # the gradients to come are of another size
                memory.zero_()
        own.team_actors.set_std(getattr(own.settings, "initial_std", None) or COPY_STD)

    def _objective(
        self, nets: Nets, batch: Any, noise: RandomGenerator, due: Due
    ) -> tuple[Tensor, Metrics]:
        (observations, expert_actions), actors, losses = batch, nets.live.actor, []
        for policy, place in zip(actors(observations).groups, actors.places, strict=True):
            own, logits = place.actions.take(expert_actions), policy.logits
            penalty = policy.head.penalty(logits, BOX_PENALTY, CHOICE_PENALTY / self.temperature)
            distance = cloning_loss(policy, own, self.temperature, 0, 1)
            losses.append((distance + penalty * ~own.isnan().any(-1)).mean(1))
        return join(losses).sum(), {}

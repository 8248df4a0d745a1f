"""Samples that follow from an episode's seed, whichever of how many environments plays it."""

import torch
from torch import Tensor

from maddpg.acting.behaviour import Greedy
from maddpg.envs.episodes import hashed_uniform
from maddpg.networks.distribution import REACH
from maddpg.networks.network import Carry
from maddpg.networks.observations import Observations
from maddpg.networks.random_generator import RandomGenerator

STEP = "step"  # of the episode, in a carry


class Seeded(Greedy):
    """Samples by a hash of the step and of the number that each agent is dealt for an episode."""

    def initial_carry(self, num_envs: int) -> Carry:
        step = torch.zeros(1, num_envs, 1, dtype=torch.int64)
        return super().initial_carry(num_envs) | {STEP: step}

    def act(self, joint: Observations, carry: Carry) -> tuple[Tensor, Carry]:
        actor, head, own = self.actor, self.actor.head, self.place.own(joint)
        assert own.member_draws is not None
        counters = carry[STEP] * head.width + torch.arange(head.width)
        keys = (own.member_draws.long() << 32) + counters
        uniform = torch.from_numpy(hashed_uniform(keys.numpy()))

        def choose(logits: Tensor) -> Tensor:
            boxes = logits = actor.pruned(logits, own.masks)
            if actor.architecture.random:
                boxes = (2 * uniform - 1).atanh()
            elif (log_std := actor.distribution(logits, own).log_std) is not None:
                boxes = (logits + torch.special.ndtri(uniform) * log_std.exp()).clamp(-REACH, REACH)
            logits = torch.where(head.continuous, boxes, logits)
            return head.sample(logits, own.masks, RandomGenerator(self.generator, [uniform]))

        actions, _, carried = actor.act(own, carry, choose)
        return actions, carried | {STEP: carry[STEP] + 1}

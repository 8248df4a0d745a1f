"""How one group of agents departs from its greedy actions while it learns."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maddpg.acting.behaviour import Greedy
from maddpg.acting.play import Play
from maddpg.core.schedules import Epsilon, Noise, Progress
from maddpg.core.spaces.layout import Layout
from maddpg.networks.actor import MEMORY, Actor
from maddpg.networks.distribution import Distribution
from maddpg.networks.network import Carry
from maddpg.networks.observations import Observations, Place
from maddpg.networks.random_generator import Source, random_like

Choose = Callable[[Distribution, torch.Generator], Tensor]
HOLD = 0.8  # the probability that an agent with nothing to learn from repeats its action
LONGEST_NOISE = 20  # steps: the correlation time of coloured noise, in the last environment
NOISE, SLIP = 0.3, 0.2  # the std on a rule's Boxes, and the probability of another choice


class Exploration(NamedTuple):
    noise: Noise  # on the Boxes of an actor that does not sample them
    epsilon: Epsilon  # of discrete actions
    sample: bool  # from the actor's distribution, in place of its greedy action
    random_steps: int  # played uniformly at the start of a run
    calm: Tensor | None = None  # (1, E, 1) bool: the environments that get no noise and no epsilon
    is_lost: Callable[[], bool] | None = None  # whether there is nothing yet to learn from


def coloured(before: Tensor, fresh: Tensor) -> Tensor:
    """(agents, E, width) noise of variance 1, which lasts longer in each further environment.

    White noise cancels, so it never fills a store or leaves a flat stretch of actions. Slow noise
    does, but shows less of what a single action changes.
    """
    count = fresh.shape[1]
    places = torch.arange(count, device=fresh.device)[:, None] / (count - 1) if count > 1 else 0.5
    kept = torch.where(before == 0, 0, 1 - LONGEST_NOISE**-places)  # 0 starts an episode
    return kept * before + (1 - kept.square()).sqrt() * fresh


class NoisyExpert:
    """A rule's actions with enough slips to show what the others do, and how it recovers."""

    def __init__(self, names: Sequence[str], layout: Layout, rng: np.random.Generator) -> None:
        self.names, self.layout, self.rng = names, layout, rng

    def apply(
        self, expert_actions: np.ndarray, masks: np.ndarray | None, actions: np.ndarray
    ) -> None:
        """Write them into the (E, A) `actions`. Where the expert has none, they are random."""
        for name in self.names:
            codec, span = self.layout[name].action, self.layout.span("actions", name)
            allowed = np.ones(expert_actions.shape, bool) if masks is None else masks
            uniform = np.array([codec.random(self.rng, mask) for mask in allowed[:, span]])
            uniform = (uniform - codec.offset) / np.where(codec.scale, codec.scale, 1)
            own = expert_actions[:, span] + codec.continuous * self.rng.normal(
                0, NOISE, uniform.shape
            )
            slips = (self.rng.random((len(own), 1)) < SLIP) & ~codec.continuous
            actions[:, span] = np.where(slips | np.isnan(own), uniform, own).clip(-1, 1)


class OnPolicy(Greedy):
    """Samples from the actor as it is, and tells `remember` of the memory that it does so with."""

    def __init__(
        self,
        actor: Actor,
        layout: Layout,
        generator: torch.Generator,
        remember: Callable[[Place, Tensor], None],
    ) -> None:
        super().__init__(actor, layout, generator, True)
        self.remember, self.play = remember, Play(self._sample, generator)

    def act(self, joint: Observations, carry: Carry) -> tuple[Tensor, Carry]:
        if MEMORY in carry:
            self.remember(self.place, carry[MEMORY])
        return self.play(joint, carry)

    def predict(self, joint: Observations) -> Tensor:
        return super().act(joint, self.initial_carry(len(joint.features)))[0]

    def policy(self) -> list[Actor]:
        return []  # its algorithm gives the actor

    def _sample(self, joint: Observations, carry: Carry, noise: Source) -> tuple[Tensor, Carry]:
        own = self.place.own(joint)
        actions, _, carry = self.actor.act(own, carry, partial(self.actor.choose, own, noise, True))
        return actions, carry


class Explorer(Greedy):
    def __init__(
        self,
        actor: Actor,
        layout: Layout,
        generator: torch.Generator,
        exploration: Exploration,
        progress: Progress,
        updates: np.ndarray,  # its algorithm's live count
        expected: Actor,  # with `choose`, it gives the actions that other teams' critics expect
        choose: Choose,
    ) -> None:
        super().__init__(actor, layout, generator)
        self.exploration, self.progress, self.updates = exploration, progress, updates
        self.expected, self.choose, self.play = expected, choose, Play(self._explore, generator)

    def predict(self, joint: Observations) -> Tensor:
        own, actor = self.place.own(joint), self.expected
        return self.choose(actor.distribution(actor.logits(own), own), self.generator)

    def policy(self) -> list[Actor]:
        return []

    def initial_carry(self, num_envs: int) -> Carry:
        carry, actor = super().initial_carry(num_envs), self.actor
        shape = (len(self.names), num_envs, actor.head.width)
        if self.exploration.is_lost:
            carry["held"] = torch.zeros(shape, device=actor.device)
        noise, is_added = self.exploration.noise, actor.head.has_box and actor.log_std is None
        if noise.kind == "ou" or (noise.is_coloured and is_added):
            carry["noise"] = torch.zeros(shape, device=actor.device)
        if noise.kind == "ou" and noise.reset == "update":
            carry["updates"] = torch.zeros(shape, dtype=torch.int64, device=actor.device)
        return carry

    def act(self, joint: Observations, carry: Carry) -> tuple[Tensor, Carry]:
        noise, epsilon, _, random_steps, _, is_lost = self.exploration
        head, updates = self.actor.head, int(self.updates[0])
        if self.progress.steps < random_steps:
            own = self.place.own(joint)
            blank = own.features.new_zeros(*own.features.shape[:2], head.width)
            return head.random(blank, own.masks, self.generator), carry
        if is_lost and is_lost():
            actions = self._wander(own := self.place.own(joint), carry["held"])
            return actions, self.actor.encode(own, carry)[1] | {"held": actions}
        probability = head.has_discrete and epsilon.value(self.progress, updates)
        numbers = {"scale": float(noise.value(self.progress, updates)), "updates": updates}
        return self.play(
            joint, carry, numbers | {"epsilon": float(probability)} if probability else numbers
        )

    def _explore(
        self,
        joint: Observations,
        carry: Carry,
        noise: Source,
        scale: Tensor,
        updates: Tensor,
        epsilon: Tensor | None = None,
    ) -> tuple[Tensor, Carry]:
        own, head, calm = self.place.own(joint), self.actor.head, self.exploration.calm

        def choose(logits: Tensor) -> Tensor:
            if self.exploration.sample:
                return self.actor.distribution(logits, own).sample(noise)
            return head.greedy(logits, own.masks)

        actions, logits, carried = self.actor.act(own, carry, choose)
        own_actions = actions
        if epsilon is not None:
            slips = random_like(torch.rand, logits[..., :1], noise) < epsilon
            random = head.random(logits, own.masks, noise)
            actions = torch.where(slips & ~head.continuous, random, actions)
        if head.has_box and self.actor.log_std is None:
            actions, remembered = self._add_noise(actions, carry, noise, scale, updates)
            carried = carried | remembered
        return actions if calm is None else torch.where(calm, own_actions, actions), carried

    def _wander(self, own: Observations, held: Tensor) -> Tensor:
        """Random actions that last a while go much further than fresh ones, which cancel."""
        fresh = self.actor.head.random(torch.zeros_like(held), own.masks, self.generator)
        uniform = torch.rand((*held.shape[:2], 1), generator=self.generator, device=held.device)
        keeps = (uniform < HOLD) & held.any(-1, keepdim=True)
        if own.masks is not None:
            keeps &= ~(held * ~own.masks).any(-1, keepdim=True)
        return torch.where(keeps, held, fresh)

    def _add_noise(
        self, actions: Tensor, carry: Carry, source: Source, scale: Tensor, updates: Tensor
    ) -> tuple[Tensor, Carry]:
        noise, remembered = self.exploration.noise, {}
        shift = random_like(torch.randn if noise.draws == "normal" else torch.rand, actions, source)
        if noise.is_coloured:
            remembered["noise"] = shift = coloured(carry["noise"], shift)
        elif noise.kind == "ou":
            kept = carry["noise"] * (1 - noise.theta)
            if noise.reset == "update":
                kept *= carry["updates"] == updates
                remembered["updates"] = updates.expand_as(kept)
            remembered["noise"] = shift = kept.add_(shift, alpha=noise.sigma)
        noisy = self.actor.head.perturb(actions, shift * scale)
        return noisy.clamp_(-1, 1) if noise.stored == "clipped" else noisy, remembered

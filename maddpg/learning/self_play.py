"""What makes opposed learners converge, where they would otherwise chase each other in circles.

Actors are pulled toward a magnet, a copy of them that follows slowly, as in magnetic mirror descent
(Sokota et al., 2023). A log barrier keeps every option in play. The run stands for a slower copy.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maddpg.data.batch import Anchor
from maddpg.data.trajectory import Trajectory
from maddpg.learning.actors import Actors, Policies
from maddpg.learning.context import Context, join
from maddpg.learning.step import Metrics
from maddpg.networks.actor import Actor
from maddpg.networks.distribution import Distribution
from maddpg.networks.network import duplicate

MAGNET, AVERAGE = 20, 3  # each copy lags behind by one such part of the updates so far
SITUATIONS, MOVES = (2, 30), (2.5, 100)  # the ranges in which these count
PULL, RECENT_SHARE, BREADTH_POWER = 0.75, 0.03, 0.7  # see `breadth`
LEAST_FIRMNESS = 0.6  # the share of that pull which a long game with few situations keeps
FIRST_BARRIER, LAST_BARRIER = 0.12, 0.0075  # the latter times the root of the situations
CUTOFF, HIGHEST_CUTOFF = 2.5, 0.1  # in barriers, and as a share of the likeliest option's chance
MOMENTUM = 0.5  # of the actors' optimiser. More acts on a game that has since moved on
RECENT_ROWS = 1000


class SelfPlay:
    def __init__(self, actors: Actors, context: Context) -> None:
        self.live, self.progress, self._layout = actors, context.progress, context.layout
        self.magnet: Actors = duplicate(actors)
        self.average: Actors = duplicate(actors)
        names = [name for actor in actors.each for name in actor.names]
        self._agents = context.layout.columns("agents", names)
        self.moves, self.followed = np.zeros(1), np.zeros(1, np.int64)
        self.pairs = np.zeros(2)  # of an agent's observations in two copies: all, and those alike

    def observe(self, trajectory: Trajectory) -> None:
        """Count an agent's moves, and how often the first meets one situation in two copies."""
        layout, first = self._layout, self._agents[0]
        for seen in (transition.observation for transition in trajectory):
            self.moves += seen.acting[:, self._agents].mean(1).sum()
            if seen.pixels is None:  # images are taken to differ
                own = layout.span("features", layout.names[first])
                rows = seen.features[seen.acting[:, first], own]
                counts = np.array([*Counter(map(bytes, rows)).values()])
                self.pairs += len(rows) * (len(rows) - 1), counts @ (counts - 1)

    @property
    def situations(self) -> float:
        """How many an agent meets, if all were equally common."""
        alike = self.pairs[1]
        return float(np.clip(self.pairs[0] / alike if alike else np.inf, *SITUATIONS))

    @property
    def breadth(self) -> float:
        """1 where situations are few. Players then answer each other at once, so they need a firm
        pull and fresh samples. Where each is seldom seen, they need less of both.
        """
        return (self.situations / SITUATIONS[0]) ** BREADTH_POWER

    @property
    def stake(self) -> float:
        """What one move matters, beside the noise of a return. It is 1 in a short game."""
        moves = np.clip(self.moves[0] / max(self.progress.episodes, 1), *MOVES)
        return float(MOVES[0] / moves) ** 0.5

    def weights(self) -> tuple[float, float]:
        """Of the pull and of the barrier, in the actors' loss."""
        fall = LAST_BARRIER * self.situations**0.5 / FIRST_BARRIER
        barrier = FIRST_BARRIER * fall**self.progress.share
        firmness = max(self.stake, LEAST_FIRMNESS / self.breadth)
        return firmness * PULL / self.breadth, self.stake * barrier

    def remembered(self, written: int) -> int:
        """How many of a replay's latest rows to draw. Older ones show opponents that are gone."""
        return max(round(RECENT_SHARE * self.breadth * written), RECENT_ROWS)

    @torch.no_grad()
    def anchor(self, batch: Any) -> Anchor:
        logits = torch.zeros_like(batch.actions)
        own = zip(self.live.places, self.magnet(batch.observations).logits, strict=True)
        for place, values in own:
            place.actions.put(logits, values)
        return Anchor(logits, *(logits.new_full((), weight) for weight in self.weights()))

    @torch.no_grad()
    def follow(self, updates: int, replays: bool = False) -> None:
        """Move both copies, after a round of updates. The magnet must not outrun a replay."""
        kept, self.followed[0] = self.followed[0] / updates, updates
        magnet = max(MAGNET * self.stake / self.breadth, AVERAGE) if replays else MAGNET
        for slow, pace in (self.magnet, magnet), (self.average, AVERAGE):
            for own, live in zip(slow.each, self.live.each, strict=True):
                for old, new in zip(_learned(own), _learned(live), strict=True):
                    if old is not new and old.is_floating_point():
                        old.lerp_(new, 1 - kept**pace)

    def policy(self) -> list[Actor]:
        """Copies of the average, without the options that only the barrier keeps in play."""
        if not self.followed[0]:
            return [actor.snapshot() for actor in self.live.each]
        actors = [actor.snapshot() for actor in self.average.each]
        cutoff = min(CUTOFF * self.weights()[1], HIGHEST_CUTOFF)
        for actor in actors:
            actor.architecture = replace(actor.architecture, cutoff=cutoff)
        return actors

    def state(self) -> dict:
        state: dict = {"moves": self.moves, "pairs": self.pairs, "followed": self.followed}
        for name, slow in ("magnet", self.magnet), ("average", self.average):
            pairs = zip(slow.each, self.live.each, strict=True)
            state[name] = {own.names[0]: own.state_apart_from(live) for own, live in pairs}
        return state


def regularise(policy: Policies, batch: Any) -> Metrics:
    """The mean of pull * KL(pi, magnet) - barrier * log pi."""
    if batch.anchor is None:
        return {}
    _, pull, barrier = batch.anchor
    drift = join([*map(_divergence, policy.groups, (own.anchor for own in batch.groups))])
    rarity = join([own.rarity() for own in policy.groups])
    acted = join([own.weights for own in batch.groups])
    return {"self_play_loss": (acted * (pull * drift + barrier * rarity)).mean(1)}


def _divergence(policy: Distribution, logits: Tensor) -> Tensor:
    """(G, B). Drawn Boxes count as Gaussians of one spread."""
    total = policy.discrete_divergence(policy._replace(logits=logits))
    if policy.log_std is None:
        return total
    distance = (policy.logits - logits) / policy.log_std.detach().exp()
    return total + (distance.square() * policy.head.continuous).sum(-1) / 2


def _learned(actor: Actor) -> list[Tensor]:
    return [actor.flat, *actor.buffers()]

"""What makes opposed learners converge, where they would otherwise chase each other in circles.

A KL term keeps actors near a magnet, a moving average of them, as in magnetic mirror descent
(Sokota et al., 2023). A log barrier keeps every option in play. Runs save a slower average.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maddpg.data.trajectory import Trajectory
from maddpg.envs.tensors import on_host
from maddpg.learning.actors import Actors, Policies
from maddpg.learning.add_on import AddOn
from maddpg.learning.context import join
from maddpg.learning.sources import ReplaySource
from maddpg.learning.step import Metrics, Nets
from maddpg.networks.actor import Actor
from maddpg.networks.distribution import Distribution
from maddpg.networks.network import duplicate
from maddpg.networks.random_generator import RandomGenerator

MAGNET, AVERAGE = 20, 3  # each average lags behind by one such part of the updates so far
SITUATIONS, MOVES = (2, 30), (2.5, 100)  # the ranges in which these count
KL_WEIGHT, RECENT_SHARE, BREADTH_POWER = 0.75, 0.03, 0.7  # see `breadth`
LEAST_FIRMNESS = 0.6  # the share of that weight which a long game with few situations keeps
FIRST_BARRIER, LAST_BARRIER = 0.12, 0.0075  # the latter times the root of the situations
CUTOFF, HIGHEST_CUTOFF = 2.5, 0.1  # in barriers, and as a share of the highest probability
MOMENTUM = 0.5  # of the actors' optimiser. More acts on a game that has since moved on
RECENT_ROWS = 1000


class SelfPlay(AddOn):
    name = "self_play"

    @staticmethod
    def is_wanted(learner: Any) -> bool:
        settings, agents = learner.settings, [learner.context.layout[n] for n in learner.names]
        return getattr(settings, "self_play", False) and "self_play" not in settings.unused(agents)

    def build(self) -> None:
        learner, source = self.learner, self.learner.source
        self.live: Actors = learner.team_actors
        self.magnet: Actors = duplicate(self.live).eval()
        self.average: Actors = duplicate(self.live).eval()
        names = [name for actor in self.live.each for name in actor.names]
        self._agents = self.context.layout.columns("agents", names)
        self.moves, self.followed = np.zeros(1), np.zeros(1, np.int64)
        self.pairs = np.zeros(2)  # of an agent's simultaneous observations: all, and those alike
        for name in self.live.networks:
            learner.optimizers[name].momentum = MOMENTUM
        learner.returns.is_game = not self.settings.curiosity
        source.prefers_acting = True  # half of the rows are the opponent's turns
        self._replays = isinstance(source, ReplaySource)
        if self._replays and self.settings.forget == "auto":
            source.window = self.remembered

    def observe(self, trajectory: Trajectory) -> None:
        """Count an agent's moves, and how often the first meets one situation twice at once."""
        layout, first = self.context.layout, self._agents[0]
        for seen in (on_host(transition.observation) for transition in trajectory):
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
        """1 where situations are few. Players then answer each other at once, so they need a large
        KL weight and fresh samples. Where each is seldom seen, they need less of both.
        """
        return (self.situations / SITUATIONS[0]) ** BREADTH_POWER

    @property
    def stake(self) -> float:
        """What one move matters, beside the noise of a return. It is 1 in a short game."""
        moves = np.clip(self.moves[0] / max(self.context.progress.episodes, 1), *MOVES)
        return float(MOVES[0] / moves) ** 0.5

    def weights(self) -> tuple[float, float]:
        """Of the KL term and of the barrier, in the actors' loss."""
        fall = LAST_BARRIER * self.situations**0.5 / FIRST_BARRIER
        barrier = FIRST_BARRIER * fall**self.context.progress.share
        firmness = max(self.stake, LEAST_FIRMNESS / self.breadth)
        return firmness * KL_WEIGHT / self.breadth, self.stake * barrier

    def remembered(self, written: int) -> int:
        """How many of a replay's latest rows to sample. Older ones show opponents that are gone."""
        return max(round(RECENT_SHARE * self.breadth * written), RECENT_ROWS)

    @torch.no_grad()
    def prepare(self, batch: Any) -> dict[str, Tensor]:
        logits = torch.zeros_like(batch.actions)
        magnet = self.magnet(batch.observations, actions=batch.actions)
        for place, values in zip(self.live.places, magnet.logits, strict=True):
            place.actions.put(logits, values)
        kl_weight, barrier = (logits.new_full((), weight) for weight in self.weights())
        return {"magnet_logits": logits, "kl_weight": kl_weight, "barrier": barrier}

    def loss_terms(
        self, nets: Nets, batch: Any, policy: Policies | None, noise: RandomGenerator
    ) -> Metrics:
        """The mean of kl_weight * KL(pi, magnet) - barrier * log pi."""
        if policy is None:
            return {}
        extras, acted = batch.extras, self.learner.agent_groups.take(batch.weights)
        magnets = (place.actions.take(extras["magnet_logits"]) for place in self.live.places)
        kl = join([*map(_divergence, policy.groups, magnets)])
        rarity = join([own.rarity() for own in policy.groups])
        penalty = extras["kl_weight"] * kl + extras["barrier"] * rarity
        return {"self_play_loss": (acted * penalty).mean(1)}

    @torch.no_grad()
    def after_updates(self) -> None:
        """Move both averages. The magnet must not outrun a replay."""
        updates = int(self.learner.updates[0])
        kept, self.followed[0] = self.followed[0] / updates, updates
        magnet = max(MAGNET * self.stake / self.breadth, AVERAGE) if self._replays else MAGNET
        for slow, pace in (self.magnet, magnet), (self.average, AVERAGE):
            for own, live in zip(slow.each, self.live.each, strict=True):
                for old, new in zip(_learned(own), _learned(live), strict=True):
                    if old is not new and old.is_floating_point():
                        old.lerp_(new, 1 - kept**pace)

    def policy(self, actors: list[Actor]) -> list[Actor]:
        """The average, without the options that only the barrier keeps in play."""
        if not self.followed[0]:
            return actors
        cutoff = min(CUTOFF * self.weights()[1], HIGHEST_CUTOFF)
        for actor in self.average.each:
            actor.architecture = replace(actor.architecture, cutoff=cutoff)
        return self.average.each

    def metrics(self) -> dict[str, float]:
        names = (f"self_play_{kind}/{self.learner.names[0]}" for kind in ("pull", "barrier"))
        return dict(zip(names, map(float, self.weights()), strict=True))

    def state(self) -> dict:
        state: dict = {"moves": self.moves, "pairs": self.pairs, "followed": self.followed}
        for name, slow in ("magnet", self.magnet), ("average", self.average):
            pairs = zip(slow.each, self.live.each, strict=True)
            state[name] = {own.names[0]: own.state_apart_from(live) for own, live in pairs}
        return state


def _divergence(policy: Distribution, logits: Tensor) -> Tensor:
    """(G, B). Sampled Boxes count as Gaussians with one standard deviation."""
    total = policy.discrete_divergence(policy._replace(logits=logits))
    if policy.log_std is None:
        return total
    distance = (policy.logits - logits) / policy.log_std.detach().exp()
    return total + (distance.square() * policy.head.continuous).sum(-1) / 2


def _learned(actor: Actor) -> list[Tensor]:
    return [actor.flat, *actor.buffers()]

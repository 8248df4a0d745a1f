"""A run's three evaluations: random play, validation as it goes, and fresh episodes at its end.

Validation always plays the same few episodes and picks the best policy, so its scores flatter. The
score that a run reports comes from episodes that had no part in that choice.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from maddpg.acting.policy import Policy, forced, require_stochastic
from maddpg.envs.episodes import Stream, episode_seeds
from maddpg.envs.protocol import BatchedEnv
from maddpg.evaluation.rollout import Enough, Episodes, play, step_limit
from maddpg.settings.config import Config
from maddpg.training.assembly import Assembly

FRESH = 3  # fresh episodes for each validation episode
FEWEST = 2  # that still give an interval
# Of `train.max_seconds`: the most for random play, the most set aside for the end, and the overrun
# at which an evaluation is given up.
RANDOM_SHARE, CLOSING_SHARE, GRACE_SHARE, GRACE_SECONDS = 0.1, 0.3, 0.05, 3
LAST_SECONDS = 1  # for fresh episodes, even if a long round of updates has used up their time


class Judge:
    """Under `train.max_seconds` it plays only as many episodes as there is time for."""

    def __init__(
        self,
        config: Config,
        parts: Assembly,
        make_env: Callable[[int], BatchedEnv],
        clock: Callable[[], float],
        on_step: Callable[[], None],
        warn: Callable[[str, str], None],
    ) -> None:
        self.config, self.parts, self.count = config, parts, config.train.eval_episodes
        self._make_env, self._clock, self._on_step, self._warn = make_env, clock, on_step, warn
        self.terms = [self.count, config.train.eval_sample, config.train.eval_opponent]
        self._budget = config.train.max_seconds or math.inf
        self._step_seconds = self._length = 0.0  # of one copy, in the latest evaluation
        actors = [actor for each in parts.algorithms.values() for actor in each.actors]
        self._sample = config.train.eval_sample  # None: validation decides
        if self._sample:
            require_stochastic([Policy(actors, {}, {})], "train.eval_sample=true")
        elif self._sample is None and not any(actor.is_stochastic for actor in actors):
            self._sample = False
        elif self._sample is None and len(parts.context.teams) > 1:
            self._sample = True  # an opponent can exploit whoever is predictable
        self._ways = [False, True] if self._sample is None else [self._sample]
        # Until validation has spoken, choices that were learned as draws stay draws.
        self.first_guess = any(
            a.architecture.draws == "everything" and a.head.has_discrete for a in actors
        )

    def as_scored(self, policy: Policy, draws: bool | None = None) -> Policy:
        """`policy` with how it plays. `draws` is what validation found; None keeps its own way."""
        parts, agents = self.parts, self.parts.context.layout.agents
        if (draws := draws if self._sample is None else self._sample) is not None:
            policy = forced(policy, draws)
        frozen = {n: p for n, p in parts.opponents.items() if isinstance(p, Policy)}
        names = np.array([agent.name for agent in agents])
        discrete = [not agent.action.continuous.all() for agent in agents]
        return Policy(
            policy._actors,
            policy.teams,
            policy._env,
            [name for name in policy.agents if frozen.get(name, policy)._draws_for(name)],
            names[parts.collector.masked].tolist(),
            ever_masked=names[parts.collector.with_mask & discrete].tolist(),
            team=parts.scored_team,
            two_masks=bool(parts.collector.two_masks[0]),
        )

    def lift_time_limit(self) -> None:
        self._budget = math.inf

    def reserve(self) -> float:
        """The seconds to keep for the last validation and the fresh episodes."""
        return min(self._cost((len(self._ways) + FRESH) * self.count), CLOSING_SHARE * self._budget)

    def random_scores(self) -> list[float]:
        deadline, played = self._clock() + RANDOM_SHARE * self._budget, None
        if math.isfinite(deadline):  # a few first, to learn what an episode costs
            played = self._play(None, Stream.EVALUATION, min(FEWEST, self.count), deadline)
        if (count := self._affordable(self.count, deadline)) > FEWEST or math.isinf(deadline):
            played = self._play(None, Stream.EVALUATION, count, deadline) or played
        return [] if played is None else self.parts.score(played.returns).tolist()

    def validate(self, policy: Policy, last: bool) -> tuple[bool, Episodes] | None:
        """Whether `policy` should draw, and how it then plays. None, if there is no time."""
        left, tried = self._budget - self._clock(), []
        room = max(left, GRACE_SECONDS) / 2 if last else left - self.reserve()
        if not self.count or self._cost(len(self._ways) * self.count) > room:
            return None
        deadline = self._final_deadline()
        for draws in self._ways:
            played = self._play(forced(policy, draws), Stream.VALIDATION, self.count, deadline)
            if played is None:
                return None
            tried.append((draws, played))
        # Luck cancels in pairs, and a lead within what is left of it is none.
        gains = self.parts.score(tried[-1][1].returns) - self.parts.score(tried[0][1].returns)
        draws, played = tried[-1 if gains.mean() > gains.std() / len(gains) ** 0.5 else 0]
        self._check_ends(played)
        return draws, played

    def fresh_scores(self, policy: Policy) -> np.ndarray | None:
        until = max(self._budget, self._clock() + LAST_SECONDS)
        count = max(FEWEST, self._affordable(FRESH * self.count, until))
        count -= count % self.count if count > self.count else 0  # copies play in whole waves
        played = self._play(policy, Stream.EVALUATION, count, self._final_deadline())
        if played is None:
            return None
        self._check_ends(played)
        return self.parts.score(played.returns)

    def _check_ends(self, played: Episodes) -> None:
        if played.cut_off:
            self._warn(
                "cut_off",
                f"{played.cut_off} of {len(played.lengths)} evaluation episodes were cut off at "
                f"{step_limit(self.config.env):,} steps, so their scores are of that many steps. "
                "Set env.max_steps to choose the limit.",
            )

    def _final_deadline(self) -> float:
        return max(self._budget, self._clock()) + max(GRACE_SECONDS, GRACE_SHARE * self._budget)

    def _cost(self, episodes: int) -> float:
        """Episodes may have grown since the latest evaluation, as those of training show."""
        return episodes * self._step_seconds * max(self._length, self.parts.collector.lengths.max())

    def _affordable(self, wanted: int, deadline: float) -> int:
        return int(min(wanted, (deadline - self._clock()) / max(self._cost(1), 1e-9)))

    def _play(
        self, policy: Policy | None, stream: Stream, count: int, deadline: float
    ) -> Episodes | None:
        """`policy` plays for those who learn. None, if the deadline comes first."""
        env, ticks, played = self._make_env(min(count, self.count)), 0, None
        seats = dict.fromkeys(env.agents, policy) | self.parts.opponents
        limit, began = step_limit(self.config.env), time.perf_counter()

        def tick() -> None:
            nonlocal ticks
            ticks += 1
            self._on_step()
            if self._clock() > deadline:
                raise Enough

        with suppress(Enough):
            played = play(
                env, seats, episode_seeds(self.config.seed, stream, range(count)), limit, tick
            )
        self._step_seconds = (time.perf_counter() - began) / (ticks * env.num_envs)
        self._length = ticks * min(1, env.num_envs / count) if played else ticks
        return played

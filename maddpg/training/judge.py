"""A run's three evaluations: random play, validation as it goes, and fresh episodes at its end.

Validation always plays the same few episodes and picks the best policy, so its scores flatter. The
score that a run reports comes from episodes that had no part in that choice.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maddpg.acting.policy import Policy, forced, require_stochastic
from maddpg.acting.seating import Seats, load_player
from maddpg.core.errors import MaddpgError, refuse_if
from maddpg.envs.episodes import Stream, derive, episode_seeds
from maddpg.envs.protocol import BatchedEnv
from maddpg.evaluation import trace
from maddpg.evaluation.baseline import Baseline
from maddpg.evaluation.comparison import costs_of
from maddpg.evaluation.record import Recorder
from maddpg.evaluation.rollout import Enough, Episodes, play, step_limit
from maddpg.evaluation.summary import estimate
from maddpg.settings.config import Config, plain, scored_env
from maddpg.settings.teams import actor_networks
from maddpg.training.assembly import Assembly

FRESH = 3  # fresh episodes for each validation episode
FEWEST = 2  # that still give an interval
# Of `train.max_seconds`: the most for random play, the most set aside for the end, and the overrun
# at which an evaluation is given up.
RANDOM_SHARE, CLOSING_SHARE, GRACE_SHARE, GRACE_SECONDS = 0.1, 0.3, 0.05, 3
DOUBT, MORE_STEPS = 2, 0.5  # standard errors from a bound, and the share of `train.eval_every`
VALIDATING, SCORING, AT_RANDOM = 0.25, 0.4, 0.15  # of `train.eval_share`
OWN_TERMS = ("eval_kwargs", "baseline")
LAST_SECONDS = 1  # for fresh episodes, even if a long round of updates has used up their time


class Validation(NamedTuple):
    draws: bool  # the way of playing that won
    played: Episodes
    scores: np.ndarray
    costs: dict[str, float]  # means, over as many episodes as it took to judge the limits
    excess: float  # over the limits, as a sum of shares; 0 if all are kept


class Judge:
    """Under `train.max_seconds` it plays only as many episodes as there is time for."""

    def __init__(
        self,
        config: Config,
        parts: Assembly,
        baseline: Baseline | None,
        make_env: Callable[[int], BatchedEnv],
        clock: Callable[[], float],
        on_step: Callable[[], None],
        warn: Callable[[str, str], None],
    ) -> None:
        self.config, self.parts, self.count = config, parts, config.train.eval_episodes
        self.count *= parts.can_play
        self.baseline = baseline
        self._baseline_played: Episodes | None = None  # in validation
        self._make_env, self._clock, self._on_step, self._warn = make_env, clock, on_step, warn
        self.terms: list = [self.count, config.train.eval_sample, config.train.eval_opponent]
        if own := {k: x for k, x in plain(config)["train"].items() if k in OWN_TERMS and x}:
            self.terms.append(own)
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
        # Until validation has spoken, choices that were learned as draws stay draws. So do all on
        # a dear simulator, where it may never speak: untried, the likeliest can jam for good.
        drawn = ("everything", "choices") if config.train.eval_share else ("everything",)
        self.first_guess = any(
            a.architecture.draws in drawn and a.head.has_discrete for a in actors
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

    def expect(self, step_seconds: float) -> None:
        """Until an evaluation has shown what a step costs."""
        self._step_seconds = step_seconds

    @property
    def every(self) -> int:
        """The steps between validations: `train.eval_every`, doubled until they are affordable."""
        train = self.config.train
        steps = (
            self._validated() * self._mean_length() / (VALIDATING * (train.eval_share or math.inf))
        )
        return train.eval_every * 2 ** math.ceil(math.log2(max(steps / train.eval_every, 1)))

    def reserve(self) -> float:
        """The seconds to keep for the last validation and the fresh episodes."""
        rounds = len(self._ways) + FRESH * (1 + bool(self.baseline))
        return min(self._cost(rounds * self.count), CLOSING_SHARE * self._budget)

    def random_scores(self) -> list[float]:
        deadline, played = self._clock() + RANDOM_SHARE * self._budget, None
        if self.config.train.eval_share:
            count = self._affordable(min(self.count, self._allowed(AT_RANDOM)), self._budget)
            if count >= min(FEWEST, self.count):
                played = self._play(None, Stream.EVALUATION, count, self._final_deadline())
            return [] if played is None else self.parts.score(played.returns).tolist()
        if math.isfinite(deadline):  # a few first, to learn what an episode costs
            played = self._play(None, Stream.EVALUATION, min(FEWEST, self.count), deadline)
        if (count := self._affordable(self.count, deadline)) > FEWEST or math.isinf(deadline):
            played = self._play(None, Stream.EVALUATION, count, deadline) or played
        return [] if played is None else self.parts.score(played.returns).tolist()

    def validate(self, policy: Policy, last: bool) -> Validation | None:
        """Whether `policy` should draw, and how it then plays. None, if there is no time."""
        left, tried = self._budget - self._clock(), []
        room = max(left, GRACE_SECONDS) / 2 if last else left - self.reserve()
        if not self.count or self._cost(len(self._ways) * self.count) > room:
            return None
        pupil = self.parts.apprenticeship  # its copy is kept as the best until that is beaten
        is_copy = pupil and pupil.stage.first_scores is None
        if (
            self.parts.context.progress.steps
            and not is_copy
            and self._validated() > self._allowed(1)
        ):
            return None
        deadline, limits = self._final_deadline(), self.config.env.limits
        for draws in self._ways:
            own = forced(policy, draws)
            if not (played := self._play(own, Stream.VALIDATION, self.count, deadline)):
                return None
            costs = self._mean_costs(own, played, self._clock() + room / 4)
            excess = sum(max(costs.get(n, b) - b, 0) / (abs(b) or 1) for n, b in limits.items())
            tried.append(Validation(draws, played, self.parts.score(played.returns), costs, excess))
        # Luck cancels in pairs, and a lead within what is left of it is none.
        gains = tried[-1].scores - tried[0].scores
        better = tried[-1 if gains.mean() > gains.std() / len(gains) ** 0.5 else 0]
        chosen = min(better, *tried, key=lambda each: each.excess)
        self._check_ends(chosen.played)
        return chosen

    def baseline_score(self, policy: Policy) -> float | None:
        """On the episodes of validation."""
        played = self._baseline_played or self._play_baseline(policy, Stream.VALIDATION, self.count)
        if played and (baseline := self.baseline):
            others = {*self.parts.context.layout.names} - {*baseline.names, *self.parts.opponents}
            if not (others or baseline.leaves_out):  # no learner had a part, so it will not change
                self._baseline_played = played
        return None if played is None else float(self.parts.score(played.returns).mean())

    def try_baseline(self, policy: Policy) -> None:
        """For one step, so that a fault in it shows at once."""
        known = self._step_seconds, self._length
        self._play(policy, Stream.VALIDATION, self.count, -math.inf, 0, self.baseline)
        self._step_seconds, self._length = known

    def duel(self, policy: Policy, rivals: Seats) -> np.ndarray | None:
        """The scores of validation's episodes with these `rivals`. None, if there is no time."""
        if self._cost(self.count) > self._budget - self._clock() - self.reserve():
            return None
        played = self._play(policy, Stream.VALIDATION, self.count, self._budget, rivals=rivals)
        return None if played is None else self.parts.score(played.returns)

    def fresh(self, policy: Policy, folder: Path) -> tuple[np.ndarray, dict[str, Any]] | None:
        """The scores, and all that a summary says of them. `folder` keeps the baseline's trace."""
        until, score = max(self._budget, self._clock() + LAST_SECONDS), self.parts.score
        sides, context = 1 + bool(self.baseline), self.parts.context
        wanted = min(sides * FRESH * self.count, self._allowed(SCORING))
        count = max(FEWEST, self._affordable(wanted, until) // sides)
        count -= count % self.count if count > self.count else 0  # copies play in whole waves
        (folder / trace.KEPT).unlink(missing_ok=True)
        played = self._play(policy, Stream.EVALUATION, count, self._final_deadline())
        if played is None:
            return None
        self._check_ends(played)
        limits, scores = self.config.env.limits, score(played.returns)
        for name in self.parts.collector.meter.costs:  # some report a cost only when it is not 0
            played.costs.setdefault(name, np.zeros_like(played.returns))
        result: dict[str, Any] = {"episodes": count, "costs": costs_of(played, score, limits)}
        recorder = Recorder(context.layout, 1, observations=False)
        theirs = self._play_baseline(policy, Stream.EVALUATION, count, recorder)
        if self.baseline and theirs:
            result["baseline"] = self.baseline.beside(played, theirs, score)
            seed = derive(self.config.seed, Stream.EVALUATION)
            task = trace.task_of(scored_env(self.config))
            own = trace.trace_of(recorder, context.teams[self.parts.scored_team])
            trace.Kept(self.baseline.name, seed, task, own).save(folder)
        return scores, estimate(scores) | result

    def _play_baseline(
        self, policy: Policy, stream: Stream, count: int, recorder: Recorder | None = None
    ) -> Episodes | None:
        if not (baseline := self.baseline):
            return None
        played = self._play(policy, stream, count, self._final_deadline(), 0, baseline, recorder)
        if played and not baseline.has_played:
            refuse_if(self.config.train.baseline, "train.baseline acts for no agent of the team.")
            self.baseline = played = None  # `init` is a rule for another team
        return played

    def _mean_costs(self, policy: Policy, played: Episodes, deadline: float) -> dict[str, float]:
        """More episodes are played while a limit is in doubt, since a few would pick by luck."""
        limits, members = self.config.env.limits, self.parts.score.members
        spent, count = played.spent(members, limits), self.count
        room = MORE_STEPS * self.config.train.eval_every / played.lengths.mean()
        while count + self.count <= room and any(
            abs(x.mean() - limits[name]) < DOUBT * x.std() / count**0.5
            for name, x in spent.items()
            if name in limits
        ):
            if not (more := self._play(policy, Stream.VALIDATION, self.count, deadline, count)):
                break
            added, nothing = more.spent(members, limits), np.zeros(self.count)
            spent = {name: np.append(x, added.get(name, nothing)) for name, x in spent.items()}
            count += self.count
        return {name: float(x.mean()) for name, x in spent.items() if np.isfinite(x).all()}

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
        length = self._length or self._mean_length()
        return episodes * self._step_seconds * max(length, self.parts.collector.lengths.max())

    def _mean_length(self) -> float:
        """Of training's episodes. Until one has ended, they may be as long as the run."""
        progress, unfinished = self.parts.context.progress, self.parts.collector.lengths
        if not progress.episodes:
            return max(progress.steps, 1)
        under_way = unfinished[~self.parts.collector.current.over].sum()
        return max((progress.steps - under_way) / progress.episodes, 1)

    def _validated(self) -> int:
        """The episodes of a validation, with those against two snapshots."""
        return self.count * (len(self._ways) + 4 * bool(self.parts.rivals))

    def _allowed(self, part: float) -> float:
        """The episodes that this `part` of `train.eval_share` pays for so far."""
        if not (share := self.config.train.eval_share):
            return math.inf
        return part * share * self.parts.context.progress.steps // self._mean_length()

    def _affordable(self, wanted: float, deadline: float) -> int:
        return int(min(wanted, (deadline - self._clock()) / max(self._cost(1), 1e-9)))

    def _play(
        self,
        policy: Policy | None,
        stream: Stream,
        count: int,
        deadline: float,
        first: int = 0,
        baseline: Baseline | None = None,
        recorder: Recorder | None = None,
        rivals: Seats | None = None,
    ) -> Episodes | None:
        """`policy` plays for those who learn. None, if the deadline comes first."""
        env, ticks, played = self._make_env(min(count, self.count)), 0, None
        seats = dict.fromkeys(env.agents, policy) | self.parts.opponents | dict(rivals or {})
        limit, began = step_limit(self.config.env), time.perf_counter()

        def tick() -> None:
            nonlocal ticks
            ticks += 1
            self._on_step()
            if ticks > 1 and self._clock() > deadline:
                raise Enough

        line_up: dict = baseline.line_up(seats) if baseline else {"seats": seats}
        line_up["seeds"] = episode_seeds(self.config.seed, stream, range(first, first + count))
        with suppress(Enough):
            played = play(env, **line_up, max_steps=limit, on_step=tick, recorder=recorder)
        self._step_seconds = (time.perf_counter() - began) / (ticks * env.num_envs)
        self._length = ticks * min(1, env.num_envs / count) if played else ticks
        return played


def find_baseline(config: Config, parts: Assembly) -> Baseline | None:
    names, layout = parts.algorithms[parts.scored_team].names, parts.context.layout
    if (given := config.train.baseline) is not None:
        try:
            player = load_player(given, "train.baseline", actor_networks(config))
            return Baseline(given, player, names, layout)
        except MaddpgError as error:
            raise MaddpgError(
                f"train.baseline: {str(error).removeprefix('train.baseline: ')}"
            ) from error
    rule = parts.collector.rule
    return Baseline(config.init, rule.script, names, layout, rule.names) if rule else None

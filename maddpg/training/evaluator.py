"""Playing a run's evaluation episodes, and deciding whether its policy is greedy or stochastic.

Validation always plays the same few episodes and picks the best policy, so its scores flatter.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from maddpg.acting.policy import Policy, forced, require_stochastic
from maddpg.acting.policy_mapping import Seats, load_player
from maddpg.core.errors import MaddpgError, refuse_if
from maddpg.envs.scenarios import Split, whole_laps
from maddpg.evaluation.arena import Arena
from maddpg.evaluation.baseline import Baseline
from maddpg.evaluation.rollout import Episodes
from maddpg.evaluation.statistics import CONCLUSIVE
from maddpg.settings.config import Config, plain
from maddpg.settings.teams import actor_networks
from maddpg.training.allowance import GRACE_SECONDS, Allowance
from maddpg.training.assembly import Assembly
from maddpg.training.run import Run

FRESH = 3  # test episodes for each validation episode
RANDOM_SHARE = 0.1  # of `train.max_seconds`, for random play at the start
DOUBT, MORE_STEPS = 2, 0.5  # standard errors from a bound, and the share of `train.eval_every`
VALIDATING = 0.25  # of `train.eval_share`
LIMIT_SHARE, LIMIT_STEPS = 0.2, 2000  # of the run, and at least, for a test that checks limits
UNKNOWN_EXCESS = 1e9  # of a cost that is missing or infinite in some episodes
OWN_TERMS = ("eval_kwargs", "baseline")


class Validation(NamedTuple):
    samples: bool  # stochastic play won
    played: Episodes
    scores: np.ndarray
    costs: dict[str, float]  # means, over as many episodes as it took to check the limits
    excess: float  # over the limits, as a sum of shares; 0 if all are kept


class Evaluator:
    """Under `train.max_seconds` it plays only as many episodes as there is time for."""

    def __init__(self, run: Run, baseline: Baseline | None, arena: Arena) -> None:
        config, parts = self.config, self.parts = run.config, run.parts
        self.run, self.baseline, self.arena, self.allowance = run, baseline, arena, Allowance(run)
        self.count = arena.count * parts.can_play  # the episodes of a validation
        self._baseline_played: Episodes | None = None  # in validation
        self.validation_starts = np.zeros(0)  # their first observations, as `Starts` has them
        self.terms: list = [self.count, config.train.eval_sample, config.train.eval_opponent]
        if own := {k: x for k, x in plain(config)["train"].items() if k in OWN_TERMS and x}:
            self.terms.append(own)
        actors = [actor for each in parts.algorithms.values() for actor in each.actors]
        self._sample = config.train.eval_sample  # None: validation decides
        if self._sample:
            require_stochastic([Policy(actors, {}, {})], "train.eval_sample=true")
        elif self._sample is None and not any(actor.is_stochastic for actor in actors):
            self._sample = False
        elif self._sample is None and len(parts.context.teams) > 1:
            self._sample = True  # an opponent can exploit whoever is predictable
        self._ways = [False, True] if self._sample is None else [self._sample]
        # Until validation has spoken, choices that were learned as samples stay so. So do all on
        # a small budget, where it may never speak: untried, the greedy ones can jam for good.
        sampled = ("everything", "choices") if config.train.eval_share else ("everything",)
        run.state.draws = any(
            a.architecture.draws in sampled and a.head.has_discrete for a in actors
        )

    def policy(self) -> Policy:
        """The run's, as it now is."""
        with self.run.aside():  # copying a user's network builds one
            policy = self.parts.policy(plain(self.config.env))
        return self.as_scored(policy, self.run.state.draws)

    def as_scored(self, policy: Policy, samples: bool | None = None) -> Policy:
        """`policy` with how it plays. `samples` is what validation found; None keeps its way."""
        parts, agents = self.parts, self.parts.context.layout.agents
        if (samples := samples if self._sample is None else self._sample) is not None:
            policy = forced(policy, samples)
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
            has_neighbours=bool(parts.collector.has_neighbours[0]),
        )

    @property
    def every(self) -> int:
        """The steps between validations: `train.eval_every`, doubled until they are affordable."""
        train, steps = self.config.train, self._validated() * self.allowance.mean_length()
        needed = steps / (VALIDATING * (train.eval_share or math.inf))
        return train.eval_every * 2 ** math.ceil(math.log2(max(needed / train.eval_every, 1)))

    def reserve(self) -> float:
        """The seconds to keep for the last validation and the test."""
        sides = 2 + bool(self.baseline)
        return self.allowance.reserve(len(self._ways) * self.count + sides * self.test_episodes())

    def random_scores(self) -> list[float]:
        """On the episodes of validation, or on none if they would take too long."""
        played = self.play([self.side(None)], seconds=RANDOM_SHARE * self.allowance.seconds)
        return self.parts.score(played[0].returns).tolist() if played else []

    def validate(self, policy: Policy, last: bool) -> Validation | None:
        """Whether `policy` should sample, and how it then plays. None, if there is no time."""
        allowance, tried = self.allowance, []
        room = max(allowance.left, GRACE_SECONDS) / 2 if last else allowance.left - self.reserve()
        if not self.count or allowance.cost(len(self._ways) * self.count) > room:
            return None
        pretraining = self.parts.pretraining  # its clone is kept as the best until that is beaten
        is_clone = pretraining and pretraining.stage.first_scores is None
        is_first = is_clone or not self.run.progress.steps
        if not is_first and self._validated() > allowance.by_steps(1):
            return None
        for samples in self._ways:
            if not (played := self.play([side := self.side(forced(policy, samples))])):
                return None
            costs, excess = self._costs(side, played[0], self.run.clock() + room / 4)
            scores = self.parts.score(played[0].returns)
            tried.append(Validation(samples, played[0], scores, costs, excess))
        # Luck cancels in pairs, and a lead within what is left of it is none.
        gains = tried[-1].scores - tried[0].scores
        better = tried[-1 if gains.mean() > standard_error(gains) else 0]
        chosen = min(better, *tried, key=lambda each: each.excess)
        self.check_ends(chosen.played)
        self.validation_starts = chosen.played.starts[:, 1]
        return chosen

    def baseline_scores(self, policy: Policy) -> np.ndarray | None:
        """On the episodes of validation."""
        if not (baseline := self.baseline):
            return None
        if not (played := self._baseline_played):
            if (
                not (found := self.play([self.side(policy, baseline)]))
                or not self.baseline_has_played()
            ):
                return None
            played = found[0]
        others = {*self.parts.context.layout.names} - {*baseline.names, *self.parts.opponents}
        if not (others or baseline.leaves_out):  # no learner had a part, so it will not change
            self._baseline_played = played
        return self.parts.score(played.returns)

    def try_baseline(self, policy: Policy) -> None:
        """For one step, so that a fault in it shows at once."""
        self.play([self.side(policy, self.baseline)], seconds=-math.inf)

    def duel(self, policy: Policy, rivals: Seats) -> np.ndarray | None:
        """The scores of validation's episodes with these `rivals`. None, if there is no time."""
        if self.allowance.cost(self.count) > self.allowance.left - self.reserve():
            return None
        side = {"seats": {**self.side(policy)["seats"], **rivals}}
        played = self.play([side], seconds=self.allowance.left)
        return self.parts.score(played[0].returns) if played else None

    def baseline_has_played(self) -> bool:
        if self.baseline and not self.baseline.has_played:
            refuse_if(self.config.train.baseline, "train.baseline acts for no agent of the team.")
            self.baseline = None  # `init` is a rule for another team
        return self.baseline is not None

    def _costs(self, side: dict, played: Episodes, deadline: float) -> tuple[dict, float]:
        """The means, and their excess over the limits.

        More episodes are played while a limit is in doubt, since a few would pick by luck.
        """
        limits, members = self.config.env.limits, self.parts.score.members
        room = MORE_STEPS * self.config.train.eval_every / played.lengths.mean()
        rounds, spent = [played], played.spent(members, limits)

        def in_doubt(name: str) -> bool:
            x = spent[name]
            return np.isfinite(x).all() and abs(x.mean() - limits[name]) < DOUBT * standard_error(x)

        while (len(rounds) + 1) * self.count <= room and any(map(in_doubt, limits.keys() & spent)):
            first, seconds = len(rounds) * self.count, deadline - self.run.clock()
            repeats = np.isin(self.arena.ids(first=first), self.arena.ids()).all()
            if repeats or not (more := self.play([side], first=first, seconds=seconds)):
                break
            rounds += more
            spent = Episodes.joined(rounds).spent(members, limits)
        means = {name: float(x.mean()) for name, x in spent.items() if np.isfinite(x).all()}
        # A cost that is never given is 0, but a metric that is never given is unknown.
        meter = self.parts.collector.meter
        known = dict.fromkeys({*meter.costs, *meter.unreported} - spent.keys(), -np.inf) | means
        shares = (
            max(known.get(name, np.inf) - bound, 0) / (abs(bound) or 1)
            for name, bound in limits.items()
        )
        return means, min(sum(shares), UNKNOWN_EXCESS)

    def check_ends(self, played: Episodes) -> None:
        if played.cut_off:
            self.run.warn(
                "cut_off",
                f"{played.cut_off} of {len(played.lengths)} evaluation episodes were cut off at "
                f"{self.arena.max_steps:,} steps, so their scores are of that many steps, and bear "
                "no verdict. Set env.max_steps to end them.",
            )

    def _validated(self) -> int:
        """The episodes of a validation, with those against two snapshots."""
        return self.count * (len(self._ways) + 4 * bool(self.parts.rivals))

    def test_episodes(self) -> int:
        """The episodes of the test, if there is room. It takes many to show that a limit holds."""
        train, count = self.config.train, FRESH * self.config.train.eval_episodes
        if self.config.env.limits:
            steps = max(LIMIT_SHARE * train.steps, LIMIT_STEPS)
            count = max(count, min(CONCLUSIVE, int(steps / self.allowance.mean_length())))
        return whole_laps(self.arena.task.scenarios, "test", count)

    def side(self, policy: Policy | None, baseline: Baseline | None = None) -> dict[str, Any]:
        """`policy` plays for those who learn."""
        seats = dict.fromkeys(self.parts.context.layout.names, policy) | self.parts.opponents
        return baseline.players(seats) if baseline else {"seats": seats}

    def play(
        self,
        sides: list[dict[str, Any]],
        split: Split = "validation",
        count: int = 0,
        first: int = 0,
        seconds: float | None = None,
    ) -> list[Episodes]:
        """For each side. Empty, if the time runs out first."""
        ids = self.arena.ids(split, count, first)
        episodes, num_envs = len(ids) * len(sides), self.arena.copies(len(ids))
        with self.allowance.timing(episodes, num_envs, seconds) as on_step:
            return self.arena.both(ids, *(side | {"on_step": on_step} for side in sides))
        return []


def standard_error(values: np.ndarray) -> float:
    return values.std() / len(values) ** 0.5


def find_baseline(config: Config, parts: Assembly) -> Baseline | None:
    names, layout = parts.algorithms[parts.scored_team].names, parts.context.layout
    if (given := config.train.baseline) is not None:
        try:
            player = load_player(given, "train.baseline", actor_networks(config))
            return Baseline(given, player, names, layout)
        except MaddpgError as error:
            reason = str(error).removeprefix("train.baseline: ")
            raise MaddpgError(f"train.baseline: {reason}") from error
    rule = parts.collector.rule
    return Baseline(config.init, rule.script, names, layout, rule.names) if rule else None

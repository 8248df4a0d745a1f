"""How learners that start from a rule or a log become as good as it, before they play.

A rule first plays for them, which gives demonstrations. Their actors then clone its actions, or the
log's. Last, the algorithm pretrains on the same steps, so that its first values mean something.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from maddpg.acting.exploration import NoisyExpert
from maddpg.core.errors import refuse_if
from maddpg.data.columns import cost_column
from maddpg.data.returns import ACTING
from maddpg.data.trajectory import Log
from maddpg.envs.protocol import Observation
from maddpg.learning.algorithm import Algorithm
from maddpg.learning.imitation import BehaviourCloning
from maddpg.training.collector import Collector

STAGE = "apprenticeship"  # the name of its `Stage` in a checkpoint
# A rule plays until it has shown whole episodes, within so many steps and a share of the run.
DEMO_STEPS, DEMO_EPISODES, MOST_DEMO_STEPS, DEMO_SHARE = 4000, 4, 25_000, 0.5
USUAL_CLONING, MOST_CLONING, MOST_PRETRAINING = 4000, 20_000, 30_000  # updates
UPDATES_AT_ONCE = 32
# The shares of `train.max_seconds` by which each stage must end.
DEMO_TIME, CLONING_TIME, PRETRAINING_TIME = 0.2, 0.45, 0.7
DIP, SETBACK = 0.003, 0.3  # a share of the clone's score, and of the run
ROWS_AT_ONCE = 10_000


@dataclass
class Stage:
    logged: int = 0  # rows of the replay that came from a table, or that a rule may fill
    rows: int = 0  # to learn from; 0 while the rule still plays
    copied: float = 0.0  # the share of behaviour cloning that is done
    studied: float = 0.0  # and that of the pretraining after it
    first_scores: list[float] | None = None  # of the clone, in validation
    terms: list | None = None  # on which those were measured


class Pretraining:
    def __init__(
        self, algorithms: Sequence[Algorithm], collector: Collector, log: Log | None
    ) -> None:
        self.algorithms, self.collector = algorithms, collector
        self.context, self.stage = algorithms[0].context, Stage()
        self.stage.logged = self.context.replay.capacity if collector.rule else 0
        self._clonings = [BehaviourCloning(each) for each in algorithms]
        learners = [name for each in algorithms for name in each.names]
        self._noisy_expert = NoisyExpert(learners, self.context.layout, self.context.rng)
        if log:
            self._read(log)

    @property
    def is_over(self) -> bool:
        return self.stage.studied >= 1

    def _read(self, log: Log) -> None:
        context, collector, seen = self.context, self.collector, log.observation
        episode = np.cumsum(log.last) - log.last
        members = None
        if collector.member_draws is not None:
            shape = episode[-1] + 1, len(context.layout.names)
            members = context.rng.integers(2**31, size=shape, dtype=np.int32)[episode]
        log.actions[:] *= collector.seen_actions
        context.replay.load(log, members)
        collector.note_masks(seen)
        firsts = {k: x[np.roll(log.last, 1)] for k, x in vars(seen).items() if x is not None}
        collector.logged_starts.add(Observation(**firsts))
        for name in compress(context.limits, np.isnan(log.costs).all(0)):
            collector.findings[f"unlogged/{name}"] = (
                f"The table has no column {cost_column(name)}, so only play will teach that cost."
            )
        if log.dropped:
            collector.findings["dropped transitions"] = log.dropped
        for start in range(0, len(episode), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            context.moments.observe(Observation(seen.features[rows], seen.acting[rows]))
        context.progress.time_limit = log.time_limit
        context.progress.lengths_vary = log.lengths_vary
        self.stage.logged = len(episode)
        self.stage.rows = int((log.status == ACTING).any(1).sum())

    def wants_demonstrations(self, counted: float, timed: float) -> bool:
        """Given the shares that are gone of the run's steps and of its seconds."""
        steps, rule = self.context.progress.steps, self.collector.rule
        whole = self.context.progress.episodes >= DEMO_EPISODES
        enough = steps >= (DEMO_STEPS if whole else MOST_DEMO_STEPS)
        spent = timed >= DEMO_TIME or (self.context.train.steps and counted >= DEMO_SHARE)
        replay = self.context.replay  # a step takes two rows if it starts an episode
        full = len(replay) + 2 * len(replay.latest) > replay.capacity
        if rule and not self.stage.rows and (enough or (steps and (spent or full))):
            refuse_if(not rule.answered, "The script given as init acts for no agent that learns.")
            self.stage.rows = steps
        self.collector.demonstration = None if self.stage.rows else self._noisy_expert
        return not self.stage.rows

    def learn(self, timed: float) -> None:
        """A moment's behaviour cloning, or of pretraining once that is done."""
        if self.stage.copied < 1:
            self._clone(timed)
        else:
            self._pretrain(timed)

    def set_terms(self, terms: list) -> None:
        if terms != self.stage.terms:
            self.stage.terms, self.stage.first_scores = terms, None

    def watch(self, scores: np.ndarray) -> None:
        """Raise the cloning weight if a validation is below the first, but not under limits."""
        stage, progress = self.stage, self.context.progress
        first = stage.first_scores = stage.first_scores or scores.tolist()
        losses = first - scores
        least = max(DIP * abs(np.mean(first)), losses.std() / len(losses) ** 0.5)
        if losses.mean() > least and not self.context.limits:
            progress.setback = min(progress.setback + SETBACK, progress.share)

    def _clone(self, timed: float) -> None:
        stage = self.stage
        if not stage.copied:
            self.context.announce(f"Learning from {stage.rows:,} steps of init")
        for cloning in self._clonings:
            cloning.update(stage.copied)
        updates = min(2 * stage.rows, np.clip(stage.rows // 2, USUAL_CLONING, MOST_CLONING))
        late = (timed - DEMO_TIME) / (CLONING_TIME - DEMO_TIME)
        stage.copied = float(max(stage.copied + 1 / updates, late))
        for cloning in self._clonings if stage.copied >= 1 else ():
            cloning.finish()

    def _pretrain(self, timed: float) -> None:
        stage, context = self.stage, self.context
        alone = not context.train.steps  # no training follows
        if alone and self.collector.rule:  # a clone of the rule is all that was asked for
            stage.studied = 1
            return
        context.pretraining_updates = min(stage.rows, MOST_PRETRAINING)
        context.progress.spent = stage.studied * alone  # so that the rates fall
        updates = min(UPDATES_AT_ONCE, context.pretraining_updates)
        for algorithm in self.algorithms:
            algorithm.pretrain(updates)
        late = (timed - CLONING_TIME) / ((1 if alone else PRETRAINING_TIME) - CLONING_TIME)
        stage.studied = max(stage.studied + updates / context.pretraining_updates, late)

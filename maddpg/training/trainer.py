"""The training loop."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from maddpg.core.errors import EnvError, MaddpgError
from maddpg.core.user_code import UserCodeError, blame
from maddpg.evaluation.arena import Arena
from maddpg.evaluation.baseline import Baseline
from maddpg.runs.folder import RunFolder
from maddpg.runs.observers import Observer
from maddpg.settings.config import Config
from maddpg.training.assembly import Assembly
from maddpg.training.callbacks import Callbacks
from maddpg.training.evaluator import Evaluator
from maddpg.training.final_score import score_run
from maddpg.training.health import Health
from maddpg.training.monitor import Monitor
from maddpg.training.pretraining import Pretraining
from maddpg.training.run import Run
from maddpg.training.saving import Saver
from maddpg.training.selection import Selection
from maddpg.training.stopping import Interrupted
from maddpg.training.summary import summarise

CLOCK_STEP = 0.02  # of a time limit. Coarse, so that a generous one leaves a seed's result as it is
REWIND_SHARE = 0.2  # of the steps so far, in which a schedule could go back to its start


class Trainer(Run):
    def __init__(
        self,
        config: Config,
        parts: Assembly,
        folder: RunFolder,
        arena: Arena,
        observers: Sequence[Observer],
        callbacks: Callbacks,
        baseline: Baseline | None,
    ) -> None:
        super().__init__(config, parts, folder, observers)
        parts.context.announce = cache(self.note)  # once, though each team's algorithm says it
        self.callbacks, self.health = callbacks, Health(self)
        self.evaluator = Evaluator(self, baseline, arena)
        self.monitor = Monitor(self, self.health)
        self.selection = Selection(self, self.evaluator, self.health)
        self.saver = Saver(self, self.selection, self.monitor, lambda: self.summary("running"))

    def run(self) -> None:
        self.start_clock()
        with self.signals:
            try:
                with self.aside():
                    self.selection.prepare()
                if self.parts.pretraining:
                    self._pretrain(self.parts.pretraining)
                self._loop()
            except (Interrupted, EnvError, UserCodeError):
                self.saver.save()
                raise

    def _loop(self) -> None:
        """Each stage catches up with the step count, so the loop can resume from any stage."""
        while True:
            is_spent = self._advance_schedules()
            self.parts.learn(overlap=not self.only_scores)
            done = self._report(is_spent or self.monitor.is_solved or self.only_scores)
            self.saver.snapshot_if_due()
            if done:
                break
            self.saver.save_if_due()
            self.signals.check()
            self._collect()
        self.health.check_end()
        with self.aside():
            score_run(self, self.evaluator, self.health)
        self.saver.save()

    def _pretrain(self, pretraining: Pretraining) -> None:
        while not pretraining.is_over:
            counted, timed = self._spent()
            if pretraining.wants_demonstrations(counted, timed):
                self.monitor.count(self.parts.step())
            else:
                with blame("Learning from init", MaddpgError):
                    pretraining.learn(timed // CLOCK_STEP * CLOCK_STEP)
            self.saver.save_if_due(by_steps=False)
            self.signals.check()

    def _collect(self) -> None:
        self.monitor.count(self.parts.step())
        # This shows only after a budget was raised: rates that had fallen come back gently.
        num_envs, progress = self.parts.collector.env.num_envs, self.progress
        progress.spent -= num_envs / (REWIND_SHARE * progress.steps)

    def _report(self, done: bool) -> bool:
        """Validate and log, if either is due. Returns whether the run is to end here."""
        for kind, message in self.parts.collector.findings.items():
            self.warn(kind, message)
        validates = self.selection.is_due(done)
        logs = done or self.is_due(self.state.logged, self.config.train.log_every)
        if not (validates or logs):
            return done
        with self.aside():
            evaluation = self.selection.validate(done) if validates else {}
            if self.state.logged == self.progress.steps or not (evaluation or logs):
                return done
            record, callbacks = self.monitor.record(evaluation), self.callbacks
            if callbacks and callbacks(record, self.evaluator.policy(), self.warn) and not done:
                self.note("A callback has ended the run.")
                done, record = True, record | ({} if validates else self.selection.validate(True))
            self.monitor.log(record)
        return done

    def _advance_schedules(self) -> bool:
        """Returns whether a budget is spent."""
        counted, timed = self._spent()
        self.progress.spent = max(self.progress.spent, counted, timed // CLOCK_STEP * CLOCK_STEP)
        return max(counted, timed) >= 1

    def _spent(self) -> tuple[float, float]:
        """The shares that are gone of the run's steps or episodes, and of its seconds."""
        train, progress = self.config.train, self.progress
        seconds = (train.max_seconds or np.inf) - self.evaluator.reserve()
        episodes = progress.episodes / (train.episodes or np.inf)
        steps = progress.steps / train.steps if train.steps else 1
        return float(max(steps, episodes)), self.clock() / seconds

    def restore(self, same_code: bool = False, only_score: bool = False) -> None:
        """Go on from the checkpoint, if there is one. `same_code`: this process left it."""
        self.saver.restore()
        self.selection.resume(same_code, only_score, bool(self.callbacks))

    def summary(self, status: str, error: str | None = None) -> dict[str, Any]:
        saved = {"checkpoint_steps": self.saver.saved_steps}
        head = {"status": status, "error": error, **self.monitor.counters()}
        return head | summarise(self, self.evaluator) | saved

"""When updates from the replay fall due, and how they change as a run goes on."""

import numpy as np

from maddpg.core.schedules import Falling, Progress
from maddpg.data.trajectory import Trajectory
from maddpg.learning.settings import ReplaySettings

EAGER_STEPS, LATER_EVERY = 5000, 4  # of update_every=auto


class Clock:
    def __init__(self, settings: ReplaySettings, progress: Progress) -> None:
        self.settings, self.progress = settings, progress
        self.every = LATER_EVERY if settings.update_every == "auto" else settings.update_every
        self.skipped = np.zeros(1, np.int64)  # updates that fell due during the warm-up
        self.rounds = np.zeros(1, np.int64)  # that have fallen due by update_clock=episode
        self.pretrained = np.zeros(1, np.int64)  # updates on demonstrations

    def observe(self, trajectory: Trajectory) -> None:
        if self.settings.update_clock == "episode" and (every := self.every):
            self.rounds += sum((each.age % every == 0).sum() for each in trajectory)

    def due(self) -> int:
        """How many updates should have been made by now."""
        settings, progress = self.settings, self.progress
        clocks = (
            (self._ticks(progress.steps), self.every if settings.update_clock == "run" else None),
            (int(self.rounds[0]), 1),
            (progress.episodes, settings.update_every_episodes),
        )
        due = settings.updates * sum(elapsed // every for elapsed, every in clocks if every)
        if progress.steps <= settings.warmup_steps:
            self.skipped[0] = due
        return due - int(self.skipped[0]) + int(self.pretrained[0])

    def pretrain(self, updates: int) -> None:
        """So many more fall due, in place of those that the steps so far would have brought."""
        owed = self.due() - self.pretrained
        self.skipped += owed
        self.pretrained += updates

    def expected(self, steps: int) -> float:
        """By `steps`, at least. Episodes may grow much longer, so those that count are left out."""
        settings = self.settings
        ticks = self._ticks(steps) - settings.warmup_steps
        return settings.updates * ticks / (self.every or np.inf)

    def actor_lr_factor(self, updates: float) -> float:
        if not getattr(self.settings, "patient_actors", False):
            return 1
        schedule = self.settings.lr_scale
        scale = schedule.value(self.progress, self.due()) / schedule.start if schedule.start else 1
        if self.progress.first_length and schedule != Falling():
            scale = 1
        rise = min(1, max(updates / 2000, self.progress.episodes / 50))
        return rise**2 * min(1, 2 * scale)

    def forgotten(self) -> float:
        """The oldest share of the run's steps, which is no longer sampled."""
        if (share := self.settings.forget) == "auto":
            share = 0 if self.progress.lengths_vary or self.settings.priority.enabled else 0.5
        return share * self.progress.share * (self.progress.steps > 0)

    def state(self) -> dict:
        return {"skipped": self.skipped, "rounds": self.rounds, "studied": self.pretrained}

    def _ticks(self, steps: int) -> int:
        """Steps, with the eager ones counted several times."""
        eager = min(max(steps - self.settings.warmup_steps, 0), EAGER_STEPS)
        auto = self.settings.update_every == "auto" and self.settings.update_clock == "run"
        return steps + (LATER_EVERY - 1) * eager * auto

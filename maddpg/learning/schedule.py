"""When updates from the replay fall due."""

import numpy as np

from maddpg.core.schedules import Progress
from maddpg.data.trajectory import Trajectory
from maddpg.learning.settings import ReplaySettings


class Clock:
    def __init__(self, settings: ReplaySettings, progress: Progress) -> None:
        self.settings, self.progress = settings, progress
        self.skipped = np.zeros(1, np.int64)  # updates that fell due during the warm-up
        self.rounds = np.zeros(1, np.int64)  # that have fallen due by update_clock=episode

    def observe(self, trajectory: Trajectory) -> None:
        if self.settings.update_clock == "episode" and (every := self.settings.update_every):
            self.rounds += sum((each.age % every == 0).sum() for each in trajectory)

    def due(self) -> int:
        """How many updates should have been made by now."""
        settings, progress = self.settings, self.progress
        clocks = (
            (progress.steps, settings.update_every if settings.update_clock == "run" else None),
            (int(self.rounds[0]), 1),
            (progress.episodes, settings.update_every_episodes),
        )
        due = settings.updates * sum(elapsed // every for elapsed, every in clocks if every)
        if progress.steps <= settings.warmup_steps:
            self.skipped[0] = due
        return due - int(self.skipped[0])

    def expected(self, steps: int) -> float:
        """By `steps`, at least. Episodes may grow much longer, so those that count are left out."""
        settings = self.settings
        return (
            settings.updates * (steps - settings.warmup_steps) / (settings.update_every or np.inf)
        )

    def state(self) -> dict:
        return {"skipped": self.skipped, "rounds": self.rounds}

"""What the trainer and its helpers share: a run's parts, its state, its clock and its messages."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from maddpg.acting.policy import Policy
from maddpg.acting.policy_files import DESCRIPTION
from maddpg.envs.episodes import Stream, derive
from maddpg.runs.folder import RunFolder
from maddpg.runs.observers import Observer
from maddpg.settings.config import Config
from maddpg.settings.teams import actor_networks
from maddpg.training.assembly import Assembly, global_generators
from maddpg.training.stopping import StopSignals


@dataclass
class RunState:
    """What a run has done and measured so far. Checkpoints store it under these names."""

    # The step at which each was last done.
    logged: int = 0
    evaluated: int = 0
    snapshot: int = 0
    saved: int = 0
    scored: int = -1

    snapshot_share: float = 0.0  # of the run, at that snapshot
    seconds: float = 0.0
    solved_episode: int | None = None
    solved_seconds: float | None = None
    judged_by: list[Any] | None = None  # the settings behind the scores below
    draws: bool = False  # whether stochastic play won the latest validation
    best_score: float | None = None
    best_excess: float = 0.0  # of that policy, over `env.limits`
    last_score: float | None = None
    last_shortfall: float = 0.0  # of that score from the baseline's, if it is beyond the noise
    random_scores: list[float] | None = None  # of random play, in validation
    final: dict[str, Any] | None = None  # the estimate on fresh episodes, at step `scored`
    streaks: dict[str, int] = field(default_factory=dict)  # how long each symptom has lasted
    warnings: dict[str, str] = field(default_factory=dict)  # by kind, so that each comes once


class Run:
    def __init__(
        self, config: Config, parts: Assembly, folder: RunFolder, observers: Sequence[Observer]
    ) -> None:
        self.config, self.parts, self.folder, self.observers = config, parts, folder, observers
        self.progress, self.state, self.signals = parts.context.progress, RunState(), StopSignals()
        self.only_scores = False  # it had finished, and is not to train on
        self.scored_since = 0  # validations before this step had another opponent or task
        if parts.pretraining:  # it has something to show at step 0
            self.state.logged = self.state.evaluated = -1

    @property
    def best(self) -> Path:
        return self.folder.policies / "best"

    def load_best(self) -> Policy | None:
        exists = (self.best / DESCRIPTION).exists()
        return Policy.load(self.best, actor_networks(self.config)) if exists else None

    def start_clock(self) -> None:
        self._start = time.perf_counter() - self.state.seconds

    def clock(self) -> float:
        if not self.only_scores:
            self.state.seconds = time.perf_counter() - self._start
        return self.state.seconds

    def is_due(self, last: int, every: int) -> bool:
        return self.progress.steps // every > last // every

    def note(self, message: str) -> None:
        for observer in self.observers:
            observer.note(message)

    def warn(self, kind: str, message: str) -> None:
        if kind not in self.state.warnings:
            self.state.warnings[kind] = message
            self.note(f"Warning: {message}")

    def withdraw(self, *kinds: str) -> None:
        """Warnings that no longer hold, as those from before a resume may not."""
        for kind in kinds:
            self.state.warnings.pop(kind, None)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Keep whatever watches the run away from the random numbers that it trains with.

        Inside, the global generators, which a user's code may use, are seeded for this step.
        """
        self.parts.settle()
        context = self.parts.context
        seed = derive(self.config.seed, Stream.GLOBAL, 1 + self.progress.steps)
        with ExitStack() as after:
            after.callback(random.setstate, random.getstate())
            after.callback(np.random.set_state, np.random.get_state())
            after.callback(context.generator.set_state, context.generator.get_state())
            random.seed(seed)
            np.random.seed(seed)
            for generator in global_generators(context.device):
                after.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)
            yield

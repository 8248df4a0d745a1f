"""What a run has done and measured so far. It is saved with each checkpoint."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class RunState:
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
    draws: bool = False  # the way of playing that won the latest validation
    best_score: float | None = None
    best_excess: float = 0.0  # of that policy, over `env.limits`
    last_score: float | None = None
    last_shortfall: float = 0.0  # of that score from the baseline's, if it is beyond the noise
    random_scores: list[float] | None = None  # of random play, in validation
    final: dict[str, Any] | None = None  # the estimate on fresh episodes, at step `scored`
    streaks: dict[str, int] = field(default_factory=dict)  # how long each symptom has lasted
    warnings: dict[str, str] = field(default_factory=dict)  # by kind, so that each comes once

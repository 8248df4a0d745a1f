"""How many evaluation episodes a run can afford, by `train.eval_share` and `train.max_seconds`."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from maddpg.evaluation.rollout import Enough
from maddpg.training.run import Run

# Of `train.max_seconds`: the most that is set aside for the end, and the overrun at which an
# evaluation is given up.
CLOSING_SHARE, GRACE_SHARE, GRACE_SECONDS = 0.3, 0.05, 3


class Allowance:
    def __init__(self, run: Run) -> None:
        self._run, self._collector = run, run.parts.collector
        self.seconds = run.config.train.max_seconds or math.inf
        self._step_seconds = self._length = 0.0  # of one environment, in the latest evaluation
        self._was_whole = False  # or its length is only a lower bound

    @property
    def left(self) -> float:
        return self.seconds - self._run.clock()

    def mean_length(self) -> float:
        """Of training's episodes. Until one has ended, they may be as long as the run."""
        collector, progress = self._collector, self._collector.progress
        if not progress.episodes:
            return max(progress.steps, 1)
        under_way = collector.lengths[~collector.current.over].sum()
        return max((progress.steps - under_way) / progress.episodes, 1)

    def by_steps(self, part: float) -> float:
        """The episodes that this `part` of `train.eval_share` pays for so far."""
        if not (share := self._run.config.train.eval_share):
            return math.inf
        return part * share * self._collector.progress.steps // self.mean_length()

    def in_time(self, wanted: float, seconds: float) -> int:
        return int(min(wanted, seconds / max(self.cost(1), 1e-9)))

    def cost(self, episodes: int) -> float:
        """In seconds. Episodes may have grown since the latest evaluation, as training's show."""
        steps = self._collector.progress.steps
        step_seconds = self._step_seconds or (self._run.clock() / steps / 2 if steps else 0)
        usual = 0 if self._was_whole else self.mean_length()
        length = max(self._length, usual, self._collector.lengths.max())
        return episodes * step_seconds * length

    def reserve(self, episodes: int) -> float:
        return min(self.cost(episodes), CLOSING_SHARE * self.seconds)

    @contextmanager
    def timing(self, episodes: int, num_envs: int, seconds: float | None) -> Iterator[Callable]:
        """Gives an `on_step` that leaves the block after `seconds`, or past the run's limit."""
        if seconds is None:
            seconds = max(self.left, 0) + max(GRACE_SECONDS, GRACE_SHARE * self.seconds)
        deadline, began, ticks, ended = self._run.clock() + seconds, time.perf_counter(), 0, False

        def on_step() -> None:
            nonlocal ticks, began
            ticks, began = ticks + 1, began if ticks else time.perf_counter()
            self._run.signals.check()
            if ticks > 1 and self._run.clock() > deadline:
                raise Enough

        with suppress(Enough):
            yield on_step
            ended = True
        if ticks > 2 or ended:
            self._step_seconds = (time.perf_counter() - began) / (ticks * num_envs)
            self._length = ticks * min(1, num_envs / episodes) if ended else ticks
            self._was_whole = ended

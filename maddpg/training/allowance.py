"""How many evaluation episodes a run can afford, by `train.eval_share` and `train.max_seconds`."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from maddpg.evaluation.rollout import Enough
from maddpg.settings.config import TrainConfig
from maddpg.training.collector import Collector

# Of `train.max_seconds`: the most that is set aside for the end, and the overrun at which an
# evaluation is given up.
CLOSING_SHARE, GRACE_SHARE, GRACE_SECONDS = 0.3, 0.05, 3


class Allowance:
    def __init__(
        self,
        train: TrainConfig,
        collector: Collector,
        clock: Callable[[], float],
        on_step: Callable[[], None],
    ) -> None:
        self._train, self._collector, self._on_step = train, collector, on_step
        self.clock, self.seconds = clock, train.max_seconds or math.inf
        self._step_seconds = self._length = 0.0  # of one copy, in the latest evaluation

    @property
    def left(self) -> float:
        return self.seconds - self.clock()

    def mean_length(self) -> float:
        """Of training's episodes. Until one has ended, they may be as long as the run."""
        collector, progress = self._collector, self._collector.progress
        if not progress.episodes:
            return max(progress.steps, 1)
        under_way = collector.lengths[~collector.current.over].sum()
        return max((progress.steps - under_way) / progress.episodes, 1)

    def by_steps(self, part: float) -> float:
        """The episodes that this `part` of `train.eval_share` pays for so far."""
        if not (share := self._train.eval_share):
            return math.inf
        return part * share * self._collector.progress.steps // self.mean_length()

    def in_time(self, wanted: float, seconds: float) -> int:
        return int(min(wanted, seconds / max(self.cost(1), 1e-9)))

    def cost(self, episodes: int) -> float:
        """In seconds. Episodes may have grown since the latest evaluation, as training's show."""
        steps = self._collector.progress.steps
        step_seconds = self._step_seconds or (self.clock() / steps / 2 if steps else 0)
        length = max(self._length or self.mean_length(), self._collector.lengths.max())
        return episodes * step_seconds * length

    def reserve(self, episodes: int) -> float:
        return min(self.cost(episodes), CLOSING_SHARE * self.seconds)

    @contextmanager
    def timing(self, episodes: int, copies: int, seconds: float | None) -> Iterator[Callable]:
        """Gives an `on_step` that leaves the block after `seconds`, or past the run's limit."""
        if seconds is None:
            seconds = max(self.left, 0) + max(GRACE_SECONDS, GRACE_SHARE * self.seconds)
        deadline, began, ticks, ended = self.clock() + seconds, time.perf_counter(), 0, False

        def on_step() -> None:
            nonlocal ticks, began
            ticks, began = ticks + 1, began if ticks else time.perf_counter()
            self._on_step()
            if ticks > 1 and self.clock() > deadline:
                raise Enough

        with suppress(Enough):
            yield on_step
            ended = True
        if ticks > 2 or ended:
            self._step_seconds = (time.perf_counter() - began) / (ticks * copies)
            self._length = ticks * min(1, copies / episodes) if ended else ticks

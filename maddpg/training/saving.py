"""A run's checkpoints and its snapshots of the policy: when they are due, and what they hold."""

from collections.abc import Callable
from typing import Any

from maddpg.core.errors import MaddpgError, NotFiniteError
from maddpg.runs.checkpoint import Checkpoint
from maddpg.training.monitor import Monitor
from maddpg.training.run import Run
from maddpg.training.selection import Selection

SNAPSHOTS = 10
MIN_SAVE_SECONDS = 60
SAVE_RATIO = 40  # by default a save waits for this many times as long as the last one took


class Saver:
    def __init__(
        self, run: Run, selection: Selection, monitor: Monitor, summary: Callable[[], dict]
    ) -> None:
        self.run, self.selection, self.monitor, self.summary = run, selection, monitor, summary
        self.checkpoint = Checkpoint(lambda: run.folder.checkpoint)
        self._next_save = MIN_SAVE_SECONDS

    @property
    def saved_steps(self) -> int | None:
        return self.checkpoint.values.get("ledger", {}).get("saved")

    def save_if_due(self, by_steps: bool = True) -> None:
        run, every = self.run, by_steps and self.run.config.train.checkpoint_every
        if run.is_due(run.state.saved, every) if every else run.state.seconds >= self._next_save:
            self.save()

    def save(self) -> None:
        run, parts, steps = self.run, self.run.parts, self.run.progress.steps
        began, policy = run.clock(), self.selection.evaluator.policy()
        for algorithm in parts.algorithms.values():
            if not algorithm.is_finite():
                names = ", ".join(algorithm.names)
                raise NotFiniteError(f"The weights of {names} are not finite at step {steps}.")
        run.state.saved, replay = steps, parts.context.replay
        run.folder.sync_metrics()
        sized = {"history": parts.collector.log.saved(), "packed": replay.packed_state()}
        self.checkpoint.save(self._state() | {"replay": replay.state()} | sized)
        policy.save(run.folder.policies / "last")
        if not self.selection.evaluator.count and steps > run.state.evaluated:
            self.selection.retire_best()
        run.folder.write_summary(self.summary())
        wait = max(MIN_SAVE_SECONDS, SAVE_RATIO * (run.clock() - began))
        self._next_save = int(run.clock() + wait)

    def restore(self) -> None:
        run, checkpoint, replay = self.run, self.checkpoint, self.run.parts.context.replay
        if checkpoint.exists():
            checkpoint.restore(self._state())
            checkpoint.restore({"replay": replay.state()})  # whose size is known only now
            replay.restore_packed(checkpoint.tensor, checkpoint.version > 5)
            history = list(checkpoint.tensor("history").numpy().copy())
            if lost := run.parts.collector.restore_episodes(history):
                run.note(
                    f"The environment is not deterministic: {lost} unfinished episodes did not "
                    "replay from their seeds and actions, so they start afresh."
                )
        elif run.folder.has_work():
            raise MaddpgError(
                f"{checkpoint.state_file} is missing, so the run cannot go on. To start a new "
                f"run from its policy, pass init={run.folder.path}"
            )
        self._next_save += int(run.state.seconds)
        if not run.folder.rewind_metrics(run.state.logged):
            run.note(f"{run.folder.metrics} was cut or damaged. Its whole lines are kept.")

    def snapshot_if_due(self) -> None:
        """By default at each tenth of the run, whichever budget is to end it."""
        train, state, progress = self.run.config.train, self.run.state, self.run.progress
        every = train.snapshot_every or max(train.steps // SNAPSHOTS, 1)
        by_share = not train.snapshot_every and progress.spent > progress.steps / (train.steps or 1)
        before, now = (int(SNAPSHOTS * x + 1e-9) for x in (state.snapshot_share, progress.share))
        is_new_tenth = by_share and now > before and progress.steps > state.snapshot
        if is_new_tenth or self.run.is_due(state.snapshot, every):
            self.selection.evaluator.policy().save(
                self.run.folder.policies / f"step_{progress.steps}"
            )
            state.snapshot, state.snapshot_share = progress.steps, progress.share

    def _state(self) -> dict[str, Any]:
        return {"ledger": self.run.state, "recent": self.monitor.recent} | self.run.parts.state()

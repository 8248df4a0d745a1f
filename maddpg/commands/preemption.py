"""Saving a checkpoint before submitit requeues a job."""

import signal
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from maddpg.runs.observers import Observer
from maddpg.training.stopping import Interrupted

T = TypeVar("T")


def outlast(train: Callable[[Sequence[Observer]], T]) -> T:
    """Call `train`, which must go on from its checkpoint, in a job that submitit started.

    On its warning signal, submitit would requeue and exit in the middle of an update, so that
    waits for the save. It ignores SIGTERM, since Slurm sends that both to pre-empt and to cancel,
    and the next signal tells which. So SIGTERM saves and trains on.
    """
    import submitit

    number = getattr(signal, f"SIG{submitit.JobEnvironment.USR_SIG}")
    warning = _Warning()
    requeue: Any = signal.signal(number, warning.receive)
    try:
        while True:
            try:
                return train([warning])
            except Interrupted as stop:
                if warning.received:
                    requeue(number, None)  # exits
                if stop.exit_code != 128 + signal.SIGTERM:
                    raise
    finally:
        signal.signal(number, requeue)


class _Warning(Observer):
    received = False

    def receive(self, *signal_and_frame: object) -> None:
        self.received = True
        signal.raise_signal(signal.SIGTERM)  # the training loop stops at its next step

    def log(self, record: dict[str, Any]) -> None:
        if self.received:  # it came while the run was being set up
            raise Interrupted(signal.SIGTERM)

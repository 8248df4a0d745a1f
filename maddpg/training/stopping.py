"""Ctrl-C, SIGTERM and SIGHUP, deferred to a moment at which the run can be saved."""

import os
import select
import signal
import threading
from contextlib import suppress
from types import FrameType
from typing import Any

from maddpg.envs.factory import in_environment

GRACE_SECONDS = 3  # for the environment's call in progress to return
POSIX = os.name == "posix"


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_code = 128 + number


class StopSignals:
    """A stuck environment's call is abandoned. A second Ctrl-C stops at once, without saving."""

    def __init__(self) -> None:
        self._received: int | None = None
        self._previous: dict[int, Any] = {}
        self._answered = False

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if POSIX and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
                numbers.append(signal.SIGHUP)
            for number in numbers:
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        while self._previous:  # a signal that arrives now may still add the alarm
            number = next(iter(self._previous))
            if POSIX and number == signal.SIGALRM:
                signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(number, self._previous.pop(number) or signal.SIG_DFL)

    def check(self) -> None:
        if self._received is not None:
            raise Interrupted(self._received)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._received is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number
        if POSIX and signal.SIGALRM not in self._previous:
            self._previous[signal.SIGALRM] = signal.signal(signal.SIGALRM, self._abandon_call)
            signal.setitimer(signal.ITIMER_REAL, GRACE_SECONDS, GRACE_SECONDS)
        if POSIX and number == signal.SIGHUP:
            # Both the shell and the kernel send one, and the second must not cut the save short.
            self._previous[number] = signal.SIG_IGN
            _discard_closed_output()

    def _abandon_call(self, number: int, frame: FrameType | None) -> None:
        if in_environment.get():  # anywhere else, the run's state may be half changed
            self.check()
        if self._received == signal.SIGINT and not self._answered:
            self._answered = True
            with suppress(OSError):  # print is not safe in a signal's handler
                os.write(2, b"\nStopping once the run is saved. Ctrl-C again stops without that.\n")


def _discard_closed_output() -> None:
    """Printing to a closed terminal raises."""
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLHUP | select.POLLERR)
    with open(os.devnull, "wb") as nowhere:
        for descriptor, _ in outputs.poll(0):
            os.dup2(nowhere.fileno(), descriptor)

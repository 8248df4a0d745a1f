"""Parallel environments spread over worker processes."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any

import numpy as np

from maddpg.core.errors import EnvError, MaddpgError, describe
from maddpg.envs import pickling
from maddpg.envs.protocol import BatchedEnv, Observation, Step
from maddpg.envs.tensors import OnHost

DESCRIPTION = ["agents", "observation_spaces", "action_spaces", "state_space"]
DESCRIPTION += ["render_fps", "consecutive_seeds", "has_slots"]
POLL_SECONDS = 0.2
CLOSE_SECONDS = 2
# Schedulers signal every process of a job, and the trainer needs its workers until it has saved.
IGNORED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class Worker:
    """A fresh interpreter, so that a user's script needs no `__main__` guard."""

    def __init__(self, number: int) -> None:
        if os.name != "posix":
            raise MaddpgError("env.workers needs Linux, macOS or WSL. Use env.workers=0 here.")
        self.number = number
        self.pipe, self.process = _spawn(serve)

    def send(self, message: Any) -> None:
        with suppress(ConnectionError):  # `receive` reports the death
            self.pipe.send(message)

    def receive(self) -> Any:
        try:
            while not self.pipe.poll(POLL_SECONDS):
                if self.process.poll() is not None:  # its children may hold the pipe open
                    raise EOFError
            answer = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.stop()
            code = self.process.returncode
            cause = f"exit code {code}" if code >= 0 else signal.Signals(-code).name
            raise EnvError(f"Environment worker {self.number} died: {cause}.") from None
        return result_of(answer, self.number)

    def hang_up(self) -> None:
        self.pipe.close()

    def stop(self, seconds: float = CLOSE_SECONDS) -> None:
        self.hang_up()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def _spawn(main: Callable[[int, int], None]) -> tuple[Connection, subprocess.Popen]:
    """A new interpreter that runs `main`, which is of this module, and a pipe to it."""
    ours, theirs = Pipe()
    code = (
        f"import signal\nfor s in {IGNORED}: signal.signal(signal.Signals[s], signal.SIG_IGN)\n"
        f"from {__name__} import {main.__name__} as main; main({theirs.fileno()}, {os.getpid()})"
    )
    with theirs:
        return ours, subprocess.Popen(
            [sys.executable, "-P", "-c", code],  # -P keeps the working folder off its path
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            env={"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for the trainer, which saves first
        )


class Subprocess:
    """Runs `work(send)` silently: in a fork, which takes milliseconds, or in a new interpreter."""

    def __init__(self, work: Callable[[Callable[[Any], None]], None], fork: bool) -> None:
        if os.name != "posix":
            raise EnvError("This needs Linux, macOS or WSL.")
        if not fork:
            task = pickling.dumps(work)
            self.pipe, process = _spawn(run_subprocess)
            self._child = process.pid
            self._wait: Callable[[], Any] = process.wait
            self.pipe.send_bytes(task)
            return
        (self.pipe, theirs), parent = Pipe(duplex=False), os.getpid()
        with warnings.catch_warnings(action="ignore"):  # of other threads
            self._child = os.fork()
        if not self._child:
            try:
                os.setsid()
                _leave_parent(parent)
                work(theirs.send)
            finally:
                os._exit(0)
        theirs.close()
        self._wait = partial(os.waitpid, self._child, 0)

    def receive(self, seconds: float) -> Any:
        if not self.pipe.poll(seconds):
            raise TimeoutError
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            raise EnvError("The process gave no answer.") from None

    def close(self) -> None:
        self.pipe.close()
        for kill in (os.killpg, os.kill):
            with suppress(ProcessLookupError, PermissionError):
                kill(self._child, signal.SIGKILL)
        with suppress(ChildProcessError):
            self._wait()


def run_subprocess(descriptor: int, parent: int) -> None:
    _leave_parent(parent)
    pipe = Connection(descriptor)
    pipe.recv()(pipe.send)


def _leave_parent(parent: int) -> None:
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    sys.stdin = sys.stdout = sys.stderr = silence = open(os.devnull, "r+")  # noqa: SIM115
    for descriptor in range(3):
        os.dup2(silence.fileno(), descriptor)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its pool of threads did not come along


def result_of(answer: tuple[str | None, Any], worker: int) -> Any:
    failure, result = answer
    if failure:
        raise EnvError(f"Environment worker {worker} failed: {failure}")
    return result


class WorkerBatch(BatchedEnv):
    def __init__(
        self, build: Callable[[int], BatchedEnv], num_envs: int, workers: int, kind: Any = Worker
    ) -> None:
        self.num_envs = num_envs
        self._shards = np.array_split(np.arange(num_envs), min(workers, num_envs))
        builder = pickling.dumps(build)
        self.workers = [kind(number) for number in range(len(self._shards))]
        try:
            for worker, shard in zip(self.workers, self._shards, strict=True):
                worker.send((builder, len(shard)))
            descriptions = [worker.receive() for worker in self.workers]
        except BaseException:
            self.close()
            raise
        vars(self).update(descriptions[0])

    def reset(self, indices: np.ndarray, seeds: np.ndarray) -> Observation:
        asked, positions = [], []
        for worker, shard in zip(self.workers, self._shards, strict=True):
            own = np.flatnonzero((indices >= shard[0]) & (indices <= shard[-1]))
            if len(own):
                worker.send(("reset", indices[own] - shard[0], seeds[own]))
                asked.append(worker)
                positions.append(own)
        return _join([worker.receive() for worker in asked], np.argsort(np.concatenate(positions)))

    def step(self, actions: np.ndarray) -> Step:
        for worker, shard in zip(self.workers, self._shards, strict=True):
            worker.send(("step", actions[shard]))
        steps: list[Step] = [worker.receive() for worker in self.workers]
        metrics: dict[str, np.ndarray] = {}
        costs: dict[str, np.ndarray] = {}
        for step, shard in zip(steps, self._shards, strict=True):
            for name, values in step.costs.items():
                costs.setdefault(name, np.zeros((self.num_envs, len(self.agents))))[shard] = values
            for name, values in step.metrics.items():
                metrics.setdefault(name, np.full(self.num_envs, np.nan))[shard] = values
        return Step(
            _join([step.observation for step in steps], slice(None)),
            np.concatenate([step.rewards for step in steps]),
            np.concatenate([step.terminated for step in steps]),
            np.concatenate([step.truncated for step in steps]),
            metrics,
            {kind: found for step in reversed(steps) for kind, found in step.findings.items()},
            costs,
        )

    def give_neighbours(self) -> None:
        for worker in self.workers:
            worker.send(("give_neighbours",))
        for worker in self.workers:
            worker.receive()

    def close(self) -> None:
        for worker in self.workers:
            worker.hang_up()
        deadline = time.monotonic() + CLOSE_SECONDS
        for worker in self.workers:
            worker.stop(max(0, deadline - time.monotonic()))


def _join(parts: Sequence[Observation], order: Any) -> Observation:
    fields = {
        name: np.concatenate([getattr(part, name) for part in parts])[order]
        for name, first in vars(parts[0]).items()
        if first is not None
    }
    return Observation(**fields)


class Host:
    """A worker's own side. The first message builds its batch, and the rest are calls to it."""

    env: Any = None
    simulator: OnHost

    def answer(self, message: tuple) -> tuple[str | None, Any]:
        """What went wrong, or else the result."""
        first, *arguments = message
        try:
            if self.env is not None:
                return None, getattr(self.simulator, first)(*arguments)
            self.env = pickle.loads(first)(*arguments)
            self.simulator = OnHost(self.env)
            return None, {name: getattr(self.env, name) for name in DESCRIPTION}
        except (Exception, SystemExit) as error:
            return str(error) if isinstance(error, MaddpgError) else describe(error), None

    def close(self) -> None:
        if self.env is not None:
            self.env.close()


def serve(descriptor: int, parent: int) -> None:
    """A worker's life: answer calls until the pipe closes."""
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    pipe, host = Connection(descriptor), Host()
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(host.answer(pipe.recv()))
    host.close()


def _exit_with(parent: int) -> None:
    """Leave no orphan, even in the middle of a step that never returns."""
    while os.getppid() == parent:
        time.sleep(POLL_SECONDS)
    os.killpg(0, signal.SIGKILL)

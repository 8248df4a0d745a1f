"""Calls to compiled functions, which wait in a queue and can then run beside Python."""

import ctypes
import os
import threading
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial

import torch
from torch import Tensor

from maddpg.native.program import Kernels, Program
from maddpg.native.tracing import trace


class Function:
    """`function` of tensors like the `examples`, which may change the `state` in place.

    It runs once here, on that state. Its code then builds in the background.
    """

    def __init__(
        self,
        function: Callable[..., Mapping[str, Tensor]],
        examples: Sequence[Tensor],
        state: Iterable[Tensor],
        kernels: Kernels,
    ) -> None:
        self.inputs = [x.clone(memory_format=torch.contiguous_format) for x in examples]
        steps, self.outputs = trace(lambda: function(*self.inputs), [*state, *self.inputs])
        self.program = Program(steps, kernels)
        self.places = [(x.data_ptr(), x.nbytes) for x in (*self.inputs, *self.outputs.values())]

    def wait(self) -> None:
        """Until it is built."""
        self.addresses  # noqa: B018

    @cached_property
    def addresses(self) -> tuple[int, int, int]:
        """Of `copy`, of `call`, and of its calls."""
        copy, call = map(self.program.runtime.address, ("copy", "call"))
        return copy, call, self.program.calls.buffer_info()[0]


class Stream:
    """Results hold their values, and the state may be touched, only after `finish`."""

    def __init__(self) -> None:
        self._calls, self._programs = array("q"), set[Program]()
        self._tensors: list[Tensor] = []  # that the calls point to
        self._running: Future | None = None

    def add(self, function: Function, inputs: Iterable[Tensor]) -> dict[str, Tensor]:
        copy, call, calls = function.addresses
        given = [x.contiguous() for x in inputs]
        results = {name: torch.empty_like(x) for name, x in function.outputs.items()}
        for (address, size), tensor in zip(function.places, given, strict=False):
            self._calls.extend((copy, 3, address, tensor.data_ptr(), size))
        self._calls.extend((call, 1, calls))
        outputs = function.places[len(function.inputs) :]
        for (address, size), tensor in zip(outputs, results.values(), strict=True):
            self._calls.extend((copy, 3, tensor.data_ptr(), address, size))
        self._tensors += [*given, *results.values()]
        self._programs.add(function.program)
        return results

    def start(self) -> None:
        """Run what is queued on another core, if there is one."""
        # Dropout draws from the global generator, as the caller may be about to.
        if _cores() == 1 or any(program.is_random for program in self._programs):
            self.finish()
        elif self._calls:
            self.wait()
            begun = threading.Event()
            self._running = self._thread.submit(self._job(), begun.set)
            begun.wait()  # or the thread could wait milliseconds for Python's lock

    def wait(self) -> None:
        """For what was started."""
        if running := self._running:
            self._running = None
            running.result()

    def finish(self) -> None:
        self.wait()
        if self._calls:
            self._job()(lambda: None)

    def _job(self) -> Callable[[Callable[[], None]], None]:
        """It takes what is queued, and keeps that alive until it has run."""
        job = partial(_run, self._calls, self._programs, self._tensors)
        self._calls, self._programs, self._tensors = array("q"), set(), []
        return job

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "update", torch.init_num_threads)


def _run(calls: array, programs: set[Program], _: list[Tensor], begin: Callable[[], None]) -> None:
    run = next(iter(programs)).runtime.loaded.run
    calls.append(0)
    begin()
    run(ctypes.c_void_p(calls.buffer_info()[0]))
    for program in programs:
        program.check()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

"""Calls to compiled functions, which wait in a queue and can then run beside Python."""

import ctypes
import os
import threading
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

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
        for own, tensor in zip(function.inputs, given, strict=True):
            self._calls.extend((copy, 3, own.data_ptr(), tensor.data_ptr(), own.nbytes))
        self._calls.extend((call, 1, calls))
        for own, tensor in zip(function.outputs.values(), results.values(), strict=True):
            self._calls.extend((copy, 3, tensor.data_ptr(), own.data_ptr(), own.nbytes))
        self._tensors += [*given, *results.values()]
        self._programs.add(function.program)
        return results

    def start(self) -> None:
        """Run what is queued on another core, if there is one."""
        if any(program.is_random for program in self._programs):
            self.finish()  # it draws from the global generator, as the caller may be about to
        elif self._calls and not self._running and _cores() > 1:
            begun = threading.Event()
            self._running = self._thread.submit(self._run, begun.set)
            begun.wait()  # or the thread would wait milliseconds for Python's lock

    def finish(self) -> None:
        if not self._calls:
            return
        if self._running:
            self._running.result()
        else:
            self._run()
        programs, self._running = self._programs, None
        self._calls, self._programs, self._tensors = array("q"), set(), []
        for program in programs:
            if program.failure:
                raise program.failure

    def _run(self, on_start: Callable[[], None] = lambda: None) -> None:
        run = next(iter(self._programs)).runtime.loaded.run
        self._calls.append(0)
        on_start()
        run(ctypes.c_void_p(self._calls.buffer_info()[0]))

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "update", torch.init_num_threads)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

"""A traced function as a list of calls to native code, on memory that is laid out once."""

import ctypes
import struct
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from maddpg.native.codegen import Kernel, kernel
from maddpg.native.fusion import fuse
from maddpg.native.graph import Buffer, Loop, Product, Scalar, Step, TorchCall, View
from maddpg.native.library import HERE, BuildError, Library, runtime

ALIGNMENT = 64
PARALLEL = 2**23  # multiplications, from which threads repay their start
CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
Kernels = dict[str, tuple[Library, str]]  # by a function's body: its library and its name


class Program:
    """`kernels` holds what earlier programs have built, and gains this one's."""

    def __init__(self, traced: Sequence[Step], kernels: Kernels) -> None:
        self.threads, self.steps = torch.get_num_threads(), fuse(traced)
        self.runtime, self._kernels = runtime(self.threads), kernels
        self.is_random = any(isinstance(x, TorchCall) and x.is_random for x in self.steps)
        self._failure: BaseException | None = None  # of a call to torch
        self._outside = ctypes.c_int64()
        self._loops = {x: kernel(x, self.threads) for x in self.steps if isinstance(x, Loop)}
        bodies = dict.fromkeys(each.body for each in self._loops.values())
        if new := {
            body: f"loop{n}" for n, body in enumerate(x for x in bodies if x not in kernels)
        }:
            code = (
                f"void {name}(const int64_t *given) {{\n{body}\n}}" for body, name in new.items()
            )
            library = Library("\n".join([(HERE / "maths.h").read_text(), *code]), 1, self.threads)
            kernels |= {body: (library, name) for body, name in new.items()}
        self._offsets, size = _lay_out(self.steps)
        self._memory = torch.empty(size, dtype=torch.uint8)
        self._callbacks: list[Any] = []

    @cached_property
    def calls(self) -> array:
        """As runtime.c's `run` takes them. It waits for the build."""
        words = array("q")
        for step in self.steps:
            if isinstance(step, Loop):
                function, arguments = self._loop(self._loops[step])
            elif isinstance(step, Product):
                function, arguments = self.runtime.address("product"), self._product(step)
            else:
                function, arguments = self._callback(step), []
            words.extend([function, len(arguments), *arguments])
        words.append(0)
        return words

    def check(self) -> None:
        """Raise what went wrong in the latest runs, which C could not."""
        failure, self._failure = self._failure, None
        if self._outside.value:
            self._outside.value = 0
            raise IndexError("an index is out of range. train.compile=false shows where")
        if failure:
            raise failure

    def _loop(self, own: Kernel) -> tuple[int, list[int]]:
        library, name = self._kernels[own.body]
        return library.address(name), [*map(self._word, own.arguments)]

    def _word(self, argument: View | Scalar | None) -> int:
        if argument is None:
            return ctypes.addressof(self._outside)
        return _bits(argument) if isinstance(argument, Scalar) else self._address(argument)

    def _product(self, step: Product) -> list[int]:
        views = step.out, step.left, step.right
        sizes = *step.left.shape, step.out.shape[2]
        threads = self.threads if step.left.numel * sizes[-1] >= PARALLEL else 1
        return [
            *(x for view in views for x in (self._address(view), *view.strides)),
            *sizes,
            threads,
        ]

    def _callback(self, step: TorchCall) -> int:
        arguments = {name: self._tensors(value) for name, value in step.arguments.items()}
        call = partial(step.operation, **arguments)
        self._callbacks.append(
            CALLBACK(partial(self._call_torch, call, self._tensors(step.results)))
        )
        return ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value or 0

    def _call_torch(self, call: Callable[[], Any], outs: list[Tensor | None], _: Any) -> None:
        try:
            for out, result in zip(outs, tree_leaves(call()), strict=True):
                if out is not None:
                    out.copy_(result)
        except BaseException as error:
            self._failure = self._failure or error

    def _place(self, view: View) -> tuple[torch.UntypedStorage, int]:
        """Its storage, and the byte at which it begins there."""
        start = view.offset * view.dtype.itemsize
        reach = sum(stride * (n - 1) for stride, n in zip(view.strides, view.shape, strict=True))
        if view.numel and start + (reach + 1) * view.dtype.itemsize > view.buffer.size:
            raise BuildError("a step would reach outside its tensor")  # which C would not notice
        if view.buffer.storage is not None:
            return view.buffer.storage, start
        return self._memory.untyped_storage(), self._offsets[view.buffer] + start

    def _address(self, view: View) -> int:
        storage, start = self._place(view)
        return storage.data_ptr() + start

    def _tensors(self, value: Any) -> Any:
        if isinstance(value, View):
            (storage, start), empty = self._place(value), torch.empty(0, dtype=value.dtype)
            return empty.set_(storage, start // value.dtype.itemsize, value.shape, value.strides)
        return [self._tensors(part) for part in value] if isinstance(value, list) else value


def _lay_out(steps: Sequence[Step]) -> tuple[dict[Buffer, int], int]:
    """Each temporary buffer's offset, and the size of all. The memory that was freed last is
    used first, as it is still in the cache."""
    used = [
        [*dict.fromkeys(x.buffer for x in step.reads + step.writes if x.buffer.storage is None)]
        for step in steps
    ]
    last = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
    offsets, free, total = dict[Buffer, int](), defaultdict[int, list[int]](list), 0
    for index, buffers in enumerate(used):
        for buffer in (buffer for buffer in buffers if buffer not in offsets):
            if not free[buffer.size]:
                free[buffer.size].append(total)
                total += (buffer.size // ALIGNMENT + 1) * ALIGNMENT
            offsets[buffer] = free[buffer.size].pop()
        for buffer in (buffer for buffer in buffers if last[buffer] == index):
            free[buffer.size].append(offsets[buffer])
    return offsets, total


def _bits(scalar: Scalar) -> int:
    if scalar.dtype == torch.float32:
        return struct.unpack("i", ctypes.c_float(scalar.value))[0]  # type: ignore[arg-type]
    return int(bool(scalar.value) if scalar.dtype == torch.bool else scalar.value)

"""What a traced function does, as steps that read and write strided views of buffers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

C_TYPES = {
    torch.float32: "float",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.uint8: "uint8_t",
    torch.bool: "uint8_t",
}
_GEOMETRY = torch.empty(2**48, device="meta")  # has shapes and strides, but no memory


@dataclass(eq=False)
class Buffer:
    size: int  # bytes
    storage: torch.UntypedStorage | None = None  # if it outlives a run of the function


class View(NamedTuple):
    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def of(tensor: Tensor, buffer: Buffer) -> "View":
        offset = int(tensor.storage_offset())
        return View(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

    @staticmethod
    def new(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> "View":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return View(Buffer(math.prod(shape) * dtype.itemsize), dtype, tuple(shape), strides)

    @staticmethod
    def constant(tensor: Tensor) -> "View":
        storage = tensor.untyped_storage()
        return View.of(tensor, Buffer(storage.nbytes(), storage))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it holds each element of its buffer once."""
        reached = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size != 1 and stride != reached:
                return False
            reached *= size
        return reached * self.dtype.itemsize == self.buffer.size

    def through(self, method: Callable[..., Tensor], *arguments: Any) -> "View":
        """What a method of tensors that gives a view, such as `Tensor.narrow`, makes of it."""
        own = _GEOMETRY.as_strided(self.shape, self.strides, self.offset)
        return View.of(method(own, *arguments), self.buffer)._replace(dtype=self.dtype)

    def expand(self, shape: Sequence[int]) -> "View":
        own = (x * (size != 1) for x, size in zip(self.strides, self.shape, strict=True))
        strides = (0,) * (len(shape) - len(self.shape)) + tuple(own)
        return self._replace(shape=tuple(shape), strides=strides)


@dataclass(eq=False)
class Scalar:
    """It is passed to the code and not written into it, so that another value needs no build."""

    value: Any
    dtype: torch.dtype


@dataclass(eq=False)
class Formula:
    template: str  # a C expression, with {0} for the first of the `operands`
    dtype: torch.dtype
    operands: Sequence["Expression"] = ()


@dataclass(eq=False)
class Indexed:
    """The element `index * stride` places after each of `view`'s."""

    view: View
    index: "Expression"
    stride: int
    size: int  # of the indexed axis

    @property
    def dtype(self) -> torch.dtype:
        return self.view.dtype


Expression = View | Scalar | Formula | Indexed


def views_in(expression: Expression) -> Iterator[View]:
    if isinstance(expression, View):
        yield expression
    elif isinstance(expression, Indexed):
        yield expression.view
        yield from views_in(expression.index)
    elif isinstance(expression, Formula):
        for operand in dict.fromkeys(expression.operands):
            yield from views_in(operand)


def substitute(expression: Expression, change: Callable[[View], Any]) -> Any:
    """With each view changed. One that is indexed must stay a view."""
    if isinstance(expression, View):
        return change(expression)
    if isinstance(expression, Indexed):
        index = substitute(expression.index, change)
        return replace(expression, view=change(expression.view), index=index)
    if isinstance(expression, Formula):
        changed = {x: substitute(x, change) for x in dict.fromkeys(expression.operands)}
        return replace(expression, operands=[changed[x] for x in expression.operands])
    return expression


@dataclass(eq=False)
class Loop:
    """Stores `value` in each element of `out`. All of its views have one shape.

    It may `combine` that with what is there, by "+", "max" or "min". A reduction does so into a
    view with strides of 0.
    """

    out: View | Indexed
    value: Expression
    combine: str = ""

    @property
    def writes(self) -> list[View]:
        return [next(views_in(self.out))]

    @property
    def reads(self) -> list[View]:
        return [*views_in(self.value), *[*views_in(self.out)][not self.combine :]]


@dataclass(eq=False)
class Product:
    """(S, M, K) times (S, K, N), into rows that are contiguous."""

    out: View
    left: View
    right: View

    @property
    def writes(self) -> list[View]:
        return [self.out]

    @property
    def reads(self) -> list[View]:
        return [self.left, self.right]


@dataclass(eq=False)
class TorchCall:
    """An operation that is left to torch, such as a convolution."""

    operation: Any
    arguments: dict[str, Any]  # by name, with views for tensors
    results: list[View | None]  # for each tensor that it returns, unless it wrote that in place
    reads: list[View]
    writes: list[View]

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.operation.tags


Step = Loop | Product | TorchCall

"""A loop as a function in C, which the C compiler vectorises."""

import math
from typing import NamedTuple

import torch

from maddpg.native.graph import C_TYPES, Expression, Formula, Indexed, Loop, Scalar, View, views_in

LANES = 16
STRIDED = 6  # how much slower a vector is to read or write if its numbers are not adjacent
PARALLEL = 2**17  # elements, from which threads repay their start
COMBINED = {
    "": "{1}",
    "+": "{0} + {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
}


class Kernel(NamedTuple):
    body: str  # of a function of `given`, which is an array of 64-bit words
    # What those words hold: an address, or a number's bits. None is the flag of `within`.
    arguments: list[View | Scalar | None]


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each view, with the one that is written first


def kernel(loop: Loop, threads: int) -> Kernel:
    views = [*dict.fromkeys([*views_in(loop.out), *views_in(loop.value)])]
    *outer, inner = axes = _axes(views)
    writer = _Writer(views, axes)
    value, out = writer.name(loop.value), writer.element(loop.out)
    each = f"for (int64_t i{len(outer)} = 0; i{len(outer)} < {inner.size}; i{len(outer)}++) {{"
    if isinstance(loop.out, Indexed) and writer.varies(loop.out.index):  # two may go to one place
        body = [each, *writer.lines, f"{out} = {COMBINED[loop.combine].format(out, value)}; }}"]
    elif loop.combine and not inner.strides[0]:
        body = [
            f"{_in_registers(loop.out.dtype)} total = {out};",
            f"#pragma omp simd reduction({loop.combine}: total)" * (inner.size >= LANES),
            *(each, *writer.lines, f"total = {COMBINED[loop.combine].format('total', value)}; }}"),
            f"{out} = total;",
        ]
    else:
        stored = f"{out} = {COMBINED[loop.combine].format(out, value)}; }}"
        body = ["#pragma omp simd" * (inner.size >= 4), each, *writer.lines, stored]
    head = [f"for (int64_t i{n} = 0; i{n} < {x.size}; i{n}++) {{" for n, x in enumerate(outer)]
    apart = outer and outer[0].strides[0] and isinstance(loop.out, View)
    if threads > 1 and apart and math.prod(axis.size for axis in axes) >= PARALLEL:
        head.insert(0, f"#pragma omp parallel for num_threads({threads})")
    lines = *writer.declarations, *head, *writer.hoisted, *body, "}" * len(outer)
    return Kernel("\n".join(filter(None, lines)), writer.arguments)


def _axes(views: list[View]) -> list[Axis]:
    """From the outermost to the one that is best to vectorise, with adjacent ones merged."""
    each = zip(views[0].shape, zip(*(view.strides for view in views), strict=True), strict=True)
    merged: list[Axis] = []
    for size, strides in sorted(each, key=lambda axis: sum(axis[1])):
        spans = [tuple(stride * inner.size for stride in inner.strides) for inner in merged]
        if size > 1 and strides in spans:
            inner = merged[spans.index(strides)]
            merged[spans.index(strides)] = inner._replace(size=inner.size * size)
        elif size > 1:
            merged.append(Axis(size, strides))

    def cost(axis: Axis) -> float:
        work = sum(STRIDED if stride > 1 else 1 for stride in axis.strides)
        return work / min(axis.size, LANES)

    inner = min(merged, key=cost, default=Axis(1, (0,) * len(views)))
    return [*(axis for axis in reversed(merged) if axis is not inner), inner]


def _in_registers(dtype: torch.dtype) -> str:
    """Bytes are widened, so that they fill a vector as floats do."""
    return "int32_t" if dtype == torch.bool else C_TYPES[dtype]


class _Writer:
    """Gives each part of an expression a variable, so that no load depends on a condition."""

    def __init__(self, views: list[View], axes: list[Axis]) -> None:
        self.views, self.axes = views, axes
        self.arguments: list[View | Scalar | None] = [*views]
        self.declarations = [
            f"{C_TYPES[view.dtype]} *p{n} = (void *)given[{n}];" for n, view in enumerate(views)
        ]
        self.hoisted, self.lines = list[str](), list[str]()  # before the innermost loop, and in it
        self._names: dict[Expression, str] = {}

    def name(self, expression: Expression) -> str:
        if expression not in self._names:
            kind, lines = _in_registers(expression.dtype), self.lines
            if not self.varies(expression):
                lines = self.hoisted
            if isinstance(expression, Scalar):
                word, lines = f"given[{len(self.arguments)}]", self.declarations
                code = f"(Float){{.bits = {word}}}.number" if kind == "float" else word
                self.arguments.append(expression)
            elif isinstance(expression, Formula):
                code = expression.template.format(*map(self.name, expression.operands))
                code = f"({code}) != 0" if expression.dtype == torch.bool else code
            else:
                code = self.element(expression)
            self._names[expression] = f"x{len(self._names)}"
            lines.append(f"{kind} {self._names[expression]} = {code};")
        return self._names[expression]

    def varies(self, expression: Expression) -> bool:
        """In the innermost loop."""
        strides = self.axes[-1].strides
        return any(strides[self.views.index(view)] for view in views_in(expression))

    def element(self, of: View | Indexed) -> str:
        place = self.views.index(of if isinstance(of, View) else of.view)
        terms = [f"i{n} * {x.strides[place]}" for n, x in enumerate(self.axes) if x.strides[place]]
        if isinstance(of, Indexed):
            index, flag = self.name(of.index), f"(void *)given[{len(self.arguments)}]"
            self.arguments.append(None)
            place_in = f"within({index}, {of.size}, {flag}) * {of.stride}"
            lines = self.lines if self.varies(of.index) else self.hoisted
            lines.append(f"int64_t at{len(self.arguments)} = {place_in};")
            terms.append(f"at{len(self.arguments)}")
        return f"p{place}[{' + '.join(terms) or 0}]"

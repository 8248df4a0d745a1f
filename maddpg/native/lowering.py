"""torch's operations as loops and products.

A rule takes the views for an operation's results, then its arguments in the order of torch's
schema. It yields steps, or raises `NotImplementedError` to leave this case to torch.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from maddpg.native.graph import (
    C_TYPES,
    Expression,
    Formula,
    Indexed,
    Loop,
    Product,
    Step,
    View,
    substitute,
)
from maddpg.native.pointwise import cast, formula, pointwise

Steps = Iterator[Step]
SUM, MAX, MIN = "+", "max", "min"


def lower(func: Any, outs: list, arguments: list, reads: list[View]) -> list[Step] | None:
    """None if it is left to torch."""
    name, views = func._schema.name.removeprefix("aten::").removesuffix("_"), [*filter(None, outs)]
    if name in ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"):
        return []
    unknown = any(view.dtype not in C_TYPES for view in views + reads)
    if unknown or any(argument.is_out for argument in func._schema.arguments):
        return None
    try:
        if (value := pointwise(name, arguments, views[0].dtype)) is not None:
            steps: list[Step] = [_store(views[0], value)]
        else:
            steps = [*RULES.get(f"{name}.{func._overloadname}", RULES[name])(*outs, *arguments)]
    except (KeyError, NotImplementedError):
        return None
    return [step for step in steps if step.writes[0].numel]


def _store(out: View | Indexed, value: Expression, combine: str = "") -> Loop:
    shape = (out if isinstance(out, View) else out.view).shape
    expand = partial(substitute, change=lambda view: view.expand(shape))
    return Loop(expand(out), expand(cast(value, out.dtype)), combine)


def _need(condition: Any) -> None:
    if not condition:
        raise NotImplementedError


def _axes(x: View, axes: int | Sequence[int] | None) -> set[int]:
    axes = [axes] if isinstance(axes, int) else axes or range(len(x.shape))
    return {axis % len(x.shape) for axis in axes if x.shape}


def _kept(x: View, axes: Any) -> list[int]:
    """Its shape after a reduction that keeps the `axes`."""
    reduced = _axes(x, axes)
    return [1 if axis in reduced else size for axis, size in enumerate(x.shape)]


def _reduce(out: View, value: Expression, over: View, axes: Any, combine: str = SUM) -> Steps:
    """`value` has the shape of `over`."""
    most = math.inf if out.dtype == torch.float32 else 1 if out.dtype == torch.bool else 0
    most = most or torch.iinfo(out.dtype).max
    least = -most if out.dtype.is_signed else 0
    yield _store(out, cast({SUM: 0, MAX: least, MIN: most}[combine], out.dtype))
    yield _store(out.through(Tensor.view, _kept(over, axes)).expand(over.shape), value, combine)


def _reduction(combine: str, out: View, x: View, axes: Any = None, *_: Any) -> Steps:
    _need(not isinstance(axes, View))
    yield from _reduce(out, x, x, axes, combine)


def _mean(out: View, x: View, axes: Any = None, *_: Any) -> Steps:
    yield from _reduce(out, formula("{0} * {1}", x, out.numel / max(x.numel, 1)), x, axes)
    _need(x.numel)


def _norm(out: View, x: View, order: float, axes: Any, *_: Any) -> Steps:
    _need(order == 2)
    yield from _reduce(squares := View.new(out.shape), formula("{0} * {0}", x), x, axes)
    yield _store(out, formula("__builtin_sqrtf({0})", squares))


def _extreme(combine: str, best: View | None, where: View, x: View, axis: Any, *_: Any) -> Steps:
    """The first place of the largest or the least."""
    _need(axis is not None and x.shape)
    best, size = best or View.new(where.shape, x.dtype), x.shape[axis]
    yield from _reduce(best, x, x, axis, combine)
    places = _along(View.constant(torch.arange(size, dtype=torch.int32)), axis, x)
    is_best = formula("{0} == {1}", x, best.through(Tensor.view, _kept(x, axis)), dtype=torch.bool)
    place = formula("{0} ? {1} : {2}", is_best, places, size - 1, dtype=torch.int32)
    yield from _reduce(first := View.new(where.shape, torch.int32), place, x, axis, MIN)
    yield _store(where, first)


def _softmax(is_log: bool, out: View, x: View, axis: int, _: bool) -> Steps:
    top, total, factor = (View.new(_kept(x, axis)) for _ in range(3))
    yield from _reduce(top, x, x, axis, MAX)
    yield _store(powers := View.new(x.shape), formula("exp_({0} - {1})", x, top))
    yield from _reduce(total, powers, x, axis)
    yield _store(factor, formula("log_({0})" if is_log else "1 / {0}", total))
    value = ("{0} - {1} - {2}", x, top) if is_log else ("{0} * {1}", powers)
    yield _store(out, formula(*value, factor))


def _softmax_backward(out: View, gradient: View, y: View, axis: int, _: Any) -> Steps:
    total = View.new(_kept(y, axis))
    yield from _reduce(total, formula("{0} * {1}", gradient, y), y, axis)
    yield _store(out, formula("{0} * ({1} - {2})", y, gradient, total))


def _log_softmax_backward(out: View, gradient: View, y: View, axis: int, _: Any) -> Steps:
    yield from _reduce(total := View.new(_kept(y, axis)), gradient, y, axis)
    yield _store(out, formula("{0} - exp_({1}) * {2}", gradient, y, total))


def _layer_norm(*given: Any) -> Steps:
    out, mean, scale, x, shape, weight, bias, epsilon = given
    axes, share = range(-len(shape), 0), 1 / math.prod(shape)
    yield from _mean(mean, x, axes)
    centred, squares = formula("{0} - {1}", x, mean), View.new(mean.shape)
    yield from _reduce(squares, formula("{0} * {0}", centred), x, axes)
    yield _store(scale, formula("1 / __builtin_sqrtf({0} * {1} + {2})", squares, share, epsilon))
    yield _store(out, formula("{0} * {1} * {2} + {3}", centred, scale, weight or 1, bias or 0))


def _layer_norm_backward(*given: Any) -> Steps:
    of_x, of_weight, of_bias, gradient, x, shape, mean, scale, weight, _, _ = given
    axes, rows = range(-len(shape), 0), range(len(x.shape) - len(shape))
    _need(rows)
    normal = formula("({0} - {1}) * {2}", x, mean, scale)
    if of_weight:
        yield from _reduce(of_weight, formula("{0} * {1}", gradient, normal), x, rows)
    if of_bias:
        yield from _reduce(of_bias, gradient, x, rows)
    if of_x:
        inner = formula("{0} * {1}", gradient, weight or 1)
        yield from _reduce(total := View.new(mean.shape), inner, x, axes)
        yield from _reduce(
            along := View.new(mean.shape), formula("{0} * {1}", inner, normal), x, axes
        )
        parts = inner, total, normal, along, 1 / math.prod(shape), scale
        yield _store(of_x, formula("({0} - ({1} + {2} * {3}) * {4}) * {5}", *parts))


def _product(out: View, left: View, right: View) -> Steps:
    _need(out.dtype == torch.float32)
    out, left, right = (x.expand((1, *x.shape)[-3:]) for x in (out, left, right))
    (_, _, inner), columns = left.shape, out.shape[2]
    if inner == 1:
        yield _store(out, formula("{0} * {1}", left, right))
    elif columns == 1 or not inner:
        terms = left.through(Tensor.unsqueeze, 3), right.through(Tensor.unsqueeze, 1)
        yield from _reduce(out, formula("{0} * {1}", *terms), View.new((*left.shape, columns)), 2)
    else:
        _need(out.strides[2] == 1)
        yield Product(out, left, right)


def _affine(out: View, bias: View, left: View, right: View, beta: float, alpha: float) -> Steps:
    _need(beta == alpha == 1)
    yield from _product(product := View.new(out.shape, out.dtype), left, right)
    yield _store(out, formula("{0} + {1}", product, bias))


def _cat(out: View, parts: list[View], axis: int) -> Steps:
    start = 0
    for part in (part for part in parts if part.numel):
        yield _store(out.through(Tensor.narrow, axis, start, part.shape[axis]), part)
        start += part.shape[axis]


def _stack(out: View, parts: list[View], axis: int) -> Steps:
    for index, part in enumerate(parts):
        yield _store(out.through(Tensor.select, axis, index), part)


def _repeat(out: View, x: View, times: list[int]) -> Steps:
    sizes = (1,) * (len(times) - len(x.shape)) + x.shape
    pairs = [size for pair in zip(times, sizes, strict=True) for size in pair]
    single = [size if axis % 2 else 1 for axis, size in enumerate(pairs)]
    yield _store(out.through(Tensor.view, pairs), x.through(Tensor.view, single))


def _in_zeros(method: Callable[..., Tensor], out: View, part: View, _: Any, *where: Any) -> Steps:
    """The gradient of a view."""
    yield _store(out, Formula("0", out.dtype))
    yield _store(out.through(method, *where), part)


def _along(index: View, axis: int, like: View) -> View:
    """A vector, as that `axis` of a tensor that broadcasts to `like`."""
    _need(len(index.shape) == 1 and index.dtype != torch.bool)
    return index.through(Tensor.view, [-1] + [1] * (len(like.shape) - 1 - axis % len(like.shape)))


def _at(x: View, axis: int, index: View, shape: Sequence[int]) -> Indexed:
    _need(x.shape and x.numel)
    strides = [0 if own == axis % len(x.shape) else each for own, each in enumerate(x.strides)]
    start = x._replace(shape=tuple(shape), strides=tuple(strides))
    return Indexed(start, index, x.strides[axis], x.shape[axis])


def _gather(out: View, x: View, axis: int, index: View, _: bool) -> Steps:
    yield _store(out, _at(x, axis, index, out.shape))


def _index_select(out: View, x: View, axis: int, index: View) -> Steps:
    yield _store(out, _at(x, axis, _along(index, axis, x), out.shape))


def _embedding(out: View, table: View, index: View, *_: Any) -> Steps:
    rows = table.expand((1,) * (len(index.shape) - 1) + table.shape)
    yield _store(out, _at(rows, -2, index.through(Tensor.unsqueeze, -1), out.shape))


def _embedding_backward(out: View, gradient: View, index: View, _: int, *rest: Any) -> Steps:
    _need(rest == (-1, False))
    rows = out.expand((1,) * (len(index.shape) - 1) + out.shape)
    yield _store(out, Formula("0", out.dtype))
    yield _store(_at(rows, -2, index.through(Tensor.unsqueeze, -1), gradient.shape), gradient, SUM)


def _scatter(
    combine: str, out: View, x: View, axis: int, index: View, new: Any, *how: str
) -> Steps:
    _need(not how)
    if isinstance(new, View):
        new = new._replace(shape=index.shape)
    yield from [] if x == out else [_store(out, x)]
    yield _store(_at(out, axis, index, index.shape), new, combine)


def _index_add(out: View, x: View, axis: int, index: View, new: View, alpha: float) -> Steps:
    _need(alpha == 1)
    yield from _scatter(SUM, out, x, axis, _along(index, axis, x).expand(new.shape), new)


def _one_index(indices: list[View | None]) -> tuple[int, View]:
    _need(sum(index is not None for index in indices) == 1)
    return next((axis, index) for axis, index in enumerate(indices) if index is not None)


def _index(out: View, x: View, indices: list[View | None]) -> Steps:
    yield from _index_select(out, x, *_one_index(indices))


def _index_put(out: View, x: View, indices: list, new: View, adds: bool, *_: Any) -> Steps:
    axis, index = _one_index(indices)
    shape = (*x.shape[:axis], index.numel, *x.shape[axis + 1 :])
    _need(len(new.shape) <= len(shape))
    index = _along(index, axis, x).expand(shape)
    yield from _scatter(SUM * adds, out, x, axis, index, new.expand(shape))


def _of_bools(combine: str, out: View, x: View, axes: Any = None, *_: Any) -> Steps:
    _need(axes != [])
    yield from _reduce(out, cast(x, torch.bool), x, axes, combine)


# By an operation's name, or by that and its overload's.
RULES: dict[str, Callable[..., Steps]] = {
    "sum": partial(_reduction, SUM),
    "sum.default": lambda out, x, _: _reduction(SUM, out, x),
    "mean": _mean,
    "mean.default": lambda out, x, _: _mean(out, x),
    "amax": partial(_reduction, MAX),
    "amin": partial(_reduction, MIN),
    "max": partial(_reduction, MAX),
    "min": partial(_reduction, MIN),
    "max.dim": partial(_extreme, MAX),
    "min.dim": partial(_extreme, MIN),
    "argmax": partial(_extreme, MAX, None),
    "argmin": partial(_extreme, MIN, None),
    "any": partial(_of_bools, MAX),
    "all": partial(_of_bools, MIN),
    "linalg_vector_norm": _norm,
    "_softmax": partial(_softmax, False),
    "_log_softmax": partial(_softmax, True),
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "mm": _product,
    "bmm": _product,
    "addmm": _affine,
    "baddbmm": _affine,
    "cat": _cat,
    "stack": _stack,
    "repeat": _repeat,
    "slice_backward": partial(_in_zeros, torch.ops.aten.slice),
    "select_backward": partial(_in_zeros, Tensor.select),
    "diagonal_backward": partial(_in_zeros, Tensor.diagonal),
    "gather": _gather,
    "index_select": _index_select,
    "index": _index,
    "embedding": _embedding,
    "embedding_dense_backward": _embedding_backward,
    "scatter": partial(_scatter, ""),
    "scatter_add": partial(_scatter, SUM),
    "index_add": _index_add,
    "index_put": _index_put,
}

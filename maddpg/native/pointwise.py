"""torch's elementwise operations as C expressions. maths.h has the functions that they call."""

from functools import reduce
from typing import Any

import torch

from maddpg.native.graph import Expression, Formula, Scalar

# Operands are numbered as in torch's schema, defaults included. NaN passes through as in torch.
TEMPLATES = {
    "add": "{0} + {2} * {1}",
    "sub": "{0} - {2} * {1}",
    "rsub": "{1} - {2} * {0}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "reciprocal": "1 / {0}",
    "addcmul": "{0} + {3} * {1} * {2}",
    "lerp": "{2} < 0.5f ? {0} + {2} * ({1} - {0}) : {1} - (1 - {2}) * ({1} - {0})",
    "abs": "{0} < 0 ? -{0} : {0}",
    "sign": "({0} > 0) - ({0} < 0)",
    "sgn": "({0} > 0) - ({0} < 0)",
    "floor": "__builtin_floorf({0})",
    "ceil": "__builtin_ceilf({0})",
    "sqrt": "__builtin_sqrtf({0})",
    "rsqrt": "1 / __builtin_sqrtf({0})",
    "exp": "exp_({0})",
    "log": "log_({0})",
    "log1p": "log1p_({0})",
    "tanh": "tanh_({0})",
    "atanh": "(log1p_({0}) - log1p_(-{0})) / 2",
    "tanh_backward": "{0} * (1 - {1} * {1})",
    "sigmoid": "sigmoid_({0})",
    "sigmoid_backward": "{0} * {1} * (1 - {1})",
    "relu": "{0} < 0 ? 0 : {0}",
    "threshold_backward": "{1} <= {2} ? 0 : {0}",
    "leaky_relu": "{0} > 0 ? {0} : {1} * {0}",
    "leaky_relu_backward": "{1} > 0 ? {0} : {2} * {0}",
    "silu": "{0} * sigmoid_({0})",
    "silu_backward": "{0} * sigmoid_({1}) * (1 + {1} * (1 - sigmoid_({1})))",
    "softplus": "{0} * {1} > {2} ? {0} : log1p_(exp_({0} * {1})) / {1}",
    "softplus_backward": "{1} * {2} > {3} ? {0} : {0} * sigmoid_({1} * {2})",
    "minimum": "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
    "maximum": "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    "clamp_min": "{0} < {1} ? {1} : {0}",
    "clamp_max": "{0} > {1} ? {1} : {0}",
    "where": "{0} ? {1} : {2}",
    "masked_fill": "{1} ? {2} : {0}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "isnan": "{0} != {0}",
    "logical_not": "!{0}",
    "logical_and": "!!{0} & !!{1}",
    "logical_or": "!!{0} | !!{1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
}
POWERS = {
    1: "{0}",
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    0.5: TEMPLATES["sqrt"],
    -0.5: TEMPLATES["rsqrt"],
    -1: TEMPLATES["reciprocal"],
}
LARGEST = torch.finfo(torch.float32).max


def formula(template: str, *operands: Any, dtype: torch.dtype = torch.float32) -> Formula:
    """Operands, which may be numbers, are first brought to a common type. The result is `dtype`."""
    kinds = (
        torch.float32 if isinstance(x, float) else getattr(x, "dtype", dtype) for x in operands
    )
    common = reduce(torch.promote_types, kinds, dtype)
    if common == torch.bool and not all(hasattr(x, "dtype") for x in operands):
        common = torch.int64
    return Formula(template, dtype, [cast(x, common) for x in operands])


def cast(value: Any, dtype: torch.dtype) -> Expression:
    if isinstance(value, bool | int | float):
        return Scalar(value, dtype)
    return value if value.dtype == dtype else Formula("{0}", dtype, [value])


def pointwise(name: str, arguments: list, dtype: torch.dtype) -> Expression | None:
    """None if it is no operation that is known here."""
    match name, arguments:
        case ("clone" | "_to_copy", [x, *_]) | ("copy", [_, x, _]) | ("fill", [_, x]):
            return cast(x, dtype)
        case ("scalar_tensor", [x, *_]) | ("full" | "full_like", [_, x, *_]):
            return cast(x, dtype)
        case "new_full", [_, _, x, *_]:
            return cast(x, dtype)
        case "zero" | "zeros" | "zeros_like" | "new_zeros", _:
            return Formula("0", dtype)
        case "ones" | "ones_like" | "new_ones", _:
            return Formula("1", dtype)
        case "bitwise_not", [x]:
            return formula("!{0}" if dtype == torch.bool else "~{0}", x, dtype=dtype)
        case "pow", [x, int() | float() as power] if power in POWERS:
            return formula(POWERS[power], x, dtype=dtype)
        case "pow", [base, power] if dtype == torch.float32:
            return formula("__builtin_powf({0}, {1})", base, power)
        case "clamp", [x, low, high]:
            x = x if low is None else formula(TEMPLATES["clamp_min"], x, low, dtype=dtype)
            return x if high is None else formula(TEMPLATES["clamp_max"], x, high, dtype=dtype)
        case "nan_to_num", [x, nan, None, None] if dtype == torch.float32:
            finite = pointwise("clamp", [x, -LARGEST, LARGEST], dtype)
            return formula("{0} != {0} ? {1} : {2}", x, nan or 0, finite)
        case "remainder", [x, int() as size] if size > 0 and not dtype.is_floating_point:
            return formula("{0} % {1} + ({0} % {1} < 0) * {1}", x, size, dtype=dtype)
        case "div", [_, _, _]:  # it rounds
            return None
    return formula(TEMPLATES[name], *arguments, dtype=dtype) if name in TEMPLATES else None

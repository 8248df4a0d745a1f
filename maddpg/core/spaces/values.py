"""Numbers as environments give them."""

from typing import Any

import numpy as np


def as_numbers(value: Any) -> np.ndarray:
    """An array from a number, a tensor, or any nesting of them. Ragged parts are joined."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    elif isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        parts = [as_numbers(part) for part in value]
        ragged = len({part.shape for part in parts}) > 1
        value = np.concatenate([part.ravel() for part in parts]) if ragged else parts
    array = np.asarray(value)
    if array.dtype == object and array.ndim:
        return as_numbers(array.tolist())
    if array.dtype.kind not in "biuf":
        raise ValueError(f"holds {value!r:.40}, not numbers")
    return array

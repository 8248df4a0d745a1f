"""Walking nested Dict and Tuple spaces, and reading the values of their leaves."""

import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maddpg.core.errors import EnvError

Path = tuple[Any, ...]  # the keys and positions that lead to a leaf


def leaves(space: Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf of `space` with its path, in the order of `gymnasium.spaces.flatten`."""
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from leaves(child, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for position, child in enumerate(space.spaces):
            yield from leaves(child, (*path, position))
    else:
        yield path, space


def map_leaves(space: Space, change: Callable[[Path, Any], Space], path: Path = ()) -> Space:
    """`space`, with what `change` makes of each leaf and its path."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(k, map_leaves(x, change, (*path, k))) for k, x in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map_leaves(x, change, (*path, k)) for k, x in enumerate(space))
    return change(path, space)


def check_space(space: Space, owner: str, limit: int) -> None:
    """Refuse a space that has no flat row, or too long a one, before any such row is made."""
    size = 0.0
    for _, leaf in leaves(space):
        if isinstance(leaf, spaces.Box | spaces.MultiBinary):
            size += np.prod(leaf.shape, dtype=float)
        elif isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            size += np.sum(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec, dtype=float)
        else:
            raise EnvError(
                f"{owner} uses {type(leaf).__name__}, which is not supported. Wrap the environment "
                "to use Gymnasium's Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple."
            )
    if size > limit:
        raise EnvError(
            f"{owner} is too large: it takes {size:,.0f} numbers, with one for each option of a "
            f"Discrete, and the limit is {limit:,}. Use a MultiDiscrete of its parts, or a Box."
        )


def pick(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def assemble(space: Space, values: Iterator[Any]) -> Any:
    """A member of `space` from the values of its leaves."""
    if isinstance(space, spaces.Dict):
        return {key: assemble(child, values) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(child, values) for child in space.spaces)
    return next(values)


def none_as_nan(space: Any, value: Any) -> Any:
    """An observation, with NaN for each reading or whole part that is None."""
    if value is None:
        return assemble(space, (np.full(leaf.shape, np.nan) for _, leaf in leaves(space)))
    if isinstance(value, dict):
        known = space.spaces if isinstance(space, spaces.Dict) else {"observation": space}
        return {k: none_as_nan(known[k], x) if k in known else x for k, x in value.items()}
    if isinstance(space, spaces.Tuple) and isinstance(value, list | tuple):
        parts = [*map(none_as_nan, space, value), *value[len(space) :]]
        return value if all(map(operator.is_, parts, value)) else tuple(parts)
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        with suppress(TypeError, ValueError, RuntimeError):  # encoding it will say what is wrong
            if any(x is None for x in np.array(value, object).flat):
                return np.array(value, float)
    return value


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

"""Walking nested Dict and Tuple spaces."""

from collections.abc import Iterator
from typing import Any

from gymnasium import Space, spaces

from maddpg.core.errors import EnvError

Path = tuple[Any, ...]  # the keys and positions that lead to a leaf

LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def leaves(space: Space, owner: str, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf of `space` with its path, in the order of `gymnasium.spaces.flatten`."""
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from leaves(child, owner, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for position, child in enumerate(space.spaces):
            yield from leaves(child, owner, (*path, position))
    elif isinstance(space, LEAF_SPACES):
        yield path, space
    else:
        raise EnvError(
            f"{owner} uses {type(space).__name__}, which is not supported. Wrap the environment "
            "to use Gymnasium's Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple."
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

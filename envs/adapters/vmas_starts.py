"""Starting any number of a VMAS batch's episodes at once.

VMAS resets either all its environments or one, and one takes about as long as all. So a spare
batch is reset whole, and episodes take their first states from its rows.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

BLOCK = 1021  # the spare batch. A prime, so that no other axis of a tensor has this length
Path = tuple[Any, ...]  # the attributes, keys and places that lead to a tensor


class Block(NamedTuple):
    """The state of the spare batch after one reset."""

    features: Tensor
    tensors: dict[Path, Tensor]

    @classmethod
    def of(cls, spare: Any, features: Tensor) -> "Block":
        found = _batched_tensors(spare, (), set())
        return cls(features, {path: tensor.clone() for path, tensor in found})

    def start(self, env: Any, indices: Tensor, rows: Tensor) -> Tensor:
        """Copy `rows` to the environments `indices` of `env`. Gives their observations."""
        for path, source in self.tensors.items():
            if isinstance(target := _follow(env, path), Tensor):
                axis = source.shape.index(BLOCK)
                target.index_copy_(axis, indices, source.index_select(axis, rows).to(target))
        return self.features[rows].to(indices.device)


def _children(value: Any) -> Any:
    if isinstance(value, Mapping | list | tuple):
        return value
    return getattr(value, "__dict__", {}) if _is_of_vmas(value) else {}


def _is_of_vmas(value: Any) -> bool:
    return any(kind.__module__.startswith("vmas.") for kind in type(value).__mro__)


def _batched_tensors(value: Any, path: Path, seen: set[int]) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(value, Tensor):
        if BLOCK in value.shape and value.stride(value.shape.index(BLOCK)):  # else one serves all
            yield path, value
    elif id(value) not in seen:
        seen.add(id(value))
        children = _children(value)
        for key in range(len(children)) if isinstance(children, Sequence) else children:
            yield from _batched_tensors(children[key], (*path, key), seen)


def _follow(value: Any, path: Path) -> Any:
    """VMAS replaces its tensors as it steps, so they are looked up each time."""
    with suppress(LookupError, TypeError):
        for key in path:
            value = value[key] if isinstance(value, dict | list | tuple) else vars(value)[key]
        return value
    return None

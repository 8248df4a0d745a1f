"""An observation as an agent's own features and sets of rows, one set for each kind of entity."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import field
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from pydantic import Field
from pydantic.dataclasses import dataclass

from maddpg.core.checks import CHECKED
from maddpg.core.errors import MaddpgError, suggest
from maddpg.core.spaces.observations import Leaf, ObservationCodec
from maddpg.core.spaces.tree import Path, map_leaves, pick

MASK_SUFFIX = "_mask"
Size = Annotated[int, Field(ge=0, le=2**20)]


@dataclass(config=CHECKED)
class Block:
    """One entry of `env.entities`. With widths, the entries divide a flat vector in their order."""

    width: Size | None = None  # the numbers in a row
    # How many rows. null: the agent's own features. n is whatever makes the widths add up.
    rows: Size | Annotated[str, Field(pattern=r"^n( ?[+-] ?\d{1,6})?$")] | None = None
    position: list[Size] = field(default_factory=list)  # the columns of its offset from the agent
    hears: list[str] | None = None  # kinds that send it messages. null: the others, or itself
    ignore: bool = False  # leave it out
    agents: str = "*"  # those whose observations have it


Blocks = Mapping[str, Block]


class Part(NamedTuple):
    """A stretch of the features."""

    name: str
    role: Literal["own", "rows", "mask", "ignored"]  # a mask has the name of its rows
    rows: int
    width: int


def blocks_of(agent: str, blocks: Blocks) -> dict[str, Block]:
    return {name: block for name, block in blocks.items() if fnmatchcase(agent, block.agents)}


def divide(
    codec: ObservationCodec, blocks: Blocks, shapes: Sequence[Sequence[int]] | None = None
) -> list[Part]:
    """`shapes` stand in for those of its leaves that are not images. They may be symbolic."""
    leaves = [leaf for leaf in codec.leaves if not leaf.image]
    shapes = shapes or [leaf.shape for leaf in leaves]
    sizes = [
        leaf.columns.stop - leaf.columns.start if leaf.one_hot else math.prod(shape)
        for leaf, shape in zip(leaves, shapes, strict=True)
    ]
    if any(block.width is not None for block in blocks.values()):
        return _divide_flat(sum(sizes), blocks)
    kinds = {_name(leaf) for leaf in leaves if _holds_rows(leaf)}
    parts = []
    for leaf, shape, size in zip(leaves, shapes, sizes, strict=True):
        name = _name(leaf)
        if name in blocks and blocks[name].ignore:
            parts.append(Part(name, "ignored", 1, size))
        elif name.endswith(MASK_SUFFIX) and name.removesuffix(MASK_SUFFIX) in kinds:
            parts.append(Part(name.removesuffix(MASK_SUFFIX), "mask", size, 1))
        else:
            parts.append(
                Part(name, "rows", *shape) if name in kinds else Part(name, "own", 1, size)
            )
    return parts


def checked_parts(codec: ObservationCodec, blocks: Blocks) -> list[Part]:
    parts, whose = divide(codec, blocks), f"the observation of '{codec.agent}'"
    named = {part.name: part for part in parts if part.role != "mask"}
    kinds = [part.name for part in parts if part.role == "rows"]
    if sum(p.rows * p.width for p in parts) != codec.features or any(p.rows < 0 for p in parts):
        raise MaddpgError(
            f"The widths in env.entities do not add up to the {codec.features} numbers in {whose}."
        )
    for part in (part for part in parts if part.role == "mask"):
        if part.rows != named[part.name].rows and part.name in kinds:
            raise MaddpgError(f"In {whose}, {part.name}{MASK_SUFFIX} needs one flag for each row.")
    for name, block in blocks.items():
        if name not in named:
            raise MaddpgError(f"env.entities.{name} is not in {whose}. {suggest(name, named)}")
        if (block.position or block.hears) and name not in kinds:
            raise MaddpgError(f"env.entities.{name} has no rows, so it takes no position or hears.")
        if max(block.position, default=-1) >= named[name].width:
            raise MaddpgError(f"env.entities.{name}.position is past the end of a row.")
        for sender in (sender for sender in block.hears or () if sender not in kinds):
            raise MaddpgError(f"env.entities.{name}.hears has '{sender}'. {suggest(sender, kinds)}")
    if len({len(block.position) for block in blocks.values()} - {0}) > 1:
        raise MaddpgError("Every position in env.entities must have the same number of columns.")
    return parts


def same_kinds(first: ObservationCodec, second: ObservationCodec, blocks: Blocks) -> bool:
    """Whether two observations differ at most in how many rows they have."""

    def kinds(codec: ObservationCodec) -> Any:
        parts = checked_parts(codec, blocks)
        return codec.images, [(p.name, p.role, p.width) for p in parts if p.role != "ignored"]

    try:
        return bool(kinds(first) == kinds(second))
    except MaddpgError:
        return False


def can_grow(codec: ObservationCodec, blocks: Blocks) -> list[bool]:
    """For each leaf, whether its first axis follows the number of entities."""
    leaves = [leaf for leaf in codec.leaves if not leaf.image]
    if any(block.width is not None for block in blocks.values()):
        varies = len(leaves) == 1 and any(isinstance(b.rows, str) for b in blocks.values())
        grows = [varies] * len(leaves)
    else:
        grows = [part.role in ("rows", "mask") for part in divide(codec, blocks)]
    return [not leaf.image and grows.pop(0) for leaf in codec.leaves]


def lengths_in(observation: Any, codec: ObservationCodec, blocks: Blocks) -> dict[Path, int]:
    """The leaves of `observation` that are of another length than was declared."""
    lengths = {}
    for number, leaf in enumerate(codec.leaves):
        try:
            shape: tuple = np.shape(pick(observation, leaf.path))
        except (LookupError, TypeError, ValueError):  # encoding it will say what is wrong
            continue
        if len(shape) == len(leaf.shape) > 0 and shape[0] != leaf.shape[0]:
            lengths[number] = shape[0]
    grows = can_grow(codec, blocks) if lengths else []  # too slow for every action
    return {codec.leaves[n].path: length for n, length in lengths.items() if grows[n]}


def resized(space: Space, lengths: Mapping[Path, int]) -> Space:
    def resize(path: Path, leaf: Any) -> Space:
        if path not in lengths:
            return leaf
        return spaces.Box(-np.inf, np.inf, (lengths[path], *leaf.shape[1:]))

    return map_leaves(space, resize)


def _divide_flat(size: int, blocks: Blocks) -> list[Part]:
    for name in (name for name, block in blocks.items() if not block.width):
        raise MaddpgError(f"env.entities.{name} needs a width, as the other entries have.")
    parts, varying = [], [isinstance(block.rows, str) for block in blocks.values()]
    for name, block in blocks.items():
        rows = block.rows
        role: Any = "ignored" if block.ignore else "own" if rows is None else "rows"
        if isinstance(rows, str):  # first as if n were 0
            rows = int(rows[1:].replace(" ", "") or 0)
        parts.append(Part(name, role, 1 if rows is None else rows, block.width or 0))
    pairs = [*zip(parts, varying, strict=True)]
    step = sum(part.width for part, varies in pairs if varies)
    n = (size - sum(part.rows * part.width for part in parts)) // max(step, 1)
    return [part._replace(rows=part.rows + n) if varies else part for part, varies in pairs]


def _name(leaf: Leaf) -> str:
    return "/".join(map(str, leaf.path)) or "observation"


def _holds_rows(leaf: Leaf) -> bool:
    return isinstance(leaf.space, spaces.Box) and len(leaf.shape) == 2

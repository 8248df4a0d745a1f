"""Fewer passes over memory: a loop works out what another would have stored for it to read."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import cast

from maddpg.native.graph import (
    Buffer,
    Expression,
    Formula,
    Indexed,
    Loop,
    Product,
    Step,
    TorchCall,
    View,
    substitute,
    views_in,
)

MOST_READS = 10  # of a loop that is merged into another, past which registers run out


def fuse(steps: Sequence[Step]) -> list[Step]:
    fusion = _Fusion(_needed(steps))
    for index in range(len(fusion.steps)):
        fusion.merge_into(index)
    return _without_last_copies(_needed(fusion.steps))


def _needed(steps: Sequence[Step]) -> list[Step]:
    """Those that something which outlives the run depends on."""
    read, kept = set[Buffer](), []
    for step in reversed(steps):
        random = isinstance(step, TorchCall) and step.is_random
        if random or any(x.buffer.storage is not None or x.buffer in read for x in step.writes):
            read.update(view.buffer for view in step.reads)
            kept.append(step)
    return kept[::-1]


class _Fusion:
    def __init__(self, steps: list[Step]) -> None:
        self.steps, self.writers = steps, defaultdict[Buffer, list[int]](list)
        for index, step in enumerate(steps):
            for view in step.writes:
                self.writers[view.buffer].append(index)
        self.readers = Counter(view.buffer for step in steps for view in set(step.reads))

    def merge_into(self, index: int) -> None:
        if isinstance(step := self.steps[index], Loop):
            merged = {view: self._merged(index, view) for view in views_in(step.value)}
            merged |= {view: view for view in _indexed_in(step.value)}
            step.value = substitute(step.value, merged.__getitem__)
        elif isinstance(step, Product):  # it reads any strides, so a copy is needless
            left, right = (self._merged(index, view) for view in step.reads)
            step.left = left if isinstance(left, View) else step.left
            step.right = right if isinstance(right, View) else step.right

    def _merged(self, index: int, view: View) -> Expression:
        """What that step could read in place of `view`."""
        writers, reader = self.writers[view.buffer], self.steps[index]
        if view.buffer.storage is not None or len(writers) != 1 or writers[0] >= index:
            return view
        source = self.steps[writers[0]]
        if not isinstance(source, Loop) or source.combine or not isinstance(source.out, View):
            return view
        inputs = set(views_in(source.value))
        is_free = not inputs or isinstance(source.value, View)
        once = self.readers[view.buffer] == 1 and view.numel <= source.out.numel
        # A loop that writes by an index is not vectorised.
        pays = once and len(inputs) <= MOST_READS and not isinstance(reader.out, Indexed)  # type: ignore[union-attr]
        if not (is_free or pays) or not source.out.is_whole or source.out.dtype != view.dtype:
            return view
        moved = {each: _as_read_by(view, source.out, each) for each in inputs}
        for old, new in moved.items():
            changes = self.writers[old.buffer]
            later = changes[bisect_right(changes, writers[0]) : bisect_right(changes, index)]
            in_place = isinstance(reader, Loop) and reader.out == new and not reader.combine
            if new is None or (later and not (later == [index] and in_place)):
                return view
            if later and old in _indexed_in(source.value):
                return view
        return substitute(source.value, moved.__getitem__)


def _indexed_in(expression: Expression) -> list[View]:
    if isinstance(expression, Indexed):
        return [expression.view, *_indexed_in(expression.index)]
    operands = dict.fromkeys(expression.operands) if isinstance(expression, Formula) else ()
    return [view for operand in operands for view in _indexed_in(operand)]


def _as_read_by(reader: View, written: View, source: View) -> View | None:
    """The elements of `source` that went into those of `written` which `reader` takes.

    None if no strides can say that, as when a reader flattens axes that `source` broadcasts.
    """
    axes: list[tuple[int, int, int]] = []  # a stride in `written`, its size, and one in `source`
    for stride, size, own in sorted(
        zip(written.strides, written.shape, source.strides, strict=True)
    ):
        if size > 1 and axes and own == axes[-1][1] * axes[-1][2]:
            axes[-1] = axes[-1][0], axes[-1][1] * size, axes[-1][2]
        elif size > 1:
            axes.append((stride, size, own))
    moves = [x * (size > 1) for x, size in zip(reader.strides, reader.shape, strict=True)]
    offset, strides = source.offset, [0] * len(moves)
    for stride, size, own in axes:
        start, steps = reader.offset // stride % size, [x // stride % size for x in moves]
        if start + sum(x * (n - 1) for x, n in zip(steps, reader.shape, strict=True)) >= size:
            return None
        offset += start * own
        strides = [total + x * own for total, x in zip(strides, steps, strict=True)]
    return source._replace(shape=reader.shape, strides=tuple(strides), offset=offset)


def _without_last_copies(steps: list[Step]) -> list[Step]:
    """New weights and moments are written straight over the old, if nothing reads those later."""
    uses = defaultdict[Buffer, list[int]](list)
    for index, step in enumerate(steps):
        for buffer in {view.buffer for view in step.reads + step.writes}:
            uses[buffer].append(index)
    kept = []
    for index, step in enumerate(steps):
        match step:
            case Loop(View() as old, View() as new, "") if _can_share(old, new, index, steps, uses):
                rename = partial(substitute, change=partial(_renamed, new.buffer, old.buffer))
                for loop in (cast(Loop, steps[each]) for each in uses[new.buffer]):
                    loop.out, loop.value = rename(loop.out), rename(loop.value)
                uses[old.buffer] += uses[new.buffer]
            case _:
                kept.append(step)
    return kept


def _can_share(old: View, new: View, copy: int, steps: list[Step], uses: dict) -> bool:
    """Whether `new` can lie in the buffer of `old`, over which the step `copy` writes it."""
    users = uses[new.buffer]
    if old.buffer.storage is None or new.buffer.storage is not None or old[1:] != new[1:]:
        return False
    if old.buffer.size != new.buffer.size:  # `new` is only a part of what its loops write
        return False
    if any(users[0] < each <= users[-1] and each != copy for each in uses[old.buffer]):
        return False
    first, *_ = loops = [step for each in users if isinstance(step := steps[each], Loop)]
    changed = any(steps[each].writes[0].buffer is new.buffer for each in users if each > copy)
    if len(loops) < len(users) or changed or not old.is_whole or _indexed_in(first.value):
        return False
    return all(x[1:] == first.writes[0][1:] for x in first.reads if x.buffer is old.buffer)


def _renamed(old: Buffer, new: Buffer, view: View) -> View:
    return view._replace(buffer=new) if view.buffer is old else view

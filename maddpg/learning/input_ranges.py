"""How the range of what a run saw gets into its policy, and from a policy into a run."""

from functools import partial

import numpy as np

from maddpg.data.moments import EXTREMES
from maddpg.data.returns import ACTING
from maddpg.learning.context import Context
from maddpg.networks.actor import Actor

NUMBERS_AT_ONCE = 2**22


def with_range(actor: Actor, context: Context) -> Actor:
    """Gives a policy's own `actor` the range of what its agents have seen, if they have."""
    moments, columns = context.moments, context.layout.columns("features", actor.names)
    if np.isnan(moments.sums[EXTREMES]).any():
        _recover(context)
    if moments.has_range(columns):
        actor.set_range(partial(moments.ranges, columns.reshape(len(actor.names), -1)))
    return actor


def inherit_range(source: Actor, row: int, context: Context) -> None:
    """That of its agent number `row`, whose input statistics the run has already taken over."""
    columns = context.layout.columns("features", [source.names[row]])
    if source.range is None:
        _widen_by_deviation(columns, context)
        return
    slots = source.range.slots()
    low, high, usual, width = source.range.of_agent(row).numpy()[:, slots[slots >= 0]]
    context.moments.widen(columns[slots >= 0], *np.where(width, [low, high], usual))


def _recover(context: Context) -> None:
    """A checkpoint from before format 7 has no extremes, but its replay shows them."""
    moments, replay, width = context.moments, context.replay, context.layout.width("features")
    moments.forget_extremes()
    batch = NUMBERS_AT_ONCE // replay.row_bytes + 1
    for start in range(0, len(replay), batch):
        rows = np.arange(start, min(start + batch, len(replay)))
        (seen,), _ = replay.read([rows], None)
        moments.observe_extremes(seen.features.cpu().numpy(), replay.links.status[rows] == ACTING)
    _widen_by_deviation(np.arange(width), context)


def _widen_by_deviation(columns: np.ndarray, context: Context) -> None:
    """All that is known of observations that are gone: a range is two deviations wide at least."""
    columns = columns[context.moments.sums[0, columns] > 0]
    mean, scale = (x.numpy() for x in context.moments.mean_and_scale(columns[None]))
    deviation = np.where(scale == 1, 0, 1 / scale)  # a constant has the scale 1
    context.moments.widen(columns, mean - deviation, mean + deviation)

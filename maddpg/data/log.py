"""From a table with a row for each agent and step to joint rows, refusing what cannot be right."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maddpg.core.errors import refuse_if
from maddpg.core.spaces.layout import Agent, Layout
from maddpg.data import columns, returns
from maddpg.data.columns import AGENT, EPISODE, REWARD, STEP, TERMINATED, TRUNCATED, WAITS, Field
from maddpg.data.formats import ROW
from maddpg.data.sheet import Sheet
from maddpg.data.trajectory import Log
from maddpg.envs.episodes import blank_rows

ROUNDING = 1e-5  # of a bound, by which a written number may pass it


class Rows(NamedTuple):
    """For each row of the table."""

    agent: np.ndarray
    moment: np.ndarray  # its joint row
    acts: np.ndarray  # its step is learned from
    shown: np.ndarray  # it acts, or holds a last observation that still has a value
    until: np.ndarray  # the joint row up to which its agent then waits


class Moments(NamedTuple):
    """For each joint row. One of them stands for a whole hole."""

    last: np.ndarray  # it ends an episode
    missing: np.ndarray  # the steps of the hole that it stands for
    unseen: np.ndarray  # an observation is unknown, and so are the transitions to it and from it
    unplayed: np.ndarray  # an action, a reward or a cost is unknown


def read_log(file: Path, layout: Layout, limits: Sequence[str], team: np.ndarray) -> Log:
    """`team` holds the agents whose costs count toward the `limits`."""
    sheet = _open(file, layout, limits)
    rows, moments = _timeline(sheet, layout)
    log = _blank(layout, moments.last, len(limits))
    for index, agent in enumerate(layout.agents):
        own = np.flatnonzero((rows.agent == index) & rows.shown)
        refuse_if(not len(own), f"It has no step for the agent '{agent.name}'.")
        at = rows.moment[own]
        moments.unseen[at] |= _observations(sheet, own, at, layout, agent, log)
        log.status[at, index] = returns.TRUNCATED
        own, at = own[rows.acts[own]], at[rows.acts[own]]
        log.rewards[at, index] = rewards = _numbers(sheet, [REWARD], own)[:, 0]
        moments.unplayed[at] |= np.isnan(rewards) | moments.unseen[at]
        _actions(sheet, own, at, layout, agent, log, moments.unplayed)
        log.status[_between(at + 1, rows.until[own], len(log.last)), index] = returns.WAITING
        log.status[at, index] = returns.ACTING
    for column, name in enumerate(limits):
        log.costs[:, column] = _spent(sheet, name, rows, team, moments)
    log = _drop_unknown(sheet, log, rows, moments)
    if sheet.unplaced:
        more = f"Rows left out for a blank time, step, episode or agent: {sheet.unplaced:,}."
        log = log._replace(dropped=f"{log.dropped} {more}".lstrip())
    log.observation.acting[:] = log.status == returns.ACTING
    refuse_if(
        not log.observation.acting.any(),
        log.dropped + " None is left."
        if log.dropped
        else f"No step has an outcome: give each one a next row, or set {TERMINATED}.",
    )
    return log


def _open(file: Path, layout: Layout, limits: Sequence[str]) -> Sheet:
    sheet = Sheet(file, layout.names)
    fields = {
        a.name: columns.observation_fields(a) + columns.action_fields(a) for a in layout.agents
    }
    needed = {agent: [n for field in own for n in field.names] for agent, own in fields.items()}
    every = {name for names in needed.values() for name in names}
    for agent in layout.agents:
        for field in fields[agent.name]:
            extra = f"{field.names[0][:-1]}{len(field.names)}"
            refuse_if(
                sheet.has(f"{agent.name}.{extra}", None)
                or (extra not in every and sheet.has(extra, agent.name)),
                f"It has a column {extra}, one more than {field.space} takes. A choice is one "
                "number.",
            )
        needed[agent.name] += [REWARD, *_mask_columns(sheet, agent)]
        needed[agent.name] += [TERMINATED] * (EPISODE in sheet)
    spent = [kind(name) for name in limits for kind in (columns.cost_column, columns.metric_column)]
    sheet.load(needed, [TERMINATED, TRUNCATED, WAITS, *spent])
    return sheet


def _timeline(sheet: Sheet, layout: Layout) -> tuple[Rows, Moments]:
    episode, agent, step = sheet.key(EPISODE), sheet.key(AGENT), sheet.numbers([STEP])[:, 0]
    sheet.refuse((step % 1 != 0) | (abs(step) > 2**53), [STEP], "is no whole number below 2^53")
    begins, advance = np.diff(episode, prepend=0) > 0, np.diff(step, prepend=0)
    ended, cut_off = sheet.flags(TERMINATED), sheet.flags(TRUNCATED)
    has_action = np.zeros(len(step), bool)
    for index, each in enumerate(layout.agents):
        own = np.flatnonzero(agent == index)
        names = [name for field in columns.action_fields(each) for name in field.names]
        has_action[own] = ~np.isnan(sheet.numbers(names, own)).all(1)
    together = np.cumsum(new := begins | (advance > 0)) - 1
    take_turns = np.bincount(together, has_action).max() < min(2, len(layout.agents))
    if EPISODE not in sheet and not take_turns:
        begins |= new & _restarts(together, has_action, ended | cut_off)[together]
    episode, missing = np.cumsum(begins) - 1, np.where(begins, 0, advance - 1).clip(0)
    if not sheet.may_have_holes:
        gap = "follows a gap in its episode's steps. If rows are lost, name this column time"
        sheet.refuse(missing > 0, [STEP], gap)
    step = np.cumsum(new.astype(int) + (missing > 0))

    after = np.full(len(step), -1)  # its agent's next row
    for index in range(len(layout.agents)):
        own = np.flatnonzero(agent == index)
        after[own[:-1]] = np.where(np.diff(episode[own]) == 0, own[1:], -1)
    goes_on = after >= 0
    sheet.refuse(goes_on & (step[after] == step), [STEP], "comes twice for this agent and episode")
    # A row with no action is a last observation, unless the agent is seen to have acted.
    paid = ended & (np.nan_to_num(sheet.numbers([REWARD])[:, 0]) != 0)
    paid[after[goes_on & ended]] = False
    has_action |= goes_on | paid

    for name, flags in ((TERMINATED, ended), (TRUNCATED, cut_off)):
        again = "is set, but the agent plays on. A table holds one life of each in an episode"
        sheet.refuse(flags & goes_on & has_action[after], [name], again)
    ended = has_action & (ended | (goes_on & ~has_action[after] & ended[after]))
    shown = has_action.copy()
    shown[after[goes_on & ~ended]] = True

    final = np.flatnonzero(np.append(begins[1:], True))  # each episode's last row
    played = np.maximum.reduceat(np.where(has_action, step, -1), np.flatnonzero(begins))
    skips = has_action & ~ended & np.where(goes_on, step[after] > step + 1, step < played[episode])
    skips &= goes_on | ~cut_off
    lost, late = np.zeros((2, len(step)), bool)  # its agent's next rows, or its first, are missing
    if not take_turns:
        lost = skips & ~sheet.flags(WAITS)
        late = (step > step[begins][episode]) & (WAITS not in sheet)
        late[after[goes_on]] = False
    if sheet.may_have_holes:
        lost |= has_action & ~ended & ~goes_on & (step < step[final][episode]) & ~skips
    else:
        gap = f"is followed by a gap in this agent's steps. If it sits those out, set {WAITS} here"
        sheet.refuse(lost, [STEP], gap)
        gap = f"follows a gap in this agent's steps. If it joins late, add a column {WAITS}"
        sheet.refuse(late, [STEP], gap)
    over = np.bincount(episode, ended & (step == played[episode])) > 0
    # A game's last move ends it for those who wait, unless they may have moved in a hole.
    holes = np.cumsum(missing)
    ended |= skips & ~lost & ~goes_on & over[episode] & (holes == holes[final][episode])

    # An episode takes one more joint row if its last step has an outcome but no observation.
    first = step[begins]
    lengths = step[final] - first + 1 + (over & (played == step[final]))
    ends = np.cumsum(lengths)
    moment, size = (ends - lengths - first)[episode] + step, ends[-1]
    until = np.where(ended, moment + 1, moment[after])
    rows = Rows(agent, moment, has_action & (ended | goes_on), shown, until)

    missing = np.bincount(moment[missing > 0] - 1, missing[missing > 0], size)
    unseen = _between(moment[lost] + 1, np.where(goes_on, until, ends[episode])[lost], size)
    unseen |= _between((ends - lengths)[episode[late]], moment[late], size) | (missing > 0)
    return rows, Moments(np.isin(np.arange(size), ends - 1), missing, unseen, np.zeros(size, bool))


def _restarts(step: np.ndarray, has_action: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """For each step of a log with no episodes, whether play begins again after all had stopped."""
    acts, stop, go_on = (np.bincount(step, x) > 0 for x in (has_action, stops, has_action & ~stops))
    stopped = ~go_on & (stop | np.append(False, (stop & acts & ~go_on)[:-1]) & ~acts)
    return acts & np.append(False, stopped[:-1])


def _between(starts: np.ndarray, stops: np.ndarray, size: int) -> np.ndarray:
    """Which of `size` rows lie in one of these ranges."""
    opened, closed = (np.bincount(x, minlength=size + 1) for x in (starts, stops))
    return np.cumsum(opened - closed)[:size] > 0


def _drop_unknown(sheet: Sheet, log: Log, rows: Rows, moments: Moments) -> Log:
    """Cut the log off before each transition that is not known in full, as a time limit would."""
    last, missing, unseen, unplayed = moments
    lengths = np.bincount(np.cumsum(last) - last, missing.clip(1)) - 1
    cut_off = (log.status[last] == returns.TRUNCATED).any(1)
    log = log._replace(
        time_limit=int(lengths[cut_off].max(initial=0)),
        lengths_vary=bool((lengths[~cut_off] < lengths.max()).sum() > max(2, len(lengths) / 20)),
    )
    drop = ~last & (unplayed | unseen | np.roll(unseen, -1))
    if not drop.any():
        return log
    count = (drop & (log.status == returns.ACTING).any(1)).sum()
    total = (~last & (missing == 0)).sum()  # a hole's own steps were never in the table
    dropped = (
        f"Dropped {count:,} of the table's {total:,} transitions, for a blank cell or "
        f"a hole. The first starts at row {sheet.key(ROW)[drop[rows.moment]].min()}."
    )
    log.status[drop[:, None] & (log.status == returns.ACTING)] = returns.TRUNCATED
    log.actions[drop], log.expert_actions[drop], log.rewards[drop] = 0, np.nan, 0
    log.costs[drop] *= 0  # which keeps a NaN
    last = last | drop
    keep = ~(last & np.roll(last, 1) & (drop | np.roll(drop, 1)))  # a step leads to it or from it
    seen = {name: x[keep] for name, x in vars(log.observation).items() if x is not None}
    tables = {name: x[keep] for name, x in log._asdict().items() if isinstance(x, np.ndarray)}
    tables |= {"last": last[keep], "observation": replace(log.observation, **seen)}
    return log._replace(**tables, dropped=dropped)


def _blank(layout: Layout, last: np.ndarray, limits: int) -> Log:
    def zeros(kind: str, dtype: type = np.float32) -> np.ndarray:
        return np.zeros((len(last), layout.width(kind)), dtype)

    seen = replace(blank_rows(layout, len(last)), present=None)
    actions, costs = zeros("actions"), np.zeros((len(last), limits), np.float32)
    return Log(
        seen, zeros("agents", np.int8), actions, actions + np.nan, zeros("agents"), costs, last
    )


def _numbers(sheet: Sheet, names: Sequence[str], rows: np.ndarray) -> np.ndarray:
    blank = np.isnan(values := sheet.numbers(names, rows))
    sheet.refuse(blank & blank.all(0), names, "needs a number, and no row has one", rows)
    return values


def _within(sheet: Sheet, field: Field, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Also gives the rows with a blank cell, in which any value of the space stands."""
    values, (low, high) = _numbers(sheet, field.names, rows), field.bounds
    np.copyto(values, np.clip(0, low, high), where=(blank := np.isnan(values)), casting="unsafe")
    with np.errstate(over="ignore"):
        wrong = (values < low - ROUNDING * abs(low)) | (values > high + ROUNDING * abs(high))
    if field.is_whole:
        wrong |= values % 1 != 0
    sheet.refuse(wrong, field.names, f"is outside its space, {field.space}", rows)
    return values, blank.any(1)


def _observations(
    sheet: Sheet, rows: np.ndarray, at: np.ndarray, layout: Layout, agent: Agent, log: Log
) -> np.ndarray:
    """Gives the `rows` that have a blank cell."""
    seen, in_mask, unseen = log.observation, [], np.zeros(len(rows), bool)
    for leaf, field in zip(
        agent.observation.leaves, columns.observation_fields(agent), strict=True
    ):
        values, blank = _within(sheet, field, rows)
        unseen |= blank
        if leaf.image and seen.pixels is not None:
            images = [leaf.image.to_pixels(x.reshape(leaf.shape), agent.name) for x in values]
            own = seen.pixels[:, layout.span("pixels", agent.name)]
            own[at, leaf.columns] = np.reshape(images, (len(at), -1))
        else:
            own = seen.features[:, layout.span("features", agent.name)]
            own[at, leaf.columns] = field.flat(values)
        if (path := agent.mask.path) and leaf.path[: len(path)] == path:
            in_mask.append(values)
    if names := _mask_columns(sheet, agent):
        in_mask = [given := sheet.numbers(names, rows)]
        blank = np.isnan(given)
        sheet.refuse((given != 0) & (given != 1) & ~blank, names, "is neither 1 nor 0", rows)
        unseen |= blank.any(1) & ~blank.all(1)
    options = layout.columns("actions", [agent.name])[~agent.action.continuous]
    if in_mask and (mask := np.hstack(in_mask)).shape[1] == len(options):
        assert seen.masks is not None and seen.unmasked is not None
        seen.masks[at[:, None], options] = mask != 0
        seen.unmasked[at, layout.index[agent.name]] = np.isnan(mask).all(1)
    return unseen


def _actions(
    sheet: Sheet,
    rows: np.ndarray,
    at: np.ndarray,
    layout: Layout,
    agent: Agent,
    log: Log,
    unplayed: np.ndarray,
) -> None:
    """Adds the joint rows with a blank cell to the `unplayed`."""
    codec, span, parts = agent.action, layout.span("actions", agent.name), []
    masks = log.observation.masks
    allowed = np.ones((len(at), codec.width), bool) if masks is None else masks[at, span]
    for field, (_, own) in zip(columns.action_fields(agent), codec.leaves, strict=True):
        values, blank = _within(sheet, field, rows)
        unplayed[at] |= blank
        parts.append(field.flat(values))
        if field.is_choice:
            # Where anything is allowed, the best allowed option must be the one that was played.
            best = field.values(2 * allowed[:, own] + parts[-1])
            forbidden = (best != field.values(parts[-1])) & ~unplayed[at, None]
            sheet.refuse(forbidden, field.names, "is forbidden by its mask", rows)
    scaled = (np.hstack(parts) - codec.offset) / np.where(codec.scale, codec.scale, 1)
    log.actions[at, span] = log.expert_actions[at, span] = scaled.clip(-1, 1) * allowed


def _mask_columns(sheet: Sheet, agent: Agent) -> list[str]:
    names = columns.mask_columns(agent)
    return names if any(sheet.has(name, agent.name) for name in names) else []


def _spent(sheet: Sheet, name: str, rows: Rows, team: np.ndarray, moments: Moments) -> np.ndarray:
    last = moments.last
    if (column := columns.cost_column(name)) in sheet:
        costs, counts = sheet.numbers([column])[:, 0], np.isin(rows.agent, team)
        # A blank is no cost where most of an agent's are blank, and else an unknown one.
        blank = np.isnan(costs) & rows.acts & counts
        usually_given = 2 * np.bincount(rows.agent, blank) < np.bincount(rows.agent, rows.acts)
        moments.unplayed[rows.moment[blank & usually_given[rows.agent]]] = True
        total = np.bincount(rows.moment, np.nan_to_num(costs) * counts, len(last))
        repeats = np.bincount(rows.moment, counts, len(last)) if sheet.is_shared(column) else 1
        return total / np.maximum(repeats, 1)
    if (column := columns.metric_column(name)) not in sheet:
        return np.full(len(last), np.nan)
    spent, known = np.zeros(len(last)), ~np.isnan(values := sheet.numbers([column])[:, 0])
    ends = np.flatnonzero(last)
    spent[ends[np.searchsorted(ends, rows.moment[known])] - 1] = values[known]
    return spent

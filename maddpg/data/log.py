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


def read_log(file: Path, layout: Layout, limits: Sequence[str], team: np.ndarray) -> Log:
    """`team` holds the agents whose costs count toward the `limits`."""
    sheet = Sheet(file)
    fields = [f for a in layout.agents for f in columns.observation_fields(a)]
    fields += [f for a in layout.agents for f in columns.action_fields(a)]
    needed = dict.fromkeys(name for field in fields for name in field.names)
    for field in fields:
        extra = f"{field.names[0][:-1]}{len(field.names)}"
        refuse_if(
            extra in sheet and extra not in needed,
            f"It has a column {extra}, one more than {field.space} takes. A choice is one number.",
        )
    masks = [name for agent in layout.agents for name in _mask_columns(sheet, agent)]
    spent = [kind(name) for name in limits for kind in (columns.cost_column, columns.metric_column)]
    optional = [name for name in (TRUNCATED, WAITS, *spent) if name in sheet]
    sheet.load([*needed, REWARD, TERMINATED, *masks, *optional])

    rows, last = _timeline(sheet, layout)
    log = _blank(layout, last, len(limits))
    for index, agent in enumerate(layout.agents):
        own = np.flatnonzero((rows.agent == index) & rows.shown)
        refuse_if(not len(own), f"It has no step for the agent '{agent.name}'.")
        _observations(sheet, own, rows.moment[own], layout, agent, log)
        log.status[rows.moment[own], index] = returns.TRUNCATED
        own = own[rows.acts[own]]
        _actions(sheet, own, at := rows.moment[own], layout, agent, log)
        log.rewards[at, index] = sheet.filled([REWARD], own)[:, 0]
        edges = (np.bincount(x, minlength=len(last)) for x in (at + 1, rows.until[own]))
        log.status[np.cumsum(next(edges) - next(edges)) > 0, index] = returns.WAITING
        log.status[at, index] = returns.ACTING
    log.observation.alive[:] = log.status == returns.ACTING
    refuse_if(
        not log.observation.alive.any(),
        f"No step has an outcome: give each one a next row, or set {TERMINATED}.",
    )
    for column, name in enumerate(limits):
        log.costs[:, column] = _spent(sheet, name, rows, team, last)
    return log


def _timeline(sheet: Sheet, layout: Layout) -> tuple[Rows, np.ndarray]:
    """Also gives the joint rows that end an episode."""
    sheet.refuse(np.isnan(episode := sheet.numbers([EPISODE])[:, 0]), [EPISODE], "needs a label")
    step, agent = sheet.filled([STEP])[:, 0], sheet.agents(layout.names)
    sheet.refuse((step % 1 != 0) | (abs(step) > 2**53), [STEP], "is no whole number below 2^53")
    begins, advance = np.diff(episode, prepend=0) > 0, np.diff(step, prepend=0)
    sheet.refuse(~begins & (advance > 1), [STEP], "follows a gap in its episode's steps")
    episode = np.cumsum(begins) - 1

    after, has_action = np.full(len(step), -1), np.zeros(len(step), bool)  # its agent's next row
    for index, each in enumerate(layout.agents):
        own = np.flatnonzero(agent == index)
        after[own[:-1]] = np.where(np.diff(episode[own]) == 0, own[1:], -1)
        names = [name for field in columns.action_fields(each) for name in field.names]
        has_action[own] = ~np.isnan(sheet.numbers(names, own)).all(1)
        early = ~has_action[own] & (after[own] >= 0)
        sheet.refuse(early, names[:1], "needs a number, since the agent plays on", own)
    goes_on = after >= 0
    repeated = goes_on & (step[after] == step)
    sheet.refuse(repeated, [AGENT], "has two rows for this step of this episode")

    ended, cut_off = sheet.flags(TERMINATED), sheet.flags(TRUNCATED)
    for name, flags in ((TERMINATED, ended), (TRUNCATED, cut_off)):
        again = "is set, but the agent plays on. A table holds one life of each in an episode"
        sheet.refuse(flags & goes_on & has_action[after], [name], again)
    ended = has_action & (ended | (goes_on & ~has_action[after] & ended[after]))
    shown = has_action.copy()
    shown[after[goes_on & ~ended]] = True

    final = np.flatnonzero(np.append(begins[1:], True))  # each episode's last row
    played = np.maximum.reduceat(np.where(has_action, step, -np.inf), np.flatnonzero(begins))
    skips = has_action & ~ended & np.where(goes_on, step[after] > step + 1, step < played[episode])
    skips &= goes_on | ~cut_off
    movers = np.bincount(np.cumsum(begins | (advance > 0)), has_action)
    if movers.max() > 1:  # they do not take turns
        gap = f"is followed by a gap in this agent's steps. If it sits those out, set {WAITS} here"
        sheet.refuse(skips & ~sheet.flags(WAITS), [STEP], gap)
        late = (step > step[begins][episode]) & (WAITS not in sheet)
        late[after[goes_on]] = False
        gap = f"follows a gap in this agent's steps. If it joins late, add a column {WAITS}"
        sheet.refuse(late, [STEP], gap)
    over = np.bincount(episode, ended & (step == played[episode])) > 0
    ended |= skips & ~goes_on & over[episode]  # a game's last move ends it for those who wait

    # An episode takes one more joint row if its last step has an outcome but no observation.
    first = step[begins]
    lengths = (step[final] - first).astype(int) + 1 + (over & (played == step[final]))
    moment = (np.cumsum(lengths) - lengths - first)[episode].astype(int) + step.astype(int)
    last = np.zeros(lengths.sum(), bool)
    last[np.cumsum(lengths) - 1] = True
    until = np.where(ended, moment + 1, moment[after])
    return Rows(agent, moment, has_action & (ended | goes_on), shown, until), last


def _blank(layout: Layout, last: np.ndarray, limits: int) -> Log:
    def zeros(kind: str, dtype: type = np.float32) -> np.ndarray:
        return np.zeros((len(last), layout.width(kind)), dtype)

    seen = replace(blank_rows(layout, len(last)), present=None)
    actions, costs = zeros("actions"), np.zeros((len(last), limits), np.float32)
    return Log(
        seen, zeros("agents", np.int8), actions, actions + np.nan, zeros("agents"), costs, last
    )


def _within(sheet: Sheet, field: Field, rows: np.ndarray) -> np.ndarray:
    values, (low, high) = sheet.filled(field.names, rows), field.bounds
    with np.errstate(over="ignore"):
        wrong = (values < low - ROUNDING * abs(low)) | (values > high + ROUNDING * abs(high))
    if field.is_whole:
        wrong |= values % 1 != 0
    sheet.refuse(wrong, field.names, f"is outside its space, {field.space}", rows)
    return values


def _observations(
    sheet: Sheet, rows: np.ndarray, at: np.ndarray, layout: Layout, agent: Agent, log: Log
) -> None:
    seen, in_mask = log.observation, []
    for leaf, field in zip(
        agent.observation.leaves, columns.observation_fields(agent), strict=True
    ):
        values = _within(sheet, field, rows)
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
        wrong = (given != 0) & (given != 1) & ~np.isnan(given).all(1, keepdims=True)
        sheet.refuse(wrong, names, "is neither 1 nor 0", rows)
    options = layout.columns("actions", [agent.name])[~agent.action.continuous]
    if in_mask and (mask := np.hstack(in_mask)).shape[1] == len(options):
        assert seen.masks is not None and seen.unmasked is not None
        seen.masks[at[:, None], options] = mask != 0
        seen.unmasked[at, layout.index[agent.name]] = np.isnan(mask).all(1)


def _actions(
    sheet: Sheet, rows: np.ndarray, at: np.ndarray, layout: Layout, agent: Agent, log: Log
) -> None:
    codec, span, parts = agent.action, layout.span("actions", agent.name), []
    masks = log.observation.masks
    allowed = np.ones((len(at), codec.width), bool) if masks is None else masks[at, span]
    for field, (_, own) in zip(columns.action_fields(agent), codec.leaves, strict=True):
        parts.append(field.flat(_within(sheet, field, rows)))
        if field.is_choice:
            # Where anything is allowed, the best allowed option must be the one that was played.
            best = field.values(2 * allowed[:, own] + parts[-1])
            forbidden = best != field.values(parts[-1])
            sheet.refuse(forbidden, field.names, "is forbidden by its mask", rows)
    scaled = (np.hstack(parts) - codec.offset) / np.where(codec.scale, codec.scale, 1)
    log.actions[at, span] = log.advice[at, span] = scaled.clip(-1, 1) * allowed


def _mask_columns(sheet: Sheet, agent: Agent) -> list[str]:
    names = columns.mask_columns(agent)
    return names if any(name in sheet for name in names) else []


def _spent(sheet: Sheet, name: str, rows: Rows, team: np.ndarray, last: np.ndarray) -> np.ndarray:
    if (column := columns.cost_column(name)) in sheet:
        costs = np.nan_to_num(sheet.numbers([column])[:, 0]) * np.isin(rows.agent, team)
        return np.bincount(rows.moment, costs, len(last))
    if (column := columns.metric_column(name)) not in sheet:
        return np.full(len(last), np.nan)
    spent, known = np.zeros(len(last)), ~np.isnan(values := sheet.numbers([column])[:, 0])
    ends = np.flatnonzero(last)
    spent[ends[np.searchsorted(ends, rows.moment[known])] - 1] = values[known]
    return spent

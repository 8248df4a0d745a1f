"""Keeping every step of some episodes, and writing them as a table."""

from pathlib import Path
from typing import Any

import numpy as np

from maddpg.core import files, memory
from maddpg.core.code import names_table
from maddpg.core.errors import refuse_if, require
from maddpg.core.spaces.layout import Agent, Layout
from maddpg.core.text import as_cell, printable
from maddpg.data import columns
from maddpg.data.columns import AGENT, EPISODE, REWARD, STEP, TERMINATED, TRUNCATED, WAITS
from maddpg.envs.costs import COST
from maddpg.envs.protocol import Observation, Step

COPIES_HELD = 4  # of what is kept, while it becomes a table
SUMMED = (REWARD, TERMINATED, TRUNCATED, WAITS, COST)
ORDER = (EPISODE, STEP, AGENT, "observation", "action", *SUMMED, "metric", "action_mask")
Columns = dict[str, np.ndarray]


def check_format(file: Path) -> None:
    refuse_if(
        not names_table(str(file)) or file.suffix.lower() == ".xlsx",
        "record= writes a .csv or a .parquet file, or else .tsv, .csv.gz or .tsv.gz.",
    )
    require("polars", "tables")


class Recorder:
    """Of the episodes numbered below `count`."""

    def __init__(self, layout: Layout, count: int, observations: bool = True) -> None:
        self.layout, self.count, self._free = layout, count, memory.available()
        self._seen = ("features", "pixels", "masks") if observations else ()
        self.first = 0  # the number that the next `play` gives its first episode
        self._steps: list[Columns] = []
        self._rows = self._bytes = 0

    def clear(self) -> None:
        """Forget the latest `play`."""
        self._steps = [step for step in self._steps if step[EPISODE][0] < self.first]

    def add(
        self,
        episodes: np.ndarray,
        times: np.ndarray,
        seen: Observation,
        actions: np.ndarray,
        step: Step,
        stops: np.ndarray,
    ) -> None:
        """One step of every environment. `stops` marks those that are cut off with it."""
        episodes = np.where(episodes < 0, self.count, episodes + self.first)  # -1 plays none
        after, ended = step.observation, np.asarray(step.terminated, bool)
        cut_off = np.logical_and(step.truncated, ~ended) | (stops[:, None] & after.acting)
        own = {EPISODE: episodes, STEP: times, "actions": actions}
        own |= {REWARD: step.rewards, TERMINATED: ended, TRUNCATED: cut_off}
        own |= {WAITS: after.in_world & ~after.acting}
        own |= {columns.cost_column(name): costs for name, costs in step.costs.items()}
        for name, values in step.metrics.items() if after.over.any() else ():
            own[columns.metric_column(name)] = np.where(after.over, values, np.nan)
        self._keep(episodes < self.count, own, seen, seen.acting)
        last = {EPISODE: episodes, STEP: times + 1}
        self._keep((episodes < self.count) & cut_off.any(1), last, after, cut_off)

    def tables(self) -> dict[str, Columns]:
        """By agent: a row for each of its moves, and for a last observation."""
        joint = self._joined()
        return {agent.name: self._of(agent, joint) for agent in self.layout.agents}

    def write(self, file: Path) -> None:
        check_format(file)
        pl, suffix, frames = require("polars", "tables"), file.suffix.lower(), []
        parquet = suffix == ".parquet"
        for name, table in self.tables().items():
            fields = columns.action_fields(self.layout[name])
            whole = [pl.nth([*table].index(n)) for f in fields if f.is_whole for n in f.names]
            label = pl.lit(name if parquet else _as_text(name)).alias(AGENT)
            frame = pl.DataFrame(table).fill_nan(None)
            frames.append(frame.with_columns(*(each.cast(pl.Int64) for each in whole), label))
        frame = pl.concat(frames, how="diagonal_relaxed").sort(EPISODE, STEP, maintain_order=True)
        frame = frame[sorted(frame.columns, key=lambda name: ORDER.index(name.partition(".")[0]))]
        joins_late = frame.group_by(EPISODE, AGENT).agg(pl.col(STEP).min())[STEP].max()
        frame = frame if joins_late or frame[WAITS].any() else frame.drop(WAITS)
        with files.replacing(file) as partial, partial.open("wb") as out:
            if parquet:
                frame.write_parquet(out)
            else:
                tabs = file.name.lower().removesuffix(".gz").endswith((".tsv", ".txt"))
                frame.rename(printable).write_csv(
                    out,
                    separator="\t" if tabs else ",",
                    compression="gzip" if suffix == ".gz" else "uncompressed",
                    check_extension=False,
                )

    def _keep(self, envs: np.ndarray, own: dict, seen: Observation, shown: np.ndarray) -> None:
        if not envs.any():
            return
        own |= {key: getattr(seen, key) for key in self._seen} | {"shown": shown}
        if seen.masks is not None:
            own["masked"] = shown if seen.unmasked is None else shown & ~seen.unmasked
        self._steps.append({k: np.asarray(x)[envs] for k, x in own.items() if x is not None})
        self._rows += shown[envs].sum()
        self._bytes += sum(4 * x.size for x in self._steps[-1].values())
        refuse_if(
            self._rows > columns.MAX_ROWS or COPIES_HELD * self._bytes > self._free,
            f"The record has outgrown the free memory, or {columns.MAX_ROWS:,} rows. Play fewer "
            "episodes.",
        )

    def _joined(self) -> Columns:
        """Every key at every step, in order of episode and step."""
        joint = {}
        for key, example in {key: x for step in self._steps for key, x in step.items()}.items():
            blank = np.full_like(
                example[:1], np.nan if key.startswith(("actions", "metric.")) else 0
            )
            parts = (s[key] if key in s else blank.repeat(len(s[STEP]), 0) for s in self._steps)
            joint[key] = np.concatenate([*parts])
        order = np.lexsort((joint[STEP], joint[EPISODE]))
        return {key: values[order] for key, values in joint.items()}

    def _of(self, agent: Agent, joint: Columns) -> Columns:
        layout, index, episode = self.layout, self.layout.index[agent.name], joint[EPISODE]
        rows = np.flatnonzero(joint["shown"][:, index])

        def own(key: str, kind: str) -> Any:
            return joint[key][rows, layout.span(kind, agent.name)]

        table = {key: joint[key][rows] for key in (EPISODE, STEP)}
        fields = columns.observation_fields(agent) if self._seen else []
        for leaf, field in zip(agent.observation.leaves, fields, strict=False):
            kind = "pixels" if leaf.image else "features"
            flat = own(kind, kind)[:, leaf.columns]
            if image := leaf.image:
                flat = flat.reshape(-1, *image.shape) / np.float32(image.scale)
                flat = flat.transpose(0, 2, 3, 1) if image.channels_last else flat
                flat = flat.reshape(len(rows), len(field.names))
            table |= zip(field.names, field.values(flat).T, strict=True)
        actions = own("actions", "actions")
        moves = ~np.isnan(actions[:, 0])
        for field, (_, span) in zip(columns.action_fields(agent), agent.action.leaves, strict=True):
            values = field.values(np.nan_to_num(actions[:, span])).clip(*field.bounds)
            values = np.where(moves[:, None], values, np.nan).astype(np.float32)
            table |= zip(field.names, values.T, strict=True)

        # Whatever comes while an agent waits belongs to its last move, or else to its first.
        of_moves = np.append(episode[rows[moves]], -1)
        latest = np.searchsorted(rows[moves], np.arange(len(episode)), "right") - 1
        owner = np.where(of_moves[latest] == episode, latest, latest + 1)
        mine = of_moves[owner] == episode
        places = np.flatnonzero(moves)[owner[mine]]
        for key in (key for key in joint if key.partition(".")[0] in SUMMED):
            total = np.bincount(places, joint[key][mine, index], len(rows))
            table[key] = total > 0 if joint[key].dtype == bool else np.where(moves, total, np.nan)
        for key in (key for key in joint if key.startswith("metric.")):
            known, table[key] = ~np.isnan(values := joint[key][mine]), np.full(len(rows), np.nan)
            table[key][places[known]] = values[known]
        if "masks" in joint and joint["masked"][:, index].any():
            masks = own("masks", "actions")[:, ~agent.action.continuous].astype(np.int8)
            table |= zip(columns.mask_columns(agent), masks.T, strict=True)
        return table


def _as_text(name: str) -> str:
    """A spreadsheet would also make a number or a date of what starts with a digit."""
    like_value = name.lstrip()[:1] in "0123456789.'" or name.casefold() in ("true", "false")
    return f"'{printable(name)}" if like_value else as_cell(name)

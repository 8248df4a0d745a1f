"""The scoreboard's table and figure, from whatever runs its folder holds."""

import json
import math
import statistics
from itertools import cycle, groupby
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from maddpg.benchmark.records import read_records
from maddpg.benchmark.scoreboard_tasks import TASKS, Task
from maddpg.benchmark.timing import Row
from maddpg.core import files
from maddpg.core.plot_style import PALETTE, styled

ENTRY, COLUMNS = "entry.json", 4
METHOD = (
    "A figure is that of the policy that validation picked, on fresh episodes. The curves are of "
    "validation. Seconds are on the run's own clock, validation included."
)


class Entry(NamedTuple):
    """One run. With neither a figure nor an error, it is under way or was killed."""

    task: str
    agent: str  # and any overrides
    seed: int
    code: list[str]  # digests of the package, as it was whenever the run trained
    figure: float | None = None
    error: str | None = None

    @property
    def outcome(self) -> str:
        if self.figure is None:
            return "failed" if self.error else "unfinished"
        return _number(self.figure)

    def write(self, folder: Path) -> None:
        files.write_json(folder / ENTRY, self._asdict())


Run = tuple[Entry, list[dict[str, Any]]]  # with its records


def read_entry(folder: Path) -> Entry | None:
    if not (file := folder / ENTRY).exists():
        return None
    with files.reading(file):
        return Entry(**json.loads(file.read_bytes()))


def publish(board: Path) -> list[Row]:
    """Write scoreboard.md and scoreboard.png, and return the table."""
    with FileLock(board / ".lock"):  # so the last to write has seen every finished run
        runs = [
            (entry, read_records(folder / "run/metrics.jsonl"))
            for name in TASKS
            for folder in (board / name).glob("*/")
            if (entry := read_entry(folder))
        ]
        runs.sort(key=lambda run: ([*TASKS].index(run[0].task), run[0].agent, run[0].seed))
        rows = [_row([*own]) for _, own in groupby(runs, lambda run: (run[0].task, run[0].agent))]
        if runs:
            files.write_text(board / "scoreboard.md", _page(rows, [entry for entry, _ in runs]))
            _draw(runs, board / "scoreboard.png")
    return rows


def verdict(task: Task, entries: list[Entry]) -> tuple[float | None, str]:
    """The median, and the targets that are met. A failed run counts as the worst."""
    sign = task.family.sign
    ended = [entry for entry in entries if entry.figure is not None or entry.error]
    gains = [-math.inf if entry.figure is None else sign * entry.figure for entry in ended]
    median = statistics.median(gains or [-math.inf])
    met = "-"
    if task.target is not None and gains:
        met = f"{sum(gain >= sign * task.target for gain in gains)} of {len(gains)}"
        if task.median is not None:
            met += ", and the median" if median >= sign * task.median else ", not the median"
    return sign * median if math.isfinite(median) else None, met


def _row(runs: list[Run]) -> Row:
    entries, lasts = [entry for entry, _ in runs], [own[-1] if own else {} for _, own in runs]
    task = TASKS[entries[0].task]
    median, met = verdict(task, entries)
    targets = (f"{word}{x:,g}" for word, x in (("", task.target), ("median ", task.median)) if x)
    return {
        "task": entries[0].task,
        "agent": entries[0].agent,
        "steps": f"{max(last.get('env_steps', 0) for last in lasts):,}",
        "by seed": "; ".join(f"{entry.seed}: {entry.outcome}" for entry in entries),
        "median": "-" if median is None else _number(median),
        "published": "{:,g} ({})".format(*task.published) if task.published else "-",
        "target": ", ".join(targets) or "-",
        "met": met,
        "seconds": "; ".join(f"{last.get('seconds', 0):,.0f}" for last in lasts),
    }


def _page(rows: list[Row], entries: list[Entry]) -> str:
    def table(lines: list[Row]) -> str:
        cells = [lines[0], ["---"] * len(lines[0]), *(line.values() for line in lines)]
        return "\n".join(f"| {' | '.join(line)} |" for line in cells)

    families = {(family := TASKS[entry.task].family).name: family for entry in entries}
    terms = [
        {"tasks": name, "figure": f"{x.figure}, over {x.episodes} episodes"}
        | {"published by": x.source, "our terms": x.terms}
        for name, x in families.items()
    ]
    notes = [f"{x.task}, {x.agent}, seed {x.seed} failed: {x.error}" for x in entries if x.error]
    if (count := len({code for entry in entries for code in entry.code})) > 1:
        notes.append(f"The runs are of {count} versions of the code, which each {ENTRY} names.")
    parts = "# Scoreboard", table(rows), METHOD, "![Learning curves](scoreboard.png)", table(terms)
    return "\n\n".join([*parts, *notes]) + "\n"


@styled()
def _draw(runs: list[Run], file: Path) -> None:
    from matplotlib.figure import Figure

    tasks = {name: [*own] for name, own in groupby(runs, lambda run: run[0].task)}
    rows, columns = math.ceil(len(tasks) / COLUMNS), min(len(tasks), COLUMNS)
    figure = Figure(figsize=(3.6 * columns, 2.9 * rows))
    for place, (name, own) in enumerate(tasks.items(), 1):
        _draw_task(figure.add_subplot(rows, columns, place), name, own)
    with files.replacing(file) as partial:
        figure.savefig(partial, dpi=100)


def _draw_task(axes: Any, title: str, runs: list[Run]) -> None:
    from matplotlib.ticker import EngFormatter

    task, agents = TASKS[title], [*dict.fromkeys(entry.agent for entry, _ in runs)]
    for (entry, records), colour in zip(runs, cycle(PALETTE)):
        validations = [record for record in records if "eval_score" in record]
        steps = [record["env_steps"] for record in validations]
        name = entry.agent.split()[0] + "*" * (" " in entry.agent)  # the table has the overrides
        label = f"{name}, " * (agents != [task.agent]) + f"seed {entry.seed}: {entry.outcome}"
        figures = [task.family.read(record) for record in validations]
        axes.plot(steps, figures, ".-", color=colour, linewidth=1, markersize=2, label=label)
    if task.published:
        mark, who = task.published
        axes.axhline(mark, color="k", linestyle="--", linewidth=1, label=f"{who}: {mark:,g}")
    if task.family.sign < 0:  # early costs would flatten the late ones
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    title = f"{title}, {task.agent}"
    axes.set(title=title, xlabel="environment steps", ylabel=task.family.figure, xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.legend(fontsize=7.5, frameon=True, edgecolor="none", framealpha=0.7)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

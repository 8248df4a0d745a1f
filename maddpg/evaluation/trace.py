"""One episode's actions and rewards over time: as plain data, in a run's folder, and drawn."""

import json
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from textwrap import fill
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter

from maddpg.core import files
from maddpg.core.errors import refuse_if
from maddpg.core.plot_style import PALETTE, styled
from maddpg.core.text import printable, shorten
from maddpg.data.columns import EPISODE, REWARD, STEP
from maddpg.envs.config import EnvConfig, changes_task
from maddpg.envs.costs import COST
from maddpg.evaluation.record import Recorder
from maddpg.settings.config import plain

KEPT = "baseline.json"
FORMATS = (".png", ".pdf", ".svg")
MOST_ACTIONS = 12  # that get a panel
Trace = dict[str, list[tuple[float, float]]]  # by panel: steps and values


class Kept(NamedTuple):
    """A baseline's first episode. A run stores it, so that drawing it needs none of its code."""

    name: str
    seed: int  # the episode's id
    task: dict[str, Any]
    trace: Trace

    def save(self, folder: Path) -> None:
        files.write_text(folder / KEPT, json.dumps(self._asdict()))

    def is_of(self, env: EnvConfig) -> bool:
        return task_of(env) == task_of(EnvConfig()) | self.task  # later releases have more keys

    @staticmethod
    def load(folder: Path) -> "Kept | None":
        if not (file := folder / KEPT).is_file():
            return None
        with files.reading(file):
            return TypeAdapter(Kept).validate_python(json.loads(file.read_bytes()))


def check_format(file: Path) -> None:
    refuse_if(file.suffix.lower() not in FORMATS, f"plot= writes {', '.join(FORMATS)}, not {file}.")


def trace_of(recorder: Recorder, team: Sequence[str]) -> Trace:
    """The first episode: the team's actions, and what it earns and spends at each step."""
    trace, sums = Trace(), dict[str, list[np.ndarray]]()
    for name, table in recorder.tables().items():
        moves = (table[EPISODE] == 0) & ~np.isnan(table[REWARD]) & (name in team)
        actions = [key for key in table if key.startswith("action.")]
        for key in actions[: MOST_ACTIONS - len(trace)] if moves.any() else ():
            title = f"{name}: {key if actions[1:] else 'action'}"
            trace[title] = np.column_stack([table[STEP], table[key]])[moves].tolist()
        for key in (key for key in table if key.partition(".")[0] in (REWARD, COST)):
            sums.setdefault(key, []).append(np.stack([table[STEP][moves], table[key][moves]]))
    for key, parts in sums.items():
        steps, values = np.hstack(parts)
        total = np.bincount(steps.astype(int), np.nan_to_num(values))
        trace[f"Sum over the team: {key}"] = list(enumerate(total.tolist()))
    return trace


def task_of(env: EnvConfig) -> dict[str, Any]:
    """What must be the same for a seed to give the same episode. Code may have moved."""
    own = {key: x for key, x in plain(env).items() if changes_task(key)}
    return own | {"id": own["id"] and own["id"].rpartition(":")[2]}


@styled()
def draw(traces: Mapping[str, Trace], title: str, notes: Sequence[str], file: Path) -> None:
    from matplotlib.figure import Figure  # it is slow to import

    panels = list(dict.fromkeys(panel for trace in traces.values() for panel in trace))
    caption = "\n".join(fill(note, 135) for note in notes)
    figure = Figure((10, 1.2 + 1.3 * len(panels) + 0.17 * caption.count("\n")))
    grid = figure.subplots(max(len(panels), 1), sharex=True, squeeze=False)[:, 0]
    lines = {}
    for axes, panel in zip(grid, panels, strict=False):
        for (name, trace), colour in zip(traces.items(), cycle(PALETTE)):
            if points := trace.get(panel):
                look = {"marker": "." * (len(points) < 30), "alpha": 0.85, "c": colour, "lw": 1.3}
                (lines[name],) = axes.step(*np.transpose(points), where="post", **look)
        axes.set_title(shorten(printable(panel), 80), loc="left", size=9)
    grid[-1].set_xlabel("Step")
    labels = [shorten(printable(name), 50) for name in lines]
    figure.legend(lines.values(), labels, loc="upper right", ncols=2)
    figure.suptitle(title, x=0.005, ha="left", weight="bold")
    figure.supxlabel(caption, x=0.005, ha="left", size=9)
    with files.replacing(file) as partial:
        figure.savefig(partial, dpi=120)

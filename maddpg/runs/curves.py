"""A run's curves.png."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from maddpg.core import files

MAX_LEGEND = 8


def plot_curves(records: Sequence[dict[str, Any]], score_meaning: str, file: Path) -> None:
    keys = list(dict.fromkeys(key for record in records for key in record))
    panels = {
        f"Score: {score_meaning}": {
            "score": "training, last 100 episodes",
            "eval_score": "evaluation",
        },
        **{
            title: {key: key.removeprefix(prefix) for key in keys if key.startswith(prefix)}
            for title, prefix in (
                ("Return of each agent, last 100 episodes", "return/"),
                ("Critic loss", "critic_loss/"),
                ("Mean Q-value", "q/"),
            )
        },
    }
    figure = Figure(figsize=(11, 6.5), layout="constrained")
    grid = figure.subplots(2, 2, sharex=True)
    for axes, (title, lines) in zip(grid.flat, panels.items(), strict=True):
        for key, label in lines.items():
            points = [(r["env_steps"], r[key]) for r in records if r.get(key) is not None]
            if points:
                style = "o-" if key == "eval_score" or len(points) == 1 else "-"
                axes.plot(*zip(*points, strict=True), style, label=f" {label}", markersize=3)
        if 0 < len(axes.lines) <= MAX_LEGEND:
            for text in axes.legend(frameon=False).get_texts():
                text.set_parse_math(False)
        axes.set_title(title, fontsize=10, parse_math=False)
        axes.set_xlabel("environment steps")
        axes.tick_params(labelbottom=True)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    with files.replacing(file) as partial:
        figure.savefig(partial, dpi=100)

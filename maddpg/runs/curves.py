"""A run's curves.png."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from textwrap import wrap
from typing import Any

from maddpg.core import files
from maddpg.core.errors import describe
from maddpg.core.plot_style import styled
from maddpg.core.text import printable

MAX_LEGEND, MAX_LIMITS = 8, 9
FAR_ABOVE = 10  # times a bound: early costs that would hide the late ones
LARGEST = 1e100  # near the end of the floats, an axis overflows
RANDOM = {"random_score": "random play"}
STYLES = {"eval_score": "o-", "random_score": "k:", "baseline_score": "k--", "eval_cost": "o-"}
LEAD, EXPLOITABILITY = "lead_over_snapshot", "Exploitability: what a best reply gains"
STYLES |= {LEAD: "o-", "exploitability": "o-"}


def plot_curves(*arguments: Any) -> None:
    """As `_plot`. A run's result stands, whatever becomes of its picture."""
    try:
        _plot(*arguments)
    except Exception as error:
        print(printable(f"curves.png was not drawn. {describe(error)}"), file=sys.stderr)


@styled()
def _plot(
    records: Sequence[dict[str, Any]],
    summary: Mapping[str, Any],
    limits: Mapping[str, float],
    file: Path,
) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    keys = list(dict.fromkeys(key for record in records for key in record))

    def lines_of(metric: str) -> dict[str, str]:
        prefix = f"{metric}/"
        return {key: printable(key.removeprefix(prefix)) for key in keys if key.startswith(prefix)}

    panels = {
        "\n".join(wrap(f"Score: {printable(summary['score_meaning'])}", 55)): {
            "score": "training, last 100 episodes",
            "eval_score": "validation",
            # Far below a baseline, random play would flatten what there is to see.
            **({"baseline_score": "baseline"} if "baseline_score" in keys else RANDOM),
        },
        "Return of each agent, last 100 episodes": lines_of("return"),
        "Discounted return: real, and predicted (dashed)": lines_of("real_return"),
        "Critic's explained variance": lines_of("explained_variance"),
        "Critic loss": lines_of("critic_loss"),
        "Share of Box actions at a bound": lines_of("saturation"),
    }
    if leads := lines_of(LEAD):
        panels["Lead over its own snapshots: below 0, it loses to them"] = leads
    if "exploitability" in keys:
        panels[EXPLOITABILITY] = {"exploitability": "exact"}
    limited = {f"Cost of an episode: {printable(name)}": name for name in list(limits)[:MAX_LIMITS]}
    for title, name in limited.items():
        panels[title] = {f"cost/{name}": "training", f"eval_cost/{name}": "validation"}
    rows = -(-len(panels) // 3)
    figure = Figure(figsize=(14, 3.5 * rows))
    grid = figure.subplots(rows, 3, sharex=True)
    for axes in grid.flat[len(panels) :]:
        axes.set_visible(False)
    for axes, (title, lines) in zip(grid.flat, panels.items(), strict=False):
        drawn = 0
        for key, label in lines.items():
            if points := _points(records, key):
                style = STYLES.get(key.partition("/")[0], "-") if len(points[0]) > 1 else "o"
                (line,) = axes.plot(*points, style, label=f" {label}", markersize=3)
                drawn += 1
                predicted = _points(records, key.replace("real", "predicted", 1))
                if key.startswith("real_return/") and predicted:
                    axes.plot(*predicted, "x" if style == "o" else "--", color=line.get_color())
        if lines and lines is leads:
            axes.axhline(0, color="k", linewidth=0.8)
        if title == EXPLOITABILITY and axes.dataLim.y0 > 0:
            axes.set_yscale("log")
        if title in limited:
            final = summary["costs"].get(limited[title], {})
            _draw_limit(axes, summary["env_steps"], limits[limited[title]], final)
            drawn += 1
        if 0 < drawn <= MAX_LEGEND:
            axes.legend(frameon=True, edgecolor="none", framealpha=0.4)
        axes.set_title(title)
        axes.set_xlabel("environment steps")
        axes.tick_params(labelbottom=True)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if not summary["env_steps"]:  # a log alone was learned
        grid[0, 0].set_xticks([0])
    grid[0, 1].set_visible(bool(grid[0, 1].lines))
    grid[1, 0].set_ylim(-1.05, 1.05)
    grid[1, 2].set_ylim(-0.02, 1.02)
    grid[1, 2].set_visible(bool(grid[1, 2].lines))
    with files.replacing(file) as partial:
        figure.savefig(partial, dpi=100)


def _draw_limit(axes: Any, steps: int, bound: float, final: Mapping[str, Any]) -> None:
    axes.axhline(bound, color="k", linestyle="--", label=" limit")
    if final.get("low") is not None:
        half, label = final["high"] - final["mean"], " the kept policy"
        axes.errorbar(steps, final["mean"], half, fmt="s", capsize=4, label=label)
    if axes.get_ylim()[1] > FAR_ABOVE * bound > 0:
        axes.set_yscale("symlog", linthresh=2 * bound)
        axes.set_ylim(bottom=min(0, axes.dataLim.y0))


def _points(records: Sequence[dict[str, Any]], key: str) -> list[tuple]:
    """The steps and the values, or nothing. A callback may have logged anything."""
    pairs = [(record["env_steps"], record.get(key)) for record in records]
    pairs = [
        (step, float(y)) for step, y in pairs if isinstance(y, int | float) and abs(y) < LARGEST
    ]
    return list(zip(*pairs, strict=True))

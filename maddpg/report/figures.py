"""A section's figures, as PNG bytes."""

import io
import warnings
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, PercentFormatter

from maddpg.core.plot_style import PALETTE, STYLE
from maddpg.core.text import shorten
from maddpg.report.sections import Method, Section
from maddpg.report.statistics import mean_curve

Colours = Mapping[str, str]

WIDTH = 10
LABEL_WIDTH = 56


def choose_colours(section: Section, sections: Sequence[Section]) -> Colours:
    """A method keeps its colour in every section, if there are enough to go round."""
    labels = sorted({method.label for other in sections for method in other.leaders})
    if len(labels) > len(PALETTE):
        labels = [method.label for method in section.leaders]
    return dict(zip(labels, cycle(PALETTE)))


def draw_figures(section: Section, colours: Colours) -> dict[str, bytes]:
    """By kind, those of "scores", "curves" and "solved" that have anything to show."""
    pictures = {}
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page's tables still show it
        for kind, draw in (("scores", _scores), ("curves", _curves), ("solved", _solved)):
            if figure := draw(section, colours):
                figure.suptitle(shorten(section.title, 100), x=0.005, ha="left", weight="bold")
                figure.savefig(file := io.BytesIO(), format="png", dpi=130)
                pictures[kind] = file.getvalue()
    return pictures


def _scores(section: Section, colours: Colours) -> Figure | None:
    methods = [method for method in section.leaders if len(method.scores)]
    if not methods:
        return None
    figure = Figure((WIDTH, 0.95 + 0.36 * len(methods)))
    axes = figure.subplots()
    for row, method in enumerate(methods):
        colour, (value, low, high) = colours[method.label], method.score
        if high > low:
            axes.plot([low, high], [row, row], colour, lw=14, alpha=0.25, solid_capstyle="butt")
        axes.plot(method.scores, np.full(len(method.scores), row), "o", c=colour, ms=4, alpha=0.6)
        axes.plot(value, row, "|", c=colour, ms=17, mew=2.5)
    axes.set_yticks(range(len(methods)), [shorten(m.label, LABEL_WIDTH) for m in methods])
    axes.set_ylim(len(methods) - 0.4, -0.6)
    axes.grid(False, axis="y")
    axes.set_xlabel(
        "Saved policy's evaluation score: each run, interquartile mean and 95% interval"
    )
    return figure


def _curves(section: Section, colours: Colours) -> Figure | None:
    runs = [run for method in section.leaders for run in method.runs]
    rows = {
        key: name
        for key, name in (("score", "Training score"), ("eval_score", "Evaluation score"))
        if any(len(run.curve("env_steps", key)[0]) for run in runs)
    }
    if section.is_aggregate or not rows:
        return None
    figure = _figure_with_legend(section, colours, 2.7 * len(rows))
    grid = figure.subplots(len(rows), 2, sharex="col", sharey="row", squeeze=False)
    for pair, (y, name) in zip(grid, rows.items(), strict=True):
        pair[0].set_ylabel(name)
        for axes, x in zip(pair, ("env_steps", "seconds"), strict=True):
            for method in section.leaders:
                _draw_curve(axes, method, x, y, colours[method.label])
    grid[-1, 0].xaxis.set_major_formatter(EngFormatter(sep=""))
    grid[-1, 0].set_xlabel("Environment steps")
    grid[-1, 1].set_xlabel("Seconds")
    return figure


def _draw_curve(axes: Axes, method: Method, x: str, y: str, colour: str) -> None:
    finished = []
    for run in method.runs:
        xs, ys = run.curve(x, y)
        look: dict[str, Any] = {"lw": 0.6, "alpha": 0.25} if run.finished else {"lw": 1, "ls": ":"}
        axes.plot(xs, ys, c=colour, marker="." if len(xs) == 1 else "", **look)
        if run.finished and len(xs):
            finished.append((xs, ys))
    if finished:
        grid, mean, low, high = mean_curve(finished)
        axes.fill_between(grid, low, high, color=colour, alpha=0.18, lw=0)
        axes.plot(grid, mean, c=colour, lw=1.8, marker="o" if len(grid) == 1 else "", zorder=3)


def _solved(section: Section, colours: Colours) -> Figure | None:
    if section.is_aggregate or not any(
        (method.results("solved_episode") >= 0).any() for method in section.leaders
    ):
        return None
    figure = _figure_with_legend(section, colours, 2.4)
    pair = figure.subplots(1, 2, sharey=True)
    for axes, key, total in zip(
        pair, ("solved_episode", "solved_seconds"), ("episodes", "seconds"), strict=True
    ):
        for method in section.leaders:
            times = np.sort(method.results(key))
            times = times[~np.isnan(times)]
            end = np.nanmax([0, *times, *method.results(total)])
            shares = np.minimum(np.arange(len(times) + 2), len(times)) / len(method.runs)
            axes.step([0, *times, end], shares, where="post", c=colours[method.label], lw=1.8)
        axes.set_xlabel(total.capitalize())
    pair[0].set(ylabel="Runs solved", ylim=(-0.04, 1.04))
    pair[0].yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _figure_with_legend(section: Section, colours: Colours, height: float) -> Figure:
    labels = [shorten(method.label, LABEL_WIDTH) for method in section.leaders]
    columns = 4 if max(map(len, labels)) <= LABEL_WIDTH // 2 - 4 else 2
    figure = Figure((WIDTH, height + 0.4 + 0.2 * np.ceil(len(labels) / columns)))
    lines = [Line2D([], [], color=colours[method.label], lw=3) for method in section.leaders]
    figure.legend(lines, labels, loc="outside lower center", ncols=columns)
    return figure

"""A section's figures, as the bytes of their files."""

import io
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, PercentFormatter

from maddpg.core.plot_style import PALETTE, styled
from maddpg.core.text import shorten
from maddpg.report.sections import Method, Section

Colours = Mapping[str, str]

WIDTH = 10
LABEL_WIDTH = 56
BASELINE_DASHES = ("--", "-.", (0, (1, 1.5)), (0, (8, 2, 1, 2, 1, 2)))
# Text stays text, which journals ask for and editors can change. The same runs give the same bytes.
FOR_PRINT: dict[Any, Any] = {"pdf.fonttype": 42, "svg.fonttype": "none", "svg.hashsalt": "maddpg"}
UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def choose_colours(section: Section, sections: Sequence[Section]) -> Colours:
    """A method keeps its colour in every section, if there are enough to go round."""
    labels = sorted({method.label for other in sections for method in other.leaders})
    if len(labels) > len(PALETTE):
        labels = [method.label for method in section.leaders]
    return dict(zip(labels, cycle(PALETTE)))


def draw_figures(
    section: Section, colours: Colours, formats: Sequence[str]
) -> dict[str, dict[str, bytes]]:
    """By kind and format, those of "scores", "curves" and "solved" that have anything to show."""
    pictures: dict[str, dict[str, bytes]] = {}
    with styled(FOR_PRINT):
        for kind, draw in (("scores", _scores), ("curves", _curves), ("solved", _solved)):
            if figure := draw(section, colours):
                figure.suptitle(shorten(section.title, 100), x=0.005, ha="left", weight="bold")
                for name in formats:
                    file = io.BytesIO()
                    figure.savefig(file, format=name, dpi=130, metadata=UNDATED.get(name))
                    pictures.setdefault(kind, {})[name] = file.getvalue()
                    figure.set_layout_engine("none")  # laying out takes longer than drawing
    return pictures


def _scores(section: Section, colours: Colours) -> Figure | None:
    methods = [method for method in section.leaders if len(method.scores)]
    if not methods:
        return None
    figure = _figure_with_legend(_baseline_keys(section), 0.55 + 0.36 * len(methods))
    axes = figure.subplots()
    for level, look in _baselines(section):
        axes.axvline(level, **look)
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
    figure = _figure_with_legend(_keys(section, colours) + _baseline_keys(section), 2.7 * len(rows))
    grid = figure.subplots(len(rows), 2, sharex="col", sharey="row", squeeze=False)
    for pair, (y, name) in zip(grid, rows.items(), strict=True):
        pair[0].set_ylabel(name)
        for axes, x in zip(pair, ("env_steps", "seconds"), strict=True):
            for method in section.leaders:
                _draw_curve(axes, method, x, y, colours[method.label])
            for level, look in _baselines(section):
                axes.axhline(level, **look)
    grid[-1, 0].xaxis.set_major_formatter(EngFormatter(sep=""))
    grid[-1, 0].set_xlabel("Environment steps")
    grid[-1, 1].set_xlabel("Seconds")
    return figure


def _draw_curve(axes: Axes, method: Method, x: str, y: str, colour: str) -> None:
    for run in method.runs:
        xs, ys = run.curve(x, y)
        look: dict[str, Any] = {"lw": 0.6, "alpha": 0.25} if run.finished else {"lw": 1, "ls": ":"}
        axes.plot(xs, ys, c=colour, marker="." if len(xs) == 1 else "", **look)
    if (x, y) in method.curves:
        grid, mean, low, high = method.curves[x, y]
        axes.fill_between(grid, low, high, color=colour, alpha=0.18, lw=0)
        axes.plot(grid, mean, c=colour, lw=1.8, marker="o" if len(grid) == 1 else "", zorder=3)


def _solved(section: Section, colours: Colours) -> Figure | None:
    if section.is_aggregate or not any(
        (method.results("solved_episode") >= 0).any() for method in section.leaders
    ):
        return None
    figure = _figure_with_legend(_keys(section, colours), 2.4)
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


def _baselines(section: Section) -> list[tuple[float, dict[str, Any]]]:
    pairs = zip(section.baselines.values(), BASELINE_DASHES, strict=False)
    return [(level, {"color": "#0f172a", "lw": 1, "ls": dashes}) for level, dashes in pairs]


def _baseline_keys(section: Section) -> list[tuple[str, Line2D]]:
    lines = (Line2D([], [], **look) for _, look in _baselines(section))
    return list(zip(section.baselines, lines, strict=True))


def _keys(section: Section, colours: Colours) -> list[tuple[str, Line2D]]:
    return [(m.label, Line2D([], [], color=colours[m.label], lw=3)) for m in section.leaders]


def _figure_with_legend(keys: Sequence[tuple[str, Line2D]], height: float) -> Figure:
    labels = [shorten(label, LABEL_WIDTH) for label, _ in keys]
    columns = 4 if max(map(len, labels), default=0) <= LABEL_WIDTH // 2 - 4 else 2
    if sum(len(label) + 10 for label in labels) <= 2 * LABEL_WIDTH:  # one row keeps their order
        columns = max(len(labels), 1)
    figure = Figure((WIDTH, height + 0.4 + 0.2 * np.ceil(len(labels) / columns)))
    if keys:
        lines = [line for _, line in keys]
        figure.legend(lines, labels, loc="outside lower center", ncols=columns, handlelength=2.6)
    return figure

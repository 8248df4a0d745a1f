"""A cross-play result as a picture: the payoffs, and any ratings beside them."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from maddpg.core.plot_style import PALETTE, styled
from maddpg.core.text import printable, shorten
from maddpg.evaluation.crossplay_tables import (
    Matrix,
    Result,
    matrices,
    means,
    side_names,
    with_interval,
)

CELL_INCHES = 0.62
MAX_ANNOTATED = 16  # players; with more, the cells shrink and have no room for numbers


def draw_heat_map(result: Result) -> bytes:
    """As a PNG."""
    labels = [printable(shorten(label, 32)) for label in result["labels"]]
    side = CELL_INCHES * np.clip(len(labels), 6, MAX_ANNOTATED)
    margin = 0.07 * max(map(len, labels))
    shown, (rows, columns) = matrices(result), side_names(result)
    widths = [side] * len(shown) + ([2.4] if "ratings" in result else [])
    task = printable(shorten(str(result["env"]), 40))
    title = f"Cross-play on {task}, {result['episodes']} episodes a cell"
    if result.get("gap"):
        title += f"\nSelf-play minus cross-play: {with_interval(result['gap'], digits=2)}"
    with styled():
        figure = Figure((sum(widths) + margin + 0.6 + len(shown), side + 0.7 * margin + 1.2))
        figure.suptitle(title, x=0.005, ha="left", weight="bold")
        grid = figure.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)
        for axes, (name, matrix) in zip(grid[0], shown.items(), strict=False):
            _draw_payoffs(axes, matrix, labels)
            axes.set(title=name, xlabel=f"Plays for {columns}")
        grid[0, 0].set_ylabel(f"Plays for {rows}")
        if "ratings" in result:
            _draw_ratings(grid[0, -1], result)
        figure.savefig(file := io.BytesIO(), format="png", dpi=130)
    return file.getvalue()


def _draw_payoffs(axes: Axes, matrix: Matrix, labels: Sequence[str]) -> None:
    values = means(matrix)
    image = axes.imshow(values, cmap="viridis", aspect="auto")
    axes.figure.colorbar(image, aspect=30, pad=0.02)
    axes.set_xticks(range(len(labels)), labels, rotation=40, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(labels)), labels)
    axes.grid(False)
    if len(labels) > MAX_ANNOTATED:
        return
    largest = np.abs(values).max()
    digits = int(np.clip(2 - np.floor(np.log10(largest or 1)), 0, 3))
    for (row, column), mean in np.ndenumerate(values):
        text, high = f"{mean:z.{digits}f}", matrix[row][column]["high"]
        text += "" if high is None else f"\n±{high - mean:.{digits}f}"
        colour = "black" if np.asarray(image.norm(mean)) > 0.55 else "white"
        axes.text(column, row, text, ha="center", va="center", color=colour, size=8)


def _draw_ratings(axes: Axes, result: Result) -> None:
    for row, rating in enumerate(result["ratings"]):
        if rating["low"] is not None:
            axes.plot([rating["low"], rating["high"]], [row, row], PALETTE[0], lw=5, alpha=0.3)
        axes.plot(rating["rating"], row, "o", c=PALETTE[0])
    axes.set(title="Rating", xlabel="Elo scale, with 95% intervals")

"""The look that all figures share."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

PALETTE = ("#2563eb", "#ea580c", "#059669", "#c026d3", "#ca8a04", "#0891b2", "#be123c", "#475569")
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # labels are the user's text, dollar signs and all
    "font.size": 9,
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#94a3b8",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8edf3",
    "xtick.color": "#475569",
    "ytick.color": "#475569",
    "legend.frameon": False,
}


@contextmanager
def styled(*changes: dict[Any, Any]) -> Iterator[None]:
    from matplotlib import style  # it is slow to import

    with style.context(["default", STYLE, *changes]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables still show it
        yield

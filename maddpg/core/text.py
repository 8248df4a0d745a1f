"""Users' names and paths, made safe to show in a terminal, a figure or a spreadsheet."""

import csv
import io
import math
import os
import shlex
from collections.abc import Sequence


def shorten(text: str, width: int) -> str:
    """Cut from the middle, since paths and labels tend to differ at their ends."""
    kept = (width - 3) // 2
    return text if len(text) <= width else f"{text[:kept]}...{text[-kept:]}"


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def quoted(word: str) -> str:
    """One word of a shell's command, which holds no control character."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\{byte:03o}" for byte in os.fsencode(word)) + "'"


def aligned(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    """The lines of a table, with its first column to the left and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    padded = ([label.ljust(first), *map(str.rjust, cells, widths)] for label, *cells in rows)
    return [indent + "  ".join(row) for row in padded]


def to_csv(rows: Sequence[Sequence[str | float]]) -> str:
    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([_cell(value) for value in row] for row in rows)
    return file.getvalue()


def _cell(value: str | float) -> str | float:
    if not isinstance(value, str):
        return "" if not math.isfinite(value) else int(value) if value % 1 == 0 else value
    return as_cell(value)


def as_cell(value: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

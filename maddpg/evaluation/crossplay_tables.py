"""A cross-play result as text for the terminal, and as CSV."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np

from maddpg.core.text import aligned, printable, shorten, to_csv

Result = Mapping[str, Any]
Matrix = list[list[dict[str, Any]]]  # of estimates


def side_names(result: Result) -> tuple[str, str]:
    """Whom the rows play for, and whom the columns."""
    first, *others = result["teams"]
    sides = ([first], others) if others else (result["row_agents"], result["column_agents"])
    rows, columns = (printable(shorten(", ".join(side), 50)) for side in sides)
    return rows, columns


def with_interval(value: Mapping[str, Any], key: str = "mean", digits: int = 3) -> str:
    text = f"{value[key]:z.{digits}f}"
    if value["low"] is None:
        return text
    return f"{text} ({value['low']:z.{digits}f} to {value['high']:z.{digits}f})"


def matrices(result: Result) -> dict[str, Matrix]:
    """The payoffs to show, by title. In a zero-sum task the second would only mirror the first."""
    if "ratings" not in result:
        return {"Score": result["payoff"]}
    (rows, columns), theirs = side_names(result), result["opponent_payoff"]
    shown = {f"Score of {rows} (rows)": result["payoff"]}
    if not np.allclose(means(result["payoff"]), -means(theirs)):
        shown[f"Score of {columns} (columns)"] = theirs
    return shown


def means(matrix: Matrix) -> np.ndarray:
    return np.array([[cell["mean"] for cell in row] for row in matrix])


def plain_text(result: Result) -> str:
    rows, columns = side_names(result)
    labels = [f"{number} {label}" for number, label in enumerate(result["labels"], 1)]
    lines = [f"Rows play for {rows}, columns for {columns}: {result['episodes']} episodes a cell."]
    for title, matrix in matrices(result).items():
        table = [["", *(str(number + 1) for number in range(len(labels)))]]
        for label, row in zip(labels, means(matrix), strict=True):
            table.append([label, *(f"{mean:z.2f}" for mean in row)])
        lines += [title, *aligned(table, "  ")]
    if "ratings" in result:
        ratings = (with_interval(rating, "rating", 0) for rating in result["ratings"])
        lines.append("Ratings on the Elo scale, with 95% intervals")
        lines += aligned([*zip(labels, ratings, strict=True)], "  ")
    if result.get("gap"):
        lines += [
            f"Self-play   {with_interval(result['self_play'])}",
            f"Cross-play  {with_interval(result['cross_play'])}",
            f"Gap         {with_interval(result['gap'])}, with 95% intervals",
        ]
    if result["cut_off"]:
        lines.append(f"{result['cut_off']} episodes were cut off at max_steps.")
    return "\n".join(map(printable, lines))


def csv_text(result: Result) -> str:
    """One line for each pair of players."""
    records = []
    for row, column in product(range(len(result["labels"])), repeat=2):
        record = {"row": result["labels"][row], "column": result["labels"][column]}
        record |= _columns("payoff", result["payoff"][row][column])
        if "ratings" in result:
            record |= _columns("opponent_payoff", result["opponent_payoff"][row][column])
            record["win_rate"] = result["win_rate"][row][column]
            record |= _columns("row_rating", result["ratings"][row])
        records.append(record)
    return to_csv([list(records[0]), *(list(record.values()) for record in records)])


def _columns(name: str, estimate: Mapping[str, float | None]) -> dict[str, float]:
    values = (math.nan if value is None else value for value in estimate.values())
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))

"""A cross-play result as text for the terminal, and as CSV."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any

from maddpg.report.groups import printable, shorten
from maddpg.report.tables import _csv

Result = Mapping[str, Any]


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


def plain_text(result: Result) -> str:
    rows, columns = side_names(result)
    table = [["", *(str(number + 1) for number in range(len(result["labels"])))]]
    for number, (label, cells) in enumerate(zip(result["labels"], result["payoff"], strict=True)):
        table.append([f"{number + 1} {label}", *(f"{cell['mean']:z.2f}" for cell in cells)])
    if "ratings" in result:
        ratings = (with_interval(rating, "rating", 0) for rating in result["ratings"])
        for row, rating in zip(table, ["rating (95% interval)", *ratings], strict=True):
            row.append(rating)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        f"Rows play for {rows}, and columns for {columns}: {result['episodes']} episodes a cell.",
        f"A cell is the {result['score_meaning']}.",
    ]
    for label, *cells in table:
        lines.append("  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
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
    """One line for each line-up."""
    records = []
    for row, column in product(range(len(result["labels"])), repeat=2):
        record = {"row": result["labels"][row], "column": result["labels"][column]}
        record |= _columns("payoff", result["payoff"][row][column])
        if "ratings" in result:
            record |= _columns("opponent_payoff", result["opponent_payoff"][row][column])
            record["win_rate"] = result["win_rate"][row][column]
            record |= _columns("row_rating", result["ratings"][row])
        records.append(record)
    return _csv([list(records[0]), *(list(record.values()) for record in records)])


def _columns(name: str, estimate: Mapping[str, float | None]) -> dict[str, float]:
    values = (math.nan if value is None else value for value in estimate.values())
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))

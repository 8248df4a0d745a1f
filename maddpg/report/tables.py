"""The report's tables: rounded for people, and in full as CSV."""

import math
from collections.abc import Sequence

import numpy as np

from maddpg.core.text import aligned, printable, shorten, to_csv
from maddpg.report.runs import Run
from maddpg.report.sections import LEADERS, Section
from maddpg.report.statistics import Estimate, median_time

Table = list[list[str]]  # the first row is the header

SOLVED = ("solved_episode", "solved_seconds")
RESULTS: tuple[str, ...] = ("eval_score", *SOLVED, "env_steps", "episodes", "updates", "seconds")
RESULTS += ("baseline_score",)
PROBLEMS_PRINTED = 10


def number(value: float) -> str:
    if not math.isfinite(value):
        return "-" if math.isnan(value) else "not reached"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def interval(estimate: Estimate) -> str:
    if math.isnan(estimate.low):
        return "-"
    return f"[{number(estimate.low)}, {number(estimate.high)}]"


def ranking(section: Section) -> Table:
    solvable = section.can_be_solved
    table = [["Method", "Runs scored", "IQM", "95% interval"]]
    table[0] += ["Solved", "Median episode", "Median seconds"] if solvable else []
    table[0] += [f"Gain over {name}" for name in section.gains]
    for method in section.methods:
        of_all = f" of {len(method.runs)}"
        row = [method.label, f"{len(method.scores)}{of_all}"]
        row += [number(method.score.value), interval(method.score)]
        if solvable:
            row.append(f"{np.isfinite(method.results('solved_episode')).sum()}{of_all}")
            row += [number(median_time(method.results(key))) for key in SOLVED]
        for gain in (own.get(method.label, Estimate()) for own in section.gains.values()):
            row.append(f"{number(gain.value)} {interval(gain)}".removesuffix(" -"))
        table.append(row)
    for name, level in section.baselines.items():
        table.append([name, "baseline", number(level), *"-" * (len(table[0]) - 3)])
    return table


def differences(section: Section) -> Table:
    keys = list(section.methods[0].differences)
    return [["Method", *keys], *([m.label, *m.differences.values()] for m in section.methods)]


def problems(runs: Sequence[Run]) -> Table:
    rows = [[str(run.folder), run.status, "; ".join(run.problems)] for run in runs if run.problems]
    return [["Run", "Status", "Reason"], *rows]


def plain_text(sections: Sequence[Section], runs: Sequence[Run]) -> str:
    lines = []
    for section in sections:
        table = ranking(section)
        del table[1 + LEADERS : 1 + len(section.methods)]
        lines += [section.title, *aligned(table, "  ")]
        if len(section.methods) > LEADERS:
            lines.append(f"  ... and {len(section.methods) - LEADERS} more in the report")
        lines += [*(f"  {caution}" for caution in section.cautions), ""]
    if troubled := problems(runs)[1:]:
        lines.append(f"Problems in {len(troubled)} of {len(runs)} runs")
        for folder, _, reason in troubled[:PROBLEMS_PRINTED]:
            lines.append(f"  {folder}: {shorten(reason, 120)}")
        if len(troubled) > PROBLEMS_PRINTED:
            lines.append(f"  ... and {len(troubled) - PROBLEMS_PRINTED} more in the report")
    return "\n".join(map(printable, lines)).rstrip()


def methods_csv(sections: Sequence[Section]) -> str:
    header = ["task", "method", "runs", "runs_scored", "iqm", "iqm_low", "iqm_high", "runs_solved"]
    rows: list[list] = [[*header, *(f"median_{key}" for key in SOLVED), "settings", "cautions"]]
    for section in sections:
        solvable, cautions = section.can_be_solved, " ".join(section.cautions)
        for method in section.methods:
            solved = [int(np.isfinite(method.results("solved_episode")).sum())]
            times = [*solved, *(median_time(method.results(key)) for key in SOLVED)]
            row = [section.title, method.label, len(method.runs), len(method.scores), *method.score]
            settings = " ".join(f"{key}={value}" for key, value in method.differences.items())
            rows.append([*row, *(times if solvable else [""] * 3), settings, cautions])
        for name, level in section.baselines.items():
            rows.append([section.title, name, 0, 0, level, *[""] * 5, "baseline", cautions])
    return to_csv(rows)


def curves_csv(section: Section) -> str:
    """The mean curves that the figure draws, a row for each point."""
    rows: list[list] = [["method", "x_axis", "y_axis", "x", "mean", "low", "high"]]
    for method in section.leaders:
        for axes, curve in method.curves.items():
            rows += [[method.label, *axes, *point] for point in np.transpose(curve).tolist()]
    return to_csv(rows)


def runs_csv(sections: Sequence[Section], runs: Sequence[Run]) -> str:
    places = {
        run.folder: (section.title, method.label)
        for section in sections
        if not section.is_aggregate
        for method in section.methods
        for run in method.runs
    }
    rows: list[list] = [["run", "task", "method", "seed", "status", *RESULTS, "problems"]]
    for run in runs:
        row = [str(run.folder), *places.get(run.folder, ("", "")), run.settings.get("seed", "")]
        rows.append([*row, run.status, *map(run.result, RESULTS), "; ".join(run.problems)])
    return to_csv(rows)

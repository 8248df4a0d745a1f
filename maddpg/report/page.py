"""The report as one HTML page that needs no other file, script or network."""

import base64
import math
from collections.abc import Mapping, Sequence
from html import escape

from maddpg.core.text import printable
from maddpg.report import tables
from maddpg.report.runs import Run
from maddpg.report.sections import Section
from maddpg.report.statistics import RESAMPLES, Estimate

CSS = """
body { margin: 0; background: #f1f5f9; color: #0f172a; font: 15px/1.5 system-ui, sans-serif; }
main { max-width: 1080px; margin: auto; padding: 32px 20px; }
h1, h2 { margin: 0 0 8px; letter-spacing: -.02em; overflow-wrap: anywhere; }
h3 { margin: 28px 0 2px; font-size: 16px; }
p { margin: 2px 0 10px; color: #526076; font-size: 14px; overflow-wrap: anywhere; }
section { margin-top: 20px; padding: 24px 28px; background: white; border-radius: 12px;
  box-shadow: 0 1px 3px #0f172a22; }
nav { display: flex; flex-wrap: wrap; gap: 6px; }
nav a { padding: 3px 12px; border-radius: 14px; background: #dbeafe; color: #1d4ed8;
  font-size: 14px; text-decoration: none; overflow-wrap: anywhere; }
img { display: block; width: 100%; }
.table { max-height: 560px; margin: 8px 0; overflow: auto; }
table { width: 100%; border-collapse: collapse; font-size: 14px;
  font-variant-numeric: tabular-nums; }
th, td { padding: 6px 10px; border-bottom: 1px solid #e2e8f0; text-align: right; }
th { position: sticky; top: 0; background: #f8fafc; color: #526076; font-size: 13px; }
td { white-space: nowrap; }
tr > :first-child, #problems tr > * { text-align: left; white-space: normal; min-width: 6em;
  overflow-wrap: anywhere; }
.chances tr > :not(:first-child) { text-align: center; }
small { display: block; color: #526076; }
summary { margin-top: 20px; color: #1d4ed8; cursor: pointer; }
.wins { background: #d1fae5; } .loses { background: #fee2e2; }
#problems, nav a[href="#problems"] { background: #fffbeb; }
nav a[href="#problems"] { color: #b45309; box-shadow: 0 0 0 1px #fcd34d; }
"""
FIGURES = {
    "scores": ("Final scores", ""),
    "curves": (
        "Learning curves",
        "The mean of the finished runs with its 95% band, over the stretch that all of them "
        "cover. Thin lines are single runs, dotted if they did not finish.",
    ),
    "solved": ("Time to solve", "The share of all runs, unsolved ones included, solved by then."),
}
READING = f"""<section><h2>How to read this</h2>
<p><b>IQM</b> is the interquartile mean of the finished runs' final evaluation scores: their mean
without the best and the worst quarter, rounded down to whole runs.</p>
<p><b>Intervals</b> are percentiles of {RESAMPLES:,} seeded bootstrap resamples of the runs within
each task. One run gives no interval, and fewer than about ten give intervals that are too narrow.
</p><p><b>Median episode and seconds</b> to solve count every run. One that has not solved the task,
for whatever reason, ranks last, so the median is reached only if over half did.</p></section>"""


def render_page(
    sections: Sequence[Section], figures: Sequence[Mapping[str, bytes]], runs: Sequence[Run]
) -> str:
    """`figures` holds each section's PNGs by kind."""
    links, parts = [], []
    for index, (section, pictures) in enumerate(zip(sections, figures, strict=True)):
        links.append(f'<a href="#section-{index}">{escape(section.title)}</a>')
        parts.append(f'<section id="section-{index}">{_section(section, pictures)}</section>')
    if len(problems := tables.problems(runs)) > 1:
        links.append(f'<a href="#problems">Runs with problems: {len(problems) - 1}</a>')
        parts.append(
            '<section id="problems"><h2>Runs with problems</h2><p>Only finished runs with a final '
            f"score count toward a method's score.</p>{_table(problems)}</section>"
        )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>Training report</title>
<meta name="viewport" content="width=device-width, initial-scale=1"><style>{CSS}</style></head>
<body><main><h1>Training report</h1>
<p>Runs finished: {sum(run.finished for run in runs)} of {len(runs)}</p>
<nav>{"".join(links)}</nav>{"".join(parts)}{READING}</main></body></html>
"""


def _section(section: Section, pictures: Mapping[str, bytes]) -> str:
    parts = [f"<h2>{escape(section.title)}</h2>"]
    parts += [f"<p>{escape(printable(note))}</p>" for note in section.cautions + section.notes]
    parts.append(_table(tables.ranking(section)))
    for kind, png in pictures.items():
        heading, caption = FIGURES[kind]
        source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        parts.append(f'<h3>{heading}</h3><p>{caption}</p><img alt="{heading}" src="{source}">')
    parts.append(_chances(section))
    if section.methods[0].differences:
        table = _table(tables.differences(section))
        parts.append(f"<details><summary>Every setting that differs</summary>{table}</details>")
    return "\n".join(parts)


def _chances(section: Section) -> str:
    if not (chances := section.chances()):
        return ""
    labels = [method.label for method in section.leaders if len(method.scores)]
    # Columns go by rank, since long labels side by side would not fit.
    header = "".join(f"<th>over {rank + 1}</th>" for rank in range(len(labels)))
    rows = "".join(
        f"<tr><td>{rank}. {escape(ours)}</td>"
        + "".join(_chance(chances.get((ours, theirs))) for theirs in labels)
        + "</tr>"
        for rank, ours in enumerate(labels, 1)
    )
    return (
        "<h3>Probability of improvement</h3><p>The chance that a run of the row's method outscores "
        "a run of the column's, coloured where its 95% interval excludes 0.5. With no interval, "
        "a method has a single run, and the figure is little evidence.</p>"
        f'<div class="table chances"><table><tr><th>Method</th>{header}</tr>{rows}</table></div>'
    )


def _chance(chance: Estimate | None) -> str:
    if chance is None:
        return "<td></td>"
    value, low, high = chance
    verdict = "wins" if low > 0.5 else "loses" if high < 0.5 else "open"
    interval = "" if math.isnan(low) else f"<small>[{low:.2f}, {high:.2f}]</small>"
    return f'<td class="{verdict}">{value:.2f}{interval}</td>'


def _table(table: tables.Table) -> str:
    rows = []
    for index, row in enumerate(table):
        tag = "td" if index else "th"
        rows.append(f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in row)}</tr>")
    return f'<div class="table"><table>{"".join(rows)}</table></div>'

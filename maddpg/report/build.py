"""Writes a report's files."""

import re

from maddpg.core.files import Output, expanded
from maddpg.report import tables
from maddpg.report.baselines import add_baselines
from maddpg.report.config import ReportConfig
from maddpg.report.figures import choose_colours, draw_figures
from maddpg.report.page import render_page
from maddpg.report.runs import find_runs
from maddpg.report.sections import make_sections

# A sweep over an environment's arguments makes a task of each value, and figures are slow.
SECTIONS_DRAWN = 12
OUTPUT = Output(
    "report",
    r"report\.html|(methods|runs)\.csv|\d\d[a-z0-9-]*-(scores|curves|solved)\.(png|pdf|svg|csv)",
    index="report.html",
    mark="<title>Training report</title>",
)


def write_report(config: ReportConfig) -> str:
    """Write report.html, the CSV files and each section's figures. Returns a table to print."""
    runs = [config.runs] if isinstance(config.runs, str) else config.runs
    formats = [config.formats] if isinstance(config.formats, str) else config.formats
    found, out = find_runs([expanded(run) for run in runs]), expanded(config.out)
    sections = make_sections(found, config.labels, config.order)
    add_baselines(sections, config)
    largest_first = sorted(sections, key=lambda section: -len(section.runs))
    undrawn = {section.title for section in largest_first[SECTIONS_DRAWN:]}

    files: dict[str, bytes] = {}
    figures: list[dict[str, bytes]] = []
    for number, section in enumerate(sections, 1):
        if section.title in undrawn:
            section.notes.append(
                f"Only the {SECTIONS_DRAWN} sections with the most runs have figures. "
                "Report on this task's runs alone to see its own."
            )
            figures.append({})
            continue
        colours = choose_colours(section, sections)
        drawn = draw_figures(section, colours, list(dict.fromkeys(["png", *formats])))
        figures.append({kind: picture["png"] for kind, picture in drawn.items()})
        stem = "-".join([f"{number:02}", *re.findall("[a-z0-9]+", section.title.lower()[:40])])
        files |= {f"{stem}-{kind}.{name}": drawn[kind][name] for kind in drawn for name in formats}
        if "curves" in drawn:
            files[f"{stem}-curves.csv"] = tables.curves_csv(section).encode("utf-8", "replace")
    for name, text in (
        ("report.html", render_page(sections, figures, found)),
        ("methods.csv", tables.methods_csv(sections)),
        ("runs.csv", tables.runs_csv(sections, found)),
    ):
        files[name] = text.encode("utf-8", "replace")
    OUTPUT.write(out, files)
    return tables.plain_text(sections, found)

"""Writes a report's files."""

import re
from pathlib import Path

from maddpg.core.errors import MaddpgError
from maddpg.report import tables
from maddpg.report.figures import choose_colours, draw_figures
from maddpg.report.page import render_page
from maddpg.report.runs import find_runs
from maddpg.report.sections import make_sections

# A sweep over an environment's arguments makes a task of each value, and figures are slow.
SECTIONS_DRAWN = 12


def write_report(runs: list[Path], out: Path) -> str:
    """Compare the runs in or under the folders `runs`, and return a short table to print.

    `out` gets report.html, methods.csv, runs.csv and each section's figures as PNG files.
    """
    found = find_runs(runs)
    sections = make_sections(found)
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
        figures.append(draw_figures(section, choose_colours(section, sections)))
        words = re.findall("[a-z0-9]+", section.title.lower()[:40])
        for kind, png in figures[-1].items():
            files["-".join([f"{number:02}", *words, f"{kind}.png"])] = png
    for name, text in (
        ("report.html", render_page(sections, figures, found)),
        ("methods.csv", tables.methods_csv(sections)),
        ("runs.csv", tables.runs_csv(sections, found)),
    ):
        files[name] = text.encode("utf-8", "replace")

    try:
        out.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (out / name).write_bytes(content)
    except OSError as error:
        raise MaddpgError(f"Cannot write the report to '{out}': {error}") from error
    return tables.plain_text(sections, found)

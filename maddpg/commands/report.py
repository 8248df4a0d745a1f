"""Compare runs: learning curves, interquartile means and time to solve, in one HTML page.

Examples
  maddpg report runs=runs/spread out=report
  maddpg report "runs=[runs/a,runs/b]" out=report

Keys
  runs=   a folder to search for runs, or a list of them
  out=    the folder for report.html, its PNGs and its CSV files
"""

from collections.abc import Sequence
from pathlib import Path


def main(arguments: Sequence[str]) -> None:
    from maddpg.commands.overrides import settings
    from maddpg.evaluation.config import ReportConfig
    from maddpg.report.build import write_report

    config = settings(ReportConfig, arguments)
    runs = [config.runs] if isinstance(config.runs, str) else config.runs
    print(write_report([Path(run).expanduser() for run in runs], Path(config.out).expanduser()))

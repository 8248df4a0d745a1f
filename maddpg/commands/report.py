"""Compare runs: learning curves, interquartile means and time to solve, as a page and as figures.

Examples
  maddpg report runs=runs/spread out=report
  maddpg report "runs=[a,b]" labels.maddpg=Ours "order=[Ours,ddpg]" baselines.Random=random

Keys
  runs=            a folder to search for runs, or a list of them
  out=report       the folder for report.html, the figures and the CSV files
  formats=[png,pdf,svg]   of the figures' files
  labels.NAME=TEXT your label for a method or a task. If NAME has spaces, write it without its
                   = signs, as in "labels={ddpg actor_lr 0.001: Slow DDPG}"
  order=[...]      methods and tasks that come first, in this order; the rest go by score
  baselines.NAME=  a line at this score: a number, random, FILE.py:FUNCTION or a policy's folder
  episodes=        that a baseline plays, if not each run's test; env.KEY=VALUE changes the task
"""

from collections.abc import Sequence
from pathlib import Path

from maddpg.core.text import printable


def main(arguments: Sequence[str]) -> None:
    from maddpg.commands.overrides import settings
    from maddpg.report.config import ReportConfig

    config = settings(ReportConfig, arguments)

    from maddpg.report.build import write_report

    print(write_report(config))
    print(f"Wrote {printable(str(Path(config.out, 'report.html')))}")

"""Freeze one team of a run, train a fresh opponent against it, and report that opponent's gain.

The gain over the run's own opponent is a lower bound on exploitability.

Examples
  maddpg best_response run=runs/versus team=left
  maddpg best_response run=runs/tag team=prey train.steps=200000 agent=matd3 out=prey.json

Keys
  run=           a run folder or a policy folder
  team=          the team to freeze
  episodes=200   on which the two opponents are compared
  seed=0         of the training and of those episodes
  out=FILE       the result as JSON (best_response.json in the new run's folder)
  max_steps=     cut off longer episodes in the comparison (10000, or env.max_steps if more)
  env.*          change the environment. If it is your own code, confirm it with env.id=

The opponent trains with the run's settings. Change them as for `train`:
  agent=  agent.*  teams.NAME.*  train.*  logger=  logger.*  run_dir=  device=
"""

import re
from collections.abc import Sequence


def main(arguments: Sequence[str]) -> None:
    from maddpg.commands.overrides import settings
    from maddpg.evaluation.config import BestResponseConfig

    named = [re.sub(r"^(agent|logger)=", r"\1.name=", argument) for argument in arguments]
    config = settings(BestResponseConfig, named)

    from maddpg.training.best_response import best_response

    best_response(config)

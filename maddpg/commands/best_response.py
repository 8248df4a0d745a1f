"""How much a best reply gains against the teams of a run.

For a small two-player zero-sum OpenSpiel game the result is exact. Otherwise it freezes one team
and trains a fresh opponent, whose gain over the run's own is a lower bound. Any key but run=,
team=, out= and env.* asks for that training, beside the exact result.

Examples
  maddpg best_response run=runs/kuhn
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

"""Score a saved policy: each agent's return and the task's score, with 95% intervals.

Examples
  maddpg evaluate run=runs/my-run episodes=100 out=result.json
  maddpg evaluate run=pretrained/tennis video=rally.gif
  maddpg evaluate run=runs/my-run baseline=rule.py:thermostat record=days.csv plot=day.png
  maddpg evaluate run=runs/my-run window=true
  maddpg evaluate run=runs/tag seats.prey=random
  maddpg evaluate run=runs/tag seats.prey=players.py:flee
  maddpg evaluate run=random env=mpe/tag
  maddpg evaluate run=runs/tag seats.prey=runs/tag/policies/step_100032

Keys
  run=           a run folder, a policy folder, pretrained/tennis, random or file.py:script
  episodes=100   seed=0   One seed gives the same episodes whoever plays.
  split=         train, validation or test: the episodes of a run, or that list of env.scenarios
  sample=        true plays stochastically, and false greedily. Unset: as saved
  seats.NAME=    who plays a team or an agent: any of the same
  out=FILE       write the result as JSON
  baseline=      a script or a run that plays the same episodes, for a paired comparison
  fallback=      a script that plays the steps whose inputs are unfamiliar to the policy
  record=FILE    write every step to a .csv or .parquet table, which init= reads
  plot=FILE      draw one episode's actions and rewards, beside the baseline's
  video=FILE     record a .gif or .mp4 of at most video_frames=300 frames
  window=true    watch the episodes live
  max_steps=     cut off longer episodes, which then bear no verdict
  env.*          change the environment. If it is your own code, confirm it with env.id=
  env=PRESET     the task, for a script or random play
  agent.actor_network=   the module of your own that the policy was trained with
"""

import re
from collections.abc import Sequence


def main(arguments: Sequence[str]) -> None:
    from maddpg.commands.overrides import settings
    from maddpg.evaluation.config import EvaluateConfig

    config = settings(EvaluateConfig, [re.sub(r"^env=", "env.preset=", a) for a in arguments])

    from maddpg.evaluation.evaluate import evaluate_command

    evaluate_command(config)

"""Measure speed, memory and learning, each beside something to compare it with.

Examples
  maddpg benchmark
  maddpg benchmark what=update agents=12 batch=1024 "peers.xuance=venv/bin/python driver.py"
  maddpg benchmark what=learning env=tennis seeds=[0,1,2]
  maddpg benchmark what=learning env=mpe/spread target=-9.6 at=[45] overrides.train.max_seconds=45
  maddpg benchmark what=suite overrides.agent.n_step=3 jobs=2
  maddpg benchmark what=scoreboard "tasks=[hopper,balance]" "seeds=[0,1,2]"
  maddpg benchmark what=[vmas,tennis] released=../older-checkout

Measures (what=NAME, or a list)
  update     one update, beside a plain per-agent MADDPG and the peers
  loop       steps/s on the paper's schedule, beside the peers
  collect    steps/s of collection, beside bare mpe2
  workers    two worker processes against one
  ray        two Ray actors against two worker processes; it needs a running Ray
  mappo      MAPPO's steps/s on VMAS balance, beside the peers
  adapters   steps/s through each convention's adapter, beside the bare environment
  scaling    the invariant critic's update from 6 to 48 agents
  entities   an update of spread's entity networks, with 24 agents and with 96
  messages   what agent.communication adds to an update; then from 24 to 96 agents who hear 8
  priority   what prioritised replay adds to an update
  memory     resident and peak memory for replays of steps=[100000,1000000]
  learning   time to solve, time to target=, and the score at=[seconds], for env= agent= seeds=
  multirun   two seeds on two cores against one
  paper      the MADDPG paper's comparisons, or those of tasks=[...], for seeds= and jobs=
  strangers  its ensembles and single policies against those of other seeds=, for tasks=[...]
  suite      the defaults on many tasks, or on tasks=[...], beside the change in overrides.KEY=;
             both sides get overrides.train.*. Finished runs are kept in cells=runs/suite
  rule       starting from a rule or a log, and keeping limits, for tasks=[...] and seeds=
  rules      each automatic rule, or those of tasks=[...], on and off, for seeds= and jobs=
  algorithms a table of algorithms=[...] by tasks=[...], with intervals over seeds=
  scoreboard public tasks, or tasks=[...], beside their published results, for seeds= and jobs=.
             It resumes, and adds up all runs in cells=runs/scoreboard as a page and a figure

Measures of whole `train` commands, with their peak memory, beside released=CHECKOUT if given
  vmas       steps/s of algorithms=[maddpg,mappo] on VMAS balance, over bare VMAS's
  balance    seconds to a return of 45 there, for seeds=, beside the peers too
  tennis     seconds to solve Tennis, for seeds=
  first_run  `make train` with an empty compile cache, over a warm one; its longest pause
  cores      steps/s on Ant 4x2 with two cores, over one; of this checkout alone
  spread     the score of algorithms=[maddpg,mappo] on spread after 60 s, for seeds=
  peak       the peak memory of short runs like those of tasks=[update,mappo,cores]

Other keys
  agents=3  batch=1024  seconds=2  rounds=3  episodes=100  device=cpu  out=FILE.json
  window=15            the seconds of training that vmas and cores time
  stop_at.NAME=20      balance and tennis stop that contender at this multiple of our time
  peers.NAME=COMMAND   a driver for another library; docs/benchmarks.md gives its interface
"""

from collections.abc import Sequence


def main(arguments: Sequence[str]) -> None:
    from maddpg.benchmark.config import BenchmarkConfig
    from maddpg.commands.overrides import settings

    config = settings(BenchmarkConfig, arguments)

    from maddpg.benchmark.measures import benchmark

    benchmark(config)

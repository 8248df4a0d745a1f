"""Train a team, or resume a run.

Examples
  maddpg train agent=maddpg env=tennis
  maddpg train env=mpe/tag teams.prey.agent=ddpg train.max_seconds=120
  maddpg train env=custom env.id=my_env.py:make env.kwargs.size=6 env.workers=2
  maddpg train experiment=reacher_ddpg logger=wandb
  maddpg train -m seed=0,1,2 agent=maddpg,ddpg
  maddpg train -m seed=0,1,2,3 hydra/launcher=joblib run_dir=runs/four
  maddpg train "seeds=[0,1,2]" agent.actor_lr=3e-4
  maddpg train resume=runs/my-run train.steps=200000
  maddpg train init=runs/my-run agent.actor_network=nets.py:MyNet
  maddpg train env.id=plant.py:make init=rule.py:thermostat env.limits.kelvin_hours=2
  maddpg train env.id=plant.py:make init=plant.csv train.steps=0

Presets
  agent=       maddpg, ddpg, matd3, masac, facmac, mappo, ippo, dqn, vdn, qmix, maddpg_paper
  env=         tennis, tennis_versus, reacher, mpe/spread, mpe/tag, ..., custom
  experiment=  tennis_maddpg, tennis_ddpg, reacher_ddpg, pendulum_ddpg, atari_dqn
  logger=      local, wandb
  hydra/launcher=  joblib, ray_cluster, slurm, slurm_local (with -m)

Common keys
  seed=0  run_dir=DIR  device=auto  env.num_envs=  env.workers=
  train.steps=  train.max_seconds=  train.checkpoint_every=
  train.baseline=file.py:name  train.eval_kwargs.NAME=  env.limits.NAME=
  agent.actor_lr=  agent.critic_lr=  agent.hidden=[128,128]  agent.batch_size=  agent.gamma=
  agent.memory=gru  agent.encoder=entities  agent.mixer=sum  agent.curiosity=1
  agent.algorithm=file.py:Class  train.callbacks=[file.py:name]  teams.NAME.script=file.py:name

`--cfg job` prints the final value of every key in use. `--config-dir DIR` adds your own presets.
"""

import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from maddpg.core.errors import MaddpgError
from maddpg.core.files import expanded

if TYPE_CHECKING:
    from maddpg.settings.config import Config


def main(arguments: Sequence[str]) -> None:
    from maddpg.runs.wandb_identity import in_sweep

    try:
        if any(argument.lstrip("+").startswith("resume=") for argument in arguments):
            _resume(arguments)
        else:
            _launch(arguments)
    except KeyboardInterrupt as stop:
        if in_sweep():
            # W&B's agent gives up after a few positive exit codes, even of trials that it stopped.
            number = getattr(stop, "exit_code", 128 + signal.SIGINT) - 128
            sys.stdout.flush()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        raise
    except Exception as error:
        if in_sweep() and "logger=wandb" in arguments:
            from maddpg.runs.wandb_logger import fail_unstarted_trial

            fail_unstarted_trial(str(error))
        raise


def task(config: "Config", seeds: list[int] | None) -> float | None:
    """A single run or trial, and its score."""
    from maddpg.runs.wandb_identity import with_sweep_project

    config = with_sweep_project(config)
    if seeds is None:
        return run(config)["eval_score"]
    from maddpg.training.trial import run_trial

    return run_trial(config, seeds)


def run(config: "Config", resume: bool = False) -> dict[str, Any]:
    from maddpg.commands.closing_message import ClosingMessage
    from maddpg.training import session

    return session.run(config, resume=resume, observers=[ClosingMessage(config)])[1]


def _launch(arguments: Sequence[str]) -> None:
    from maddpg.commands.hydra_app import CommandLine
    from maddpg.commands.multirun import Multirun

    multirun = Multirun(line := CommandLine(arguments))
    try:
        line.launch(task, multirun.job)
    except BaseException:
        with suppress(MaddpgError):  # the launcher's own failure is the one to show
            multirun.conclude()
        raise
    multirun.conclude()


def _resume(arguments: Sequence[str]) -> None:
    from maddpg.commands import overrides
    from maddpg.runs.wandb_identity import resumed_config

    if "-m" in arguments or "--multirun" in arguments:
        raise MaddpgError("resume= takes one run. To go on with a multirun, repeat its command.")
    changes = overrides.values(arguments)
    path = expanded(str(changes.pop("resume")))
    run(resumed_config(path, changes), resume=True)

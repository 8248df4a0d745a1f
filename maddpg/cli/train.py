"""Train a team, or resume a run.

Examples
  maddpg train agent=maddpg env=tennis
  maddpg train env=mpe/tag teams.prey.agent=ddpg train.max_seconds=120
  maddpg train env=custom env.id=my_env.py:make +env.kwargs.size=6 env.workers=2
  maddpg train experiment=reacher_ddpg logger=wandb
  maddpg train -m seed=0,1,2 agent=maddpg,ddpg
  maddpg train resume=runs/my-run train.steps=200000

Presets
  agent=       maddpg, ddpg, matd3, dqn, maddpg_paper
  env=         tennis, tennis_versus, reacher, mpe/spread, mpe/tag, ..., custom
  experiment=  tennis_maddpg, tennis_ddpg, reacher_ddpg, pendulum_ddpg, atari_dqn
  logger=      local, wandb

Common keys
  seed=0  run_dir=DIR  device=auto  env.num_envs=  env.workers=
  train.steps=  train.max_seconds=  train.checkpoint_every=
  agent.actor_lr=  agent.critic_lr=  agent.hidden=[64,64]  agent.batch_size=  agent.gamma=

`--cfg job` prints every key with its value. `--config-dir DIR` adds your own presets.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from maddpg.config.schema import Config


def main(arguments: Sequence[str]) -> None:
    from maddpg.cli import hydra_app, overrides

    if not any(argument.lstrip("+").startswith("resume=") for argument in arguments):
        hydra_app.launch(task, arguments)
        return
    from maddpg.config.stored import resumed_config

    changes = overrides.values(arguments)
    path = Path(str(changes.pop("resume"))).expanduser()
    run(resumed_config(path, changes), resume=True)


def task(composed: "DictConfig") -> float | None:
    """One Hydra job. It returns the score, for Hydra's sweepers."""
    from maddpg.cli import hydra_app

    return run(hydra_app.to_config(composed))["eval_score"]


def run(config: "Config", resume: bool = False) -> dict[str, Any]:
    from maddpg.cli.farewell import Farewell
    from maddpg.training import session

    return session.run(config, resume=resume, observers=[Farewell(config)])[1]

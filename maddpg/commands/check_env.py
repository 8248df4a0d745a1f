"""Describe an environment as training sees it, and explain each contract that it breaks.

Examples
  maddpg check_env env=mpe/tag
  maddpg check_env env=custom env.id=my_env.py:make +env.kwargs.size=6
  maddpg check_env env=custom env.id=sisl/pursuit env.workers=2

It takes the keys of train, and exits with 1 if the environment cannot be trained on.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from omegaconf import DictConfig


def main(arguments: Sequence[str]) -> None:
    from maddpg.commands import hydra_app

    hydra_app.launch(task, arguments)


def task(composed: "DictConfig") -> None:
    from maddpg.commands import hydra_app
    from maddpg.training.env_report import check_env

    check_env(hydra_app.to_config(composed))

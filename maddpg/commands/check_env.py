"""Describe an environment as training sees it, and explain each contract that it breaks.

Examples
  maddpg check_env env=mpe/tag
  maddpg check_env env=custom env.id=my_env.py:make +env.kwargs.size=6
  maddpg check_env env=custom env.id=sisl/pursuit env.workers=2

It takes the keys of train, and exits with 1 if the environment cannot be trained on.
"""

from collections.abc import Sequence


def main(arguments: Sequence[str]) -> None:
    from maddpg.commands.hydra_app import CommandLine
    from maddpg.training.env_report import check_env

    CommandLine(arguments).launch(lambda config, seeds: check_env(config))

"""Cooperative and competitive multi-agent reinforcement learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from maddpg.core.errors import MaddpgError

if TYPE_CHECKING:
    from maddpg import algorithms, envs
    from maddpg.acting.policy import Policy
    from maddpg.evaluation.evaluate import Report, evaluate
    from maddpg.training.api import Result, train

__all__ = ["MaddpgError", "Policy", "Report", "Result", "algorithms", "envs", "evaluate", "train"]

_HOMES = {
    "Policy": "acting.policy",
    "Result": "training.api",
    "train": "training.api",
    "Report": "evaluation.evaluate",
    "evaluate": "evaluation.evaluate",
}


def __getattr__(name: str) -> Any:
    # Late imports keep torch out of `--help` and out of environment workers.
    if name in ("algorithms", "envs"):
        return import_module(f"maddpg.{name}")
    if name in _HOMES:
        return getattr(import_module(f"maddpg.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'maddpg' has no attribute {name!r}")

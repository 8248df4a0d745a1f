"""Tasks and adapters. Nothing here knows about learning."""

from dataclasses import replace
from typing import Any

from pettingzoo import ParallelEnv

from maddpg.envs.protocol import BatchedEnv, Observation, Step

__all__ = ["BatchedEnv", "Observation", "Step", "make"]


def make(name: str, render_mode: str | None = None, **kwargs: Any) -> ParallelEnv:
    """The environment of an `env=` preset, wrappers included, or of an `env.id`."""
    # Imported here because the config schema imports this package.
    from maddpg.envs.config import EnvConfig
    from maddpg.envs.factory import make_parallel
    from maddpg.runs import presets

    config = presets.compose(env=name).env if name in presets.names("env") else EnvConfig(id=name)
    return make_parallel(replace(config, kwargs=config.kwargs | kwargs), render_mode=render_mode)

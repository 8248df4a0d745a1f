"""Tasks and adapters. Nothing here knows about learning."""

from dataclasses import replace
from typing import Any

from pettingzoo import ParallelEnv

from maddpg.core import presets
from maddpg.core.checks import check
from maddpg.envs.config import EnvConfig
from maddpg.envs.protocol import BatchedEnv, Observation, Step

__all__ = ["BatchedEnv", "Observation", "Step", "make"]


def make(name: str, render_mode: str | None = None, **kwargs: Any) -> ParallelEnv:
    """The environment of an `env=` preset, wrappers included, or of an `env.id`."""
    # Imported here, so that a `BatchedEnv` needs none of the adapters.
    from maddpg.envs.factory import make_parallel

    values = (
        presets.read("env", name).values["env"] if name in presets.names("env") else {"id": name}
    )
    config = check(EnvConfig, values, "env.")
    return make_parallel(replace(config, kwargs=config.kwargs | kwargs), render_mode=render_mode)

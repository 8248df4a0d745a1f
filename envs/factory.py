"""Building environments from their settings."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import aec_to_parallel

from maddpg.core.errors import EnvError, MaddpgError, describe
from maddpg.envs import registry, wrappers
from maddpg.envs.adapters.parallel import PettingZooBatch
from maddpg.envs.adapters.view import ParallelView
from maddpg.envs.config import EnvConfig
from maddpg.envs.protocol import BatchedEnv
from maddpg.envs.registry import Builder
from maddpg.envs.tasks import particles
from maddpg.envs.workers import WorkerBatch

in_environment = ContextVar("in_environment", default=False)


@contextmanager
def blame_env(doing: str) -> Iterator[None]:
    """Turn an exception from an environment's own code into an `EnvError`.

    A stop signal may abandon the block, so it must change none of a run's state.
    """
    token = in_environment.set(True)
    try:
        yield
    except MaddpgError:
        raise
    except (Exception, SystemExit) as error:
        raise EnvError(f"The environment failed {doing}: {describe(error)}") from error
    finally:
        in_environment.reset(token)


def make_parallel(
    config: EnvConfig, builder: Builder | None = None, render_mode: str | None = None
) -> ParallelEnv:
    """One PettingZoo environment with its wrappers. `builder` stands in for `config.id`."""
    with blame_env(f"while {config.id} was built"):
        builder = builder or registry.find(config.id)
        kwargs = dict(config.kwargs)
        if _is_batched(builder):
            kwargs["num_envs"] = 1
        elif render_mode is not None and _accepts(builder, "render_mode"):
            kwargs["render_mode"] = render_mode
        env = _as_parallel(builder(**kwargs), render_mode)
        return wrappers.apply(particles.with_metrics(_task(config), env), config)


def make_batched(
    config: EnvConfig, builder: Builder | None = None, *, state: bool = False, render: bool = False
) -> BatchedEnv:
    """`config.num_envs` copies. With `state`, observations also carry the global state."""
    with blame_env(f"while {config.id} was built"):
        if config.vectorized and not render and why_not_vectorized(config) is None:
            return particles.TASKS[_task(config)](config.num_envs, **config.kwargs)
        if config.workers and not render:
            shard = partial(_make_shard, config, builder, state)
            return WorkerBatch(shard, config.num_envs, config.workers)
        builder = builder or registry.find(config.id)
        if _is_batched(builder) and not _is_wrapped(config):
            env = builder(num_envs=config.num_envs, **config.kwargs)
            if isinstance(env, BatchedEnv):
                return env
        render_mode = "rgb_array" if render else None
        copies = [make_parallel(config, builder, render_mode) for _ in range(config.num_envs)]
        return PettingZooBatch(copies, state)


def why_not_vectorized(config: EnvConfig) -> str | None:
    """Why the vectorized version cannot stand in for this environment, or None if it can."""
    if _task(config) not in particles.TASKS:
        return f"{config.id} has no vectorized version"
    if _is_wrapped(config):
        return "the vectorized version takes no wrappers"
    if missing := particles.missing_options(_task(config), config.kwargs):
        return f"the vectorized version lacks {', '.join(missing)}"
    return None


def _make_shard(config: EnvConfig, builder: Builder | None, state: bool, copies: int) -> BatchedEnv:
    return make_batched(replace(config, num_envs=copies, workers=0), builder, state=state)


def _as_parallel(env: Any, render_mode: str | None) -> ParallelEnv:
    if isinstance(env, BatchedEnv):
        return ParallelView(env, render_mode)
    if isinstance(env, gymnasium.Env):
        return wrappers.TeamOfOne(env)
    if isinstance(env, AECEnv):
        if not env.metadata.get("is_parallelizable", False):
            raise EnvError(
                "This AEC environment is turn-based: its metadata lacks is_parallelizable=True, so "
                "PettingZoo cannot make its agents act at once. Set that key if it changes only "
                "once per cycle of agents; otherwise write it as a ParallelEnv with action masks."
            )
        return aec_to_parallel(env)
    if not all(hasattr(env, name) for name in ("possible_agents", "reset", "step")):
        raise EnvError(
            f"env.id gave a {type(env).__name__}. It must give a PettingZoo environment with "
            "possible_agents, a Gymnasium environment or a maddpg.envs.BatchedEnv."
        )
    return env


def _task(config: EnvConfig) -> str:
    return registry.unversioned(config.id or "")


def _is_wrapped(config: EnvConfig) -> bool:
    return bool(config.wrappers or config.frame_stack > 1 or config.max_steps)


def _is_batched(builder: Builder) -> bool:
    return "num_envs" in inspect.signature(builder).parameters


def _accepts(builder: Builder, keyword: str) -> bool:
    parameters = inspect.signature(builder).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())

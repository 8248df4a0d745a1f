"""Building environments from their settings."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial

from pettingzoo import ParallelEnv

from maddpg.core.errors import EnvError, MaddpgError, describe
from maddpg.core.spaces.actions import with_range
from maddpg.envs import registry, wrappers
from maddpg.envs.adapters.batch import PettingZooBatch
from maddpg.envs.adapters.older import takes
from maddpg.envs.adapters.recognise import adapt
from maddpg.envs.adapters.view import ParallelView
from maddpg.envs.config import EnvConfig
from maddpg.envs.contract import Watch
from maddpg.envs.protocol import BatchedEnv
from maddpg.envs.ray_workers import RayWorker
from maddpg.envs.registry import Builder
from maddpg.envs.tasks import particles
from maddpg.envs.workers import Worker, WorkerBatch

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
    config: EnvConfig,
    builder: Builder | None = None,
    render_mode: str | None = None,
    watch: Watch | None = None,
) -> ParallelEnv:
    """One PettingZoo environment with its wrappers. `builder` stands in for `config.id`."""
    with blame_env(f"while {config.id} was built"):
        builder = builder or registry.find(config.id)
        kwargs = dict(config.kwargs)
        if _is_batched(builder):
            kwargs["num_envs"] = 1
        elif render_mode is not None and takes(builder, "render_mode"):
            kwargs["render_mode"] = render_mode
        env = builder(**kwargs)
        if isinstance(env, BatchedEnv):
            env.lengthen(config.max_steps or 0)
            env = ParallelView(_ranged(env, config), render_mode)
        else:
            env = adapt(env, config, render_mode)
        return wrappers.apply(particles.with_metrics(_task(config), env), config, watch or Watch())


def make_batched(
    config: EnvConfig, builder: Builder | None = None, *, state: bool = False, render: bool = False
) -> BatchedEnv:
    """`config.num_envs` copies. With `state`, observations also carry the global state."""
    with blame_env(f"while {config.id} was built"):
        if config.vectorized and not render and why_not_vectorized(config) is None:
            return particles.TASKS[_task(config)](config.num_envs, **config.kwargs)
        if config.workers and not render:
            shard = partial(_make_shard, config, builder, state)
            kind = RayWorker if config.workers_on == "ray" else Worker
            return WorkerBatch(shard, config.num_envs, config.workers, kind)
        builder = builder or registry.find(config.id)
        if _is_batched(builder) and not _is_wrapped(config):
            env = builder(num_envs=config.num_envs, **config.kwargs)
            if isinstance(env, BatchedEnv):
                return _ranged(env, config)
            if hasattr(env, "close"):  # a vector environment may have started processes
                env.close()
        mode, watch = "rgb_array" if render else None, Watch()
        copies = [make_parallel(config, builder, mode, watch) for _ in range(config.num_envs)]
        return PettingZooBatch(copies, state, watch)


def why_not_vectorized(config: EnvConfig) -> str | None:
    """Why the vectorized version cannot stand in for this environment, or None if it can."""
    if (task := particles.TASKS.get(_task(config))) is None:
        return f"{config.id} has no vectorized version"
    if _is_wrapped(config):
        return "the vectorized version takes no wrappers"
    if missing := [name for name in config.kwargs if name not in task.defaults]:
        return f"the vectorized version lacks {', '.join(missing)}"
    return None


def _make_shard(config: EnvConfig, builder: Builder | None, state: bool, copies: int) -> BatchedEnv:
    return make_batched(replace(config, num_envs=copies, workers=0), builder, state=state)


def _ranged(env: BatchedEnv, config: EnvConfig) -> BatchedEnv:
    if config.action_range is not None:
        env.action_spaces = with_range(env.action_spaces, config.action_range)
    return env


def _task(config: EnvConfig) -> str:
    return registry.unversioned(config.id or "")


def _is_wrapped(config: EnvConfig) -> bool:
    return bool(config.wrappers or config.frame_stack > 1 or config.max_steps)


def _is_batched(builder: Builder) -> bool:
    return "num_envs" in inspect.signature(builder).parameters

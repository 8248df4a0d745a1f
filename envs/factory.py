"""Building environments from their settings."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial

from pettingzoo import ParallelEnv

from maddpg.core.errors import EnvError, refuse_if
from maddpg.core.spaces.actions import with_range
from maddpg.core.user_code import blame
from maddpg.envs import registry, wrappers
from maddpg.envs.adapters.batch import PettingZooBatch
from maddpg.envs.adapters.older import takes
from maddpg.envs.adapters.recognise import adapt
from maddpg.envs.adapters.view import ParallelView
from maddpg.envs.config import MOST_WORKERS, TRAINING_KEYS, EnvConfig, Scenarios
from maddpg.envs.contract import Watch
from maddpg.envs.protocol import BatchedEnv
from maddpg.envs.ray_workers import RayWorker
from maddpg.envs.registry import Builder
from maddpg.envs.scenarios import WithScenarios, example_ids
from maddpg.envs.survey import MOST_REPLAYS, Plan, Probe, budget, probe
from maddpg.envs.tasks import particles
from maddpg.envs.workers import Worker, WorkerBatch

in_environment = ContextVar("in_environment", default=False)
UNPROBED_KEYS = {*TRAINING_KEYS, "frame_stack", "teams", "score", "references"} - {"vectorized"}
USUAL_STEPS = 20_000  # stands for a run's budget where there is no run
# Each keeps its builder, so that no other can get the id that is in its key.
_probes: dict[tuple, tuple[Builder, Probe]] = {}


@contextmanager
def blame_env(doing: str) -> Iterator[None]:
    """Turn an exception from an environment's own code into an `EnvError`.

    A stop signal may abandon the block, so it must change none of a run's state.
    """
    token = in_environment.set(True)
    try:
        with blame("The environment", EnvError, f" {doing}"):
            yield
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
            refuse_if(config.options, "env.options cannot reach a BatchedEnv. Use env.kwargs.")
            refuse_if(config.max_agents, "A BatchedEnv lists its agents, so not env.max_agents.")
            refuse_if(config.scenarios.has_options, "A BatchedEnv's env.scenarios must be seeds.")
            env.lengthen(config.max_steps or 0)
            env = ParallelView(_ranged(env, config), render_mode)
        else:
            env = adapt(env, config, render_mode)
        env = wrappers.apply(particles.with_metrics(_task(config), env), config, watch or Watch())
        return WithScenarios(env, config.scenarios) if config.scenarios.has_options else env


def make_batched(
    config: EnvConfig, builder: Builder | None = None, *, state: bool = False, render: bool = False
) -> BatchedEnv:
    """`config.num_envs` environments. With `state`, observations also carry the global state."""
    with blame_env(f"while {config.id} was built"):
        if config.vectorized and not render and why_not_vectorized(config) is None:
            return particles.TASKS[_task(config)](config.num_envs, **config.kwargs)
        if not render and (workers := _workers(config, builder)):
            shard = partial(_make_shard, config, builder, state)
            kind = RayWorker if config.workers_on == "ray" else Worker
            return WorkerBatch(shard, config.num_envs, workers, kind)
        builder = builder or registry.find(config.id)
        if _is_batched(builder) and not _is_wrapped(config):
            env = builder(num_envs=config.num_envs, **config.kwargs)
            if isinstance(env, BatchedEnv):
                return _ranged(env, config)
            if hasattr(env, "close"):  # a vector environment may have started processes
                env.close()
        mode, watch = "rgb_array" if render else None, Watch()
        envs = [make_parallel(config, builder, mode, watch) for _ in range(config.num_envs)]
        # Without scenarios it is 0, which does not use up the one seed that SMACv2 takes.
        example = example_ids(config.scenarios, [0])[0] if config.scenarios != Scenarios() else 0
        return PettingZooBatch(envs, state, watch, int(example), bool(config.max_agents))


def probed(
    config: EnvConfig,
    builder: Builder | None = None,
    beside: dict | None = None,
    steps: int = USUAL_STEPS,
) -> Probe:
    """What a probe finds, for a run of so many `steps` that is scored with the kwargs `beside`."""
    kinds = [config, replace(config, kwargs=beside)] if beside else [config]
    found = _probe_once(kinds, builder, steps, isolated=False)
    if found.shared and config.isolated is not False:
        apart = _probe_once(kinds[-1:], builder, steps, isolated=True)
        refuse_if(
            apart.shared and not apart.crashed,
            "Instances of this environment disturb each other even in separate processes, so their "
            "scores would be wrong. They probably share a file, a port or a server. Give each "
            "instance its own, such as a folder from tempfile.mkdtemp().",
        )
        found = found if apart.crashed else found._replace(decided_by=apart.decided_by)
    for kind in kinds:  # the latest finding, for `is_isolated`
        code, key = _identity(kind, builder)
        _probes[key] = code, found
    return found


def is_isolated(config: EnvConfig, builder: Builder | None = None) -> bool:
    if config.isolated is not None:
        return config.isolated
    known = _probes.get(_identity(config, builder)[1])
    return (known[1] if known else probed(config, builder)).shared


def _probe_once(
    kinds: list[EnvConfig], builder: Builder | None, steps: int, isolated: bool
) -> Probe:
    config, (code, key) = kinds[0], _identity(kinds[0], builder)
    key += repr([kinds[-1].kwargs, [*config.limits]]), budget(steps), isolated
    if key not in _probes:
        vectorized = config.vectorized and why_not_vectorized(config) is None
        batched = vectorized or (_is_batched(code) and not _is_wrapped(config) and not isolated)
        own: dict = {"num_envs": 1 + batched, "workers": 0, "workers_on": "processes"}
        build, *scored = (
            partial(make_batched, replace(kind, **own, isolated=isolated), builder)
            for kind in kinds
        )
        ids = example_ids(config.scenarios, range(1 + MOST_REPLAYS)).tolist()
        plan = Plan(build, scored[0] if scored else None, ids, budget(steps), config.limits)
        _probes[key] = code, probe(plan)
    return _probes[key][1]


def _identity(config: EnvConfig, builder: Builder | None) -> tuple[Builder, tuple]:
    """The code that builds this environment, and a key for what is known of it."""
    with blame_env(f"while {config.id} was built"):
        code = builder or registry.find(config.id)
    terms = repr([x for key, x in vars(config).items() if key not in UNPROBED_KEYS])
    return code, (terms, id(code.func if not builder and type(code) is partial else code))


def _workers(config: EnvConfig, builder: Builder | None) -> int:
    if not is_isolated(config, builder):
        return config.workers
    refuse_if(
        config.num_envs > MOST_WORKERS,
        f"Each environment needs a process here, so env.num_envs is at most {MOST_WORKERS}.",
    )
    return config.num_envs


def why_not_vectorized(config: EnvConfig) -> str | None:
    """Why the vectorized version cannot stand in for this environment, or None if it can."""
    if (task := particles.TASKS.get(_task(config))) is None:
        return f"{config.id} has no vectorized version"
    if _is_wrapped(config):
        return "the vectorized version takes no wrappers"
    if missing := [name for name in config.kwargs if name not in task.defaults]:
        return f"the vectorized version lacks {', '.join(missing)}"
    return None


def _make_shard(config: EnvConfig, builder: Builder | None, state: bool, count: int) -> BatchedEnv:
    return make_batched(
        replace(config, num_envs=count, workers=0, isolated=False), builder, state=state
    )


def _ranged(env: BatchedEnv, config: EnvConfig) -> BatchedEnv:
    if config.action_range is not None:
        env.action_spaces = with_range(env.action_spaces, config.action_range)
    return env


def _task(config: EnvConfig) -> str:
    return registry.unversioned(config.id or "")


def _is_wrapped(config: EnvConfig) -> bool:
    options = config.options or config.scenarios.has_options or config.max_agents
    return bool(config.wrappers or config.frame_stack > 1 or config.max_steps or options)


def _is_batched(builder: Builder) -> bool:
    return "num_envs" in inspect.signature(builder).parameters

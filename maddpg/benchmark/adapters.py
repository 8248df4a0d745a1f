"""What each convention's adapter costs, on real environments that replay the same episodes."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from maddpg.benchmark.config import BenchmarkConfig
from maddpg.benchmark.timing import Row, rate, take_turns
from maddpg.core.errors import MaddpgError
from maddpg.envs.adapters.batch import PettingZooBatch
from maddpg.envs.config import EnvConfig
from maddpg.envs.episodes import seed_globals
from maddpg.envs.factory import make_parallel

NUM_ENVS = 8
TASKS = {  # and the steps to time
    "Foraging-8x8-2p-2f-v3": 100,
    "rware-tiny-2ag-v2": 100,
    "highway_env:intersection-multi-agent-v1": 2,
    "classic/tictactoe": 100,
    "classic/connect_four": 100,
    "classic/leduc_holdem": 100,
    "ray.rllib.examples.envs.classes.multi_agent:MultiAgentCartPole": 100,
    "ray.rllib.examples.envs.classes.multi_agent.tic_tac_toe:TicTacToe": 100,
    "gym:Pendulum-v1": 100,
}


def adapters(config: BenchmarkConfig) -> list[Row]:
    rows: list[Row] = []
    for env_id in config.tasks or TASKS:
        try:
            copies: list[Any] = [make_parallel(EnvConfig(id=env_id)) for _ in range(NUM_ENVS)]
        except MaddpgError as error:
            print(f"Skipped: {error}")
            continue
        batch, steps = PettingZooBatch(copies), TASKS.get(env_id, 100)
        calls, actions = _record(batch, steps)
        work = {"bare": partial(_repeat, calls), "ours": partial(_play, batch, actions)}
        rates = take_turns({k: rate(w, steps * NUM_ENVS, config) for k, w in work.items()}, config)
        share = {"share": rates["ours"] / rates["bare"]}
        rows.append({"steps/s of": env_id.rpartition(":")[2]} | rates | share)
    return rows


def _play(
    batch: PettingZooBatch, actions: list[np.ndarray], sample: Callable | None = None
) -> None:
    """With `sample`, fills in `actions` as it goes."""
    seed_globals(0)
    everyone = np.arange(batch.num_envs)
    masks = batch.reset(everyone, everyone).masks
    for time, action in enumerate(actions):
        if sample:
            action[:] = sample(action.shape) * (1 if masks is None else masks)
        seen = batch.step(action).observation
        masks = seen.masks
        if len(over := np.flatnonzero(seen.over)):
            first = batch.reset(over, over + time)
            if masks is not None:
                masks[over] = first.masks


def _record(batch: PettingZooBatch, steps: int) -> tuple[list[Callable], list[np.ndarray]]:
    """The calls that random play makes of the bare environments, and its joint actions."""
    calls: list[Callable] = []

    def noted(method: Any) -> Callable:
        def call(*args: Any, **kwargs: Any) -> Any:
            if method.__name__ == "observe":  # a turn's outcome is read by last(), which observes
                calls.append(method.__self__.last)
            else:
                calls.append(partial(method, *copy.deepcopy(args), **kwargs))
            return method(*args, **kwargs)

        return call

    names, shape = ("reset", "step", "observe"), (batch.num_envs, batch.layout.width("actions"))
    bare: list[Any] = [adapter.env for adapter in batch.copies]  # type: ignore[attr-defined]
    patched = [(env, name) for env in bare for name in names if hasattr(env, name)]
    for env, name in patched:
        setattr(env, name, noted(getattr(env, name)))
    actions = [np.zeros(shape, np.float32) for _ in range(steps)]
    _play(batch, actions, np.random.default_rng(0).random)
    for env, name in patched:
        delattr(env, name)
    return calls, actions


def _repeat(calls: list[Callable]) -> None:
    seed_globals(0)
    for call in calls:
        call()

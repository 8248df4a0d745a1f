"""Training many cases on several seeds, `jobs` runs at a time."""

import hashlib
import inspect
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from maddpg.acting.policy import Policy
from maddpg.benchmark.config import BenchmarkConfig
from maddpg.core.user_code import resolve
from maddpg.evaluation.evaluate import evaluate
from maddpg.settings.stored import code_keys
from maddpg.training.api import Result, train

Case = TypeVar("Case")
Outcome = TypeVar("Outcome")
Metrics = dict[str, float]


def over_seeds(
    attempt: Callable[[Case, BenchmarkConfig, int], Outcome],
    cases: Iterable[Case],
    config: BenchmarkConfig,
) -> Iterator[Iterator[Outcome]]:
    """Each case's results, by seed. Reading them waits for the runs, and raises their errors."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(config.jobs, context, start_worker) as pool:
        yield from [pool.map(partial(attempt, case, config), config.seeds) for case in cases]


def start_worker() -> None:
    """A pool's workers would train on after their command was killed, and then wait for ever."""

    def exit_with(parent: Any) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with, args=[multiprocessing.parent_process()], daemon=True).start()
    torch.set_num_threads(1)


def train_until(
    enough: float,
    settings: Mapping[str, Any],
    config: BenchmarkConfig,
    on_validation: Callable[[dict[str, Any], Policy], None] = lambda *_: None,
    **keys: Any,
) -> Result:
    """A run that ends once it validates at `enough`, and leaves no folder. `keys` go to `train`."""

    def callback(record: dict[str, Any], policy: Policy) -> bool:
        if "eval_score" in record:
            on_validation(record, policy)
        return record.get("eval_score", -np.inf) >= enough

    overrides = {"train.threads": 1, **settings} | config.overrides
    keys = {"agent": config.agent, "device": config.device, "callbacks": [callback]} | keys
    with tempfile.TemporaryDirectory() as folder:
        return train(run_dir=folder, overrides=overrides, quiet=True, **keys)


def evaluated(policy: Policy, episodes: int, vectorized: bool = False) -> Metrics:
    """The mean score and task metrics, on fresh episodes of the task that `policy` trained on."""
    task = {"env.id": policy._env["id"], "env.vectorized": vectorized}
    report = evaluate(policy, episodes=episodes, overrides=task)
    return {"score": report.score} | report.metrics


def code_digest(config: BenchmarkConfig) -> str:
    """Of the package with its presets, and of the user's files that the overrides name."""
    root = Path(__file__).parents[1]
    folders = (folder for folder in root.iterdir() if folder.is_dir())  # two of them are links
    own = sorted(f for folder in folders for f in folder.rglob("*") if f.suffix in (".py", ".yaml"))
    named = (resolve(config.overrides[key], key) for key in code_keys(config.overrides))
    sources = own + [Path(inspect.getfile(code)) for code in named]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()

"""Training many cases on several seeds, `jobs` runs at a time."""

import multiprocessing
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from maddpg.benchmark.config import BenchmarkConfig
from maddpg.core.checks import flatten
from maddpg.training.api import Result, train

Case = TypeVar("Case")
Metrics = dict[str, float]


def over_seeds(
    attempt: Callable[[Case, BenchmarkConfig, int], Metrics],
    cases: Iterable[Case],
    config: BenchmarkConfig,
) -> Iterator[Iterator[Metrics]]:
    """Each case's figures, by seed. Reading them waits for the runs, and raises their errors."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(config.jobs, context, torch.set_num_threads, (1,)) as pool:
        yield from [pool.map(partial(attempt, case, config), config.seeds) for case in cases]


def train_until(
    enough: float, settings: Mapping[str, Any], config: BenchmarkConfig, **keys: Any
) -> Result:
    """A run that ends once it validates at `enough`, and leaves no folder. `keys` go to `train`."""
    with tempfile.TemporaryDirectory() as folder:
        return train(
            run_dir=folder,
            device=config.device,
            callbacks=[lambda record, policy: record.get("eval_score", -np.inf) >= enough],
            overrides={"train.threads": 1, **settings} | dict(flatten(config.overrides)),
            quiet=True,
            **keys,
        )

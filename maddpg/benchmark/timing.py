"""Timing contenders in turns, so that a noisy machine slows them alike."""

import json
import os
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from maddpg.benchmark.config import BenchmarkConfig
from maddpg.core.errors import MaddpgError
from maddpg.envs.factory import make_batched
from maddpg.settings import resolve
from maddpg.training.assembly import Assembly, assemble

Row = dict[str, Any]
Contender = Callable[[], float]  # measures itself once


def median_seconds(work: Callable[[], object], seconds: float) -> float:
    work()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def milliseconds(work: Callable[[], object], config: BenchmarkConfig) -> Contender:
    return lambda: 1e3 * median_seconds(work, config.seconds)


def rate(work: Callable[[], object], steps: int, config: BenchmarkConfig) -> Contender:
    return lambda: steps / median_seconds(work, config.seconds)


def take_turns(contenders: Mapping[str, Contender], config: BenchmarkConfig) -> dict[str, float]:
    rounds = [[measure() for measure in contenders.values()] for _ in range(config.rounds)]
    return dict(zip(contenders, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def compare(
    title: str, unit: str, contenders: Mapping[str, Contender], config: BenchmarkConfig
) -> list[Row]:
    """A row for each contender, with its ratio to the first."""
    results, first = take_turns(contenders, config), next(iter(contenders))
    return [{title: n, unit: x, f"x {first}": x / results[first]} for n, x in results.items()]


def peers(config: BenchmarkConfig, what: str, key: str) -> dict[str, Contender]:
    """Other libraries, each behind a command whose last line of output is JSON with `key`."""
    options = ["--what", what, "--agents", config.agents, "--batch", config.batch]
    options += ["--seconds", config.seconds]

    def measure(name: str) -> float:
        line = [*shlex.split(config.peers[name]), *map(str, options)]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run(line, capture_output=True, text=True, env=environment)
        try:
            return float(json.loads(done.stdout.splitlines()[-1])[key])
        except (LookupError, ValueError, TypeError):
            last = "".join(done.stderr.splitlines()[-1:])
            raise MaddpgError(f"peers.{name} printed no JSON with {key}. {last}") from None

    return {name: partial(measure, name) for name in config.peers}


def spread(
    config: BenchmarkConfig,
    overrides: Mapping[str, Any],
    agent: str = "maddpg_paper",
    stored: int = 0,
) -> Assembly:
    """A run's parts on spread, past the warm-up and with enough stored to fill a batch."""
    settings = {
        "device": config.device,
        "env.kwargs.N": config.agents,
        "agent.batch_size": config.batch,
        "agent.buffer_size": 100_000,
        "agent.warmup_steps": 0,
    }
    run = resolve.compose("mpe/spread", agent, None, settings | dict(overrides))
    parts = assemble(run, make_batched(run.env))
    while parts.collector.progress.steps < max(2 * run.agent["batch_size"], stored):
        parts.step()
    return parts

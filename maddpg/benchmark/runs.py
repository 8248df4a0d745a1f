"""Whole training runs: their results, their memory and their use of two cores."""

import math
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from maddpg.acting.policy import Policy
from maddpg.benchmark.config import BenchmarkConfig
from maddpg.benchmark.seeds import evaluated, start_worker, train_until
from maddpg.benchmark.timing import Row, compare, take_turns
from maddpg.envs.factory import make_batched
from maddpg.runs.checkpoint import Checkpoint
from maddpg.runs.folder import read_summary
from maddpg.settings import resolve
from maddpg.training.assembly import assemble

TRAIN = [sys.executable, "-m", "maddpg", "train"]


def learning(config: BenchmarkConfig) -> list[Row]:
    """Train each seed on one thread, and score it on fresh episodes of the real task."""
    rows = [_learning(config, seed) for seed in config.seeds]
    medians = {key: _median([row.get(key) for row in rows]) for key in rows[0]}
    return [*rows, medians | {"seed": "median"}]


def _learning(config: BenchmarkConfig, seed: int) -> Row:
    times_on_target, policies = list[float](), dict[str, Policy]()

    def note(record: dict[str, Any], policy: Policy) -> None:
        if config.target is not None and record["eval_score"] >= config.target:
            times_on_target.append(record["seconds"])
        policies.update({f"at {at:g} s": policy for at in config.at if record["seconds"] <= at})

    run = train_until(math.inf, {}, config, note, env=config.env, seed=seed)
    row = {"seed": seed, "steps": run.summary["env_steps"], "seconds": run.summary["seconds"]}
    row["solved episode"] = run.summary["solved_episode"]
    row["solved s"] = run.summary["solved_seconds"]
    if config.target is not None:
        row["s to target"] = min(times_on_target, default=None)
    for name, policy in (policies | {"saved policy": run.policy}).items():
        metrics = evaluated(policy, config.episodes)
        row[name] = metrics.pop("score")
    return row | metrics  # the saved policy's


def memory(config: BenchmarkConfig) -> list[Row]:
    """Resident memory of a fresh process as it fills a replay of each size in `steps`."""
    context = multiprocessing.get_context("forkserver")  # a spawned one would inherit our peak
    with ProcessPoolExecutor(1, context, start_worker, max_tasks_per_child=1) as pool:
        return list(pool.map(_fill_replay, config.steps))


def start(config: BenchmarkConfig) -> list[Row]:
    """Seconds in the loop of a run that ends at its first update. Round 1 may fill the cache."""
    keys = ["agent=maddpg_paper", "env=mpe/spread", "agent.warmup_steps=1100", "train.steps=1200"]
    runs = {k: partial(_in_loop, [*TRAIN, *keys, f"train.compile={k}"]) for k in ("false", "true")}
    times = take_turns(runs, config)
    eager = times["false"]
    return [{"compile": k, "seconds": s, "over eager": s - eager} for k, s in times.items()]


def multirun(config: BenchmarkConfig) -> list[Row]:
    """Wall time of `train -m` under joblib, for one seed and for two."""
    line, seeds = [*TRAIN, "-m", "hydra/launcher=joblib"], {"one": "seed=0", "two": "seed=0,1"}
    runs = {name: partial(_seconds, [*line, key]) for name, key in seeds.items()}
    return compare("seeds", "seconds", runs, config)


def _seconds(line: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        begun = time.perf_counter()
        subprocess.run(line, cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - begun


def _in_loop(line: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        _seconds([*line, f"run_dir={folder}"])
        return read_summary(Path(folder))["seconds"]


def _median(values: list[float | None]) -> float | None:
    """A seed that never got there counts as the slowest."""
    median = statistics.median(math.inf if value is None else value for value in values)
    return None if median == math.inf else median


def _fill_replay(steps: int) -> Row:
    def resident() -> float:
        return psutil.Process().memory_info().rss / 1e6

    import resource  # not on Windows

    imports = resident()
    settings = {"agent.buffer_size": steps, "agent.update_every": 1024, "agent.warmup_steps": 0}
    run = resolve.compose(
        "mpe/spread", None, None, settings | {"device": "cpu", "env.num_envs": 64}
    )
    parts = assemble(run, make_batched(run.env))
    replay, progress = parts.context.replay, parts.context.progress
    width = parts.context.layout.width

    def resident_after(total: float) -> float:
        while progress.steps < total:
            parts.step()
            parts.learn()
        return resident()

    full, wrapped = resident_after(steps), resident_after(2 * steps)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        Checkpoint(lambda: Path(folder)).save(replay.state())
        saving = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e6 / 1024
    )
    raw = 4e-6 * steps * (width("features") + width("actions") + width("agents"))
    return {
        "steps": steps,
        "imports MB": imports,
        "raw MB": raw,
        "full MB": full,
        "after 2x steps MB": wrapped,
        "peak with a save MB": peak,
        "x (raw + imports)": full / (raw + imports),
        "(full - imports) / raw": (full - imports) / raw,
        "save s": saving,
    }

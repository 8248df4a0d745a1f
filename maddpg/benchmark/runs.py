"""Whole training runs: their results, their memory and their use of two cores."""

import json
import multiprocessing
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from maddpg.acting.policy import Policy
from maddpg.benchmark.config import BenchmarkConfig
from maddpg.benchmark.timing import Row, take_turns
from maddpg.core.checks import flatten
from maddpg.envs.config import EnvConfig
from maddpg.envs.factory import make_batched
from maddpg.envs.teams import Score
from maddpg.evaluation.arena import Arena
from maddpg.runs.checkpoint import Checkpoint
from maddpg.runs.observers import Observer
from maddpg.settings import resolve
from maddpg.training import session
from maddpg.training.assembly import assemble

TRAIN = [sys.executable, "-m", "maddpg", "train"]


class _Milestones(Observer):
    """Notes when the target is first met, and keeps the last policy before each time in `at`."""

    def __init__(self, config: BenchmarkConfig) -> None:
        self.config = config
        self.policies: dict[str, Policy] = {}
        self.reached: float | None = None

    def start(self, folder: Path, env_steps: int) -> None:
        self.folder = folder

    def log(self, record: dict[str, Any]) -> None:
        if "eval_score" not in record:
            return
        target, policy = self.config.target, Policy.load(self.folder / "policies" / "last")
        if self.reached is None and target is not None and record["eval_score"] >= target:
            self.reached = record["seconds"]
        self.policies |= {
            f"at {at:g} s": policy for at in self.config.at if record["seconds"] <= at
        }


def learning(config: BenchmarkConfig) -> list[Row]:
    """Train each seed on one thread, and score it on fresh episodes of the real task."""
    rows: list[Row] = []
    for seed in config.seeds:
        with tempfile.TemporaryDirectory() as folder:
            settings = {
                "seed": seed,
                "run_dir": folder,
                "device": config.device,
                "train.threads": 1,
            }
            run = resolve.compose(
                config.env, config.agent, None, settings | dict(flatten(config.overrides))
            )
            milestones = _Milestones(config)
            path, summary = session.run(run, quiet=True, observers=[milestones])
            policies = milestones.policies | {"saved policy": Policy.load(path)}
        row = {"seed": seed, "steps": summary["env_steps"], "seconds": summary["seconds"]}
        if run.env.solved_score is not None:
            row |= {
                "solved episode": summary["solved_episode"],
                "solved s": summary["solved_seconds"],
            }
        if config.target is not None:
            row["s to target"] = milestones.reached
        for name, policy in policies.items():
            results = fresh_results(replace(run.env, vectorized=False), policy, config.episodes)
            row[name] = results.pop("score")
        rows.append(row | results)  # the saved policy's task metrics
    medians = {key: _median([row.get(key) for row in rows]) for key in rows[0]}
    return [*rows, medians | {"seed": "median"}]


def memory(config: BenchmarkConfig) -> list[Row]:
    """Resident memory of a fresh process as it fills a replay of each size in `steps`."""
    context = multiprocessing.get_context("forkserver")  # a spawned one would inherit our peak
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        return list(pool.map(_fill_replay, config.steps))


def whole_run(config: BenchmarkConfig) -> list[Row]:
    """Updates a second with the paper's networks. A peer is another checkout's `train` command."""
    keys = ["agent=maddpg_paper", "env=mpe/spread", "agent.batch_size=256", "agent.update_every=4"]
    keys += [f"train.steps={min(config.steps)}", "train.threads=1", f"device={config.device}"]
    commands = {"ours": TRAIN} | {name: shlex.split(line) for name, line in config.peers.items()}
    runs = {name: partial(_updates_a_second, [*line, *keys]) for name, line in commands.items()}
    rates = take_turns(runs, config)
    return [{"run of": n, "updates/s": r, "ours is x": rates["ours"] / r} for n, r in rates.items()]


def start(config: BenchmarkConfig) -> list[Row]:
    """Seconds in the loop of a run that ends at its first update. Round 1 may fill the cache."""
    keys = ["agent=maddpg_paper", "env=mpe/spread", "agent.warmup_steps=1100", "train.steps=1200"]
    runs = {k: partial(_in_loop, [*TRAIN, *keys, f"train.compile={k}"]) for k in ("false", "true")}
    times = take_turns(runs, config)
    return [
        {"compile": k, "seconds": s, "over eager": s - times["false"]} for k, s in times.items()
    ]


def multirun(config: BenchmarkConfig) -> list[Row]:
    """Wall time of `train -m` under joblib, for one seed and for two."""
    line = [*TRAIN, "-m", "hydra/launcher=joblib"]
    times = take_turns({s: partial(_seconds, [*line, f"seed={s}"]) for s in ("0", "0,1")}, config)
    return [{"seeds": name, "seconds": s, "x one": s / times["0"]} for name, s in times.items()]


def _seconds(line: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        begun = time.perf_counter()
        subprocess.run(line, cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - begun


def _summary(line: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        wall = _seconds([*line, f"run_dir={folder}"])
        return json.loads(Path(folder, "summary.json").read_bytes()) | {"wall": wall}


def _in_loop(line: list[str]) -> float:
    return _summary(line)["seconds"]


def _updates_a_second(line: list[str]) -> float:
    return (summary := _summary(line))["updates"] / summary["wall"]


def fresh_results(task: EnvConfig, policy: Policy, episodes: int) -> dict[str, float]:
    """The mean score and task metrics, on the episodes that `evaluate` plays."""
    with Arena(task, episodes) as arena:
        layout = arena.layout
        played = arena.episodes(dict.fromkeys(layout.names, policy))
    values = {"score": Score(task, layout.names)(played.returns)} | played.metrics
    return {name: float(array.mean()) for name, array in values.items()}


def _median(values: list[float | None]) -> float | None:
    """A seed that never got there counts as the slowest."""
    median = statistics.median(float("inf") if value is None else value for value in values)
    return None if median == float("inf") else median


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

"""Training on the public tasks. Any number of invocations add their runs to one folder."""

import hashlib
import shutil
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from maddpg.benchmark.config import BenchmarkConfig, check_known
from maddpg.benchmark.scoreboard_page import Entry, publish, read_entry
from maddpg.benchmark.scoreboard_tasks import TASKS, Task
from maddpg.benchmark.seeds import code_digest, over_seeds
from maddpg.benchmark.timing import Row
from maddpg.core import files
from maddpg.core.errors import MaddpgError, describe
from maddpg.envs.config import EnvConfig
from maddpg.evaluation.arena import OTHER_ENVS, Arena
from maddpg.settings import resolve
from maddpg.settings.stored import CONFIG
from maddpg.training.api import Result, train


def scoreboard(config: BenchmarkConfig) -> list[Row]:
    """The table has every run in the folder, whoever made it."""
    check_known("task", config.tasks, TASKS)
    names = [*dict.fromkeys(config.tasks or TASKS)]
    for name in names:  # a mistyped key must not leave a row of failures
        resolve.compose("custom", _agent(name, config), None, _settings(name, config))
    run = partial(attempt, code=code_digest(config)[:7])  # now, as files may change meanwhile
    if config.jobs > 1:
        list(chain.from_iterable(over_seeds(run, names, config)))
    else:
        for seed in config.seeds:  # if time runs out, most tasks have a seed
            for name in names:
                run(name, config, seed)
    return publish(_board(config))


def attempt(name: str, config: BenchmarkConfig, seed: int, code: str) -> None:
    """Start or resume one run, unless it is finished or another process is at it."""
    agent, changes = _agent(name, config), sorted(config.overrides.items())
    mark = f"-{hashlib.sha256(repr(changes).encode()).hexdigest()[:8]}" if changes else ""
    folder = _board(config) / name / f"{agent}{mark}-seed{seed}"
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(Timeout), FileLock(folder / ".lock", timeout=0):
        if (earlier := read_entry(folder)) and earlier.figure is not None:
            return
        label = " ".join([agent, *(f"{key}={value}" for key, value in changes)])
        entry = Entry(name, label, seed, sorted({code, *(earlier.code if earlier else ())}))
        entry.write(folder)
        print(f"{name}, {label}, seed {seed}: training in {folder / 'run'}", flush=True)
        try:
            result = _train(name, config, seed, folder / "run")
            entry = entry._replace(figure=final_figure(result, TASKS[name], seed))
        except Exception as error:  # one run's failure must not lose the table
            expected = isinstance(error, MaddpgError)
            entry = entry._replace(error=str(error) if expected else describe(error))
        entry.write(folder)
        print(f"{name}, {label}, seed {seed}: {entry.error or entry.outcome}", flush=True)
        publish(_board(config))


def final_figure(result: Result, row: Task, seed: int) -> float:
    """Of the policy that the run stands for, on episodes that had no part in choosing it."""
    task, family = EnvConfig(**result.policy._env | row.scored_on), row.family
    copies = task.num_envs if task.num_envs > OTHER_ENVS else None  # a batched simulator
    # A mean needs no paired episodes, so the environment is not probed again.
    arena = Arena(task, family.episodes, seed, split="test", copies=copies, decided_by="chance")
    with arena:
        played = arena.episodes(dict.fromkeys(arena.layout.names, result.policy))
        (score,) = arena.scores.values()
        if family.optimum:
            best = arena.episodes(dict.fromkeys(arena.layout.names, family.optimum))
            return float(score(played.returns).mean() / score(best.returns).mean())
    record = {"eval_score": score(played.returns), "eval_length": played.lengths}
    record |= {f"eval/{key}": values for key, values in played.metrics.items()}
    return family.read({key: float(np.mean(values)) for key, values in record.items()})


def _train(name: str, config: BenchmarkConfig, seed: int, run: Path) -> Result:
    keys: dict[str, Any] = {"overrides": _settings(name, config), "quiet": True}
    if (run / CONFIG).exists():
        return train(resume=run, **keys)
    shutil.rmtree(run, ignore_errors=True)  # what a kill left before the run had begun
    return train("custom", agent=_agent(name, config), seed=seed, run_dir=run, **keys)


def _agent(name: str, config: BenchmarkConfig) -> str:
    return config.agent or TASKS[name].agent


def _settings(name: str, config: BenchmarkConfig) -> dict[str, Any]:
    return TASKS[name].settings | {"device": config.device} | config.overrides


def _board(config: BenchmarkConfig) -> Path:
    return files.expanded(config.cells or "runs/scoreboard")

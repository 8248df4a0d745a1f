"""How the default settings fare over many tasks and seeds, and what a change of them does."""

import hashlib
import json
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from maddpg.benchmark.config import BenchmarkConfig, check_known
from maddpg.benchmark.seeds import Metrics, code_digest, over_seeds, train_until
from maddpg.benchmark.suite_tasks import TASKS, Task
from maddpg.benchmark.timing import Row
from maddpg.core import files
from maddpg.core.checks import flatten
from maddpg.core.errors import MaddpgError, refuse_if
from maddpg.evaluation.evaluate import evaluate
from maddpg.report.statistics import Estimate, gain_over, interquartile_mean
from maddpg.runs.folder import versions

SEEDS = 5
DEFAULT, CHANGED = "default", "changed"
TERMS = ("train.", "env.workers")  # overrides that both sides get, so that they compare
Case = tuple[str, str]  # a task, and a side


def suite(config: BenchmarkConfig) -> list[Row]:
    """A score is normalised so that random or idle play earns 0, and the task's target 1."""
    check_known("task", config.tasks, TASKS)
    changed = _overrides(config, CHANGED) != _overrides(config, DEFAULT)
    sides = [DEFAULT, CHANGED][: 1 + changed]
    names = [name for name in dict.fromkeys(config.tasks or TASKS) if _takes(name, config)]
    cases = [(name, side) for name in names for side in sides[::-1]]
    found: dict[Case, list[Metrics]] = {}
    for case, results in zip(cases, over_seeds(cell, cases, config), strict=True):
        try:
            found[case] = list(results)
            print(f"{', '.join(case)}: {_by_seed(found[case])}", flush=True)
        except MaddpgError as error:  # one task's failure must not lose the table
            print(f"{', '.join(case)}: left out. {error}", flush=True)
    names = [name for name, side in found if side == DEFAULT and (name, sides[-1]) in found]
    refuse_if(not names, "No task could be run with these settings.")
    if len(config.seeds) < SEEDS:
        print(f"With fewer than {SEEDS} seeds, these results say little.")
    rows = [_row(name, side, found[name, side]) for name in names for side in sides]
    runs = {side: {name: found[name, side] for name in names} for side in sides}
    return rows + overall(runs, config.seeds)


def overall(runs: dict[str, dict[str, list[Metrics]]], seeds: list[int]) -> list[Row]:
    """From each side's runs, by task and then by seed."""
    rows, scores = list[Row](), dict[str, Any]()
    for side, tasks in runs.items():
        scores[side] = np.array([[run["normalised"] for run in own] for own in tasks.values()])
        task, seed = np.unravel_index(scores[side].argmin(), scores[side].shape)
        rows.append(
            {"task": "all", "settings": side, "met": _met([*chain(*tasks.values())])}
            | _interval(interquartile_mean([*scores[side]]))
            | {"worst": float(scores[side].min()), "by seed": f"{[*tasks][task]}, {seeds[seed]}"}
        )
    if CHANGED in runs:
        effect = gain_over([*scores[CHANGED]], [*scores[DEFAULT]])
        rows.append({"task": "all", "settings": "effect"} | _interval(effect))
    return rows


def cell(case: Case, config: BenchmarkConfig, seed: int) -> Metrics:
    """One run's results, which are kept. Other settings, code or libraries make another cell."""
    name, config = case[0], replace(config, overrides=_overrides(config, case[1]))
    terms = {"task": name, "seed": seed, "agent": config.agent, "device": config.device}
    terms |= {"overrides": repr(sorted(config.overrides.items())), "code": code_digest(config)}
    digest = hashlib.sha256(json.dumps(terms | versions()).encode()).hexdigest()
    file = files.expanded(config.cells or "runs/suite") / f"{name}-{seed}-{digest[:16]}.json"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)  # before the run, which would be lost
        files.write_json(file, terms | {"metrics": _attempt(TASKS[name], config, seed)})
    with files.reading(file):
        return dict(json.loads(file.read_bytes())["metrics"])


def _takes(name: str, config: BenchmarkConfig) -> bool:
    """Whether a step can be played with the change, before any time goes into the other side."""
    task = TASKS[name]
    keys = dict(flatten(task.settings)) | config.overrides
    keys = {key: value for key, value in keys.items() if key.partition(".")[0] != "train"}
    try:
        brief = replace(config, overrides=keys | {"train.steps": 1, "train.eval_episodes": 0})
        train_until(np.inf, {}, brief, env=task.env)
    except MaddpgError as error:
        print(f"{name}: left out. {error}", flush=True)
        return False
    return True


def _attempt(task: Task, config: BenchmarkConfig, seed: int) -> Metrics:
    settings = {"train.steps": task.steps} | dict(flatten(task.settings))
    run = train_until(task.enough, settings, config, env=task.env, seed=seed)
    refuse_if(run.eval_score is None, "The run has no score: it needs train.eval_episodes.")
    keys = "env_steps", "seconds", "solved_episode"
    metrics = {"score": run.summary["eval_score"]} | {key: run.summary[key] for key in keys}
    same = {k: x for k, x in (settings | config.overrides).items() if k.startswith("env.")}
    floor, target = (
        evaluate(player, task.env, overrides=same | run.summary["scored_with"]).score
        if callable(player)
        else player
        for player in (task.idle or run.summary["random_score"], task.target)
    )
    zero, one = task.scale(floor, target)
    in_time = task.solved_by is None or 0 < (metrics["solved_episode"] or 0) <= task.solved_by
    return metrics | {
        "floor": floor,
        "reference": target,
        "target": one,
        "normalised": (metrics["score"] - zero) / (one - zero),
        "met": bool(metrics["score"] >= one and in_time),
    }


def _overrides(config: BenchmarkConfig, side: str) -> dict[str, Any]:
    return {k: x for k, x in config.overrides.items() if side == CHANGED or k.startswith(TERMS)}


def _row(name: str, side: str, runs: list[Metrics]) -> Row:
    scores = np.array([run["normalised"] for run in runs])
    row: Row = {"task": name, "settings": side, "met": _met(runs)}
    row |= _interval(interquartile_mean([scores]))
    row |= {"worst": float(scores.min()), "target": f"{np.mean([r['target'] for r in runs]):.5g}"}
    seconds = float(np.median([run["seconds"] for run in runs]))
    return row | {"seconds": seconds, "by seed": _by_seed(runs)}


def _interval(estimate: Estimate) -> Row:
    known = (None if np.isnan(number) else number for number in estimate)
    return dict(zip(("IQM", "low", "high"), known, strict=True))


def _met(runs: list[Metrics]) -> str:
    return f"{sum(run['met'] for run in runs)} of {len(runs)}"


def _by_seed(runs: list[Metrics]) -> str:
    solved = (f" (episode {x})" if (x := run["solved_episode"]) else "" for run in runs)
    return ", ".join(f"{run['score']:.5g}{note}" for run, note in zip(runs, solved, strict=True))

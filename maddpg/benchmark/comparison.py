"""A table of algorithms by tasks."""

from typing import Any, NamedTuple

import numpy as np

from maddpg.benchmark.config import BenchmarkConfig, check_known
from maddpg.benchmark.seeds import Metrics, evaluated, over_seeds, train_until
from maddpg.benchmark.timing import Row
from maddpg.core import presets
from maddpg.core.errors import MaddpgError
from maddpg.evaluation.statistics import estimate


class Task(NamedTuple):
    env: str
    algorithms: tuple[str, ...] = ("maddpg", "mappo", "masac")
    settings: dict[str, Any] = {}
    enough: float = np.inf  # a validation score that ends the run early
    episodes: int = 500


def _often(steps: int, every: int, episodes: int, **agent: Any) -> dict[str, Any]:
    budget = {"train.steps": steps, "train.eval_every": every, "train.eval_episodes": episodes}
    return budget | {f"agent.{key}": value for key, value in agent.items()}


RECALL, TWO_STEP = (f"maddpg.benchmark.games:{name}" for name in ("Recall", "TwoStep"))
SOLVE = {"train.stop_when_solved": True, "train.max_seconds": 300}
CAR = "MountainCarContinuous-v0"
TASKS = {
    "recall": Task(RECALL, ("maddpg", "mappo", "qmix"), _often(20_000, 2000, 100, memory="gru"), 1),
    "recall_no_memory": Task(RECALL, ("maddpg", "mappo", "qmix"), _often(6000, 2000, 100)),
    # It explores uniformly, as in the QMIX paper.
    "two_step": Task(TWO_STEP, ("qmix", "vdn"), _often(8000, 8000, 1, epsilon={"end": 1.0})),
    "tennis": Task("tennis", settings=SOLVE, episodes=32),
    "reacher": Task("reacher", ("ippo",), SOLVE | {"train.max_seconds": 900}, episodes=3),
    "spread": Task("mpe/spread", ("maddpg", "mappo", "masac", "facmac"), {"train.max_seconds": 60}),
    "mountain_car": Task(CAR, ("maddpg",), _often(200_000, 10_000, 5, curiosity=1), 92, 30),
    "mountain_car_no_curiosity": Task(CAR, ("maddpg",), _often(200_000, 10_000, 5), 92, 30),
}


def algorithms(config: BenchmarkConfig) -> list[Row]:
    """Each cell is the mean over seeds of a saved policy's score, with its 95% interval."""
    check_known("task", config.tasks, [*TASKS, *presets.names("env")])
    for name in config.algorithms:
        presets.read("agent", name)
    rows: dict[str, Row] = {name: {"task": name} for name in config.tasks or TASKS}
    pairs = [(n, agent) for n in rows for agent in config.algorithms or _task(n).algorithms]
    for (name, agent), results in zip(pairs, over_seeds(_attempt, pairs, config), strict=True):
        try:
            runs = list(results)
        except MaddpgError as error:  # one pair that cannot work must not lose the table
            print(f"{name}, {agent}: {error}", flush=True)
            continue
        for seed, run in zip(config.seeds, runs, strict=True):
            metrics = ", ".join(f"{key} {value:.6g}" for key, value in run.items())
            print(f"{name}, {agent}, seed {seed}: {metrics}", flush=True)
        rows[name][agent] = cell([run["score"] for run in runs])
    return list(rows.values())


def cell(scores: list[float]) -> str:
    mean, _, high = estimate(np.array(scores)).values()
    assert mean is not None
    return f"{mean:.2f}" if high is None else f"{mean:.2f} +- {high - mean:.2f}"


def _task(name: str) -> Task:
    return TASKS.get(name, Task(name))  # any env preset is a task too


def _attempt(pair: tuple[str, str], config: BenchmarkConfig, seed: int) -> Metrics:
    task, agent = _task(pair[0]), pair[1]
    run = train_until(task.enough, task.settings, config, env=task.env, agent=agent, seed=seed)
    metrics = {"score": evaluated(run.policy, task.episodes)["score"]}
    keys = "env_steps", "seconds", "solved_episode", "solved_seconds"
    return metrics | {key: run.summary[key] for key in keys if run.summary[key] is not None}

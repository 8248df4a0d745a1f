"""A table of algorithms by tasks."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from maddpg.benchmark.config import BenchmarkConfig
from maddpg.benchmark.timing import Row
from maddpg.core import presets
from maddpg.core.checks import flatten
from maddpg.core.errors import MaddpgError, suggest
from maddpg.evaluation.evaluate import evaluate
from maddpg.evaluation.summary import estimate
from maddpg.training.api import train

EPISODES = 500


class Task(NamedTuple):
    env: str
    algorithms: tuple[str, ...] = ("maddpg", "mappo", "masac")
    settings: dict[str, Any] = {}
    enough: float | None = None  # a validation score that ends the run early
    episodes: int = EPISODES


def _often(steps: int, every: int, episodes: int, **agent: Any) -> dict[str, Any]:
    budget = {"train.steps": steps, "train.eval_every": every, "train.eval_episodes": episodes}
    return budget | {f"agent.{key}": value for key, value in agent.items()}


def _foraging(name: str, enough: float) -> Task:
    settings = _often(2_000_000, 100_000, 100) | {"env.id": name, "env.num_envs": 32}
    return Task("foraging", ("mappo",), settings, enough)


RECALL, TWO_STEP = (f"maddpg.benchmark.games:{name}" for name in ("Recall", "TwoStep"))
SOLVE = {"train.stop_when_solved": True, "train.max_seconds": 300}
CAR = "MountainCarContinuous-v0"
TASKS = {
    "recall": Task(RECALL, ("maddpg", "mappo", "qmix"), _often(20_000, 2000, 100, memory="gru"), 1),
    "recall_no_memory": Task(RECALL, ("maddpg", "mappo", "qmix"), _often(6000, 2000, 100)),
    "two_step": Task(
        TWO_STEP, ("qmix", "vdn"), _often(8000, 8000, 1, epsilon={"end": 1.0})
    ),  # as in the paper
    "tennis": Task("tennis", settings=SOLVE, episodes=32),
    "reacher": Task("reacher", ("ippo",), SOLVE | {"train.max_seconds": 900}, episodes=3),
    "spread": Task("mpe/spread", ("maddpg", "mappo", "masac", "facmac"), {"train.max_seconds": 60}),
    "foraging": _foraging("Foraging-8x8-2p-2f-coop-v3", 0.97),
    "foraging_sight_2": _foraging("Foraging-2s-8x8-2p-2f-coop-v3", 0.9),
    "mountain_car": Task(CAR, ("maddpg",), _often(200_000, 10_000, 5, curiosity=1), 92, 30),
    "mountain_car_no_curiosity": Task(CAR, ("maddpg",), _often(200_000, 10_000, 5), 92, 30),
}


def algorithms(config: BenchmarkConfig) -> list[Row]:
    """Each cell is the mean over seeds of a saved policy's score, with its 95% interval."""
    known = [*TASKS, *presets.names("env")]
    for name in (name for name in config.tasks if name not in known):
        raise MaddpgError(f"'{name}' is neither a task nor an env preset. {suggest(name, known)}")
    for name in config.algorithms:
        presets.read("agent", name)
    tasks = {name: TASKS.get(name, Task(name)) for name in config.tasks or TASKS}
    rows: dict[str, Row] = {name: {"task": name} for name in tasks}
    with ProcessPoolExecutor(config.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = {
            (name, agent): [
                pool.submit(attempt, task, agent, seed, config) for seed in config.seeds
            ]
            for name, task in tasks.items()
            for agent in config.algorithms or task.algorithms
        }
        for (name, agent), futures in jobs.items():
            try:
                runs = [future.result() for future in futures]
            except MaddpgError as error:  # one pair that cannot work must not lose the table
                print(f"{name}, {agent}: {error}", flush=True)
                continue
            for seed, run in zip(config.seeds, runs, strict=True):
                figures = ", ".join(f"{key} {value:.6g}" for key, value in run.items())
                print(f"{name}, {agent}, seed {seed}: {figures}", flush=True)
            rows[name][agent] = cell([run["score"] for run in runs])
    return list(rows.values())


def cell(scores: list[float]) -> str:
    mean, _, high = estimate(np.array(scores)).values()
    assert mean is not None
    return f"{mean:.2f}" if high is None else f"{mean:.2f} +- {high - mean:.2f}"


def attempt(task: Task, agent: str, seed: int, config: BenchmarkConfig) -> dict[str, float]:
    torch.set_num_threads(1)
    enough = np.inf if task.enough is None else task.enough
    settings = {"train.threads": 1} | task.settings | dict(flatten(config.overrides))
    with tempfile.TemporaryDirectory() as folder:
        run = train(
            task.env,
            agent=agent,
            seed=seed,
            run_dir=folder,
            device=config.device,
            callbacks=[lambda record, policy: record.get("eval_score", -np.inf) >= enough],
            overrides=settings,
            quiet=True,
        )
    same = {"env.id": run.policy._env["id"]}
    figures = {"score": evaluate(run.policy, episodes=task.episodes, overrides=same).score}
    keys = "env_steps", "seconds", "solved_episode", "solved_seconds"
    return figures | {key: run.summary[key] for key in keys if run.summary[key] is not None}

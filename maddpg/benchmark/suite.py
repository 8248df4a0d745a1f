"""How the default settings fare on tasks that are given by `env.id` alone."""

import statistics
from typing import Any, NamedTuple

import numpy as np
import torch

from maddpg.acting.script import Script
from maddpg.benchmark.config import BenchmarkConfig, check_known
from maddpg.benchmark.everyday import Batteries, Inventory, Traffic
from maddpg.benchmark.seeds import Figures, over_seeds, train_until
from maddpg.benchmark.timing import Row
from maddpg.core.errors import require
from maddpg.evaluation.evaluate import evaluate

MARGIN = 0.15  # a run ends once validation beats the target by this share of it
PROBE = "maddpg.benchmark.probe:Probe"


class Task(NamedTuple):
    id: str
    steps: int
    target: float | Script  # a score, or a player to beat on the same episodes
    env: dict[str, Any] = {}  # other env.* keys
    unit: float = 1  # that scores are shown in
    rule_of_thumb: Script | None = None


def _vmas_heuristic(observations: dict) -> dict:
    player = require("vmas.scenarios.balance", "vmas").HeuristicPolicy(continuous_action=True)
    return {
        name: player.compute_action(torch.from_numpy(seen)[None], u_range=1.0)[0].numpy()
        for name, seen in observations.items()
    }


def _everyday(task: Any) -> Task:
    return Task(f"{task.__module__}:{task.__name__}", 100_000, task.idle, {}, 1, task.heuristic)


TASKS = {
    "probe": Task(PROBE, 30_000, 0.9),
    "probe_tiny_rewards": Task(PROBE, 30_000, 0.9, {"kwargs.reward_unit": 1e-3}, 1e-3),
    "probe_huge_rewards": Task(PROBE, 30_000, 0.9, {"kwargs.reward_unit": 1e6}, 1e6),
    "probe_far_observations": Task(
        PROBE, 30_000, 0.9, {"kwargs.view_unit": 1e3, "kwargs.view_offset": 1e4}
    ),
    "tennis": Task("tennis", 300_000, 0.5, {"score": "max", "solved_score": 0.5}),
    "lunar_lander": Task("LunarLanderContinuous-v3", 200_000, 200),
    "acrobot": Task("Acrobot-v1", 100_000, -100),
    "half_cheetah": Task("mamujoco/HalfCheetah", 300_000, 4500, {"kwargs.agent_conf": "2x3"}),
    "hopper": Task("mamujoco/Hopper", 300_000, 1500, {"kwargs.agent_conf": "3x1"}),
    "balance": Task("vmas/balance", 1_000_000, _vmas_heuristic),
    "multiwalker": Task("sisl/multiwalker", 500_000, 20),
    "batteries": _everyday(Batteries),
    "inventory": _everyday(Inventory),
    "traffic": _everyday(Traffic),
}


def suite(config: BenchmarkConfig) -> list[Row]:
    check_known("task", config.tasks, TASKS)
    rows: list[Row] = []
    names = list(dict.fromkeys(config.tasks or TASKS))
    for name, results in zip(names, over_seeds(_attempt, names, config), strict=True):
        runs = list(results)
        scores = ", ".join(f"{run['score']:.5g}" for run in runs)
        print(f"{name}: {scores}", flush=True)
        medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        verdict = {"met": "yes" if medians["met"] > 0.5 else "NO", "by seed": scores}
        rows.append({"task": name, "budget": TASKS[name].steps} | medians | verdict)
    return rows


def _attempt(name: str, config: BenchmarkConfig, seed: int) -> Figures:
    """One run, scored on the fresh episodes that end it."""
    task = TASKS[name]
    env = {f"env.{key}": value for key, value in ({"id": task.id} | task.env).items()}

    def score_of(script: Script) -> float:
        return evaluate(script, episodes=30, seed=seed, overrides=env).score

    target = score_of(task.target) if callable(task.target) else task.target
    by_solving = "solved_score" in task.env
    settings = env | {"train.stop_when_solved": by_solving, "train.steps": task.steps}
    ends_early = not (by_solving or task.rule_of_thumb)
    enough = (target + MARGIN * abs(target)) * task.unit if ends_early else np.inf
    summary = train_until(enough, settings, config, agent=config.agent, seed=seed).summary
    score = summary["eval_score"] / task.unit
    return {
        "steps": summary["env_steps"],
        "seconds": summary["seconds"],
        "random": summary["random_score"] / task.unit,
        "target": target,
        "score": score,
        "met": summary["solved_episode"] is not None if by_solving else score >= target,
    } | ({"heuristic": score_of(task.rule_of_thumb)} if task.rule_of_thumb else {})

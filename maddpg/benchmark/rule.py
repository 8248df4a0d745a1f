"""Starting from a rule or from its log, and keeping limits: each beside the rule or the optimum."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from maddpg.acting.script import Script
from maddpg.benchmark.bands import Cooling, Towers
from maddpg.benchmark.config import BenchmarkConfig, check_known
from maddpg.benchmark.everyday import Batteries, Inventory, Traffic
from maddpg.benchmark.probe import Budget
from maddpg.benchmark.seeds import Metrics, over_seeds
from maddpg.benchmark.timing import Row
from maddpg.core.checks import flatten
from maddpg.evaluation.evaluate import evaluate
from maddpg.training.api import Result, train

EVERYDAY = {
    task.__name__.lower(): task for task in (Batteries, Inventory, Traffic, Cooling, Towers)
}
STEPS, LOGGED_EPISODES, LOG_NOISE = 100_000, 100, 0.2
OUTSIDE = {"cooling": 2.0, "towers": 1.0}  # the limits that replace their penalties
BUDGET, BUDGET_EPISODES, BUDGET_STEPS = 3.0, 3000, {"maddpg": 30_000, "mappo": 200_000}
CASES = [f"{kind}/{name}" for kind in ("script", "log", "log_then_steps") for name in EVERYDAY]
CASES += [f"limit/{name}" for name in OUTSIDE]
CASES += [f"budget/{agent}/{unit}" for agent in BUDGET_STEPS for unit in ("0.001", "1", "1000")]


def rule(config: BenchmarkConfig) -> list[Row]:
    check_known("task", config.tasks, CASES)
    rows, cases = list[Row](), config.tasks or CASES
    for case, results in zip(cases, over_seeds(attempt, cases, config), strict=True):
        for seed, figures in zip(config.seeds, results, strict=True):
            rows.append({"task": case, "seed": seed, **figures})
            print(", ".join(f"{key} {value}" for key, value in rows[-1].items()), flush=True)
    return rows


def attempt(case: str, config: BenchmarkConfig, seed: int) -> Metrics:
    """Costs are in percent above the rule's, on the same episodes."""
    kind, name, *unit = case.split("/")
    with tempfile.TemporaryDirectory() as folder:

        def run(task: Any, steps: int, settings: dict[str, Any], **keys: Any) -> Result:
            overrides = {"train.threads": 1} | settings | dict(flatten(config.overrides))
            keys = dict[str, Any](agent=config.agent, device=config.device, seed=seed) | keys
            return train(
                task, steps, run_dir=f"{folder}/run", overrides=overrides, quiet=True, **keys
            )

        if kind == "budget":
            return _budget(run, name, float(unit[0]))
        task, figures = EVERYDAY[name], Metrics()
        settings: dict[str, Any] = {"train.baseline": task.heuristic}
        if kind == "limit":
            settings |= {"env.kwargs.penalty": False, "env.limits.outside": OUTSIDE[name]}
            result = run(task, STEPS, settings)
            spent = evaluate(result.policy, task, episodes=200, seed=seed + 1).costs["outside"]
            figures["share of the limit"] = spent / OUTSIDE[name]
        elif kind == "script":
            result = run(task, STEPS, {}, init=task.heuristic)
        else:
            log = {"record": f"{folder}/log.parquet"}
            terms = {"episodes": LOGGED_EPISODES, "seed": seed + 1}
            noisy = evaluate(_noisy(task, seed), task, overrides=log | terms).score
            figures["the log"] = _above(
                noisy, evaluate(task.heuristic, task, overrides=terms).score
            )
            result = run(task, 0 if kind == "log" else STEPS // 3, settings, init=log["record"])
        return _beside_the_rule(result) | figures


def _beside_the_rule(result: Result) -> Metrics:
    own, gain = result.summary["baseline_score"], result.summary["baseline"]["gain"]
    records = map(json.loads, Path(result.run_dir, "metrics.jsonl").read_bytes().splitlines())
    costs = [_above(r["eval_score"], r["baseline_score"]) for r in records if "eval_score" in r]
    return {
        "cost": _above(own + gain["mean"], own),
        "at most": _above(own + gain["low"], own),
        "gain": gain["mean"],
        "worst validation": max(costs),
        "last": costs[-1],
        "seconds": result.summary["seconds"],
    }


def _budget(run: Any, agent: str, unit: float) -> Metrics:
    settings = {"env.kwargs.cost_unit": unit, "env.limits.cost": BUDGET * unit}
    result = run(Budget, BUDGET_STEPS[agent], settings, agent=agent)
    fresh = evaluate(result.policy, Budget, episodes=BUDGET_EPISODES)
    return {
        "share of the optimum": fresh.score / Budget.best(BUDGET),
        "share of the limit": fresh.costs["cost"] / (BUDGET * unit),
        "seconds": result.summary["seconds"],
    }


def _above(score: float, rule_score: float) -> float:
    return 100 * (score / rule_score - 1)


def _noisy(task: Any, seed: int) -> Script:
    """Noise of a share of half a Box's range, or that chance of a random choice."""
    rng, space = np.random.default_rng(seed), task.acts

    def slip(action: Any) -> Any:
        if hasattr(space, "n"):
            return rng.integers(space.n) if rng.random() < LOG_NOISE else action
        return action + rng.normal(0, LOG_NOISE * (space.high - space.low) / 2)

    return lambda seen: {name: slip(action) for name, action in task.heuristic(seen).items()}

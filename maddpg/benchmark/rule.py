"""Starting from a rule or from its log, and keeping limits: each beside the rule or the optimum."""

import tempfile
from functools import partial
from typing import Any

import numpy as np

from maddpg.acting.script import Script
from maddpg.benchmark.bands import Cooling, Towers
from maddpg.benchmark.config import BenchmarkConfig, check_known
from maddpg.benchmark.everyday import Batteries, Inventory, Traffic
from maddpg.benchmark.probe import Budget
from maddpg.benchmark.seeds import Metrics, over_seeds, train_until
from maddpg.benchmark.timing import Row
from maddpg.evaluation.evaluate import evaluate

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
        for seed, metrics in zip(config.seeds, results, strict=True):
            rows.append({"task": case, "seed": seed, **metrics})
            print(", ".join(f"{key} {value}" for key, value in rows[-1].items()), flush=True)
    return rows


def attempt(case: str, config: BenchmarkConfig, seed: int) -> Metrics:
    """Costs are in percent above the rule's, on the same episodes."""
    kind, name, *unit = case.split("/")
    if kind == "budget":
        return _budget(name, float(unit[0]), config, seed)
    task, metrics, costs = EVERYDAY[name], Metrics(), list[float]()
    settings: dict[str, Any] = {"train.baseline": task.heuristic}

    def note(record: dict[str, Any], _: Any) -> None:
        costs.append(_above(record["eval_score"], record["baseline_score"]))

    train = partial(train_until, np.inf, config=config, on_validation=note, env=task, seed=seed)
    if kind == "limit":
        settings |= {"env.kwargs.penalty": False, "env.limits.outside": OUTSIDE[name]}
        run = train(settings | {"train.steps": STEPS})
        spent = evaluate(run.policy, task, episodes=200, seed=seed + 1).costs["outside"]
        metrics["share of the limit"] = spent / OUTSIDE[name]
    elif kind == "script":
        run = train({"train.steps": STEPS}, init=task.heuristic)
    else:
        with tempfile.TemporaryDirectory() as folder:
            log, terms = f"{folder}/log.parquet", {"episodes": LOGGED_EPISODES, "seed": seed + 1}
            noisy = evaluate(_noisy(task, seed), task, overrides=terms | {"record": log}).score
            run = train(settings | {"train.steps": 0 if kind == "log" else STEPS // 3}, init=log)
        metrics["the log"] = _above(noisy, evaluate(task.heuristic, task, overrides=terms).score)
    own, gain = run.summary["baseline_score"], run.summary["baseline"]["gain"]
    return {
        "cost": _above(own + gain["mean"], own),
        "at most": _above(own + gain["low"], own),
        "gain": gain["mean"],
        "worst validation": max(costs),
        "last": costs[-1],
        "seconds": run.summary["seconds"],
    } | metrics


def _budget(agent: str, unit: float, config: BenchmarkConfig, seed: int) -> Metrics:
    settings = {"env.kwargs.cost_unit": unit, "env.limits.cost": BUDGET * unit}
    settings["train.steps"] = BUDGET_STEPS[agent]
    run = train_until(np.inf, settings, config, env=Budget, agent=agent, seed=seed)
    fresh = evaluate(run.policy, Budget, episodes=BUDGET_EPISODES)
    return {
        "share of the optimum": fresh.score / Budget.best(BUDGET),
        "share of the limit": fresh.costs["cost"] / (BUDGET * unit),
        "seconds": run.summary["seconds"],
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

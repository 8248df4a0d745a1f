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
from maddpg.envs.tasks import citylearn
from maddpg.evaluation.evaluate import evaluate

EVERYDAY = {
    task.__name__.lower(): task for task in (Batteries, Inventory, Traffic, Cooling, Towers)
}
STEPS, LOGGED_EPISODES, LOG_NOISE = 20_000, 100, 0.2
OUTSIDE = {"cooling": 2.0, "towers": 1.0}  # the limits that replace their penalties
CITY_STEPS, FEW_STEPS, CITY_WEEKS, BATTERY_KWH = 15_000, 5000, 26, 300
BUDGET, BUDGET_EPISODES, BUDGET_STEPS = 3.0, 3000, {"maddpg": 30_000, "mappo": 200_000}
KINDS = "script", "no_rule", "log", "steady_log", "log_then_steps"
CASES = [f"{kind}/{name}" for kind in KINDS for name in EVERYDAY]
CASES += [f"limit/{name}" for name in OUTSIDE]
CASES += [f"{kind}/citylearn" for kind in ("script", "few_steps", "log", "limit")]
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
    task: Any
    script: Script
    limits: dict[str, Any]
    if name == "citylearn":
        task, script, space = name, citylearn.rule, citylearn.District(1).action_space("")
        steps, episodes, limits = CITY_STEPS, CITY_WEEKS, {"env.limits.battery_kwh": BATTERY_KWH}
    else:
        task, script, space = EVERYDAY[name], EVERYDAY[name].heuristic, EVERYDAY[name].acts
        steps, episodes = STEPS, LOGGED_EPISODES
        limits = {"env.kwargs.penalty": False, "env.limits.outside": OUTSIDE.get(name)}
    steps = {"few_steps": FEW_STEPS, "log": 0, "steady_log": 0}.get(kind, steps)
    settings = {"train.baseline": script, "train.steps": steps} | (
        limits if kind == "limit" else {}
    )
    metrics, costs = Metrics(), list[float]()

    def note(record: dict[str, Any], _: Any) -> None:
        costs.append(_above(record["eval_score"], record["baseline_score"]))

    train = partial(train_until, np.inf, settings, config, note, env=task, seed=seed)
    if "log" in kind:
        with tempfile.TemporaryDirectory() as folder:
            player = script if kind == "steady_log" else _noisy(script, space, seed)
            record = {"record": f"{folder}/log.parquet"}
            evaluate(player, task, episodes=episodes, seed=seed + 1, overrides=record)
            run = train(init=record["record"])
    else:
        run = train(agent=config.agent or "masvg") if kind == "no_rule" else train(init=script)
    for cost in run.summary["costs"].values() if kind == "limit" else ():
        metrics["share of the limit"] = cost["mean"] / cost["bound"]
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


def _noisy(script: Script, space: Any, seed: int) -> Script:
    """Noise of a share of half a Box's range, or that chance of a random choice."""
    rng = np.random.default_rng(seed)

    def slip(action: Any) -> Any:
        if hasattr(space, "n"):
            return rng.integers(space.n) if rng.random() < LOG_NOISE else action
        noise = rng.normal(0, LOG_NOISE * (space.high - space.low) / 2)
        return np.clip(action + noise, space.low, space.high)

    return lambda seen: {name: slip(action) for name, action in script(seen).items()}

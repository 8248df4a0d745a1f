"""What each automatic rule is worth: short runs on tasks where it acts, with it and without."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from maddpg.benchmark.bands import Cooling, Towers
from maddpg.benchmark.config import BenchmarkConfig, check_known
from maddpg.benchmark.everyday import Inventory, Traffic
from maddpg.benchmark.games import Corridor, Late
from maddpg.benchmark.scoreboard_tasks import TASKS
from maddpg.benchmark.seeds import over_seeds, train_until
from maddpg.benchmark.timing import Row
from maddpg.core.automatic import RULES


class Trial(NamedTuple):
    env: Any
    steps: int
    agent: str | None = None
    settings: Mapping[str, Any] = {}
    figure: str = "eval_score"  # in the run's summary, or else in its last validation


def _from_rule(task: Any, steps: int, agent: str | None = None) -> Trial:
    return Trial(task, steps, agent, {"init": task.heuristic})


def _game(name: str, steps: int, agent: str) -> Trial:
    return Trial(f"openspiel/{name}", steps, agent, figure="exploitability")


def _in_seconds(env: str, seconds: int, agent: str, steps: int = 10**6, **kwargs: Any) -> Trial:
    return Trial(env, steps, agent, {"train.max_seconds": seconds, "env.kwargs": kwargs})


def _own_joints(robot: str, split: str) -> Trial:
    """SMAC is not on PyPI. These agents too see less than the state, so they get the rule's key."""
    kwargs = {"agent_conf": split, "agent_obsk": 0, "global_categories": []}
    settings = {"env.kwargs": kwargs, "agent.critic_state": True}
    return Trial(f"mamujoco/{robot}", 40_000, settings=settings)


SPREAD = "mpe/simple_spread"
CITY = Trial("citylearn", 3000, settings={"init": "maddpg.envs.tasks.citylearn:rule"})
TRIALS = {
    "a start from a rule or a log, with Box actions": [
        _from_rule(Towers, 4000),
        _from_rule(Inventory, 4000),
        CITY,
    ],
    "self-play with MADDPG": [
        _game("kuhn_poker", 20_000, "maddpg"),
        _game("matrix_brps", 10_000, "maddpg"),
    ],
    "self-play with MAPPO": [
        _game("kuhn_poker", 100_000, "mappo"),
        _game("matrix_brps", 50_000, "mappo"),
    ],
    "a start from a rule or a log": [
        _from_rule(Cooling, 10_000),
        _from_rule(Traffic, 20_000),
        _from_rule(Towers, 4000),
        CITY,
    ],
    "cheap steps": [
        _in_seconds("vmas/balance", 15, "maddpg"),
        _in_seconds("LunarLander-v3", 15, "mappo"),
        Trial("Foraging-8x8-2p-2f-v3", 150_000, "mappo"),
    ],
    "costly environments": [Trial("Pendulum-v1", 3000), Trial(Inventory, 3000)],
    "expensive steps": [Trial(env, 2000, figure="seconds") for env in ("citylearn", Inventory)],
    "a global state": [_own_joints("Hopper", "3x1"), _own_joints("HalfCheetah", "2x3")],
    "the start of learning": [
        Trial("CartPole-v1", 10_000, "mappo"),
        Trial("Pendulum-v1", 4000),
        Trial("mamujoco/HalfCheetah", 150_000, settings=TASKS["half_cheetah"].settings),
    ],
    "a large team": [
        _in_seconds("reacher", 20, "maddpg"),
        _in_seconds(SPREAD, 20, "maddpg", N=12),
    ],
    "the episodes' length": [Trial(SPREAD, 16_000), Trial(Cooling, 16_000)],
    "new actors": [
        Trial("LunarLanderContinuous-v3", 25_000),
        Trial("mamujoco/HalfCheetah", 25_000, settings={"env.kwargs.agent_conf": "2x3"}),
        Trial("tennis", 20_000),
    ],
    "episodes that end early": [
        Trial("mamujoco/Ant", 300_000, settings=TASKS["ant"].settings),
    ],
    "late rewards": [Trial(Late, 5000, settings={"env.kwargs.delay": delay}) for delay in (4, 9)],
    "rewards that never differ": [
        Trial(Corridor, 10_000),
        Trial("MountainCarContinuous-v0", 20_000),
        Trial("MountainCar-v0", 30_000),
        Trial("Acrobot-v1", 15_000),
    ],
}
# In place of the rules that are decided during a run, or whose key a trial sets.
FIXED: dict[str, dict[str, Any]] = {
    "a global state": {"agent.critic_state": False},
    "the episodes' length": {"agent.gamma": 0.99},
    "new actors": {"agent.logit_penalty": 5e-4},
    "episodes that end early": {"agent.climbs": "mean"},
    "late rewards": {"agent.n_step": 1},
    "rewards that never differ": {"agent.random_warmup": True},
}


def rules(config: BenchmarkConfig) -> list[Row]:
    """`tasks` names the rules."""
    check_known("rule", config.tasks, TRIALS)
    trials = [(name, n) for name in config.tasks or TRIALS for n in range(len(TRIALS[name]))]
    rows = list[Row]()
    for (name, n), results in zip(trials, over_seeds(attempt, trials, config), strict=True):
        trial = TRIALS[name][n]
        for seed, own in zip(config.seeds, results, strict=True):
            task = getattr(trial.env, "__name__", trial.env)
            rows.append({"rule": name, "task": task, "seed": seed, "figure": trial.figure} | own)
            print(", ".join(f"{key} {value}" for key, value in rows[-1].items()), flush=True)
    return rows


def attempt(case: tuple[str, int], config: BenchmarkConfig, seed: int) -> Row:
    name, trial = case[0], TRIALS[case[0]][case[1]]

    def run(side: str, changes: Mapping[str, Any]) -> Row:
        records: list[Any] = []
        settings = {"train.steps": trial.steps, **trial.settings, **changes}
        keys = {"env": trial.env, "agent": trial.agent, "seed": seed}
        result = train_until(np.inf, settings, config, lambda x, _: records.append(x), **keys)
        figure = (result.summary if trial.figure in result.summary else records[-1])[trial.figure]
        return {side: f"{figure:.4g}", f"seconds {side}": round(result.summary["seconds"], 1)}

    row = run("with", {})
    with _without(name):
        return row | run("without", FIXED.get(name, {}))


@contextmanager
def _without(name: str) -> Iterator[None]:
    every = RULES[:]
    RULES[:] = [rule for rule in every if rule.name != name]
    try:
        yield
    finally:
        RULES[:] = every

"""The paper's ensembles and single policies, against opponents that they have never met."""

import tempfile
from dataclasses import replace
from functools import partial
from itertools import permutations, product
from pathlib import Path

import numpy as np

from maddpg.acting.policy import Policy
from maddpg.benchmark.config import BenchmarkConfig, check_known
from maddpg.benchmark.paper import ENSEMBLE_SIZES, EPISODES, LineUp, run_of
from maddpg.benchmark.seeds import Metrics, over_seeds
from maddpg.benchmark.timing import Row
from maddpg.core.errors import refuse_if
from maddpg.evaluation.arena import Arena
from maddpg.training import session

KINDS = ("single", "ensemble")


def strangers(config: BenchmarkConfig) -> list[Row]:
    """Each seed's teams meet both kinds of opponent from every other seed."""
    tasks = {env.removeprefix("mpe/"): env for env in ENSEMBLE_SIZES}
    check_known("task", config.tasks, tasks)
    refuse_if(len(config.seeds) < 2, "what=strangers needs two seeds or more.")
    rows = []
    for task in config.tasks or tasks:
        sizes = dict(zip(KINDS, (1, ENSEMBLE_SIZES[tasks[task]]), strict=True))
        kinds = [LineUp(task, tasks[task], k, {"agent.ensemble": n}, n) for k, n in sizes.items()]
        with tempfile.TemporaryDirectory() as root:
            for results in over_seeds(partial(_train, root), kinds, config):
                list(results)
            pairs = product(KINDS, config.seeds)
            policies = {pair: Policy.load(_folder(root, *pair)) for pair in pairs}
        env = run_of(kinds[0], 0, config).env
        with Arena(env, EPISODES) as arena:
            for team, kind in product(arena.teams, KINDS):
                scores: dict[int, list[float]] = {seed: [] for seed in config.seeds}
                for (own, other), theirs in product(permutations(config.seeds, 2), KINDS):
                    ours, _ = arena.sides(policies[kind, own], arena.teams[team])
                    _, rivals = arena.sides(policies[theirs, other], arena.teams[team])
                    scores[own].append(arena.play({**ours, **rivals}, team)[0][0].mean())
                means = np.mean([*scores.values()], 1)
                names = {"task": task, "team": team, "trained as": kind}
                rows.append(names | {"mean": means.mean(), "seeds": means.round(3).tolist()})
    return rows


def _folder(root: str, kind: str, seed: int) -> Path:
    return Path(root, f"{kind}-{seed}")


def _train(root: str, line_up: LineUp, config: BenchmarkConfig, seed: int) -> Metrics:
    folder = str(_folder(root, line_up.label, seed))
    session.run(replace(run_of(line_up, seed, config), run_dir=folder), quiet=True)
    return {}

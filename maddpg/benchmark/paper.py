"""The comparisons of the MADDPG paper, on its six tasks."""

import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from maddpg.acting.policy import Policy
from maddpg.benchmark.config import BenchmarkConfig
from maddpg.benchmark.runs import fresh_results
from maddpg.benchmark.timing import Row
from maddpg.core.checks import flatten
from maddpg.evaluation.summary import estimate
from maddpg.runs import presets
from maddpg.training import session

STEPS = 1_024_000  # for our presets; agent=maddpg_paper keeps its own length
EPISODES = 1000
MADDPG: dict[str, Any] = {}
DDPG = {"critic_scope": "own"}
DQN = {"algorithm": "dqn", "epsilon": {"start": 1.0, "end": 0.05, "duration": 100_000}}
AS_IN_THE_PAPER = {"mixer": "none", "encoder": "auto"}  # which the preset of spread is not
ENSEMBLE_SIZES = {"push": 3, "adversary": 3, "tag": 2}


class LineUp(NamedTuple):
    task: str
    label: str
    settings: dict[str, Any]


def line_ups() -> Iterator[LineUp]:
    cooperative: dict[str, dict] = {"MADDPG": MADDPG, "DDPG": DDPG}
    extras: dict[str, dict] = {"DQN": DQN, "MADDPG, inferred policies": {"infer_policies": True}}
    for task, methods in (("speaker_listener", cooperative | extras), ("spread", cooperative)):
        for label, method in methods.items():
            yield LineUp(task, label, {"agent": AS_IN_THE_PAPER | method})
    for task in ("adversary", "tag", "crypto", "push"):
        duels = [(("MADDPG", MADDPG), ("DDPG", DDPG))]
        if task in ENSEMBLE_SIZES:
            duels.append((("ensemble", {"ensemble": ENSEMBLE_SIZES[task]}), ("single", MADDPG)))
        teams = presets.compose(f"mpe/{task}").env.teams
        for duel in duels:
            for order in (duel, duel[::-1]):
                sides = dict(zip(teams, order, strict=True))
                label = " v ".join(f"{name} {team}" for team, (name, _) in sides.items())
                yield LineUp(task, label, {"teams": {t: side[1] for t, side in sides.items()}})


def paper(config: BenchmarkConfig) -> list[Row]:
    """Each line-up's last policy, on fresh vectorized episodes, with intervals over seeds."""
    rows = []
    with ProcessPoolExecutor(config.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = [
            (one, [pool.submit(_train, one, s, config) for s in config.seeds]) for one in line_ups()
        ]
        for line_up, futures in jobs:
            results = [future.result() for future in futures]
            print(f"{line_up.task}: {line_up.label}")
            for metric in results[0]:
                values = np.array([result[metric] for result in results])
                print(f"  {metric} by seed: {values.round(3).tolist()}", flush=True)
                names = {"task": line_up.task, "line-up": line_up.label, "metric": metric}
                rows.append(names | estimate(values) | {"seeds": values.round(3).tolist()})
    return rows


def _train(line_up: LineUp, seed: int, config: BenchmarkConfig) -> dict[str, float]:
    settings = {"seed": seed, "device": config.device, "train.threads": 1, "train.eval_episodes": 0}
    if config.agent != "maddpg_paper":
        settings |= {"train.steps": STEPS, "agent.lr_scale": {"end": 0.1, "duration": STEPS}}
    settings |= dict(flatten(line_up.settings)) | dict(flatten(config.overrides))
    with tempfile.TemporaryDirectory() as folder:
        run = presets.compose(
            f"mpe/{line_up.task}", config.agent, None, settings | {"run_dir": folder}
        )
        policy = Policy.load(session.run(run, quiet=True)[0])
    return fresh_results(run.env, policy, EPISODES)

"""The comparisons of the MADDPG paper, on its six tasks."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from maddpg.acting.policy import Policy
from maddpg.benchmark.config import BenchmarkConfig, check_known
from maddpg.benchmark.runs import fresh_results
from maddpg.benchmark.seeds import Metrics, over_seeds
from maddpg.benchmark.timing import Row
from maddpg.core.checks import flatten
from maddpg.core.errors import MaddpgError
from maddpg.evaluation.statistics import estimate
from maddpg.settings import resolve
from maddpg.settings.config import Config
from maddpg.training import session

STEPS = 512_000  # for our presets; agent=maddpg_paper keeps its own length
STEPS_TO_TALK = 1_600_000  # a language takes longer to form
EPISODES = 1000
MADDPG: dict[str, Any] = {}
DDPG = {"critic_scope": "own"}
DQN = {"algorithm": "dqn", "epsilon": {"start": 1.0, "end": 0.05, "duration": 100_000}}
AS_IN_THE_PAPER = {"mixer": "none", "encoder": "auto"}  # which the preset of spread is not
LONGER = {"mpe/tag": {"env.kwargs.max_cycles": 100}, "mpe/crypto": {"train.steps": 4 * STEPS}}
ENSEMBLE_SIZES = {"mpe/push": 3, "deception": 3, "mpe/tag": 2}


class LineUp(NamedTuple):
    task: str  # as tasks=[...] names it
    env: str
    label: str
    settings: dict[str, Any]
    members: int = 1  # of its ensemble


def line_ups() -> Iterator[LineUp]:
    cooperative: dict[str, dict] = {"MADDPG": MADDPG, "DDPG": DDPG}
    extras: dict[str, dict] = {"DQN": DQN, "MADDPG, inferred policies": {"infer_policies": True}}
    for task, methods in (("speaker_listener", cooperative | extras), ("spread", cooperative)):
        for label, method in methods.items():
            yield LineUp(task, f"mpe/{task}", label, {"agent": AS_IN_THE_PAPER | method})
    for env in ("deception", "mpe/adversary", "mpe/tag", "mpe/crypto", "mpe/push"):
        yield from _duels(env, "", {"MADDPG": MADDPG, "DDPG": DDPG})
    for env, longer in LONGER.items():
        for one in _duels(env, "_long", {"MADDPG": MADDPG, "DDPG": DDPG}):
            yield one._replace(settings=one.settings | longer)
    for env, size in ENSEMBLE_SIZES.items():
        yield from _duels(env, "_ensembles", {"ensemble": {"ensemble": size}, "single": {}}, size)


def _duels(env: str, suffix: str, methods: dict[str, dict], members: int = 1) -> Iterator[LineUp]:
    for order in permutations(methods):
        sides = dict(zip(resolve.compose(env).env.teams, order, strict=True))
        label = " v ".join(f"{name} {team}" for team, name in sides.items())
        settings = {"teams": {team: methods[name] for team, name in sides.items()}}
        yield LineUp(env.removeprefix("mpe/") + suffix, env, label, settings, members)


def paper(config: BenchmarkConfig) -> list[Row]:
    """Each line-up's last policy, on fresh vectorized episodes, with intervals over seeds."""
    rows, known = [], [one.task for one in line_ups()]
    check_known("task", config.tasks, known)
    chosen = [one for one in line_ups() if one.task in (config.tasks or known)]
    for line_up, results in zip(chosen, over_seeds(_train, chosen, config), strict=True):
        runs = list(results)
        print(f"{line_up.task}: {line_up.label}")
        for metric in runs[0]:
            values = np.array([run[metric] for run in runs])
            print(f"  {metric} by seed: {values.round(3).tolist()}", flush=True)
            names = {"task": line_up.task, "line-up": line_up.label, "metric": metric}
            rows.append(names | estimate(values) | {"seeds": values.round(3).tolist()})
    return rows


def run_of(line_up: LineUp, seed: int, config: BenchmarkConfig) -> Config:
    settings = {"seed": seed, "device": config.device, "train.threads": 1, "train.eval_episodes": 0}
    if config.agent != "maddpg_paper":
        settings["train.steps"] = STEPS_TO_TALK if line_up.task == "speaker_listener" else STEPS
    settings |= dict(flatten(line_up.settings)) | dict(flatten(config.overrides))
    run = resolve.compose(line_up.env, config.agent, None, settings)
    # Each member gets as many episodes, and as many samples an update, as a single policy does.
    keys = ("batch_size", "update_every", "buffer_size", "warmup_steps")
    if not all(key in run.agent for key in keys):
        raise MaddpgError(f"what=paper needs an agent with a replay, and {config.agent} has none.")
    agent = run.agent | {key: line_up.members * run.agent[key] for key in keys}
    return replace(
        run, agent=agent, train=replace(run.train, steps=line_up.members * run.train.steps)
    )


def _train(line_up: LineUp, config: BenchmarkConfig, seed: int) -> Metrics:
    run = run_of(line_up, seed, config)
    with tempfile.TemporaryDirectory() as folder:
        policy = Policy.load(session.run(replace(run, run_dir=folder), quiet=True)[0])
    return fresh_results(run.env, policy, EPISODES)

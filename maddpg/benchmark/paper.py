"""The comparisons of the MADDPG paper, on its six tasks."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import permutations, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maddpg.acting.policy import Policy
from maddpg.benchmark.config import BenchmarkConfig, check_known
from maddpg.benchmark.seeds import evaluated, over_seeds
from maddpg.benchmark.timing import Row
from maddpg.core.checks import flatten
from maddpg.core.errors import MaddpgError, refuse_if
from maddpg.evaluation.arena import Arena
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


class Matchup(NamedTuple):
    task: str  # as tasks=[...] names it
    env: str
    label: str
    settings: dict[str, Any]
    members: int = 1  # of its ensemble


def matchups() -> Iterator[Matchup]:
    cooperative: dict[str, dict] = {"MADDPG": MADDPG, "DDPG": DDPG}
    extras: dict[str, dict] = {"DQN": DQN, "MADDPG, inferred policies": {"infer_policies": True}}
    for task, methods in (("speaker_listener", cooperative | extras), ("spread", cooperative)):
        for label, method in methods.items():
            yield Matchup(task, f"mpe/{task}", label, {"agent": AS_IN_THE_PAPER | method})
    for env in ("deception", "mpe/adversary", "mpe/tag", "mpe/crypto", "mpe/push"):
        yield from _duels(env, "", {"MADDPG": MADDPG, "DDPG": DDPG})
    for env, longer in LONGER.items():
        for one in _duels(env, "_long", {"MADDPG": MADDPG, "DDPG": DDPG}):
            yield one._replace(settings=one.settings | longer)
    for env, size in ENSEMBLE_SIZES.items():
        yield from _duels(env, "_ensembles", {"ensemble": {"ensemble": size}, "single": {}}, size)


def _duels(env: str, suffix: str, methods: dict[str, dict], members: int = 1) -> Iterator[Matchup]:
    for order in permutations(methods):
        sides = dict(zip(resolve.compose(env).env.teams, order, strict=True))
        label = " v ".join(f"{name} {team}" for team, name in sides.items())
        settings = {"teams": {team: methods[name] for team, name in sides.items()}}
        yield Matchup(env.removeprefix("mpe/") + suffix, env, label, settings, members)


def paper(config: BenchmarkConfig) -> list[Row]:
    """Each matchup's last policy, on fresh vectorized episodes, with intervals over seeds."""
    rows, known = [], [one.task for one in matchups()]
    check_known("task", config.tasks, known)
    chosen = [one for one in matchups() if one.task in (config.tasks or known)]
    for matchup, policies in zip(chosen, _trained(chosen, config), strict=True):
        runs = [evaluated(policy, EPISODES, vectorized=True) for policy in policies]
        print(f"{matchup.task}: {matchup.label}")
        for metric in runs[0]:
            values = np.array([run[metric] for run in runs])
            print(f"  {metric} by seed: {values.round(3).tolist()}", flush=True)
            names = {"task": matchup.task, "line-up": matchup.label, "metric": metric}
            rows.append(names | estimate(values) | {"seeds": values.round(3).tolist()})
    return rows


def strangers(config: BenchmarkConfig) -> list[Row]:
    """Single policies and ensembles each meet both kinds of opponent from every other seed."""
    tasks = {env.removeprefix("mpe/"): env for env in ENSEMBLE_SIZES}
    check_known("task", config.tasks, tasks)
    refuse_if(len(config.seeds) < 2, "what=strangers needs two seeds or more.")
    rows = []
    for task in config.tasks or tasks:
        sizes = {"single": 1, "ensemble": ENSEMBLE_SIZES[tasks[task]]}
        kinds = [Matchup(task, tasks[task], k, {"agent.ensemble": n}, n) for k, n in sizes.items()]
        policies = dict(zip(sizes, _trained(kinds, config), strict=True))
        with Arena(run_of(kinds[0], 0, config).env, EPISODES) as arena:
            for team, kind in product(arena.teams, sizes):
                scores: list[list[float]] = [[] for _ in config.seeds]
                for (own, other), theirs in product(permutations(range(len(scores)), 2), sizes):
                    ours, _ = arena.sides(policies[kind][own], arena.teams[team])
                    _, rivals = arena.sides(policies[theirs][other], arena.teams[team])
                    scores[own].append(arena.play({**ours, **rivals}, team)[0][0].mean())
                means = np.mean(scores, 1)
                names = {"task": task, "team": team, "trained as": kind}
                rows.append(names | {"mean": means.mean(), "seeds": means.round(3).tolist()})
    return rows


def run_of(matchup: Matchup, seed: int, config: BenchmarkConfig) -> Config:
    settings = {"seed": seed, "device": config.device, "train.threads": 1, "train.eval_episodes": 0}
    if config.agent != "maddpg_paper":
        settings["train.steps"] = STEPS_TO_TALK if matchup.task == "speaker_listener" else STEPS
    settings |= dict(flatten(matchup.settings)) | config.overrides
    run = resolve.compose(matchup.env, config.agent, None, settings)
    # Each member gets as many episodes, and as many samples an update, as a single policy does.
    keys = ("batch_size", "update_every", "buffer_size", "warmup_steps")
    if not all(key in run.agent for key in keys):
        raise MaddpgError(f"what=paper needs an agent with a replay, and {config.agent} has none.")
    scaled = {f"agent.{key}": run.agent[key] for key in keys} | {"train.steps": run.train.steps}
    settings |= {key: matchup.members * value for key, value in scaled.items()}
    return resolve.compose(matchup.env, config.agent, None, settings)


def _train(root: str, matchup: Matchup, config: BenchmarkConfig, seed: int) -> Path:
    run = replace(run_of(matchup, seed, config), run_dir=tempfile.mkdtemp(dir=root))
    return session.run(run, quiet=True)[0]


def _trained(cases: list[Matchup], config: BenchmarkConfig) -> Iterator[list[Policy]]:
    """Each one's policies, by seed."""
    with tempfile.TemporaryDirectory() as root:
        for folders in over_seeds(partial(_train, root), cases, config):
            yield [Policy.load(folder) for folder in folders]

"""Scoring a line-up, from Python and as the `evaluate` command."""

import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from maddpg.acting.policy import Policy
from maddpg.acting.seating import Player, Source, assign, load_player, sampling
from maddpg.core import files
from maddpg.core.checks import check, flatten, merge
from maddpg.core.code import short_name
from maddpg.core.errors import MaddpgError
from maddpg.core.text import printable
from maddpg.core.variables import reveal
from maddpg.envs import registry
from maddpg.envs.adapters.older import takes
from maddpg.envs.config import EnvConfig
from maddpg.envs.factory import make_batched
from maddpg.envs.registry import Builder
from maddpg.evaluation import video
from maddpg.evaluation.arena import Arena
from maddpg.evaluation.config import EvaluateConfig
from maddpg.evaluation.rollout import copies_for
from maddpg.evaluation.sources import env_changes, env_config
from maddpg.evaluation.summary import summarise, table


@dataclass(frozen=True)
class Report:
    score: float  # the scored team's, as a mean over episodes
    interval: tuple[float, float]  # 95%; with one episode, NaN
    returns: dict[str, float]  # by agent
    metrics: dict[str, float]  # by name
    scores: list[float]  # of each episode, for paired comparisons


def evaluate(
    player: Source,
    env: str | Callable[..., Any] | None = None,
    *,
    episodes: int | None = None,
    seed: int | None = None,
    seats: Mapping[str, Source] | None = None,
    sample: bool | None = None,
    max_steps: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Report:
    """Play fresh episodes without exploration. One `seed` gives every line-up the same ones.

    `player` is a policy, a run or policy folder, a script or "random", and `seats` gives a team or
    an agent another. `env` is as for `train`; by default, the one that the policy trained on.
    `sample` makes stochastic policies draw their actions or not, however they were saved.
    `overrides` holds the command's keys, such as `{"env.kwargs.N": 6}` or a run's `scored_with`.
    The arguments win over it. By default there are 100 `episodes`, and `seed` is 0.
    """
    keys = {"episodes": episodes, "seed": seed, "sample": sample, "max_steps": max_steps}
    given = merge({"env": env_changes(env)}, dict(flatten(overrides or {})), dots=True)
    if unused := [key for key in ("run", "out", "video", "video_frames") if key in given]:
        raise MaddpgError(f"overrides cannot set {unused[0]}, which is for the evaluate command.")
    given |= {key: value for key, value in keys.items() if value is not None}
    config = check(EvaluateConfig, given | {"run": ""})
    result, _ = _play(config, player, seats or {}, env if callable(env) else None)
    if cut_off := result["cut_off"]:
        print(f"Warning: {cut_off} episodes were cut off at max_steps.", file=sys.stderr)

    def means(estimates: Mapping[str, Any]) -> dict[str, float]:
        return {
            name: value["mean"] for name, value in estimates.items() if value["mean"] is not None
        }

    score, returns, metrics = (result[key] for key in ("score", "returns", "metrics"))
    interval = (np.nan, np.nan) if score["low"] is None else (score["low"], score["high"])
    return Report(score["mean"], interval, means(returns), means(metrics), result["scores"])


def evaluate_command(config: EvaluateConfig) -> dict[str, Any]:
    if config.video:
        video.check_format(Path(config.video))
    scores, scene = _play(config, config.run, {})
    result = {
        "run": config.run,
        "seats": config.seats,
        "env": scene.task.id,
        "seed": config.seed,
        "sample": config.sample,
        "draws": [n for n, p in scene.seats.items() if isinstance(p, Policy) and p._draws_for(n)],
    } | scores
    print(table(result))
    if config.out:
        files.write_json(files.expanded(config.out), result)
        print(f"Wrote {printable(config.out)}")
    if config.video:
        video.record(scene, files.expanded(config.video), config.video_frames)
        print(f"Wrote {printable(config.video)}")
    return result


def _play(
    config: EvaluateConfig,
    source: Source,
    sources: Mapping[str, Source],
    builder: Builder | None = None,
) -> tuple[dict[str, Any], video.Scene]:
    """The scores, and what was played."""
    network = config.agent.actor_network
    player = load_player(source, "run", network)
    sources = {**reveal({"seats": config.seats})[0]["seats"], **sources}
    others = {str(k): load_player(each, f"seats.{k}", network) for k, each in sources.items()}
    task = _task(config, source, player, builder)
    with closing(make_batched(task, builder)) as env:
        arena = Arena(env, task, config.seed, config.episodes, config.max_steps)
        seats = sampling(assign(player, others, arena.teams), config.sample)
        scene = video.Scene(task, seats, arena.seeds, builder, config.max_steps)
        if config.window:
            video.watch(scene)
        played = arena.episodes(seats)
    team = player._team if isinstance(player, Policy) else None
    score = arena.scores[team if team in arena.teams else next(iter(arena.teams))]
    return summarise(played, arena.layout.names, score), scene


def _task(
    config: EvaluateConfig, source: Source, player: Player, builder: Builder | None
) -> EnvConfig:
    task = env_config(source, player, {"vectorized": False} | config.env)
    trained_on = short_name(str(player._env.get("id"))) if isinstance(player, Policy) else None
    if task.kwargs and "id" in config.env and short_name(config.env["id"]) != trained_on:
        # The run's keywords were for other code, so they stay only where this leaves them open.
        code, typed = builder or registry.find(task.id), config.env.get("kwargs", {})
        bound = code.keywords if isinstance(code, partial) else {}
        kept = {k: v for k, v in task.kwargs.items() if takes(code, k) and k not in bound}
        task = replace(task, kwargs=kept | {k: task.kwargs[k] for k in typed})
    copies = task.num_envs if "num_envs" in config.env else copies_for(task, config.episodes)
    return replace(task, num_envs=copies)

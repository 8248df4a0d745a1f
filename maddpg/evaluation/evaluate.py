"""Scoring a line-up, from Python and as the `evaluate` command."""

import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from maddpg.acting.seating import Player, Seats, Source, assign, load_player, sampling
from maddpg.core import files
from maddpg.core.checks import check, flatten, merge
from maddpg.core.errors import MaddpgError
from maddpg.envs.config import EnvConfig
from maddpg.envs.episodes import Stream, episode_seeds
from maddpg.envs.registry import Builder
from maddpg.envs.teams import Score, find_teams
from maddpg.evaluation import video
from maddpg.evaluation.config import MAX_STEPS, EvaluateConfig
from maddpg.evaluation.rollout import make_env, play
from maddpg.evaluation.sources import env_changes, env_config, is_same_env
from maddpg.evaluation.summary import summarise, table


@dataclass(frozen=True)
class Report:
    score: float  # the first team's, as a mean over episodes
    interval: tuple[float, float]  # 95%; with one episode, NaN
    returns: dict[str, float]  # by agent
    metrics: dict[str, float]  # by name
    scores: list[float]  # of each episode, for paired comparisons


def evaluate(
    player: Source,
    env: str | Callable[..., Any] | None = None,
    *,
    episodes: int = 100,
    seed: int = 0,
    seats: Mapping[str, Source] | None = None,
    sample: bool = False,
    max_steps: int = MAX_STEPS,
    overrides: Mapping[str, Any] | None = None,
) -> Report:
    """Play fresh episodes without exploration. One `seed` gives every line-up the same ones.

    `player` is a policy, a run or policy folder, a script or "random", and `seats` gives a team or
    an agent another. `env` is as for `train`; by default, the one that the policy trained on.
    With `sample`, stochastic policies draw their actions.
    `overrides` holds `env.*` keys, such as `{"env.kwargs.N": 6}`, and `agent.actor_network`.
    """
    keys = {"run": "", "episodes": episodes, "seed": seed, "sample": sample, "max_steps": max_steps}
    given = merge({"env": env_changes(env)}, dict(flatten(overrides or {})), dots=True)
    config = check(EvaluateConfig, given | keys)
    default, others = _players(player, seats or {}, config)
    task = env_config(player, default, {"vectorized": False} | config.env)
    if "id" in config.env and not is_same_env(default, config.env["id"]):
        task = replace(task, kwargs=config.env.get("kwargs", {}))  # they were for other code
    result, _ = _play(config, task, default, others, env if callable(env) else None)
    if cut_off := result["cut_off"]:
        print(
            f"Warning: {cut_off} episodes were cut off at max_steps={max_steps}.", file=sys.stderr
        )

    def means(estimates: Mapping[str, Any]) -> dict[str, float]:
        return {
            name: value["mean"] for name, value in estimates.items() if value["mean"] is not None
        }

    score, returns, metrics = (result[key] for key in ("score", "returns", "metrics"))
    interval = (np.nan, np.nan) if score["low"] is None else (score["low"], score["high"])
    return Report(score["mean"], interval, means(returns), means(metrics), result["scores"])


def evaluate_command(config: EvaluateConfig) -> dict[str, Any]:
    if config.out and Path(config.out).expanduser().is_dir():
        raise MaddpgError(f"out={config.out} is a folder. Name a file, such as result.json.")
    default, others = _players(config.run, config.seats, config)
    task = env_config(config.run, default, {"vectorized": False} | config.env)
    if config.video:
        video.check_format(Path(config.video))
    scores, seats = _play(config, task, default, others)
    result = {
        "run": config.run,
        "seats": config.seats,
        "env": task.id,
        "seed": config.seed,
        "sample": config.sample,
    } | scores
    print(table(result))
    if config.out:
        files.write_json(Path(config.out).expanduser(), result)
        print(f"Wrote {config.out}")
    if config.video:
        file = Path(config.video).expanduser()
        video.record(task, seats, _seeds(config), file, config.video_frames)
        print(f"Wrote {config.video}")
    return result


def _players(
    default: Source, seats: Mapping[str, Source], config: EvaluateConfig
) -> tuple[Player, dict[str, Player]]:
    network = config.agent.actor_network
    return load_player(default, "run", network), {
        str(key): load_player(source, f"seats.{key}", network) for key, source in seats.items()
    }


def _play(
    config: EvaluateConfig,
    task: EnvConfig,
    default: Player,
    others: Mapping[str, Player],
    builder: Builder | None = None,
) -> tuple[dict[str, Any], Seats]:
    with closing(make_env(task, config.episodes, builder)) as env:
        agents = list(env.agents)
        seats: Seats = assign(default, others, find_teams(task, agents))
        if config.sample:
            seats = sampling(seats, "sample=true")
        if config.window:
            video.watch(task, seats, _seeds(config))
        played = play(env, seats, _seeds(config), config.max_steps)
    return summarise(played, agents, Score(task, agents)), seats


def _seeds(config: EvaluateConfig) -> np.ndarray:
    return episode_seeds(config.seed, Stream.EVALUATION, range(config.episodes))

"""Scoring a line-up, from Python and as the `evaluate` command."""

import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from maddpg.acting.policy import Policy
from maddpg.acting.seating import Player, Seats, Source, assign, load_player, sampling
from maddpg.core import files
from maddpg.core.checks import check, flatten, merge
from maddpg.core.code import names_table, short_name
from maddpg.core.errors import MaddpgError, refuse_if, require
from maddpg.core.text import printable
from maddpg.core.variables import reveal
from maddpg.envs import registry
from maddpg.envs.adapters.older import takes
from maddpg.envs.config import EnvConfig
from maddpg.envs.factory import is_isolated, make_batched, surveyed
from maddpg.envs.registry import Builder
from maddpg.evaluation import trace, video
from maddpg.evaluation.arena import Arena
from maddpg.evaluation.baseline import Baseline
from maddpg.evaluation.comparison import costs_of, verdict
from maddpg.evaluation.config import EvaluateConfig
from maddpg.evaluation.record import Recorder
from maddpg.evaluation.rollout import copies_for
from maddpg.evaluation.sources import env_changes, env_config, fixed_agents
from maddpg.evaluation.summary import summarise, table

OF_THE_COMMAND = ("run", "out", "video", "video_frames", "baseline")


@dataclass(frozen=True)
class Report:
    score: float  # the scored team's, as a mean over episodes
    interval: tuple[float, float]  # 95%; with one episode, NaN
    returns: dict[str, float]  # by agent
    metrics: dict[str, float]  # by name
    scores: list[float]  # of each episode, for paired comparisons
    costs: dict[str, float] = field(default_factory=dict)  # the team's in a mean episode, by name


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
    if unused := [key for key in OF_THE_COMMAND if key in given]:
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
    scores, costs = result["scores"], means(result["costs"])
    return Report(score["mean"], interval, means(returns), means(metrics), scores, costs)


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
    print(table(result), *verdict(result), sep="\n")
    for file in filter(None, (config.record, config.plot)):
        print(f"Wrote {printable(file)}")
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
    if config.plot:
        trace.check_format(Path(config.plot))
    outputs = [files.expanded(f).resolve() for f in (config.out, config.record, config.plot) if f]
    refuse_if(len({*outputs}) < len(outputs), "out=, record= and plot= need a file each.")
    if config.record:
        refuse_if(not names_table(config.record), "record= writes a .csv or a .parquet file.")
        require("polars", "tables")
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
        team = player._team if isinstance(player, Policy) else None
        score = arena.scores[team if team in arena.teams else next(iter(arena.teams))]
        names, baseline = [arena.layout.names[index] for index in score.members], None
        if config.baseline:
            given = reveal({"baseline": config.baseline})[0]["baseline"]
            fixed = {*sources, *fixed_agents(source)}
            own = [name for name in names if name not in fixed] or names
            baseline = Baseline(given, load_player(given, "baseline", network), own, arena.layout)
            baseline.paired = surveyed(task, builder).repeats
        recorder = Recorder(arena.layout, config.episodes) if config.record else None
        played = arena.episodes(seats, recorder=recorder)
        result = summarise(played, arena.layout.names, score)
        result["costs"] = costs_of(played, score, task.limits)
        if baseline:
            theirs = arena.episodes(**baseline.line_up(seats))
            refuse_if(not baseline.has_played, "The baseline acts for none of the team's agents.")
            result["baseline"] = baseline.beside(played, theirs, score)
        if recorder and config.record:
            recorder.write(files.expanded(config.record))
        if config.plot:
            beside = baseline or _kept_baseline(config, source, task, arena)
            _plot(arena, seats, names, beside, result, files.expanded(config.plot))
    return result, scene


def _kept_baseline(
    config: EvaluateConfig, source: Source, task: EnvConfig, arena: Arena
) -> trace.Kept | None:
    """The episode that a run's baseline played, unless another was asked for."""
    kept = trace.Kept.load(files.expanded(source)) if isinstance(source, str | PathLike) else None
    if kept and (kept.task != trace.task_of(task) or (config.seed and kept.seed != arena.seeds[0])):
        print("The run's baseline played other episodes. To draw it on these, name it as baseline=")
        return None
    return kept


def _plot(
    arena: Arena,
    seats: Seats,
    names: list[str],
    beside: Baseline | trace.Kept | None,
    result: dict[str, Any],
    file: Path,
) -> None:
    seed = beside.seed if isinstance(beside, trace.Kept) else int(arena.seeds[0])

    def follow(**line_up: Any) -> trace.Trace:
        recorder = Recorder(arena.layout, 1, observations=False)
        arena.episodes(**line_up, seeds=[seed], recorder=recorder)
        return trace.trace_of(recorder, names)

    traces = {"policy": follow(seats=seats)}
    if beside:
        own = beside.trace if isinstance(beside, trace.Kept) else follow(**beside.line_up(seats))
        traces[f"baseline: {beside.name}"] = own
    notes = [f"Over {result['episodes']} episodes:", *lines] if (lines := verdict(result)) else []
    trace.draw(traces, f"The episode of reset(seed={seed})", notes, file)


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
    task = replace(task, isolated=is_isolated(task, builder))
    copies = task.num_envs if "num_envs" in config.env else copies_for(task, config.episodes)
    return replace(task, num_envs=copies)

"""Scoring a policy, from Python and as the `evaluate` command."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from maddpg.acting.policy import Policy, exchanges_messages, with_message_loss
from maddpg.acting.policy_mapping import Player, Seats, Source, assign, load_player, sampling
from maddpg.acting.script import Rule
from maddpg.core import files
from maddpg.core.checks import check, flatten, merge
from maddpg.core.code import short_name
from maddpg.core.errors import MaddpgError, hide, refuse_if
from maddpg.core.text import printable, shorten
from maddpg.core.user_code import name_of, resolve
from maddpg.core.variables import reveal
from maddpg.envs import registry
from maddpg.envs.adapters.older import takes
from maddpg.envs.config import EnvConfig
from maddpg.envs.registry import Builder
from maddpg.envs.scenarios import reset_arguments
from maddpg.evaluation import record, trace, video
from maddpg.evaluation.arena import Arena
from maddpg.evaluation.baseline import Baseline
from maddpg.evaluation.comparison import by_scenario, costs_of, summarise
from maddpg.evaluation.config import EvaluateConfig
from maddpg.evaluation.record import Recorder
from maddpg.evaluation.rollout import Takeover
from maddpg.evaluation.sources import env_changes, env_config, fixed_agents
from maddpg.evaluation.verdict import table, verdict, worst_scenario

OF_THE_COMMAND = ("run", "out", "video", "video_frames")
SCRIPTS = ("baseline", "fallback")
EPISODES = 100


@dataclass(frozen=True)
class Report:
    score: float  # the scored team's, as a mean over episodes
    interval: tuple[float, float]  # 95%; with one episode, NaN
    returns: dict[str, float]  # by agent
    metrics: dict[str, float]  # by name
    scores: list[float]  # of each episode, for paired comparisons
    costs: dict[str, float] = field(default_factory=dict)  # the team's in a mean episode, by name
    unfamiliar: float | None = None  # the share of a policy's steps
    scenarios: list[dict[str, Any]] = field(default_factory=list)  # a row for each that is listed
    baseline: dict[str, Any] | None = None  # as in the command's JSON
    kept: dict[str, bool | None] = field(default_factory=dict)  # by limit; None if it is not shown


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
    """Play fresh episodes without exploration. One `seed` gives every player the same ones.

    `player` is a policy, a run or policy folder, a script or "random", and `seats` gives a team or
    an agent another. `env` is as for `train`; by default, the one that the policy trained on.
    `sample` chooses stochastic or greedy actions, however the policy was saved.
    `overrides` holds the command's keys, such as `{"env.kwargs.N": 6}` or a run's `scored_with`.
    The arguments win over it. By default `seed` is 0, and there are 100 `episodes`, or one for each
    listed scenario.
    """
    keys = {"episodes": episodes, "seed": seed, "sample": sample, "max_steps": max_steps}
    given = merge({"env": env_changes(env)}, dict(flatten(overrides or {})), dots=True)
    if unused := [key for key in OF_THE_COMMAND if key in given]:
        raise MaddpgError(f"overrides cannot set {unused[0]}, which is for the evaluate command.")
    given |= {key: value for key, value in keys.items() if value is not None}
    scripts = {k: given.pop(k) for k in SCRIPTS if not isinstance(given.get(k, ""), str)}
    config = check(EvaluateConfig, given | {"run": ""})
    result, _ = _play(config, player, seats or {}, env if callable(env) else None, scripts)
    if cut_off := result["cut_off"]:
        print(f"Warning: {cut_off} episodes were cut off at max_steps.", file=sys.stderr)

    def means(estimates: Mapping[str, Any]) -> dict[str, float]:
        return {
            name: value["mean"] for name, value in estimates.items() if value["mean"] is not None
        }

    score, returns, metrics = (result[key] for key in ("score", "returns", "metrics"))
    interval = (np.nan, np.nan) if score["low"] is None else (score["low"], score["high"])
    scores, costs = result["scores"], means(result["costs"])
    more = {key: result.get(key) for key in ("unfamiliar", "scenarios", "baseline")}
    more["kept"] = {
        name: x["kept"] for name, x in result["costs"].items() if x["bound"] is not None
    }
    return Report(score["mean"], interval, means(returns), means(metrics), scores, costs, **more)  # type: ignore[arg-type]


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
        "message_loss": config.message_loss,
        "draws": [n for n, p in scene.seats.items() if isinstance(p, Policy) and p._draws_for(n)],
    } | scores
    print(table(result), *_what_was_played(config, scene.task, result), *verdict(result), sep="\n")
    for file in filter(None, (config.record, config.plot)):
        print(f"Wrote {printable(file)}")
    if config.out:
        files.write_json(files.expanded(config.out), result)
        print(f"Wrote {printable(config.out)}")
    if config.video:
        video.record(scene, files.expanded(config.video), config.video_frames)
        print(f"Wrote {printable(config.video)}")
    return result


def _what_was_played(config: EvaluateConfig, task: EnvConfig, result: dict[str, Any]) -> list[str]:
    split = result["split"] or "test"
    if not result["scenarios"]:
        return [f"These are the episodes of split={split}."] if result["split"] else []
    line = f"These are the scenarios of split={split}"
    if not getattr(task.scenarios, split):
        line += ", which has no list and so repeats those of the split before it"
    if config.episodes not in (None, count := result["episodes"]):
        line += f". Each is played equally often, so episodes={config.episodes} became {count}"
    return [f"{line}."]


def _play(
    config: EvaluateConfig,
    source: Source,
    sources: Mapping[str, Source],
    builder: Builder | None = None,
    scripts: Mapping[str, Any] = {},
) -> tuple[dict[str, Any], video.Scene]:
    """The scores, and what was played. `scripts` may hold the baseline and the fallback."""
    _check_outputs(config)
    load = partial(_load, config)
    player = load(source, "run")
    named = {key: getattr(config, key) for key in ("seats", *SCRIPTS)}
    named = reveal(named)[0] | dict(scripts)
    sources = {**named["seats"], **sources}
    others = {str(k): load(each, f"seats.{k}") for k, each in sources.items()}
    policies = [each for each in (player, *others.values()) if isinstance(each, Policy)]
    refuse_if(
        config.message_loss is not None and not any(map(exchanges_messages, policies)),
        "message_loss= needs a policy that trained with agent.communication=attention.",
    )
    with _arena(config, _task(config, source, player, builder), builder) as arena:
        seats, ids = sampling(assign(player, others, arena.teams), config.sample), arena.ids()
        scene = video.Scene(arena.task, seats, ids, builder, arena.max_steps)
        if config.window:
            video.watch(scene)
        team = player._team if isinstance(player, Policy) else None
        score = arena.scores[team if team in arena.teams else next(iter(arena.teams))]
        names, baseline = [arena.layout.names[index] for index in score.members], None
        if (given := named["baseline"]) is not None:
            fixed = {*sources, *fixed_agents(source)}
            own = [name for name in names if name not in fixed] or names
            baseline = Baseline(given, load(given, "baseline"), own, arena.layout)
        fallback = _fallback(named["fallback"], player, others, arena)
        recorder = Recorder(arena.layout, len(ids)) if config.record else None
        side = {"seats": seats, "takeover": fallback}
        sides = [side | {"recorder": recorder, "count_unfamiliar": True}]
        played, *rest = arena.both(ids, *sides, *([baseline.players(seats)] if baseline else []))
        theirs = rest[0] if rest else None
        for warning in arena.warnings.values():
            print(printable(f"Warning: {warning}"), file=sys.stderr)
        result = summarise(played, arena.layout.names, score) | {"split": arena.split}
        result["fallback"] = fallback and hide(short_name(name_of(fallback.rule.script)))
        listed = bool(arena.task.scenarios.played(arena.split or "test"))
        result["costs"] = costs_of(played, ids, score, arena.task.limits, listed)
        if baseline and theirs:
            refuse_if(not baseline.has_played, "The baseline acts for none of the team's agents.")
            paired = arena.are_paired(played, theirs)
            result["baseline"] = baseline.beside(played, theirs, score, paired)
        rows = by_scenario(arena.task.scenarios, ids, score, played, theirs) if listed else []
        result["scenarios"] = rows
        result["worst_scenario"] = worst_scenario(rows)["scenario"] if rows else None
        if recorder and config.record:
            recorder.write(files.expanded(config.record))
        if config.plot:
            beside = baseline or _kept_baseline(config, source, arena)
            _plot(arena, side, names, beside, result, files.expanded(config.plot))
    return result, scene


def _load(config: EvaluateConfig, source: Source, key: str) -> Player:
    player = load_player(source, key, config.agent.actor_network)
    if isinstance(player, Policy) and config.message_loss is not None:
        return with_message_loss(player, config.message_loss)
    return player


def _check_outputs(config: EvaluateConfig) -> None:
    if config.plot:
        trace.check_format(Path(config.plot))
    outputs = [files.expanded(f).resolve() for f in (config.out, config.record, config.plot) if f]
    refuse_if(len({*outputs}) < len(outputs), "out=, record= and plot= need a file each.")
    if config.record:
        record.check_format(Path(config.record))


def _arena(config: EvaluateConfig, task: EnvConfig, builder: Builder | None) -> Arena:
    scenarios, split = task.scenarios, config.split
    if split is None and config.record and scenarios.played("test"):
        split = "train"  # a log is for learning from, so it must not hold the test
    listed = scenarios.played(split or "test")
    return Arena(
        task,
        config.episodes or len(listed) or EPISODES,
        config.seed,
        split=split,
        builder=builder,
        max_steps=config.max_steps,
        copies=task.num_envs if "num_envs" in config.env else None,
    )


def _fallback(given: Any, player: Player, others: Seats, arena: Arena) -> Takeover | None:
    script = getattr(player, "_fallback", None) if given is None else resolve(given, "fallback")
    if script is None:
        return None
    refuse_if(not isinstance(player, Policy), "fallback= needs run= to be a saved policy.")
    seats = assign(player, others, arena.teams)
    names = [name for name in arena.layout.names if seats[name] is player]
    return Takeover(Rule(script, names, arena.layout, partial=True), names, only_unfamiliar=True)


def _kept_baseline(config: EvaluateConfig, source: Source, arena: Arena) -> trace.Kept | None:
    """The episode that a run's baseline played, unless another was asked for."""
    kept = trace.Kept.load(files.expanded(source)) if isinstance(source, str | PathLike) else None
    asked = (config.seed or arena.split) and kept and kept.seed != arena.ids()[0]
    if kept and (asked or not kept.is_of(arena.task) or arena.decided_by == "chance"):
        print("The run's baseline played other episodes. To draw it on these, name it as baseline=")
        return None
    return kept


def _plot(
    arena: Arena,
    side: dict[str, Any],
    names: list[str],
    beside: Baseline | trace.Kept | None,
    result: dict[str, Any],
    file: Path,
) -> None:
    episode = beside.seed if isinstance(beside, trace.Kept) else int(arena.ids()[0])

    def follow(players: dict[str, Any]) -> trace.Trace:
        recorder = Recorder(arena.layout, 1, observations=False)
        arena.episodes(**players, ids=[episode], recorder=recorder)
        return trace.trace_of(recorder, names)

    traces = {"policy": follow(side)}
    if isinstance(beside, trace.Kept):
        traces[f"baseline: {beside.name}"] = beside.trace
    elif beside:
        traces[f"baseline: {beside.name}"] = follow(beside.players(side["seats"]))
    notes = [f"Over {result['episodes']} episodes:", *lines] if (lines := verdict(result)) else []
    given = ", ".join(f"{k}={x}" for k, x in reset_arguments(arena.task.scenarios, episode).items())
    trace.draw(traces, shorten(printable(f"The episode of reset({given})"), 70), notes, file)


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
    return task

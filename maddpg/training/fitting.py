"""Defaults that depend on the environment: its speed, its size and its kind of game.

They change only keys that no preset and no user has set, and are stored as any others are.
"""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from maddpg.core import files
from maddpg.core.checks import Key, flatten, merge, nest
from maddpg.core.code import names_table
from maddpg.core.schedules import Epsilon
from maddpg.core.spaces.layout import Layout
from maddpg.data.replay import row_bytes
from maddpg.envs.adapters.openspiel import PREFIX
from maddpg.envs.config import EnvConfig
from maddpg.envs.survey import Survey
from maddpg.envs.teams import find_teams
from maddpg.learning.critics import all_discrete
from maddpg.settings.config import Config
from maddpg.settings.teams import team_settings

Choices = dict[Key, Any]

FILE = "chosen.json"
SLOW_STEP = 1.5e-3  # seconds. From here the simulator, and not the learner, sets a run's pace
FEW_COPIES, EVALUATION_SHARE, LOG_SECONDS = 2, 0.1, 2
LONG_EPISODE = 500  # steps, with which evaluation is dear at half that cost
EPISODES_SHARE = 0.005  # of a slow run's steps, for the episodes of one validation
# What an update costs, roughly: for a group, and for its size.
UPDATE_SECONDS, WORK_A_SECOND = 4e-3, 3e9
MOST_UPDATES, FEWEST_UPDATES = 4, 16  # in one step; one in so many
GAME_COPIES = {50: 128, 250: 32}  # by the longest episode for which so many pay
AGENTS_A_STEP, AGENTS_A_BATCH, FEWEST_SAMPLES = 512, 512, 8
LARGE_TEAM = 10  # agents with the same spaces
REPLAY_BYTES, WIDE_PLANE = 10**9, 16
# Off-policy actors that seek a mixed strategy need fresh steps more than they need updates.
MIXING = {"batch_size": 256, "tau": 0.2, "actor_lr": 3e-3, "critic_lr": 3e-3}
MIXING_UPDATES, MIXING_EVERY = 3000, (16, 64)
OWN_LAYOUT = {"critic", "critic_network", "batch_of", "infer_policies", "action_layer"}
# In a crowd, agents that stop trying an option early never learn when it pays.
TRYING_EVERYTHING = {"start": 1.0, "end": 0.05, "unit": "run"}
CHOSEN = {*MIXING, "num_envs", "critic_state", "eval_share", "eval_episodes"}
CHOSEN |= {"log_every", "update_every", "updates", "warmup_steps", "rollout_steps", "buffer_size"}
CHOSEN |= {
    "encoder",
    "share_parameters",
    "critic",
    *(f"epsilon.{key}" for key in TRYING_EVERYTHING),
}


def before_building(config: Config, found: Survey) -> Choices:
    """Those that say how the environment is built and scored."""
    env, train = dict[str, Any](), dict[str, Any]()
    if any(
        team_settings(config, team).settings.model_dump().get("self_play")
        for team in _sections(config)
    ):
        length = found.length or math.inf if found.agents else _usual_length(config.env)
        copies = max((n for longest, n in GAME_COPIES.items() if length <= longest), default=0)
        copies = min(copies, AGENTS_A_STEP // max(found.agents, 1), config.train.steps // 400)
        env |= {"num_envs": copies} if copies > config.env.num_envs else {}
    isolated = found.shared if config.env.isolated is None else config.env.isolated
    if found.step_seconds > SLOW_STEP or isolated:
        env["num_envs"] = max(FEW_COPIES, config.env.workers)
    if found.step_seconds > SLOW_STEP:
        steps = 10 ** math.floor(math.log10(max(LOG_SECONDS / found.step_seconds, 1)))
        train["log_every"] = min(steps, config.train.log_every)
    long = found.step_seconds > SLOW_STEP / 2 and (found.length or math.inf) > LONG_EPISODE
    if (found.step_seconds > SLOW_STEP or long) and config.train.eval_episodes:
        episodes = EPISODES_SHARE * _steps(config, found) / (found.length or math.inf)
        episodes = min(max(int(episodes), FEW_COPIES), config.train.eval_episodes)
        train["eval_episodes"] = episodes
        if {"train.eval_every", "train.eval_episodes"} <= {*config.open_keys}:
            train["eval_share"] = EVALUATION_SHARE
    choices = _open(config, ("env",), env) | _open(config, ("train",), train)
    if found.own_state and not names_table(config.init):
        for team in _sections(config):
            choices |= _for_agents(config, team, {"critic_state": True})
    return choices


def after_building(config: Config, found: Survey, layout: Layout) -> Choices:
    """The agent keys."""
    teams, choices = find_teams(config.env, layout.names), Choices()
    apart = _sections(config)[1:]
    for section in _sections(config):
        served = [t for t in teams if (t == section if section else t not in apart)]
        if learners := [teams[t] for t in served if team_settings(config, t).seat.learns]:
            for step in (_planes, _mixing, _large_team, _slow_steps, _replay_room):
                own = team_settings(so_far := apply(config, choices), section).settings
                choices |= _for_agents(so_far, section, step(config, found, layout, learners, own))
    return choices


def apply(config: Config, choices: Mapping[Key, Any]) -> Config:
    new = nest({key: x for key, x in choices.items() if _is_open(config, key)})
    return replace(
        config,
        env=replace(config.env, **new.get("env", {})),
        train=replace(config.train, **new.get("train", {})),
        agent=merge(config.agent, new.get("agent", {})),
        teams=merge(config.teams, new.get("teams", {})),
    )


def as_before(config: Config, folder: Path) -> Config:
    """With what was chosen when the run in `folder` began."""
    if not (file := folder / FILE).exists():
        return config
    with files.reading(file):
        return apply(config, dict(flatten(json.loads(file.read_bytes()))))


def notes(config: Config, found: Survey, choices: Choices) -> Iterator[str]:
    if found.shared and config.env.isolated:
        yield "Instances of this environment disturb each other, so each gets its own process."
    if found.step_seconds > SLOW_STEP:
        hint = "" if config.env.isolated or config.env.workers else " env.workers=N uses N cores."
        yield f"A step of the simulator takes {1000 * found.step_seconds:,.1f} ms.{hint}"
    if choices:
        words = (f"{k}={str(x).lower()}" for k, x in choices.items())
        yield f"Chosen for this environment: {' '.join(words)}"


def _planes(config: Config, found: Survey, layout: Layout, teams: list, own: Any) -> dict:
    """Smaller ones are learned sooner, on a CPU, as they are."""
    planes = [shape for team in teams for name in team for shape in layout[name].observation.planes]
    return {"encoder": "grid"} if any(min(shape[1:]) >= WIDE_PLANE for shape in planes) else {}


def _mixing(config: Config, found: Survey, layout: Layout, teams: list, own: Any) -> dict:
    discrete = any(not layout[name].action.continuous.all() for team in teams for name in team)
    if not (getattr(own, "self_play", False) and discrete and hasattr(own, "tau")):
        return {}
    if any(f"agent.{key}" not in config.open_keys for key in ("actor_lr", "critic_lr", "tau")):
        return {}  # they were tuned for other batches and another pace
    lowest, highest = MIXING_EVERY
    return MIXING | {
        "update_every": min(max(_steps(config, found) // MIXING_UPDATES, lowest), highest)
    }


def _large_team(config: Config, found: Survey, layout: Layout, teams: list, own: Any) -> dict:
    """Only if nothing that has been said about its networks stands against sharing."""
    size = max(len(group) for team in teams for group in layout.groups(team))
    said = {key for key in type(own).model_fields if f"agent.{key}" not in config.open_keys}
    if size < LARGE_TEAM or said & OWN_LAYOUT:
        return {}
    if "share_parameters" in said and not own.share_parameters:
        return {}
    samples = min(max(AGENTS_A_BATCH // size, FEWEST_SAMPLES), getattr(own, "batch_size", math.inf))
    choices: dict = {"share_parameters": True, "batch_size": samples}
    if not hasattr(own, "critic") or own.is_local():
        return choices
    choices["critic"] = "invariant"
    if hasattr(own, "tau") and all(all_discrete(layout, team) for team in teams):
        choices["critic"] = "options"
        if all(f"agent.epsilon.{field.name}" in config.open_keys for field in fields(Epsilon)):
            choices["epsilon"] = TRYING_EVERYTHING
    return choices


def _slow_steps(config: Config, found: Survey, layout: Layout, teams: list, own: Any) -> dict:
    """Dear steps are learned from sooner and more often, in about as much time as they take."""
    if found.step_seconds <= SLOW_STEP:
        return {}
    steps = _steps(config, found)
    if hasattr(own, "rollout_steps"):
        return {"rollout_steps": min(own.rollout_steps, max(steps // 100, 64))}
    seconds = sum(
        UPDATE_SECONDS * len(layout.groups(team)) + own.cost(layout, team).work / WORK_A_SECOND
        for team in teams
    )
    rate = 2.0 ** round(math.log2(found.step_seconds / seconds))  # coarse, so that it repeats
    sooner = {"warmup_steps": min(own.warmup_steps, max(steps // 10, 2 * config.env.num_envs))}
    if own.update_every != "auto":
        return sooner
    return sooner | {
        "update_every": round(min(max(1 / rate, 1), FEWEST_UPDATES)),
        "updates": int(min(max(rate, 1), MOST_UPDATES)),
    }


def _replay_room(config: Config, found: Survey, layout: Layout, teams: list, own: Any) -> dict:
    if not hasattr(own, "buffer_size") or layout.width("pixels"):
        return {}
    return {"buffer_size": min(own.buffer_size, max(REPLAY_BYTES // row_bytes(layout), 1000))}


def _steps(config: Config, found: Survey) -> int:
    """That the run will take, to a power of two if its time limit decides."""
    possible = (config.train.max_seconds or math.inf) / max(found.step_seconds, SLOW_STEP / 5)
    return (
        config.train.steps if possible > config.train.steps else 2 ** int(math.log2(1 + possible))
    )


def _usual_length(env: EnvConfig) -> int:
    return min(GAME_COPIES) if str(env.id).startswith(PREFIX) else max(GAME_COPIES)


def _sections(config: Config) -> list[Any]:
    """Where whole agent settings lie: None for `agent`, and each team with its own algorithm."""
    return [None, *(team for team, own in config.teams.items() if "algorithm" in own)]


def _for_agents(config: Config, team: str | None, values: Mapping[str, Any]) -> Choices:
    own = team_settings(config, team).settings
    changes = {key: x for key, x in values.items() if getattr(own, key, x) != x}
    return _open(config, ("teams", team) if team else ("agent",), changes)


def _open(config: Config, path: tuple, values: Mapping[str, Any]) -> Choices:
    now = getattr(config, path[0])
    changes = {key: x for key, x in values.items() if getattr(now, key, ...) != x}
    return {key: x for key, x in flatten(changes, path) if _is_open(config, key)}


def _is_open(config: Config, key: Key) -> bool:
    section, *rest = ("agent", *key.path[2:]) if key.path[0] == "teams" else key.path
    return (name := ".".join(map(str, rest))) in CHOSEN and f"{section}.{name}" in config.open_keys

"""Defaults that depend on the environment: its spaces, its episodes and its kind of game.

They change only keys that no preset and no user has set, and are stored as any others are.
The clock decides none. Someone whose steps are expensive asks for few, so the budget tells.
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
from maddpg.envs.survey import Probe
from maddpg.envs.teams import find_teams
from maddpg.learning.critics import all_discrete
from maddpg.settings.config import Config
from maddpg.settings.teams import team_settings

Choices = dict[Key, Any]

FILE = "chosen.json"
UNKNOWN_LENGTH = 50_000  # stands for an episode that outlasted the probe
STEPS_A_SECOND = 3300  # of a fast run, to turn `train.max_seconds` into a budget
# Steps count as expensive in a small budget of long episodes, and in any budget of a few.
SMALL_BUDGET, LONG_EPISODE, FEW_EPISODES = 20_000, 90, 20
FEW_COPIES, EPISODES_A_COPY, SHORT_LOG = 2, 2, 100
VALIDATION_STEPS, EVALUATION_STEPS, EVALUATION_SHARE = 500, 3000, 0.1  # where steps are expensive
FIRST_UPDATE = 256  # steps, before which no budget brings it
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
CHOSEN |= {"log_every", "update_every", "warmup_steps", "rollout_steps", "buffer_size"}
CHOSEN |= {
    "encoder",
    "share_parameters",
    "critic",
    *(f"epsilon.{key}" for key in TRYING_EVERYTHING),
}


def before_building(config: Config, found: Probe) -> Choices:
    """Those that say how the environment is built and scored."""
    env, train = {"num_envs": _copies(config, found)}, dict[str, Any]()
    if _is_expensive(config, found):
        train["log_every"] = SHORT_LOG if _steps(config) < SMALL_BUDGET else config.train.log_every
        episodes = max(VALIDATION_STEPS // _length(config, found), FEW_COPIES)
        train["eval_episodes"] = min(episodes, config.train.eval_episodes)
        if {"train.eval_every", "train.eval_episodes"} <= {*config.open_keys}:
            share = round(EVALUATION_STEPS / _steps(config), 1)
            train["eval_share"] = min(max(share, EVALUATION_SHARE), 1.0)
    choices = _open(config, ("env",), env) | _open(config, ("train",), train)
    if found.own_state and not names_table(config.init):
        for team in _sections(config):
            choices |= _for_agents(config, team, {"critic_state": True})
    return choices


def after_building(config: Config, found: Probe, layout: Layout) -> Choices:
    """The agent keys."""
    teams, choices = find_teams(config.env, layout.names), Choices()
    apart = _sections(config)[1:]
    for section in _sections(config):
        served = [t for t in teams if (t == section if section else t not in apart)]
        if learners := [teams[t] for t in served if team_settings(config, t).seat.learns]:
            for step in (_planes, _mixing, _large_team, _small_budget, _replay_room):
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


def notes(config: Config, found: Probe, choices: Choices) -> Iterator[str]:
    if found.shared and config.env.isolated:
        yield "Instances of this environment disturb each other, so each gets its own process."
    if choices:
        words = (f"{k}={str(x).lower()}" for k, x in choices.items())
        yield f"Chosen for this environment: {' '.join(words)}"


def _copies(config: Config, found: Probe) -> int:
    copies, length = config.env.num_envs, _length(config, found)
    sections = (team_settings(config, team).settings for team in _sections(config))
    if any(getattr(own, "self_play", False) for own in sections):
        paying = max((n for longest, n in GAME_COPIES.items() if length <= longest), default=0)
        copies = max(copies, min(paying, config.train.steps // 400))
    isolated = found.shared if config.env.isolated is None else config.env.isolated
    if isolated or _is_expensive(config, found):
        copies = FEW_COPIES
    if found.agents and config.train.steps:  # each copy must see its episodes end
        ending = _steps(config) // (EPISODES_A_COPY * length)
        copies = min(copies, AGENTS_A_STEP // found.agents, ending)
    workers = config.env.workers
    return max(copies, workers if copies < config.env.num_envs else 1, 1)


def _planes(config: Config, found: Probe, layout: Layout, teams: list, own: Any) -> dict:
    """Smaller ones are learned sooner, on a CPU, as they are."""
    planes = [shape for team in teams for name in team for shape in layout[name].observation.planes]
    return {"encoder": "grid"} if any(min(shape[1:]) >= WIDE_PLANE for shape in planes) else {}


def _mixing(config: Config, found: Probe, layout: Layout, teams: list, own: Any) -> dict:
    discrete = any(not layout[name].action.continuous.all() for team in teams for name in team)
    if not (getattr(own, "self_play", False) and discrete and hasattr(own, "tau")):
        return {}
    if any(f"agent.{key}" not in config.open_keys for key in ("actor_lr", "critic_lr", "tau")):
        return {}  # they were tuned for other batches and another pace
    lowest, highest = MIXING_EVERY
    return MIXING | {"update_every": min(max(_steps(config) // MIXING_UPDATES, lowest), highest)}


def _large_team(config: Config, found: Probe, layout: Layout, teams: list, own: Any) -> dict:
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


def _small_budget(config: Config, found: Probe, layout: Layout, teams: list, own: Any) -> dict:
    """Few steps are learned from sooner, and expensive ones more often too."""
    if not (found.agents and config.train.steps):
        return {}
    steps, expensive = _steps(config), _is_expensive(config, found)
    if hasattr(own, "rollout_steps"):
        rollout = max(steps // (100 if expensive else 4), FIRST_UPDATE)
        return {"rollout_steps": min(own.rollout_steps, rollout)}
    warmup = max(steps // (10 if expensive else 2), FIRST_UPDATE)
    choices = {"warmup_steps": min(own.warmup_steps, warmup)}
    cheap = steps < SMALL_BUDGET and not layout.width("pixels")
    return choices | (
        {"update_every": 1} if expensive and cheap and own.update_every == "auto" else {}
    )


def _replay_room(config: Config, found: Probe, layout: Layout, teams: list, own: Any) -> dict:
    if not hasattr(own, "buffer_size") or layout.width("pixels"):
        return {}
    return {"buffer_size": min(own.buffer_size, max(REPLAY_BYTES // row_bytes(layout), 1000))}


def _steps(config: Config) -> int:
    """That the run can take, to a power of two if its time limit decides."""
    possible = (config.train.max_seconds or math.inf) * STEPS_A_SECOND
    return (
        config.train.steps if possible > config.train.steps else 2 ** int(math.log2(1 + possible))
    )


def _length(config: Config, found: Probe) -> int:
    if not found.agents:
        return max(GAME_COPIES)
    return found.length or config.env.max_steps or UNKNOWN_LENGTH


def _is_expensive(config: Config, found: Probe) -> bool:
    steps, length = _steps(config), _length(config, found)
    few = steps < max(SMALL_BUDGET, FEW_EPISODES * length)
    return bool(found.agents and steps) and length >= LONG_EPISODE and few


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

"""The presets under conf/, composed without Hydra and in Hydra's order.

The order is: the schema's defaults, env, agent, experiment, then the user's overrides.
"""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from maddpg import conf
from maddpg.core.checks import check, merge
from maddpg.core.errors import MaddpgError, suggest
from maddpg.runs.config import AgentConfig, Config, TeamConfig, TrainConfig

CONF = Path(conf.__file__).parent
# What tells the agent presets apart. A team that names a preset inherits none of these.
FAMILY_KEYS = ("name", "algorithm", "critic_scope", "twin_critics", "target_noise", "policy_delay")


def untuned() -> dict[str, Any]:
    """What a recipe includes, as `/untuned`, to undo an env preset's tuning."""
    return {"agent": asdict(AgentConfig()), "train": asdict(TrainConfig())}


def names(group: str) -> list[str]:
    folder = CONF / group
    files = folder.rglob("[!_]*.yaml")
    return sorted(file.relative_to(folder).with_suffix("").as_posix() for file in files)


def compose(
    env: str | None = None,
    agent: str | None = None,
    experiment: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Config:
    """The checked settings for these presets. The keys of `overrides` may be dotted."""
    recipe, chosen = _read("experiment", experiment) if experiment else ({}, {})
    values = asdict(Config())
    values = merge(values, _read("env", env or chosen.get("env", "tennis"))[0])
    values = merge(values, _read("agent", agent or chosen.get("agent", "maddpg"))[0])
    return check(Config, merge(merge(values, recipe), overrides or {}, dots=True))


def team_settings(config: Config, team: str) -> tuple[TeamConfig, AgentConfig]:
    """Who plays for `team`, and `config.agent` as that team's own keys change it."""
    prefix, own = f"teams.{team}.", config.teams.get(team, {})
    seat_keys = {key: value for key, value in own.items() if key in TeamConfig.__annotations__}
    seat = check(TeamConfig, seat_keys, prefix)
    if sum(source is not None for source in (seat.agent, seat.run, seat.pool)) > 1:
        raise MaddpgError(f"Give only one of {prefix}agent, {prefix}run and {prefix}pool.")
    values = asdict(config.agent)
    if seat.agent not in (None, "random"):
        values |= {key: getattr(AgentConfig(), key) for key in FAMILY_KEYS}
        values = merge(values, _read("agent", str(seat.agent))[0]["agent"])
    changes = {key: value for key, value in own.items() if key not in seat_keys}
    return seat, check(AgentConfig, merge(values, changes), prefix)


def _read(group: str, name: str) -> tuple[dict[str, Any], dict[str, str]]:
    if name not in names(group):
        raise MaddpgError(f"Unknown {group} preset '{name}'. {suggest(name, names(group))}")
    return _load(CONF / group / f"{name}.yaml")


def _load(file: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """A preset's values over those of the files it includes, and the presets it chooses."""
    own = yaml.safe_load(file.read_text(encoding="utf-8"))
    values: dict[str, Any] = {}
    chosen: dict[str, str] = {}
    for entry in own.pop("defaults", []):
        if isinstance(entry, dict):
            chosen |= {key.removeprefix("override /"): name for key, name in entry.items()}
        elif entry == "/untuned":
            values = merge(values, untuned())
        elif entry != "_self_":
            values = merge(values, _load(CONF / f"{entry.lstrip('/')}.yaml")[0])
    return merge(values, own), chosen

"""The environment of a saved policy, and line-ups of agents from several sources."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maddpg.acting.policy import Policy, seat
from maddpg.core.checks import check, merge
from maddpg.core.errors import MaddpgError, suggest
from maddpg.core.spaces.layout import Layout
from maddpg.envs.config import EnvConfig
from maddpg.networks.actor import Actor
from maddpg.runs.stored import CONFIG, confirm_code, read_config

RANDOM = "random"


def load_source(source: str) -> Policy | None:
    """A run folder, a policy folder, "pretrained/tennis", or None for "random"."""
    return None if source == RANDOM else Policy.load(source)


def env_config(source: str, policy: Policy, changes: Mapping[str, Any]) -> EnvConfig:
    """The environment that `policy` trained on, with the user's `env.*` `changes`."""
    path = Path(source).expanduser()
    stored = read_config(path)["env"] if (path / CONFIG).is_file() else policy._env
    confirm_code(stored.get("id"), changes.get("id"), path)
    return check(EnvConfig, merge(stored, changes), "env.")


def line_up(
    default: Policy | None,
    seats: Mapping[str, Policy | None],
    teams: Mapping[str, list[str]],
    layout: Layout,
) -> list[Actor]:
    """`seats` maps a team or an agent to who plays there. The rest play `default`."""
    chosen = dict.fromkeys(layout.names, default)
    for key, policy in seats.items():
        names = teams.get(key) or [name for name in layout.names if name == key]
        if not names:
            known = [*teams, *layout.names]
            raise MaddpgError(f"seats.{key} is neither a team nor an agent. {suggest(key, known)}")
        chosen |= dict.fromkeys(names, policy)
    return [
        actor
        for policy in dict.fromkeys(chosen.values())
        for actor in seat(policy, [name for name in chosen if chosen[name] is policy], layout)
    ]

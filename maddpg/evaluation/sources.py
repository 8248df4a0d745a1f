"""The environment that a player is evaluated on."""

from collections.abc import Callable, Mapping
from functools import partial
from os import PathLike
from types import NoneType
from typing import Any

from maddpg.acting.policy import Policy
from maddpg.acting.policy_mapping import Player, Source
from maddpg.core import presets
from maddpg.core.errors import MaddpgError
from maddpg.core.files import expanded
from maddpg.core.user_code import name_of
from maddpg.envs.config import EnvConfig
from maddpg.settings.stored import CONFIG, as_read, confirm_code, env_to_play, read_config


def env_config(source: Source, player: Player, changes: Mapping[str, Any]) -> EnvConfig:
    """The environment that `player` trained on, if it did, with the user's `env.*` `changes`."""
    changes = dict(changes)
    if "preset" in changes:
        stored = presets.read("env", str(changes.pop("preset"))).values["env"]
    elif isinstance(player, Policy):
        path = expanded("The policy" if source is player else str(source))
        kept = source is not player and (path / CONFIG).is_file()
        stored = (read_config(path) if kept else as_read({"env": player._env}))["env"]
        confirm_code("env.id", stored.get("id"), changes.get("id"), path)
    elif "id" in changes:
        stored = {}
    else:
        raise MaddpgError("Say which environment to play on, as env=PRESET or env.id=...")
    return env_to_play(stored, changes)


def fixed_agents(source: Source) -> list[str]:
    """The teams and agents that a run did not train, though its policy may hold their actors."""
    if not isinstance(source, str | PathLike):
        return []
    path = expanded(source).absolute()
    home = path.parent.parent if path.parent.name == "policies" else path
    teams = read_config(home).get("teams", {}) if (home / CONFIG).is_file() else {}
    return [name for name, own in teams.items() if own.get("run") or own.get("agent") == "random"]


def env_changes(env: str | Callable[..., Any] | None) -> dict[str, Any]:
    """The `env.*` keys for a preset, an id or a builder, as Python's functions take them."""
    if env is None or isinstance(env, str):
        return {} if env is None else {"preset" if env in presets.names("env") else "id": env}
    if not callable(env):
        raise MaddpgError(
            f"Pass the function that builds an environment, not a {type(env).__name__}."
        )
    # A partial's plain keywords become `env.kwargs`, so that the commands can rebuild it.
    if isinstance(env, partial) and not env.args and "num_envs" not in env.keywords:
        keywords = EnvConfig(kwargs=env.keywords).kwargs
        if all(type(value) in (bool, int, float, str, NoneType) for value in keywords.values()):
            return {"id": name_of(env.func), "kwargs": keywords}
    return {"id": name_of(env)}

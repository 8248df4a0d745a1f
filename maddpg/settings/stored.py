"""Settings read back from a run folder, which may come from a stranger.

They are plain data. They import no code, read no variable and join no cluster: the user passes
such keys again.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from maddpg.algorithms import ALGORITHMS
from maddpg.core import files, presets
from maddpg.core.automatic import SELF_PLAY
from maddpg.core.checks import Key, check, flatten, merge, nest
from maddpg.core.code import is_code, names_script, names_table, short_name
from maddpg.core.errors import MaddpgError
from maddpg.core.presets import dump_yaml, load_yaml
from maddpg.core.variables import as_stored, references_in, reveal
from maddpg.envs.config import EnvConfig
from maddpg.envs.registry import BUILT_IN_RULES
from maddpg.settings.config import Config, env_with_references, plain, shown, with_references
from maddpg.settings.layers import Layer, shipped, typed
from maddpg.settings.migrations import upgrade_settings
from maddpg.settings.resolve import built_in_defaults, with_whole_names
from maddpg.settings.teams import SEAT_KEYS

CONFIG, CHECKPOINT = "config.yaml", "checkpoint/state.json"
# Settings that leave the saved state meaningful.
RESUME_KEYS = ("train.", "logger.", "device", "env.workers", "env.isolated", "run_dir")
CALLBACKS = Key(("train", "callbacks"))
CODE_KEY = re.compile(
    r"env\.id|(agent|teams\..*)\.(algorithm|actor_network|critic_network|script)", re.DOTALL
)
INIT, BASELINE = Key(("init",)), Key(("train", "baseline"))  # code, unless they name a path


def config_text(config: Config) -> str:
    """What config.yaml holds. A run that could not be read back does not start."""
    text = dump_yaml(plain(config))
    try:
        load_yaml(text.encode())
    except ValueError as error:
        raise MaddpgError(
            f"{CONFIG} cannot hold these settings: {error}. Pass big data in a file."
        ) from None
    return text


def write_config(folder: Path, values: Config | dict[str, Any]) -> None:
    files.write_text(folder / CONFIG, dump_yaml(plain(values)))


def read_config(folder: Path) -> dict[str, Any]:
    file = folder / CONFIG
    if not file.exists():
        files.refuse_if_several_runs(folder)
    with files.reading(file):
        values = load_yaml(file.read_bytes())
        if not all(isinstance(values[key], dict) for key in ("env", "agent", "train", "logger")):
            raise ValueError("a section is empty")
        return as_read(values)


def as_read(values: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings, or a policy's `env`, made safe to use."""
    values = upgrade_settings(values)
    return as_stored(values | {"env": values["env"] | {"workers_on": "processes"}})


def env_to_play(env: Mapping[str, Any], changes: Mapping[str, Any]) -> EnvConfig:
    """A preset's `env`, or one from `as_read`, with the user's `changes`."""
    values, references = reveal({"env": merge(env, changes)})
    secrets = references_in({"env": env}) | references
    return env_with_references(check(EnvConfig, values["env"], "env."), secrets)


def resumed_config(path: Path, overrides: Mapping[str, Any]) -> Config:
    """The settings of the run in `path`, with the few `overrides` that a resume allows."""
    # A group's key names its preset, as in logger=wandb.
    named = {
        f"{k}.name" if k in ("env", "agent", "logger") else k: v for k, v in flatten(overrides)
    }
    stored, given = read_config(path), dict(flatten(with_whole_names(named)))
    before, needed = dict(flatten(stored)), keys_to_repeat(stored)
    missing = [  # but a baseline may be dropped
        key
        for key in code_keys(stored)
        if key in needed and given.get(key) is None and not (key == BASELINE and key in given)
    ]
    if missing:
        first, *others = missing
        confirm_code(first, before[first], None, path, {key: before[key] for key in others})
    if names_table(before[INIT]) and INIT not in given and not (path / CHECKPOINT).exists():
        raise MaddpgError(
            f"{path} stopped before it had saved its table. To read that again, pass "
            f"init={before[INIT]}"
        )
    if before.get(CALLBACKS) and CALLBACKS not in given:
        raise MaddpgError(
            f"{path} was trained with the callbacks {before[CALLBACKS]}. Pass them again, as "
            f"{CALLBACKS}=[...] or callbacks=, or pass an empty list to go on without them."
        )
    given |= {key: given[of] for key, of in _copies(stored).items() if of in given}
    values, references = reveal(merge(stored, given | {"run_dir": str(path)}, dots=True))
    # A secret that is now passed in the clear stays a secret.
    secrets = {key: value for key, value in references_in(stored).items() if key != CALLBACKS}
    config = with_references(check(Config, values), secrets | references)

    after, usual = dict(flatten(shown(config))), [{"agent": x} for x in built_in_defaults()]
    for key in (key for key in given if not key.startswith(RESUME_KEYS) and key not in secrets):
        new = after.get(key)
        if (
            CODE_KEY.fullmatch(key) or key == INIT
        ):  # the same code may be spelled another way, or have moved
            same = short_name(str(before.get(key))) == short_name(str(new))
        elif key in before:
            same = plain(before[key]) == plain(new)
        else:  # one that the run does not use
            same = any(dict(flatten(each)).get(key, ...) == new for each in usual)
        if not same:
            raise MaddpgError(
                f"{key} cannot change on resume: the run has {before.get(key)!r}. Only train.*, "
                "logger.*, device and env.workers can."
            )
    default = dict(flatten(plain(Config())))
    changed = (k for k in given if k.startswith(RESUME_KEYS) and given[k] != default.get(k))
    return replace(config, choices={key: None for key in changed if given[key] != before.get(key)})


def retraining(
    stored: Mapping[str, Any], teams: Sequence[str], changes: Mapping[str, Any], home: Path
) -> list[Layer]:
    """Layers for these `teams` to learn as in the `stored` run, and then the user's `changes`."""
    agent = dict(changes["agent"])
    preset, given = agent.pop("name", None), dict(flatten(agent))
    had = {}
    for team in teams:
        own = stored.get("teams", {}).get(team, {})
        own = own if "algorithm" in own else merge(stored.get("agent", {}), own)
        dropped = {*SEAT_KEYS, *given, *_self_play_keys(own)}  # the opponent no longer adapts
        had[team] = nest({k: x for k, x in flatten(own) if k not in dropped})
    first = had[teams[0]]
    # With another preset, what the run added to its own becomes the tuning of a task.
    name, algorithm = str(first.get("name")), str(first.get("algorithm"))
    old = presets.read("agent", name).values["agent"] if name in presets.names("agent") else {}
    family = ALGORITHMS[algorithm].family if algorithm in ALGORITHMS else ""
    added = {key: first[key] for key in first if key not in {*old, "name", "algorithm"}}
    others = {team: own for team, own in had.items() if own != first and not preset}
    kept = {"agent": added if preset else first, "teams": others}
    named = {str(value) for _, value in flatten(changes)}
    for key, value in flatten(kept):
        if key in code_keys(kept) and value not in named:
            confirm_code(key, value, None, home)
    return [
        Layer("run", {"tuning": {family: added}, "teams": others}, "env"),
        *(shipped("agent", preset) if preset else [Layer("run", {"agent": first}, "agent")]),
        typed({**changes, "agent": agent}),
    ]


def _self_play_keys(agent: Mapping[str, Any]) -> list[str]:
    """Those of a stored run's `agent` keys that a rule of self-play set."""
    family = "mappo" if "rollout_steps" in agent else "maddpg"
    chosen = SELF_PLAY[family] if agent.get("self_play") else {}
    return [key for key, value in flatten(agent) if chosen.get(f"agent.{key}", ...) == value]


def keys_to_repeat(values: Mapping[str, Any]) -> list[Key]:
    """What a resume takes only from the user."""
    keys, copies = [*code_keys(values), *references_in(values)], _copies(values)
    keys += [CALLBACKS] if values["train"].get("callbacks") else []
    keys += [Key(("env", "workers_on"))] if values["env"].get("workers_on") == "ray" else []
    return [key for key in dict.fromkeys(keys) if key not in copies]


def may_have_changed(config: Config) -> bool:
    """Whether it has code or secrets, of which a run stores too little to know them again."""
    return bool(code_keys(values := shown(config)) or references_in(values))


def _copies(values: Mapping[str, Any]) -> dict[Key, Key]:
    """The code and the references that a team has from the run's `agent`, each with that key."""
    own, keys = dict(flatten(values)), (*code_keys(values), *references_in(values))
    pairs = ((key, Key(("agent", *key.path[2:]))) for key in keys if key.path[0] == "teams")
    return {key: source for key, source in pairs if own.get(source) == own[key]}


def code_keys(values: Mapping[str, Any]) -> list[Key]:
    """The keys of these plain settings that name code to import, callbacks apart."""
    return [
        key
        for key, value in flatten(values)
        if (CODE_KEY.fullmatch(key) and is_code(str(value)))  # whatever type a stranger gave it
        or (key in (INIT, BASELINE) and names_script(str(value)) and value not in BUILT_IN_RULES)
    ]


def confirm_code(
    key: str, stored: Any, given: Any, source: Path, others: Mapping[Key, Any] | None = None
) -> None:
    """A setting that imports code counts only when the user gives it. So do the `others`."""
    if not is_code(str(stored)) or given is not None:
        return
    if "<" in str(stored):  # a lambda, a nested function or a partial
        raise MaddpgError(
            f"{source} was trained with {str(stored)!r}, which cannot be imported. Pass it again "
            f"from Python, or give code that builds the same as {key}=..."
        )
    purpose, where = ("builds its environment", "as the env argument")
    if key != "env.id":
        purpose, where = ("trains", "as the init argument" if key == INIT else "in overrides")
    also = "".join(f" Likewise {name}, which was {str(x)!r}." for name, x in (others or {}).items())
    raise MaddpgError(
        f"{source} {purpose} by running {str(stored)!r}. If you trust that code, pass it again as "
        f"{key}=... (from Python, {where}).{also}"
    )

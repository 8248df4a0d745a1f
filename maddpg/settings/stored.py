"""Settings read back from a run folder, which may come from a stranger.

They are plain data: nothing in them is interpolated, instantiated or imported.
"""

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maddpg.core import files
from maddpg.core.checks import check, flatten, merge
from maddpg.core.code import is_code, short_name
from maddpg.core.errors import MaddpgError
from maddpg.core.presets import dump_yaml, load_yaml
from maddpg.settings.config import Config, plain
from maddpg.settings.migrations import upgrade_settings

CONFIG = "config.yaml"
# Settings that leave the saved state meaningful.
RESUME_KEYS = ("train.", "logger.", "device", "env.workers")
CALLBACKS = "train.callbacks"
CODE_KEY = re.compile(
    r"env\.id|(agent|teams\..*)\.(algorithm|actor_network|critic_network|script)", re.DOTALL
)


def write_config(folder: Path, values: dict[str, Any]) -> None:
    files.write_text(folder / CONFIG, dump_yaml(values))


def read_config(folder: Path) -> dict[str, Any]:
    file = folder / CONFIG
    if not file.exists():
        files.refuse_if_several_runs(folder)
    with files.reading(file):
        values = load_yaml(file.read_bytes())
        if not all(isinstance(values[key], dict) for key in ("env", "agent", "train", "logger")):
            raise ValueError("a section is empty")
    return upgrade_settings(values)


def resumed_config(path: Path, overrides: Mapping[str, Any]) -> Config:
    """The settings of the run in `path`, with the few `overrides` that a resume allows."""
    stored, given = read_config(path), dict(flatten(overrides))
    for group in ("env", "agent", "logger"):  # a preset's name, as in logger=wandb
        if group in given:
            given[f"{group}.name"] = given.pop(group)
    if "env.twin" in given:
        given["env.vectorized"] = given.pop("env.twin")
    before = dict(flatten(stored))
    for key in code_keys(stored):
        confirm_code(key, before[key], given.get(key), path)
    if stored["train"]["callbacks"] and CALLBACKS not in given:
        print(
            f"Warning: {path} had the callbacks {stored['train']['callbacks']}. They are called "
            f"only if you pass them again, as {CALLBACKS}=[...] or callbacks=.",
            file=sys.stderr,
        )
    changes: dict[str, Any] = {CALLBACKS: [], **given} | {"run_dir": str(path)}
    config = check(Config, merge(stored, changes, dots=True))
    for key, value in plain(given).items():
        # The same code may be spelled another way, or have moved.
        same = before.get(key) == value or short_name(str(before.get(key))) == short_name(
            str(value)
        )
        if not key.startswith(RESUME_KEYS) and not same:
            raise MaddpgError(
                f"{key} cannot change on resume: the run has {before.get(key)!r}. Only train.*, "
                "logger.*, device and env.workers can."
            )
    return config


def code_keys(values: Mapping[str, Any]) -> list[str]:
    """The keys of these plain settings that name code to import, callbacks apart."""
    return [
        key
        for key, value in flatten(values)
        if CODE_KEY.fullmatch(key) and is_code(str(value))  # whatever type a stranger gave it
    ]


def confirm_code(key: str, stored: Any, given: Any, source: Path) -> None:
    """A setting that imports code counts only when the user gives it."""
    if not is_code(str(stored)) or given is not None:
        return
    if "<" in str(stored):  # a lambda, a nested function or a partial
        raise MaddpgError(
            f"{source} was trained with {stored!r}, which cannot be imported. Pass it again from "
            f"Python, or give code that builds the same as {key}=..."
        )
    purpose, where = ("builds its environment", "as the env argument")
    if key != "env.id":
        purpose, where = ("trains", "in overrides")
    raise MaddpgError(
        f"{source} {purpose} by running {stored!r}. If you trust that code, pass it again as "
        f"{key}=... (from Python, {where})."
    )

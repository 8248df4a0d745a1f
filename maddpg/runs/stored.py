"""Settings read back from a run folder, which may come from a stranger.

They are plain data: nothing in them is interpolated, instantiated or imported.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from maddpg.core import files
from maddpg.core.checks import check, flatten, merge
from maddpg.core.errors import MaddpgError
from maddpg.envs.registry import is_code, short_name
from maddpg.runs.config import Config

CONFIG = "config.yaml"
# Settings that leave the saved state meaningful.
RESUME_KEYS = ("train.", "logger.", "device", "env.workers")


class _Loader(yaml.SafeLoader):
    """Also reads `1e-3` and `1e6` as numbers, as Hydra does."""


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would take for a number."""


for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
    )


def write_config(folder: Path, values: dict[str, Any]) -> None:
    text = yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    files.write_text(folder / CONFIG, text)


def read_config(folder: Path) -> dict[str, Any]:
    file = folder / CONFIG
    if not file.exists():
        files.refuse_if_several_runs(folder)
    with files.reading(file):
        try:
            values = yaml.load(file.read_bytes(), _Loader)
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from error
        if not all(isinstance(values[key], dict) for key in ("env", "agent", "train", "logger")):
            raise ValueError("a section is empty")
    return values


def resumed_config(path: Path, overrides: Mapping[str, Any]) -> Config:
    """The settings of the run in `path`, with the few `overrides` that a resume allows."""
    stored, given = read_config(path), dict(flatten(overrides))
    for group in ("env", "agent", "logger"):  # a preset's name, as in logger=wandb
        if group in given:
            given[f"{group}.name"] = given.pop(group)
    confirm_code(stored["env"].get("id"), given.get("env.id"), path)
    config = check(Config, merge(stored, given | {"run_dir": str(path)}, dots=True))
    before = dict(flatten(stored))
    if short_name(str(before.get("env.id"))) == short_name(str(given.get("env.id"))):
        given.pop("env.id", None)  # the same code, spelled another way or moved
    for key, value in given.items():
        if not key.startswith(RESUME_KEYS) and before.get(key) != value:
            raise MaddpgError(
                f"{key} cannot change on resume: the run has {before.get(key)!r}. Only train.*, "
                "logger.*, device and env.workers can."
            )
    return config


def confirm_code(stored_id: Any, given_id: str | None, source: Path) -> None:
    """An id that imports code counts only when the user gives it."""
    if not is_code(str(stored_id)) or given_id is not None:
        return
    if "<" in str(stored_id):  # a lambda, a nested function or a partial
        raise MaddpgError(
            f"{source} was trained on {stored_id!r}, which cannot be imported. To resume, pass it "
            "to maddpg.train again. Otherwise give a function that builds the same as env.id=..."
        )
    raise MaddpgError(
        f"{source} builds its environment by running {stored_id!r}. If you trust that code, "
        "pass the same id as env.id=... (or as maddpg.train's first argument)."
    )

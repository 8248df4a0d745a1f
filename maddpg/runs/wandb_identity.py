"""Which W&B run a folder belongs to, and whether the folder may say so.

A run folder may come from a stranger. So each folder that this user logs to W&B also leaves a
receipt outside it, and only a folder with a receipt chooses where a resume uploads.
"""

import hashlib
import json
import os
import re
import secrets
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from maddpg.core import files
from maddpg.core.checks import check, flatten
from maddpg.core.text import printable, quoted
from maddpg.settings import stored
from maddpg.settings.config import Config, LoggerConfig

ID_FILE = "wandb.json"


def in_sweep() -> bool:
    return bool(os.environ.get("WANDB_SWEEP_ID"))


def with_sweep_project(config: Config) -> Config:
    """A sweep overrules the project and entity, and a later resume must find the run there."""
    if not in_sweep():
        return config
    project = os.environ.get("WANDB_PROJECT", config.logger.project)
    entity = os.environ.get("WANDB_ENTITY", config.logger.entity)
    return replace(config, logger=replace(config.logger, project=project, entity=entity))


def run_id(folder: Path) -> str:
    """The id kept in `folder`, or a new one."""
    file = folder / ID_FILE
    if not file.exists():
        return secrets.token_hex(6)
    with files.reading(file):
        kept = json.loads(file.read_bytes())["id"]
        if not re.fullmatch(r"[\w-]{1,64}", kept, re.ASCII):  # it goes into paths and URLs
            raise ValueError("its id is not a W&B run id")
    return kept


def remember(folder: Path, wandb_id: str, logger: LoggerConfig) -> None:
    files.write_json(folder / ID_FILE, {"id": wandb_id})
    with suppress(OSError):  # without a receipt, a resume asks for logger=wandb
        receipt = _receipt(folder, logger)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def resumed_config(folder: Path, overrides: Mapping[str, Any]) -> Config:
    """As `stored.resumed_config`, but without a receipt only `overrides` set the logger."""
    config = stored.resumed_config(folder, overrides)
    kept = check(LoggerConfig, stored.read_config(folder)["logger"], "logger.")
    if kept.name == "tensorboard" or (kept.name == "wandb" and _receipt(folder, kept).exists()):
        return config
    given = {
        key.partition(".")[2] or "name": value
        for key, value in flatten(overrides)
        if key.partition(".")[0] == "logger"
    }
    if kept.name == "wandb" and "name" not in given:
        print(
            f"{printable(str(folder))} was not logged to W&B by you from this place, so nothing is "
            f"uploaded. To continue its W&B run, add: {' '.join(map(quoted, _arguments(kept)))}",
            file=sys.stderr,
        )
    return replace(config, logger=check(LoggerConfig, given, "logger."))


def _arguments(logger: LoggerConfig) -> list[str]:
    usual = asdict(LoggerConfig(name="wandb"))
    changed = (f"logger.{k}={v}" for k, v in asdict(logger).items() if v != usual[k])
    return ["logger=wandb", *changed]


def _receipt(folder: Path, logger: LoggerConfig) -> Path:
    facts = json.dumps([str(folder.resolve()), run_id(folder), asdict(logger)])
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "maddpg", "wandb", hashlib.sha256(facts.encode()).hexdigest())

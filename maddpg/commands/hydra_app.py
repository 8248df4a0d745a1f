"""Running a function under Hydra, which brings config folders, multirun and launchers."""

import argparse
import ast
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.core.utils import env_override
from hydra.errors import MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from maddpg.commands import overrides
from maddpg.commands.preset_files import DEFAULT_ENV, PresetFiles, PresetFolders, address
from maddpg.core.checks import Seed, check, flatten
from maddpg.core.errors import MaddpgError, require, suggest
from maddpg.core.presets import CONF, names
from maddpg.settings import resolve
from maddpg.settings.config import Config, plain

GROUPS = ("env", "agent", "logger", "experiment")
# These take new keys without a "+". So does `agent.`, for those of a user's algorithm.
OPEN_SECTIONS = ("env.kwargs", "env.entities", "env.teams", "teams")
FLAGS_WITH_VALUE = (
    *("-cd", "--config-dir", "-cn", "--config-name", "-cp", "--config-path"),
    *("-c", "--cfg", "-p", "--package", "-i", "--info"),
)
# Each launcher preset's plugin, and the extra that installs it.
LAUNCHERS = {
    "joblib": ("joblib", "joblib"),
    **dict.fromkeys(("ray", "ray_cluster"), ("ray", "ray")),
    **dict.fromkeys(
        ("slurm", "slurm_local", "submitit_slurm", "submitit_local"), ("submitit", "slurm")
    ),
}

Task = Callable[[DictConfig], float | None]


class _Failure(BaseException):
    """Carries an error past Hydra, which would add a line of its own to an `Exception`."""


def split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The checked settings in Hydra's grammar, and Hydra's flags."""
    sweeping = not {"-m", "--multirun", "hydra.mode=MULTIRUN"}.isdisjoint(arguments)
    settings, flags = [], []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if argument.startswith("-") or previous in FLAGS_WITH_VALUE:
            flags.append(argument)
        elif (setting := overrides.tidy(_from_python(argument), sweeping)) != "experiment=null":
            settings.append(_check_key(setting))
        key, _, name = argument.partition("=")
        if key == "hydra/launcher" and name in LAUNCHERS:
            plugin, extra = LAUNCHERS[name]
            require(f"hydra_plugins.hydra_{plugin}_launcher", extra)
    keys = {overrides.parse(setting).key_or_group for setting in settings}
    if "env.id" in keys and "env" not in keys:  # not the default task's arguments and tuning
        settings.insert(0, "default_env=custom" if "experiment" in keys else "env=custom")
    return settings, flags


def launch(task: Task, arguments: Sequence[str], job: Task | None = None) -> None:
    """Compose the config and call `task`. In a multirun, `job` stands in for it if given."""

    def train(composed: DictConfig) -> float | None:
        if job is not None and HydraConfig.get().mode == RunMode.MULTIRUN:
            return job(composed)
        try:
            return task(composed)
        except Exception as error:
            raise _Failure(error) from None

    register()
    settings, flags = split(arguments)
    sys.argv[1:] = [*map(_search_path, settings), *_take_config_dir(flags)]
    try:
        with env_override({"HYDRA_FULL_ERROR": "1"}):  # Hydra raises, and prints no traceback
            hydra.main(str(CONF), "train", version_base="1.3")(train)()
    except _Failure as failure:
        raise failure.args[0] from failure.args[0].__cause__
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").partition("/")
        if name.startswith("launcher/"):
            name = name.removeprefix("launcher/")
            raise MaddpgError(f"Unknown launcher '{name}'. {suggest(name, LAUNCHERS)}") from error
        if group not in GROUPS:
            raise MaddpgError(_explain(error)) from error
        if group == "env" and ":" in name:
            raise MaddpgError(f"env= takes a preset. For your code, pass env.id={name}") from error
        known = {*names(group), *(o for o in error.options or () if o[0] != "_")}
        raise MaddpgError(f"Unknown {group} preset '{name}'. {suggest(name, known)}") from error
    except Exception as error:  # from a config file or a launcher: the tasks' errors are not here
        raise MaddpgError(_explain(error)) from error


def register() -> None:
    """Give Hydra the schema's defaults, and what the files under conf/ refer to."""
    store = ConfigStore.instance()
    store.store("schema", {"defaults": [{"default_env": DEFAULT_ENV}], **plain(Config())})
    for name in (DEFAULT_ENV, "custom"):  # a choice of its own, which any choice of env overrules
        store.store(name, {}, group="default_env", package="_global_")
    store.store("untuned", resolve.untuned(), package="_global_")
    Plugins.instance().register(PresetFiles)
    Plugins.instance().register(PresetFolders)
    if "optuna.yaml" in store.list("hydra/sweeper"):  # it minimises, and a job returns its score
        optuna = store.load("hydra/sweeper/optuna.yaml")
        optuna.node.direction = "maximize"
        store.store("optuna", optuna.node, group="hydra/sweeper", provider=optuna.provider)
    OmegaConf.register_new_resolver("gpus_for", _gpus_for, replace=True)


def to_config(composed: DictConfig) -> Config:
    values = _resolve(composed)
    del values["resume"], values["seeds"]
    for group in GROUPS:  # Hydra puts a preset with no header under its group's name
        section = values.get(group)
        if isinstance(section, dict) and (group == "experiment" or group in section):
            raise MaddpgError(f"Start your {group} preset with the line: # @package _global_")
    typed = HydraConfig.get().overrides.task if HydraConfig.initialized() else []
    changes = {each.key_or_group: each.value() for each in map(overrides.parse, typed)}
    return resolve.settle(values, dict(flatten(changes)))


def to_seeds(composed: DictConfig) -> list[int] | None:
    seeds = _resolve(composed)["seeds"]
    if seeds is not None and not isinstance(seeds, list):
        raise MaddpgError(f"seeds={seeds} must be a list, as in seeds=[0,1,2].")
    return seeds and check(list[Seed], seeds, "seeds.")


def _resolve(composed: DictConfig) -> Any:
    try:
        return OmegaConf.to_container(composed, resolve=True)
    except OmegaConfBaseException as error:
        raise MaddpgError(_explain(error)) from error


def _gpus_for(device: str) -> int:
    return int(str(device).startswith("cuda"))


def _take_config_dir(flags: Sequence[str]) -> list[str]:
    """Hand --config-dir to our own reader, and return the other flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("-c", dest="cfg", nargs="?")  # or it would be taken as short for -cd
    given, others = parser.parse_known_args(flags)
    if given.config_dir is not None and not Path(given.config_dir).is_dir():
        raise MaddpgError(f"Config directory '{given.config_dir}' not found.")
    PresetFolders.config_dir = given.config_dir
    return [*others, *(["--cfg", given.cfg] if given.cfg else [])]


def _search_path(setting: str) -> str:
    given = overrides.parse(setting)
    if given.key_or_group != "hydra.searchpath" or not isinstance(places := given.value(), list):
        return setting
    return _from_python(f"hydra.searchpath={[address(str(place)) for place in places]}")


def _from_python(argument: str) -> str:
    """W&B writes a swept list or mapping as Python does: with None, and with quoted keys."""
    key, _, text = argument.partition("=")

    def write(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"{name}:{write(item)}" for name, item in value.items()) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(write, value))}]"
        if isinstance(value, str):
            return QuotedString(value, Quote.single).with_quotes()
        return "null" if value is None else str(value)

    with suppress(ValueError, SyntaxError, TypeError):
        if isinstance(value := ast.literal_eval(text), list | dict):
            return f"{key}={write(value)}"
    return argument


def _check_key(argument: str) -> str:
    key = overrides.parse(argument).key_or_group
    if key.startswith("hydra") or argument.startswith("~"):
        return argument
    if key == "env.twin":  # its released name
        return argument.lstrip("+").replace(key, "env.vectorized", 1)
    known = [*GROUPS, "resume", "seeds", *dict(flatten(plain(Config())))]
    if key.startswith("agent.") or any(
        key == section or key.startswith(f"{section}.") for section in OPEN_SECTIONS
    ):
        return "++" + argument.lstrip("+")
    if not any(
        name == key
        or name.startswith(f"{key}.")
        or (key.startswith(f"{name}.") and name not in GROUPS)
        for name in known
    ):
        raise MaddpgError(f"Unknown key '{key}'. {suggest(key, known)}")
    return argument.lstrip("+")


def _explain(error: BaseException) -> str:
    """One line."""
    return " ".join(line.strip() for line in str(error).splitlines()[:4]) or type(error).__name__

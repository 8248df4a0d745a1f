"""Running a function under Hydra, which brings config folders, multirun and launchers."""

import ast
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import env_override
from hydra.errors import MissingConfigException
from hydra.plugins.config_source import ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from maddpg.commands import overrides
from maddpg.core.checks import check, flatten
from maddpg.core.errors import MaddpgError, require, suggest
from maddpg.runs import presets
from maddpg.runs.config import Config, Seed

GROUPS = ("env", "agent", "logger", "experiment")
OPEN_SECTIONS = ("env.kwargs", "env.teams", "teams")  # they take new keys without a "+"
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

# Let Hydra see a `# @package` line after a BOM or `---`. On import, as launchers' workers compose.
_read_header = ConfigSource._get_header_dict
ConfigSource._get_header_dict = staticmethod(  # type: ignore[method-assign]
    lambda config_text: _read_header(config_text.lstrip("\ufeff").removeprefix("---"))
)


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
    if "env.id" in keys and not keys & {"env", "experiment"}:
        settings.insert(0, "env=custom")  # rather than the default task's arguments and tuning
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
    sys.argv[1:] = [*settings, *flags]
    try:
        with env_override({"HYDRA_FULL_ERROR": "1"}):  # Hydra raises, and prints no traceback
            hydra.main("pkg://maddpg.conf", "train", version_base="1.3")(train)()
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
        known = {*presets.names(group), *(o for o in error.options or () if o[0] != "_")}
        raise MaddpgError(f"Unknown {group} preset '{name}'. {suggest(name, known)}") from error
    except Exception as error:  # from a config file or a launcher: the tasks' errors are not here
        raise MaddpgError(_explain(error)) from error


def register() -> None:
    """Give Hydra the schema's defaults."""
    store = ConfigStore.instance()
    store.store("schema", asdict(Config()))
    store.store("untuned", presets.untuned(), package="_global_")


def to_config(composed: DictConfig) -> Config:
    values = _resolve(composed)
    del values["resume"], values["seeds"]
    for group in GROUPS:  # Hydra puts a preset with no header under its group's name
        section = values.get(group)
        if isinstance(section, dict) and (group == "experiment" or group in section):
            raise MaddpgError(f"Start your {group} preset with the line: # @package _global_")
    return check(Config, values)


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
    known = [*GROUPS, "resume", "seeds", *dict(flatten(asdict(Config())))]
    if any(key == section or key.startswith(f"{section}.") for section in OPEN_SECTIONS):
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
    """One line. It names the file that Hydra was reading, which some errors leave out."""
    text = " ".join(line.strip() for line in str(error).splitlines()[:4]) or type(error).__name__
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "load_config" and (file := frame.f_locals.get("full_path")):
            return f"Cannot read {file}: {text}"
    return text

"""Running a function under Hydra, which brings config folders, multirun and launchers."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from maddpg.cli import overrides
from maddpg.config import presets
from maddpg.config.checks import check, flatten
from maddpg.config.schema import Config
from maddpg.errors import MaddpgError, suggest

GROUPS = ("env", "agent", "logger", "experiment")
OPEN_SECTIONS = ("env.kwargs", "env.teams", "teams")  # they take new keys without a "+"
FLAGS_WITH_VALUE = (
    *("-cd", "--config-dir", "-cn", "--config-name", "-cp", "--config-path"),
    *("-c", "--cfg", "-p", "--package", "-i", "--info"),
)


def launch(task: Callable[[DictConfig], Any], arguments: Sequence[str]) -> None:
    """Compose the config and call `task`, once or for each job of a multirun."""
    register()
    sweeping = "-m" in arguments or "--multirun" in arguments
    flags, settings = [], []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if argument.startswith("-") or previous in FLAGS_WITH_VALUE:
            flags.append(argument)
        else:
            settings.append(_check_key(overrides.tidy(argument, sweeping)))
    verbose = os.environ.get("HYDRA_FULL_ERROR")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise, rather than print a traceback
    sys.argv[1:] = [*settings, *flags]
    try:
        hydra.main("pkg://maddpg.conf", "train", version_base="1.3")(task)()
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").partition("/")
        if group not in GROUPS:
            raise MaddpgError(_first_lines(error)) from error
        known = {*presets.names(group), *(o for o in error.options or () if o[0] != "_")}
        raise MaddpgError(f"Unknown {group} preset '{name}'. {suggest(name, known)}") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        raise MaddpgError(_first_lines(error)) from error
    finally:
        if verbose is None:
            del os.environ["HYDRA_FULL_ERROR"]


def register() -> None:
    """Give Hydra the schema's defaults, and let it see a `# @package` line after a BOM."""
    store = ConfigStore.instance()
    store.store("schema", asdict(Config()))
    store.store("untuned", presets.untuned(), package="_global_")
    read_header = ConfigSource._get_header_dict
    ConfigSource._get_header_dict = staticmethod(  # type: ignore[method-assign]
        lambda config_text: read_header(config_text.lstrip("\ufeff"))
    )


def to_config(composed: DictConfig) -> Config:
    values: Any = OmegaConf.to_container(composed, resolve=True)
    del values["resume"]
    return check(Config, values)


def _check_key(argument: str) -> str:
    key = overrides.parse(argument).key_or_group
    if key.startswith("hydra") or argument.startswith("~"):
        return argument
    known = [*GROUPS, "resume", *dict(flatten(asdict(Config())))]
    if any(key == section or key.startswith(f"{section}.") for section in OPEN_SECTIONS):
        return "++" + argument.lstrip("+")
    if not any(
        name == key
        or name.startswith(f"{key}.")
        or (key.startswith(f"{name}.")
        and name not in GROUPS)
        for name in known
    ):
        raise MaddpgError(f"Unknown key '{key}'. {suggest(key, known)}")
    return argument.lstrip("+")


def _first_lines(error: Exception) -> str:
    return " ".join(line.strip() for line in str(error).splitlines()[:4])

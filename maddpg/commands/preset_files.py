"""Hydra's plugins for reading presets as people write and save them."""

import re
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from maddpg.core.checks import flatten, merge
from maddpg.core.errors import MaddpgError
from maddpg.envs.config import upgrade_env

SCHEME = "presets"
SUFFIXES = (".yaml", ".yml")
DEFAULT_ENV = "tennis"
FREE_NAMES = ("env.kwargs.", "env.teams.", "hydra.")  # in these, a dot is part of a name


def address(place: str) -> str:
    """An entry of Hydra's search path, read by `PresetFiles` if it is a folder."""
    place = place.removeprefix("file://")
    return place if "://" in place else f"{SCHEME}://{Path(place).absolute()}"


class PresetFolders(SearchPathPlugin):
    config_dir: str | None = None  # Hydra builds its plugins with no arguments

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for element in search_path.get_path():
            element.path = address(element.path)
        if self.config_dir is not None:
            search_path.append("command-line", address(self.config_dir))


class PresetFiles(ConfigSource):
    """Unlike Hydra's own: .yml, dotted keys, and a BOM, `---` or comments above `# @package`."""

    @staticmethod
    def scheme() -> str:
        return SCHEME

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._files(config_path)[0]
        try:
            package = _package(file.read_text(encoding="utf-8-sig"))
            values: Any = OmegaConf.to_container(OmegaConf.load(file))
        except (OSError, ValueError, YAMLError, OmegaConfBaseException) as error:
            raise MaddpgError(f"Cannot read {file}: {error}") from error
        if isinstance(values, dict):
            place = package or ".".join(Path(config_path).parent.parts)
            prefix = f"{place}.".removeprefix("_global_").lstrip(".")
            values = _nested(values, prefix)
            if prefix == "env.":
                values = upgrade_env(values)
            elif not prefix and isinstance(values.get("env"), dict):
                values["env"] = upgrade_env(values["env"])
            if dict(flatten(values, prefix)).get("env.id") not in (None, DEFAULT_ENV):
                defaults = values.setdefault("defaults", ["_self_"])
                if isinstance(defaults, list):  # Hydra refuses anything else
                    defaults.append({"override /default_env": "custom"})
        config = OmegaConf.create(values)
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return bool(self._files(config_path))

    def _files(self, config_path: str) -> list[Path]:
        endings = ("",) if config_path.endswith(SUFFIXES) else SUFFIXES
        files = (Path(self.path, config_path + ending) for ending in endings)
        return [file for file in files if file.is_file()]

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = set()
        for entry in Path(self.path, config_path).iterdir():
            if entry.is_dir():
                if results_filter != ObjectType.CONFIG and entry.name != "__pycache__":
                    names.add(entry.name)
            elif entry.suffix in SUFFIXES and results_filter != ObjectType.GROUP:
                names.add(entry.stem)
        return sorted(names)


def _package(text: str) -> str | None:
    lines = (line.strip().removeprefix("---").lstrip() for line in text.splitlines())
    header = "\n".join(takewhile(lambda line: line[:1] in ("", "#", "%"), lines))
    found = re.search(r"^#+ *@package +(\S+)", header, re.MULTILINE)
    return found[1] if found else None


def _nested(values: Mapping[Any, Any], prefix: str) -> dict[Any, Any]:
    """`values`, which lie under `prefix`, with a level for each part of a dotted key."""
    if prefix.startswith(FREE_NAMES):
        return dict(values)
    nested: dict[Any, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            value = _nested(value, f"{prefix}{key}.")
        dotted = isinstance(key, str) and "." in key
        nested = merge(nested, {key: value}, dots=dotted)
    return nested

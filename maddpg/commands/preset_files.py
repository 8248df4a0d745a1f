"""Hydra's plugins for reading presets as people write and save them.

Hydra gets a file's settings as one sealed text. What it composes is then a list of layers.
"""

import json
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from maddpg.core.checks import flatten, nest
from maddpg.core.errors import MaddpgError
from maddpg.core.exact import from_json, to_json
from maddpg.core.presets import CONF, load_yaml
from maddpg.core.variables import LABELS
from maddpg.settings.layers import GROUPS, Layer

SCHEME = "presets"
SUFFIXES = (".yaml", ".yml")
SEALED = "file "
VISIBLE = ("seed", "device", "run_dir", *LABELS)  # what Hydra's own settings may refer to


def layers_in(composed: DictConfig) -> list[Layer]:
    """In the order in which Hydra met them."""
    layers: list[Layer] = []
    for name, package, (by_user, values) in reversed([*_sealed(OmegaConf.to_container(composed))]):
        group = name.partition("/")[0] if name.partition("/")[0] in GROUPS else ""
        if package == (group,) and (group == "experiment" or group in values):
            raise MaddpgError(f"Start your {group} preset with the line: # @package _global_")
        if name == "agent/_plain" and layers and layers[0].group == "experiment":  # its base
            group = "experiment"
        layers.insert(0, Layer(name, nest(dict(flatten(values, package))), group, by_user))
    return layers


def _sealed(node: Any, package: tuple[str, ...] = ()) -> Iterator[tuple[str, tuple, Any]]:
    for key, value in node.items():
        if str(key).startswith(SEALED):
            yield key.removeprefix(SEALED), package, from_json(json.loads(value))
        elif isinstance(value, dict):
            yield from _sealed(value, (*package, key))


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
            values = load_yaml(file.read_bytes()) or {}
            if not isinstance(values, dict):
                raise ValueError("it must hold keys and their values")
            package = _package(file.read_text(encoding="utf-8-sig"))
            if not (package or config_path).startswith("hydra"):
                values = self._seal(config_path, values)
            config = OmegaConf.create(values)
        except (OSError, ValueError, TypeError, OmegaConfBaseException) as error:
            raise MaddpgError(f"Cannot read {file}: {error}") from error
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    def _seal(self, name: str, values: dict[Any, Any]) -> dict[str, Any]:
        hydras = ("defaults", "hydra")
        own = {key: x for key, x in values.items() if str(key).partition(".")[0] not in hydras}
        seen = {key: x for key, x in flatten(values) if key.path[0] in hydras or key in VISIBLE}
        # With a $ in it, OmegaConf would look for an interpolation.
        text = json.dumps(to_json([Path(self.path) != CONF, own])).replace("$", r"\u0024")
        return nest(seen) | {SEALED + name: text}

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

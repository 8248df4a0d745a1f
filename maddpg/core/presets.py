"""YAML as we read and write it, and the preset files under conf/, read without Hydra."""

import re
from collections import Counter
from functools import reduce
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from maddpg.core.checks import merge
from maddpg.core.errors import MaddpgError, suggest

CONF = Path(str(resources.files("maddpg.conf")))
MAX_SIZE = 2**22  # of a file
MAX_REPEATED = 200_000  # values and characters that aliases may add to it
MAX_DEPTH = 50


class _Loader(yaml.SafeLoader):
    def __init__(self, text: bytes | str) -> None:
        super().__init__(text)
        self._open, self._repeated = 0, 0
        self._extents: dict[int, tuple[int, int]] = {}  # a whole node's expanded size and depth

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        self._open += 1
        node: Any = super().compose_node(parent, index) if self._open <= MAX_DEPTH else None
        self._open -= 1
        if node is not None and not is_alias:
            self._extents[id(node)] = self._measure(node)
        size, depth = self._extents.get(id(node), (0, MAX_DEPTH + 1))  # or it contains itself
        if self._open + depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        self._repeated += size if is_alias else 0
        if self._repeated > MAX_REPEATED:
            raise ValueError(f"its aliases repeat more than {MAX_REPEATED:,} characters")
        return node

    def _measure(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return 1 + len(node.value), 1
        parts = node.value
        if isinstance(node, yaml.MappingNode):
            keys = [(key.tag, key.value) for key, _ in parts if isinstance(key, yaml.ScalarNode)]
            if len(set(keys)) < len(keys):
                raise ValueError(f"it has the key {Counter(keys).most_common(1)[0][0][1]!r} twice")
            parts = [part for pair in parts for part in pair]
        sizes, depths = zip((0, 0), *(self._extents[id(part)] for part in parts), strict=True)
        return 1 + sum(sizes), 1 + max(depths)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# As in Hydra, 1e-3 is a number and a date is text.
for _side in (_Loader, _Dumper):
    _side.yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in known if not tag.endswith("timestamp")]
        for first, known in _side.yaml_implicit_resolvers.items()
    }
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
    )
_Dumper.add_multi_representer(str, lambda dumper, text: dumper.represent_str(str(text)))


def load_yaml(text: bytes | str) -> Any:
    """Plain data, or a ValueError. The text may be a stranger's, so it cannot expand much."""
    if len(text) > MAX_SIZE:
        raise ValueError(f"it is larger than {MAX_SIZE >> 20} MB")
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, LookupError, AttributeError, TypeError) as error:  # or a false tag
        raise ValueError(" ".join(str(error).split())) from error


def dump_yaml(values: Any, **style: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, **style)


class Preset(NamedTuple):
    files: dict[str, dict[str, Any]]  # those that it includes, then itself, each with its values
    chosen: dict[str, str]  # the presets that it picks in other groups

    @property
    def values(self) -> dict[str, Any]:
        return reduce(merge, self.files.values(), {})


def names(group: str) -> list[str]:
    folder = CONF / group
    files = folder.rglob("[!_]*.yaml")
    return sorted(file.relative_to(folder).with_suffix("").as_posix() for file in files)


def read(group: str, name: str) -> Preset:
    if name not in names(group):
        raise MaddpgError(f"Unknown {group} preset '{name}'. {suggest(name, names(group))}")
    return _load(f"{group}/{name}")


def _load(name: str) -> Preset:
    own, preset = load_yaml((CONF / f"{name}.yaml").read_bytes()), Preset({}, {})
    for entry in own.pop("defaults", []):
        if isinstance(entry, dict):
            preset.chosen.update({key.removeprefix("override /"): entry[key] for key in entry})
        elif entry != "_self_":
            included = _load(entry.lstrip("/"))
            preset.files.update(included.files)
            preset.chosen.update(included.chosen)
    preset.files[name] = own
    return preset

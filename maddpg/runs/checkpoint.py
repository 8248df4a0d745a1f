"""Saving a tree of live state, and restoring it in place.

Leaves are tensors, arrays, random generators and dataclasses of plain numbers. state.json names
the tensor file that goes with it, so replacing state.json is the one step that commits a save.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from maddpg.core import files

FORMAT_VERSION = 1
STATE = "state.json"


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder, self.number, self.values = folder, 0, {}
        if self.exists():
            data = files.read_versioned(folder / STATE, FORMAT_VERSION)
            with files.reading(folder / STATE):
                self.number, self.values = int(data["number"]), data["values"]

    def exists(self) -> bool:
        return (self.folder / STATE).exists()

    def save(self, tree: Mapping[str, Any]) -> None:
        tensors, values = {}, {}
        for name, leaf in _leaves(tree):
            if isinstance(leaf, torch.Generator):
                tensors[f"{name}/{leaf.device.type}"] = leaf.get_state()
            elif isinstance(leaf, np.random.Generator):
                values[name] = dict(leaf.bit_generator.state)
            elif is_dataclass(leaf) and not isinstance(leaf, type):
                values[name] = asdict(leaf)
            else:
                tensors[name] = torch.as_tensor(leaf)  # a view: the replay is not copied
        self._remove_others()  # whatever a killed save left
        files.write_tensors(self._file(self.number + 1), tensors)
        state = {"format_version": FORMAT_VERSION, "number": self.number + 1, "values": values}
        files.write_json(self.folder / STATE, state)
        self.number, self.values = self.number + 1, values
        self._remove_others()

    def restore(self, tree: Mapping[str, Any]) -> None:
        for name, leaf in _leaves(tree):
            if isinstance(leaf, torch.Generator):
                self._restore_generator(name, leaf)
            elif isinstance(leaf, torch.Tensor | np.ndarray):
                saved = self.tensor(name)
                with files.reading(self._file(self.number)):
                    if saved.shape != leaf.shape:
                        raise ValueError(f"{name} does not fit this environment and config.yaml")
                torch.as_tensor(leaf).copy_(saved)
            else:
                with files.reading(self.folder / STATE):
                    if isinstance(leaf, np.random.Generator):
                        leaf.bit_generator.state = self.values[name]
                    else:
                        vars(leaf).update({key: self.values[name][key] for key in vars(leaf)})

    def tensor(self, name: str) -> torch.Tensor:
        file = self._file(self.number)
        with files.reading(file), safe_open(file, "pt") as stored:
            return stored.get_tensor(name)

    def _restore_generator(self, name: str, generator: torch.Generator) -> None:
        """A stream saved on another kind of device cannot go on, so this one keeps its seed."""
        file, key = self._file(self.number), f"{name}/{generator.device.type}"
        with files.reading(file), safe_open(file, "pt") as stored:
            if key in set(stored.keys()):
                generator.set_state(stored.get_tensor(key).clone())

    def _file(self, number: int) -> Path:
        return self.folder / f"tensors-{number}.safetensors"

    def _remove_others(self) -> None:
        for pattern in ("*tensors-*", ".tmp*"):
            for file in self.folder.glob(pattern):
                if file != self._file(self.number):
                    file.unlink()


def _leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping | list):
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _leaves(child, f"{path}/{key}" if path else str(key))
    elif tree is not None:
        yield path, tree

"""Saving a tree of live state by name, and restoring it in place.

Leaves are tensors, arrays, random generators and dataclasses of plain values. state.json names
the tensor file that goes with it, so replacing state.json is the one step that commits a save.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from maddpg.core import files
from maddpg.core.tensor_files import TensorFile, write_tensors
from maddpg.runs.format_1 import tensors_from_format_1

FORMAT_VERSION = 10
STATE = "state.json"
STACKED = "/body.module."  # a user's network, of which format 2 held a copy for each set
RENAMED = {"collector/current/alive": "collector/current/acting"}  # from older formats


class Checkpoint:
    def __init__(self, locate: Callable[[], Path]) -> None:
        """`locate` gives its folder, which may move while a run goes on."""
        self._locate, self.number, self.version = locate, 0, FORMAT_VERSION
        self.values: dict[str, Any] = {}
        if self.exists():
            data = files.read_versioned(self.state_file, FORMAT_VERSION)
            with files.reading(self.state_file):
                self.number, self.values = int(data["number"]), dict(data["values"])
                self.version = data["format_version"]

    @property
    def state_file(self) -> Path:
        return self._locate() / STATE

    def exists(self) -> bool:
        return self.state_file.exists()

    def save(self, tree: Mapping[str, Any]) -> None:
        tensors, values = {}, {}
        for name, leaf in _leaves(tree):
            if isinstance(leaf, torch.Generator):
                tensors[name] = leaf.get_state()
            elif isinstance(leaf, np.random.Generator):
                values[name] = dict(leaf.bit_generator.state)
            elif is_dataclass(leaf) and not isinstance(leaf, type):
                values[name] = asdict(leaf)
            else:
                tensors[name] = torch.as_tensor(leaf)  # a view: the replay is not copied
        self._remove_others()  # whatever a killed save left
        write_tensors(self._file(self.number + 1), tensors)
        state = {"format_version": FORMAT_VERSION, "number": self.number + 1, "values": values}
        files.write_json(self.state_file, state)
        self.number, self.values, self.version = self.number + 1, values, FORMAT_VERSION
        self._remove_others()

    def restore(self, tree: Mapping[str, Any]) -> None:
        """What an older format did not hold keeps the value that it has."""
        leaves, stored = dict(_leaves(tree)), TensorFile(self._file(self.number))
        older = self.version < FORMAT_VERSION
        with files.reading(self.state_file):
            for name, leaf in leaves.items():
                if isinstance(leaf, np.random.Generator):
                    leaf.bit_generator.state = self.values[name]
                elif is_dataclass(leaf):
                    keys = self.values[name] if older else vars(leaf)
                    vars(leaf).update({k: self.values[name][k] for k in keys if k in vars(leaf)})
        with files.reading(stored.file):
            try:
                for name, saved in self._tensors(stored, tree):
                    if name == "moments" and older:  # rows that it did not count
                        missing = len(leaves[name]) - len(saved)
                        saved = torch.cat([saved, torch.full_like(saved[:missing], torch.nan)])
                    _put(name, saved, leaves.get(RENAMED.get(name, name)))
            except RuntimeError as error:  # torch's word for a wrong size or a void generator
                raise ValueError(error) from error

    def tensor(self, name: str) -> torch.Tensor:
        return TensorFile(self._file(self.number))[name]

    def _tensors(self, stored: TensorFile, tree: Mapping) -> Iterator[tuple[str, torch.Tensor]]:
        """Those of `tree` that this checkpoint holds, by name."""
        if self.version == 1:
            yield from tensors_from_format_1(stored, tree)
            return
        yield from ((name, stored[name]) for name in RENAMED if name in stored)
        for name, leaf in _leaves(tree):
            # A generator saved on another kind of device has another name, so it keeps its seed.
            is_required = isinstance(leaf, torch.Tensor | np.ndarray)
            if name in stored or (is_required and self.version == FORMAT_VERSION):
                yield name, stored[name]
            elif STACKED in name:
                parts = (name.replace(STACKED, f"/body.copies.{i}.") for i in range(len(leaf)))
                yield name, torch.stack([stored[part] for part in parts])

    def _file(self, number: int) -> Path:
        return self._locate() / f"tensors-{number}.safetensors"

    def _remove_others(self) -> None:
        for pattern in ("*tensors-*", ".tmp*"):
            for file in self._locate().glob(pattern):
                if file != self._file(self.number):
                    file.unlink()


def _put(name: str, saved: torch.Tensor, leaf: Any) -> None:
    if isinstance(leaf, torch.Generator):
        leaf.set_state(saved.clone())
    elif leaf is not None:
        if saved.shape != leaf.shape:
            raise ValueError(f"{name} does not fit this environment, its code and config.yaml")
        torch.as_tensor(leaf).copy_(saved)


def _leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping):
        for key, child in tree.items():
            yield from _leaves(child, f"{path}/{key}" if path else str(key))
    elif isinstance(tree, torch.Generator):
        yield f"{path}/{tree.device.type}", tree
    elif tree is not None:
        yield path, tree

"""Safetensors files with a checksum for each tensor, so that damage is never read as numbers."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from maddpg.core import files


def write_tensors(file: Path, tensors: Mapping[str, Tensor]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with files.replacing(file) as partial:
        # safetensors makes its file private, so restore the mode that any new file gets here.
        partial.unlink(missing_ok=True)
        partial.touch()
        mode = partial.stat().st_mode
        save_file(tensors, partial, {name: _checksum(t) for name, t in tensors.items()})
        with suppress(PermissionError):  # some network drives have no modes
            partial.chmod(mode)


class TensorFile(Mapping[str, Tensor]):
    """Reads each tensor when it is asked for, so that a replay is never in memory twice."""

    def __init__(self, file: Path) -> None:
        self.file = file
        with files.reading(file), safe_open(file, "pt") as stored:
            self._names, self.checksums = dict.fromkeys(stored.keys()), stored.metadata() or {}

    def __getitem__(self, name: str) -> Tensor:
        with files.reading(self.file), safe_open(self.file, "pt") as stored:
            tensor = stored.get_tensor(name)
            if self.checksums and self.checksums[name] != _checksum(tensor):
                raise ValueError(f"{name} does not match its checksum")
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _checksum(tensor: Tensor) -> str:
    data = tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else b""
    return f"{zlib.crc32(data):08x}"

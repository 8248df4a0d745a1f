"""A run's metrics as TensorBoard's event files, in its folder."""

import json
import shutil
from pathlib import Path
from typing import Any

from maddpg.core.errors import require
from maddpg.runs.observers import Observer


class TensorBoardLogger(Observer):
    def __init__(self) -> None:
        require("tensorboard", "tensorboard")
        self._writer: Any = None

    def start(self, folder: Path, env_steps: int) -> None:
        """The files are written anew from metrics.jsonl, so a resume leaves no step in twice."""
        from torch.utils.tensorboard import SummaryWriter

        shutil.rmtree(folder / "tensorboard", ignore_errors=True)
        self._writer = SummaryWriter(str(folder.absolute() / "tensorboard"), flush_secs=5)
        if (metrics := folder / "metrics.jsonl").exists():
            for line in metrics.read_bytes().splitlines():
                self.log(json.loads(line))

    def log(self, record: dict[str, Any]) -> None:
        for name, value in record.items():
            if isinstance(value, int | float) and name != "env_steps":
                self._writer.add_scalar(name, float(value), record["env_steps"])

    def finish(self, summary: dict[str, Any]) -> None:
        if self._writer is not None:
            self._writer.close()

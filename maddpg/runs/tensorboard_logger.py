"""A run's metrics as TensorBoard's event files, in its folder."""

import json
import shutil
import time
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
        from tensorboard.summary.writer.record_writer import RecordWriter

        shutil.rmtree(place := folder / "tensorboard", ignore_errors=True)
        place.mkdir()
        # torch's writer reopens its file by name, and so cannot follow a folder that moves.
        self._writer = RecordWriter((place / f"events.out.tfevents.{time.time():.0f}").open("wb"))
        self._write(file_version="brain.Event:2")
        if (metrics := folder / "metrics.jsonl").exists():
            for line in metrics.read_bytes().splitlines():
                self.log(json.loads(line))

    def log(self, record: dict[str, Any]) -> None:
        values = [
            {"tag": name, "simple_value": value}
            for name, value in record.items()
            if isinstance(value, int | float) and name != "env_steps"
        ]
        self._write(step=record["env_steps"], summary={"value": values})

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()

    def finish(self, summary: dict[str, Any]) -> None:
        if self._writer is not None:
            self._writer.close()

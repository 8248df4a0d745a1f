"""A run's metrics as TensorBoard's event files, in its folder."""

import json
import re
import time
from pathlib import Path
from typing import Any

from maddpg.core.errors import refuse_if, require
from maddpg.runs.observers import Observer

OWN_FILE = re.compile(r"events\.out\.tfevents\.\d+")  # other writers add their host's name


class TensorBoardLogger(Observer):
    def __init__(self) -> None:
        require("tensorboard", "tensorboard")
        self._writer: Any = None

    def start(self, folder: Path, env_steps: int) -> None:
        """The run's file is written anew from metrics.jsonl, so a resume leaves no step twice."""
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
        from tensorboard.summary.writer.record_writer import RecordWriter

        place, metrics = folder / "tensorboard", folder / "metrics.jsonl"
        refuse_if(place.is_symlink(), f"{place} is a link. Remove it.")
        place.mkdir(exist_ok=True)
        times: dict[int, float] = {}
        for file in [file for file in place.iterdir() if OWN_FILE.fullmatch(file.name)]:
            times |= {x.step: x.wall_time for x in LegacyEventFileLoader(str(file)).Load()}
            file.unlink()
        # torch's writer reopens its file by name, and so cannot follow a folder that moves.
        self._writer = RecordWriter((place / f"events.out.tfevents.{time.time():.0f}").open("wb"))
        self._write(min(times.values(), default=time.time()), file_version="brain.Event:2")
        records = [*map(json.loads, metrics.read_bytes().splitlines())] if metrics.exists() else []
        for record in records:  # one that TensorBoard never had is dated by the run's own clock
            ago = records[-1]["seconds"] - record["seconds"]
            self.log(record, times.get(record["env_steps"], time.time() - ago))

    def log(self, record: dict[str, Any], when: float | None = None) -> None:
        values = [
            {"tag": name, "simple_value": value}
            for name, value in record.items()
            if isinstance(value, int | float) and name != "env_steps"
        ]
        self._write(when or time.time(), step=record["env_steps"], summary={"value": values})

    def _write(self, when: float, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.write(Event(wall_time=when, **fields).SerializeToString())
        self._writer.flush()

    def finish(self, summary: dict[str, Any]) -> None:
        if self._writer is not None:
            self._writer.close()

"""A run's folder, which one process at a time may write."""

import errno
import json
import os
import platform
import re
import shlex
import time
from dataclasses import asdict
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from maddpg.core import files
from maddpg.core.errors import MaddpgError
from maddpg.runs.config import Config
from maddpg.runs.stored import CONFIG, write_config

LOCK = ".lock"
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
LIBRARIES = ("maddpg", "torch", "numpy", "gymnasium", "pettingzoo")


def new_path(config: Config) -> Path:
    """Claim an unused folder under runs/."""
    label = re.sub(r"[^\w.-]+", "_", config.name or f"{config.env.name}-{config.agent.name}")
    stem = f"{label}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in count():
        path = Path("runs", f"{stem}-{number}" if number else stem)
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            if not path.parent.is_dir():
                raise
        else:
            break
    return path


def check_unused(path: Path) -> None:
    if (path / CONFIG).exists():
        resume = shlex.quote(f"resume={path}")
        raise MaddpgError(f"{path} already holds a run. Choose another run_dir, or pass {resume}")
    # Hidden files are what a launcher, or a start that was killed, may have left.
    if path.is_file() or any(not entry.name.startswith(".") for entry in path.glob("*")):
        raise MaddpgError(f"run_dir={path} exists and is not an empty folder. Choose another.")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.metrics = path, path / "metrics.jsonl"
        self.policies, self.checkpoint = path / "policies", path / "checkpoint"
        # A stranger's links could point our writes at the user's other files.
        for link in (entry for entry in path.rglob("*") if entry.is_symlink()):
            if link.relative_to(path).parts[0] != "wandb":
                raise MaddpgError(f"{link} is a link. A run folder must hold its own files.")
        # Without flock we go unlocked: a soft lock outlives a killed job and blocks its requeue.
        self._lock = FileLock(path / LOCK, timeout=0, fallback_to_soft=False)
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise MaddpgError(f"Another process is writing to {path}.") from None
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise MaddpgError(f"Cannot write to run_dir={path}: {error.strerror}.") from error

    def write_config(self, config: Config) -> None:
        write_config(self.path, asdict(config))

    def rewind_metrics(self, size: int) -> None:
        """Drop what was logged after the checkpoint, since it is about to be logged again."""
        with self.metrics.open("ab") as file:
            file.truncate(min(size, file.tell()))

    def append_metrics(self, record: dict[str, Any]) -> int:
        """Returns the file's new size."""
        try:
            with self.metrics.open("ab") as file:
                file.write(json.dumps(record, allow_nan=False).encode() + b"\n")
                return file.tell()
        except OSError as error:
            raise MaddpgError(f"Could not write {self.metrics}: {error.strerror}.") from error

    def sync_metrics(self) -> None:
        with self.metrics.open("ab") as file:
            os.fsync(file.fileno())

    def read_metrics(self) -> list[dict[str, Any]]:
        with files.reading(self.metrics):
            return [json.loads(line) for line in self.metrics.read_bytes().splitlines()]

    def write_summary(self, summary: dict[str, Any]) -> None:
        files.write_json(self.path / "summary.json", summary)

    def has_saved(self) -> bool:
        """Whether the summary tells of a checkpoint."""
        file = self.path / "summary.json"
        if not file.exists():
            return False
        with files.reading(file):
            return json.loads(file.read_bytes())["checkpoint_steps"] is not None

    def close(self) -> None:
        self._lock.release()


def versions() -> dict[str, str]:
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in LIBRARIES}
    found = {name: package.version for name, package in installed.items() if package}
    return {"python": platform.python_version()} | found

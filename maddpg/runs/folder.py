"""A run's folder, which one process at a time may write."""

import errno
import json
import os
import platform
import re
import sys
import tempfile
import time
from contextlib import suppress
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from maddpg.core import files
from maddpg.core.errors import MaddpgError
from maddpg.core.text import quoted
from maddpg.settings.config import Config
from maddpg.settings.stored import CONFIG, write_config

LOCK = ".lock"
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
LIBRARIES = ("maddpg", "torch", "numpy", "gymnasium", "pettingzoo")


def new_path(config: Config) -> Path:
    """Claim an unused folder under runs/."""
    name = config.name or f"{config.env.name}-{config.agent['name']}"
    encoding = sys.getfilesystemencoding()
    label = re.sub(r"[^\w.-]+", "_", name.encode(encoding, "replace").decode(encoding))[:50]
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
        if _was_refused(path):
            return
        resume = quoted(f"resume={path}")
        raise MaddpgError(f"{path} already holds a run. Choose another run_dir, or pass {resume}")
    # Hidden files are what a launcher, or a start that was killed, may have left.
    if path.is_file() or any(not entry.name.startswith(".") for entry in path.glob("*")):
        raise MaddpgError(f"run_dir={path} exists and is not an empty folder. Choose another.")


def _was_refused(path: Path) -> bool:
    """It failed before it had learned anything, so the corrected command may have its folder."""
    with suppress(MaddpgError):
        summary = read_summary(path)
        return summary.get("status") == "failed" and summary.get("updates") == 0
    return False


def read_summary(folder: Path) -> dict[str, Any]:
    """Empty if the run has not begun."""
    file = folder / "summary.json"
    if not file.exists():
        return {}
    with files.reading(file):
        return dict(json.loads(file.read_bytes()))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._anchor: int | None = None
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

    @property
    def path(self) -> Path:
        """Where the folder is now: it may have been renamed or moved since the run began."""
        with suppress(OSError):
            if os.path.samestat(os.stat(self._path / CONFIG), os.fstat(self._anchor or -1)):
                return self._path
        for opened in psutil.Process().open_files() if self._anchor is not None else ():
            if opened.fd == self._anchor:
                self._path = Path(opened.path).parent
        return self._path

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def policies(self) -> Path:
        return self.path / "policies"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint"

    def claim(self) -> None:
        """For a new run, now that nobody else can start here. A refused run's files move aside."""
        check_unused(self.path)
        if earlier := [entry for entry in self.path.iterdir() if not entry.name.startswith(".")]:
            aside = Path(tempfile.mkdtemp(prefix=".earlier-", dir=self.path))
            for entry in earlier:
                entry.rename(aside / entry.name)

    def write_config(self, config: Config) -> None:
        write_config(self.path, config)
        self._anchor = os.open(self.path / CONFIG, os.O_RDONLY)  # an open file follows a rename

    def rewind_metrics(self, steps: int) -> bool:
        """Keep what was logged up to `steps`: the rest is about to be logged again.

        Returns whether all of it was there.
        """
        records, damaged = [], False
        text = self.metrics.read_text("utf-8-sig", "replace") if self.metrics.exists() else ""
        for line in filter(str.strip, text.splitlines()):
            try:
                if (record := json.loads(line))["env_steps"] <= steps:
                    records.append(record)
            except (ValueError, LookupError, TypeError):
                damaged |= not records or records[-1]["env_steps"] < steps
        kept = "".join(json.dumps(record) + "\n" for record in records)
        if not self.metrics.exists() or self.metrics.read_bytes() != kept.encode():
            with files.replacing(self.metrics) as partial:
                partial.write_bytes(kept.encode())
        return steps <= 0 or (not damaged and bool(records) and records[-1]["env_steps"] == steps)

    def append_metrics(self, record: dict[str, Any]) -> None:
        try:
            with self.metrics.open("ab") as file:
                file.write(json.dumps(record, allow_nan=False).encode() + b"\n")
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

    def has_work(self) -> bool:
        """Whether starting afresh would lose more than a run that never reached a save."""
        if not (summary := read_summary(self.path)):
            return any(self.policies.glob("*")) or any(self.checkpoint.glob("tensors-*"))
        return summary.get("checkpoint_steps") is not None

    def close(self) -> None:
        if self._anchor is not None:
            os.close(self._anchor)
        self._lock.release()


def versions() -> dict[str, str]:
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in LIBRARIES}
    found = {name: package.version for name, package in installed.items() if package}
    return {"python": platform.python_version()} | found

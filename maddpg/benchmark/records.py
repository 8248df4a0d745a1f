"""Following a whole run in a process of its own: its records, its time and its memory."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from maddpg.core import files
from maddpg.core.errors import MaddpgError, refuse_if
from maddpg.runs.folder import read_summary

Record = dict[str, Any]
OURS = Path(__file__).parents[2]
POLL_SECONDS, POLLS_A_CENSUS = 0.05, 5


@dataclass
class Watched:
    records: list[Record] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)  # whole only if the run was not stopped
    start_up: float = float("inf")  # seconds from the launch until the run's own clock began
    seconds: float = 0  # since the launch
    megabytes: float = 0  # at the peak, of all its processes together


Stop = Callable[[Watched], bool]


def read_records(file: Path) -> list[Record]:
    """Of a run that may be writing, so a line counts only once it is whole."""
    if not file.exists():
        return []
    with files.reading(file):
        return [*map(json.loads, file.read_bytes().split(b"\n")[:-1])]


def watch_training(
    checkout: Path,
    settings: Mapping[str, Any],
    stop: Stop = lambda _: False,
    cores: int | None = None,
    cache: str | None = None,
) -> Watched:
    """`maddpg train` by the code in `checkout`. `cache` replaces the user's for compiled code."""
    paths = filter(None, (str(checkout), os.environ.get("PYTHONPATH")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    if cache:
        environment["XDG_CACHE_HOME"] = cache
        environment.pop("TORCHINDUCTOR_CACHE_DIR", None)
    keys = [f"{k}={x if isinstance(x, str) else json.dumps(x)}" for k, x in settings.items()]
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, "-P", "-m", "maddpg", "train", *keys, f"run_dir={folder}"]
        run = _watch(line, Path(folder, "metrics.jsonl"), stop, cores, environment)
        run.summary = read_summary(Path(folder))
    return run


def watch_peer(command: str, options: Sequence[str], stop: Stop) -> Watched:
    """Another library's driver, which appends records like ours to the file that it is given."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "metrics.jsonl")
        line = [*shlex.split(command), *options, "--records", str(file)]
        return _watch(line, file, stop, None, os.environ | {"TMPDIR": folder})


def _watch(
    line: list[str], file: Path, stop: Stop, cores: int | None, environment: dict[str, str]
) -> Watched:
    run, began, size = Watched(), time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as errors:
        with _on_cores(cores):
            child = psutil.Popen(line, env=environment, stdout=subprocess.DEVNULL, stderr=errors)
        try:
            for poll in count():
                status, run.seconds = child.poll(), time.perf_counter() - began
                if file.exists() and size != (size := file.stat().st_size):
                    run.records = read_records(file)
                    for record in run.records[-1:]:
                        run.start_up = min(run.start_up, run.seconds - record["seconds"])
                if poll % POLLS_A_CENSUS == 0:
                    run.megabytes = max(run.megabytes, _megabytes(child))
                if status is not None or stop(run):
                    break
                time.sleep(POLL_SECONDS)
        finally:
            _kill(child)
        if status:
            errors.seek(0)
            raise MaddpgError(f"{shlex.join(line)} failed. {''.join(errors.readlines()[-1:])}")
    return run


def _family(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def _megabytes(process: psutil.Process) -> float:
    """All that it has resident, and what is private to each descendant: libraries count once."""
    total = 0
    for each in _family(process):
        with suppress(psutil.Error):
            total += each.memory_info().rss if each is process else each.memory_full_info().uss
    return total / 1e6


def _kill(process: psutil.Popen) -> None:
    for each in _family(process):
        with suppress(psutil.Error):
            each.kill()
    process.wait()


@contextmanager
def _on_cores(cores: int | None) -> Iterator[None]:
    """A process that starts inside keeps to so many of ours."""
    if cores is None:
        yield
        return
    own: Any = psutil.Process()
    allowed = own.cpu_affinity() if hasattr(own, "cpu_affinity") else []
    refuse_if(len(allowed) < cores, f"This measure needs {cores} cores that it can choose among.")
    own.cpu_affinity(allowed[:cores])
    try:
        yield
    finally:
        own.cpu_affinity(allowed)

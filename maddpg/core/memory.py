"""How much of the host's memory this process may still take."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
# The limit's file, the usage's file, and the prefix of memory.stat's totals.
VERSION_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
VERSION_2 = ("memory.max", "memory.current", "")


def available() -> int:
    """In bytes: the least that the host, any cgroup above this process, Slurm and ulimit leave."""
    limits = [*_under_cgroups(), *_under_slurm(), *_under_ulimit()]
    return max(0, min([psutil.virtual_memory().available, *limits]))


def _under_ulimit() -> Iterator[int]:
    process = psutil.Process()
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        yield limit - process.memory_info().vms


def _under_cgroups() -> Iterator[int]:
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit, usage, prefix = VERSION_1 if controllers else VERSION_2
        own = Path(group.lstrip("/"))
        for folder in (CGROUPS / controllers / part for part in (own, *own.parents)):
            # A container sees only some levels, and one with no limit says "max".
            with suppress(OSError, ValueError):
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                yield left + _file_cache(folder, prefix)


def _file_cache(folder: Path, prefix: str) -> int:
    """It counts as used, but the kernel gives it up on demand."""
    file = folder / "memory.stat"
    stat = dict(line.split() for line in file.read_text().splitlines()) if file.exists() else {}
    return sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))


def _under_slurm() -> Iterator[int]:
    """Some clusters enforce a job's memory by polling, with no cgroup."""
    per_node, per_cpu, cpus = (
        int(os.environ.get(f"SLURM_{name}") or 0)
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if megabytes := per_node or per_cpu * cpus:
        yield megabytes * 2**20 - psutil.Process().memory_info().rss

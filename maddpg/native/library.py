"""Building C in the background, and keeping it where no kill or other machine can spoil it."""

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

HERE = Path(__file__).parent
# No flag lets the compiler assume that numbers are finite, or reorder a sum that a loop has not
# marked with `omp simd`.
FLAGS = ["-x", "c", "-shared", "-fPIC", "-fno-math-errno", "-fno-trapping-math"]
FLAGS += ["-ffp-contract=fast", "-fopenmp-simd", "-ftree-vectorize", "-fno-strict-aliasing"]
if platform.machine().lower() in ("x86_64", "amd64"):
    FLAGS += ["-march=native", "-mprefer-vector-width=512"]


class BuildError(Exception):
    """No sound code could be made."""


def compiler() -> str:
    return os.environ.get("CXX") or "g++"


def missing_compiler() -> str | None:
    return None if shutil.which(compiler()) else f"there is no C++ compiler ({compiler()})"


class Library:
    """It begins to build at once, unless it is in the cache. Only `address` waits for that."""

    def __init__(self, source: str, level: int, threads: int) -> None:
        # On Linux, torch has loaded the same OpenMP. Elsewhere two would clash.
        parallel = ["-fopenmp"] * (threads > 1 and sys.platform == "linux")
        command = [compiler(), *FLAGS, f"-O{level}", *parallel]
        key = repr((_machine(command[0]), command, source)).encode()
        self.file = _folder() / f"{hashlib.sha256(key).hexdigest()[:32]}.so"
        builder = ThreadPoolExecutor(1)
        self._built = builder.submit(_build, command, source, self.file)
        builder.shutdown(wait=False)

    @cached_property
    def loaded(self) -> ctypes.CDLL:
        self._built.result()
        return ctypes.CDLL(str(self.file))

    def address(self, function: str) -> int:
        return ctypes.cast(self.loaded[function], ctypes.c_void_p).value or 0


@cache
def runtime(threads: int = 1) -> Library:
    return Library((HERE / "runtime.c").read_text(), 2, threads)


def _build(command: list[str], source: str, file: Path) -> None:
    """The file gets its name only once it is whole and on disk."""
    if file.exists():
        return
    with tempfile.TemporaryDirectory(dir=file.parent) as own:
        built = Path(own, file.name)
        # In its own session, since Ctrl-C asks a run to save and must not break the build.
        options: dict = {"capture_output": True, "text": True, "start_new_session": True}
        done = subprocess.run([*command, "-", "-o", built, "-lm"], input=source, **options)
        if done.returncode:
            raise BuildError(f"{command[0]} failed: {done.stderr.strip()}")
        with built.open("r+b") as written:
            os.fsync(written.fileno())
        built.replace(file)


def _folder() -> Path:
    with suppress(OSError, RuntimeError):  # the second if there is no home
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        (folder := Path(home, "maddpg").absolute()).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return folder
    return Path(_temporary().name)


@cache
def _temporary() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


@cache
def _machine(program: str) -> list[bytes]:
    """The compiler's version and the CPU's extensions, since unlike nodes may share a home."""
    ask = [program, *FLAGS, "-dM", "-E", os.devnull]
    return sorted(subprocess.run(ask, capture_output=True).stdout.splitlines())

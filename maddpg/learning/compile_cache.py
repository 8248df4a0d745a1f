"""Where compiled code is kept, such that no kill, other machine or odd path spoils a later run."""

import hashlib
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partialmethod
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from maddpg.core import files

VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def compiler() -> str:
    return os.environ.get("CXX") or ("cl" if os.name == "nt" else "g++")


@contextmanager
def safe_cache() -> Iterator[None]:
    chosen = os.environ.pop(VARIABLE, None)  # importing the compiler would try to make it
    try:
        from torch._inductor.cpp_builder import CppBuilder

        os.environ[VARIABLE] = str(_folder(chosen))
        with patch.object(CppBuilder, "build", partialmethod(_build_whole, CppBuilder.build)):
            yield
    finally:
        os.environ.pop(VARIABLE, None)
        if chosen:
            os.environ[VARIABLE] = chosen


def _folder(chosen: str | Path | None) -> Path:
    """The user's choice or ours, or torch's temporary one where that cannot be written."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    temporary, machine = default_cache_dir(), _machine()
    with suppress(OSError, RuntimeError):  # the second if there is no home
        if not chosen or chosen == temporary:  # torch sets the variable to its default
            chosen = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "maddpg")
        (folder := Path(chosen, machine).absolute()).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return folder
    return Path(temporary, machine)


def _machine() -> str:
    """torch builds for the CPU at hand and leaves that out of its keys, yet nodes share homes."""
    ask = [compiler(), "-march=native", "-dM", "-E", "-x", "c++", os.devnull]
    macros = sorted(subprocess.run(ask, capture_output=True).stdout.splitlines())
    facts = macros, torch.backends.cpu.get_cpu_capability(), str(torch.__version__)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _build_whole(builder: Any, build: Callable[[Any], Any]) -> Any:
    """torch trusts any file under the target's name, so it gets that name only once it is whole."""
    target = Path(builder.get_target_file_path())
    # A folder of its own, since the compiler of a killed run may still be writing.
    with files.replacing(target) as partial, tempfile.TemporaryDirectory(dir=target.parent) as own:
        built = Path(own, target.name)
        line = builder.get_command_line().replace(target.as_posix(), built.as_posix())
        places = (Path(place).as_posix() for place in (os.environ[VARIABLE], tempfile.gettempdir()))
        unquoted = "|".join("(?<!['\"])" + re.escape(x) for x in places)  # as torch leaves them
        line = re.sub(unquoted, lambda found: shlex.quote(found[0]), line)
        with patch.object(builder, "get_command_line", lambda: line):
            result = build(builder)
        built.replace(partial)
    return result

"""Errors that users can act on. Commands print them without a traceback."""

import difflib
import importlib
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

SECRETS: dict[str, str] = {}  # what settings took from environment variables, and each reference
SHORTEST_SECRET = 4  # hiding "1" would garble every message
FAILED_ALLOCATION = re.compile(
    r"can(no|')t allocate memory|out of memory|bad_alloc|failed to map segment", re.IGNORECASE
)


class MaddpgError(Exception):
    """Something is wrong with a setting, a file or an environment; the message says what."""

    def __str__(self) -> str:
        return hide(super().__str__())


class EnvError(MaddpgError):
    """An environment raised, died or broke its contract."""


class NotFiniteError(MaddpgError):
    """A NaN or an infinity turned up, so nothing more may be saved."""


def hide(text: str) -> str:
    """`text` with a reference in place of each variable's value, however it is escaped."""
    spellings = {
        spelling: reference
        for value, reference in SECRETS.items()
        if len(value) >= SHORTEST_SECRET
        for spelling in (value, repr(value)[1:-1], " ".join(value.split()) or value, reference)
    }
    pattern = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    return re.sub(pattern, lambda found: spellings[found[0]], text) if pattern else text


@contextmanager
def within_memory() -> Iterator[None]:
    """A limit such as `ulimit -v` shows only when an allocation fails."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError, ImportError) as error:
        if not isinstance(error, MemoryError) and not FAILED_ALLOCATION.search(str(error)):
            raise
        raise MaddpgError(
            f"Out of memory ({describe(error)}). Lower agent.buffer_size, agent.batch_size, "
            "agent.hidden or env.num_envs, or allow the process more."
        ) from error


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the `known` names, or else lists them."""
    names = sorted(known)
    for near in difflib.get_close_matches(name, names):
        # A section in common, such as "env.", does not make two keys alike.
        typed, own = (key.partition(".")[2] or key for key in (name, near))
        if difflib.SequenceMatcher(None, typed, own).ratio() >= 0.4:
            return f"Did you mean '{near}'?"
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else '.'}"


def describe(error: BaseException) -> str:
    """One line for an exception from someone else's code: what it was and where it arose."""
    frames = traceback.extract_tb(error.__traceback__)
    # The frozen frames are Python's importer, whose errors name their own place.
    placed = frames and not frames[-1].filename.startswith("<frozen importlib")
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if placed else ""
    return hide(f"{type(error).__name__}: {' '.join(str(error).split())}{place}")


def install_hint(extra: str) -> str:
    return f'Install it with `pip install ".[{extra}]"` in a clone of maddpg.'


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MaddpgError(f"This needs {module} ({error}). {install_hint(extra)}") from error


def refuse_if(broken: object, message: str) -> None:
    if broken:
        raise MaddpgError(message)

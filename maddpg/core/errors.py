"""Errors that users can act on. Commands print them without a traceback."""

import difflib
import importlib
import traceback
from collections.abc import Iterable
from types import ModuleType


class MaddpgError(Exception):
    """Something is wrong with a setting, a file or an environment; the message says what."""


class EnvError(MaddpgError):
    """An environment raised, died or broke its contract."""


class NotFiniteError(MaddpgError):
    """A NaN or an infinity turned up, so nothing more may be saved."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the `known` names, or else lists them."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else '.'}"


def describe(error: BaseException) -> str:
    """One line for an exception from someone else's code: what it was and where it arose."""
    frames = traceback.extract_tb(error.__traceback__)
    # The frozen frames are Python's importer, whose errors name their own place.
    placed = frames and not frames[-1].filename.startswith("<frozen importlib")
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if placed else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{place}"


def install_hint(extra: str) -> str:
    return f'Install it with `pip install ".[{extra}]"` in a clone of maddpg.'


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MaddpgError(f"This needs {module} ({error}). {install_hint(extra)}") from error

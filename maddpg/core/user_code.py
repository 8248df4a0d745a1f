"""Settings whose value is code: the thing itself from Python, or its name from a command."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from os import PathLike
from typing import Annotated, Any

from pydantic import AfterValidator

from maddpg.core import code
from maddpg.core.errors import MaddpgError, describe


class UserCodeError(MaddpgError):
    """A user's script or callback failed between steps, so the run can still be saved."""


def _check(value: Any) -> Any:
    if not (callable(value) or (isinstance(value, str) and code.is_code(value))):
        raise ValueError("Name code as file.py:name or module:name, or pass it from Python")
    return value


Code = Annotated[Any, AfterValidator(_check)]


def _source(value: Any) -> Any:
    if isinstance(value, str | PathLike | int):
        return str(value)
    if not callable(value):
        raise ValueError("Name a folder, a file or a script, or pass a function from Python")
    return value


CodeOrPath = Annotated[Any, AfterValidator(_source)]


def resolve(value: str | Callable[..., Any], key: str) -> Any:
    found = code.load(value, key) if isinstance(value, str) else value
    if not callable(found):
        raise MaddpgError(f"{key}: {value} is not a function or a class.")
    return found


def name_of(value: str | Callable[..., Any]) -> str:
    """The name under which the commands find `value`. It has a "<" if they cannot."""
    if isinstance(value, str):
        return value
    if isinstance(value, partial):
        return f"{name_of(value.func)}<partial>"
    named = value if hasattr(value, "__qualname__") else type(value)
    source = named.__module__
    if source.startswith(("__main__", "_maddpg_")):
        source = getattr(inspect.getmodule(named), "__file__", source)
    return f"{source}:{named.__qualname__}{'' if named is value else '<instance>'}"


@contextmanager
def blame(culprit: str, kind: type[MaddpgError] = UserCodeError, when: str = "") -> Iterator[None]:
    """Turn an exception from a user's code into one line that says where it arose."""
    try:
        yield
    except MaddpgError:
        raise
    except (Exception, SystemExit) as error:
        raise kind(f"{culprit} failed{when}: {describe(error)}") from error

"""Noticing that users' code has changed what it keeps, on an object or in a variable."""

import inspect
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from pydantic import BaseModel
from torch import Tensor

DEPTH = 6
NOT_USERS = {"maddpg", "torch", "numpy", *sys.stdlib_module_names}
CONTAINERS = Mapping, list, tuple, set, deque


def fingerprint(value: Any, large: float = np.inf, depth: int = DEPTH) -> Any:
    """It differs once `value` has changed, or a variable that its code reads.

    Tables of over `large` entries are not looked into.
    """
    if isinstance(value, int | float | str | np.generic | None):
        return value
    if isinstance(value, np.ndarray) and value.size <= large:
        return value.tobytes()
    if isinstance(value, Tensor):
        return id(value), value._version
    if isinstance(value, CONTAINERS) and len(value) > large:
        return len(value)
    parts = [*_parts(value)] if depth else []
    return [fingerprint(part, large, depth - 1) for part in parts] if parts else id(value)


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, CONTAINERS):
        yield from value.values() if isinstance(value, Mapping) else value
    elif isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, MethodType):
        yield value.__self__
    elif isinstance(value, FunctionType):
        is_installed = "site-packages" in value.__code__.co_filename
        yield from _variables(value) if _is_users(value) and not is_installed else ()
    elif isinstance(value, type):
        for own in filter(_is_users, value.__mro__):
            yield from (x for name, x in vars(own).items() if _is_written(name, x))
    elif isinstance(value, BaseModel | Namespace | SimpleNamespace):
        yield from vars(value).values()
    elif _is_users(type(value)):
        yield from (*getattr(value, "__dict__", {}).values(), type(value))


def _variables(function: FunctionType) -> Iterator[Any]:
    """Its globals, those that it reads from other modules, its closure and its defaults."""
    names = _names(function.__code__)
    for found in (function.__globals__[name] for name in names if name in function.__globals__):
        if isinstance(found, ModuleType):
            yield from (x for name in names if not callable(x := vars(found).get(name)))
        else:
            yield found
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            yield None if name == "__class__" else cell.cell_contents
    yield from (*(function.__defaults__ or ()), *vars(function).values())


def _names(code: CodeType) -> list[str]:
    inner = (name for each in code.co_consts if inspect.iscode(each) for name in _names(each))
    return [*code.co_names, *inner]


def _is_users(code: type | FunctionType) -> bool:
    return str(code.__module__).partition(".")[0] not in NOT_USERS


def _is_written(name: str, value: Any) -> bool:
    """By the class's author, and not by Python or a metaclass."""
    return isinstance(value, FunctionType) or not (name.startswith("_") or isinstance(value, type))

"""What a user's algorithm keeps on itself. A trace would hold that at the value that it had."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from pydantic import BaseModel
from torch import Tensor

# Ours that change between updates, and that none of our losses reads.
CHANGING = {"updates", "largest_reward", "scale", "replay", "rollout", "clock", "uneven", "pace"}
CHANGING |= {"figures", "latest", "logged", "nets", "target", "limits"}


def fingerprint(algorithm: Any) -> Any:
    """It differs once any other attribute or setting has changed."""
    own = {k: x for k, x in vars(algorithm).items() if k not in CHANGING and k != "_logging"}
    return _frozen(own, depth=4)


@contextmanager
def without_what_changes(algorithm: Any) -> Iterator[None]:
    """Code inside fails if it reads what changes, and whatever it sets is undone."""
    progress, algorithm.context.progress = algorithm.context.progress, None
    try:
        with put_back(algorithm):
            vars(algorithm).update(dict.fromkeys(CHANGING & vars(algorithm).keys()))
            yield
    finally:
        algorithm.context.progress = progress


@contextmanager
def put_back(algorithm: Any) -> Iterator[None]:
    before = dict(vars(algorithm))
    try:
        yield
    finally:
        vars(algorithm).clear()
        vars(algorithm).update(before)


def _frozen(value: Any, depth: int) -> Any:
    if isinstance(value, int | float | str | np.generic | None):
        return value
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, Tensor):
        return id(value), value._version
    if isinstance(value, BaseModel) or not type(value).__module__.startswith(("maddpg.", "torch")):
        value = getattr(value, "__dict__", value)
    if depth and isinstance(value, Mapping | list | tuple | set):
        parts = value.values() if isinstance(value, Mapping) else value
        return [_frozen(part, depth - 1) for part in parts]
    return id(value)

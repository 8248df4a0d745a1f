"""What a user's algorithm keeps or reads. A trace would hold that at the value that it had."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from maddpg.core.fingerprint import fingerprint

# Ours that change between updates, and that none of our losses reads.
CHANGING = {"updates", "largest_reward", "scale", "replay", "rollout", "clock", "uneven", "pace"}
CHANGING |= {"figures", "latest", "logged", "nets", "target", "limits"}


def traced_state(algorithm: Any) -> Any:
    """It differs once any other attribute, a setting, or a variable that its code reads has."""
    own = {k: x for k, x in vars(algorithm).items() if k not in CHANGING and k != "_logging"}
    return fingerprint([own, type(algorithm)])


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

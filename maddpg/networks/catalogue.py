"""The built-in policies by name, which is all that a saved one may say of its code."""

from typing import Any

from maddpg.networks.actor import Actor

POLICIES: dict[str, type[Actor]] = {"independent": Actor}


def class_and_factory(kind: str, own: Any) -> tuple[type[Actor], Any]:
    """A user's `own` code is a whole policy, or else it makes the layers of a built-in one."""
    if isinstance(own, type) and issubclass(own, Actor):
        return own, None
    if kind not in POLICIES:
        raise ValueError(f"no built-in policy is called {kind!r}")
    return POLICIES[kind], own

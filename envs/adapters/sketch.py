"""What an environment in no known convention returns, in words for an error."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from maddpg.core.errors import describe
from maddpg.envs.adapters import older
from maddpg.envs.adapters.base import idle_action

SHOWN, DEPTH = 7, 2  # entries of a container, and containers within it


def sketch(env: Any) -> str:
    try:
        first = env.reset()
    except Exception as error:
        return f"Its reset() raised {describe(error)}."
    stepped = "raised an error for each action that was tried"
    for action in _guesses(env, first):
        with suppress(Exception):
            stepped = f"returned {_outline(env.step(action))}"
            break
    return (
        f"Its reset() returned {_outline(first)}, and step() {stepped}. "
        "docs/your-environment.md lists the conventions."
    )


def _guesses(env: Any, first: Any) -> list:
    guesses = []
    with suppress(Exception):
        space = env.action_space
        each = [idle_action(older.upgrade_space(s)) for s in space] if type(space) is list else None
        guesses.append(each or idle_action(older.upgrade_space(space)))
    for seen in first, first[0] if isinstance(first, tuple) and first else ():
        with suppress(TypeError, ValueError):
            guesses.append(
                dict.fromkeys(seen, 0) if isinstance(seen, Mapping) else [0 for _ in seen]
            )
    return [*guesses, [0] * getattr(env, "n_agents", 2), 0]


def _outline(value: Any, depth: int = DEPTH) -> str:
    kind = type(value).__name__
    if getattr(value, "shape", ()):
        return f"array{tuple(value.shape)}"
    if not isinstance(value, Mapping | list | tuple):
        return kind
    if not depth:
        return f"{kind} of {len(value)}"
    if isinstance(value, Mapping):
        parts = [f"{k!r:.20}: {_outline(x, depth - 1)}" for k, x in islice(value.items(), SHOWN)]
    else:
        parts = [_outline(x, depth - 1) for x in value[:SHOWN]]
    left, right = "{}" if isinstance(value, Mapping) else "[]" if isinstance(value, list) else "()"
    return left + ", ".join(parts + ["..."] * (len(value) > SHOWN)) + right

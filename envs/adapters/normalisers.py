"""Finding a wrapper whose running statistics outlive an episode, and so lie outside the policy."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv

from maddpg.envs.adapters.base import Adapter
from maddpg.envs.adapters.layers import layers

KNOWN = ("obs_rms", "return_rms", "ret_rms")  # in Gymnasium, gym and Stable-Baselines3
SWITCHES = ("update_running_mean", "training")  # that freeze those
LIKE_STATISTICS = re.compile(r"mean|avg|average|rms|std|norm|scaler|running|(^|_)(var|mu|stats)")
STEPS = 3  # of each probe


def running_normaliser(env: Adapter) -> str | None:
    """Its class's name. One that is frozen is a fixed part of the environment."""
    stack = layers(env.env)
    if isinstance(stack[-1], SyncVectorEnv):
        stack += layers(stack[-1].envs[0])
    for layer in stack:
        known = not _vars(layer).keys().isdisjoint(KNOWN)
        if known and all(getattr(layer, name, True) for name in SWITCHES):
            return type(layer).__name__
    suspects = [layer for layer in stack[:-1] if _statistics(layer)]
    if not suspects:
        return None
    # Any other shows itself when the same episode comes out otherwise, and its statistics too.
    with suppress(Exception):
        (first, before), (second, after) = (_probe(env, suspects) for _ in range(2))
        for layer, old, new in zip(suspects, before, after, strict=True):
            if first != second and old != new:
                return type(layer).__name__
    return None


def _vars(value: Any) -> dict:
    return getattr(value, "__dict__", {})


def _probe(env: Adapter, suspects: list) -> tuple[list, list]:
    steps = [_numbers(step[:2]) for _, step in zip(range(STEPS), env.random_steps(0), strict=False)]
    return steps, [_statistics(layer) for layer in suspects]


def _statistics(layer: Any) -> bytes:
    return _numbers([x for name, x in _vars(layer).items() if LIKE_STATISTICS.search(name)])


def _numbers(value: Any, depth: int = 5) -> bytes:
    if isinstance(value, int | float | np.ndarray | np.generic):
        return np.asarray(value).tobytes()
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, Mapping) else _vars(value)).values()
    return b"".join(_numbers(part, depth - 1) for part in value) if depth else b""

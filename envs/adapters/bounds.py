"""Action spaces whose bounds change while the environment runs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from maddpg.core.spaces.tree import assemble, leaves, pick


def bounds_of(space: Any) -> Any:
    """A copy that is quick to make and to compare, for a space of Gymnasium's or of `gym`'s."""
    if (parts := getattr(space, "spaces", None)) is not None:
        return [*map(bounds_of, parts.values() if isinstance(parts, Mapping) else parts)]
    if hasattr(space, "low"):
        return space.low.tobytes(), space.high.tobytes()
    return space.nvec.tobytes() if hasattr(space, "nvec") else getattr(space, "n", None)


def nearest(space: Any, action: Any) -> Any:
    """The member of `space` that is nearest to `action`."""
    return assemble(space, (_clipped(leaf, pick(action, path)) for path, leaf in leaves(space)))


def _clipped(leaf: Any, value: Any) -> Any:
    if isinstance(leaf, spaces.Box):
        return np.clip(value, leaf.low, leaf.high).astype(leaf.dtype)
    if isinstance(leaf, spaces.Discrete):
        return int(np.clip(value, leaf.start, leaf.start + leaf.n - 1))
    if isinstance(leaf, spaces.MultiDiscrete):
        return np.clip(value, leaf.start, leaf.start + leaf.nvec - 1)
    return value

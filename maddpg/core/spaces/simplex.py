"""Shares of a whole, as in RLlib's `Simplex`."""

from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces

from maddpg.core.spaces.tree import leaves, map_leaves

SAMPLES = 8  # of a user's space, which must all be shares


class Simplex(spaces.Box):
    """Its last axis sums to 1. Networks see a Box of weights, which `normalise` makes shares."""

    def __init__(self, shape: tuple[int, ...], dtype: Any = np.float32) -> None:
        super().__init__(0, 1, shape, dtype)

    def sample(self, mask: None = None, probability: None = None) -> np.ndarray:
        return normalise(self.np_random.exponential(size=self.shape)).astype(self.dtype)

    def contains(self, x: Any) -> bool:
        return super().contains(x) and _are_shares(x)

    def __repr__(self) -> str:
        return f"Simplex({self.shape}, {self.dtype})"


def normalise(weights: np.ndarray) -> np.ndarray:
    """Weights that are all zero give equal shares."""
    weights = weights + (weights.sum(-1, keepdims=True) == 0)
    return weights / weights.sum(-1, keepdims=True)


def with_simplexes(space: Any) -> Any:
    """`space`, with a `Simplex` for each part of a user's own class whose samples are shares."""
    shares = {path for path, leaf in leaves(space) if _samples_shares(leaf)}
    if not shares:
        return space
    return map_leaves(space, lambda path, x: Simplex(x.shape, x.dtype) if path in shares else x)


def _samples_shares(space: Any) -> bool:
    if not type(space).__module__.startswith("gymnasium.") and getattr(space, "shape", None):
        with suppress(NotImplementedError, AttributeError):
            sample, is_float = deepcopy(space).sample, np.dtype(space.dtype).kind == "f"
            return is_float and _are_shares([sample() for _ in range(SAMPLES)])
    return False


def _are_shares(values: Any) -> bool:
    return bool(np.min(values) >= 0 and np.allclose(np.sum(values, -1), 1, atol=1e-4))

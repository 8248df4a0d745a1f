"""Shares of a whole, as in RLlib's `Simplex`."""

from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces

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
    if isinstance(space, spaces.Dict):
        parts = [(key, with_simplexes(part)) for key, part in space.spaces.items()]
        return space if all(part is space[key] for key, part in parts) else spaces.Dict(parts)
    if isinstance(space, spaces.Tuple):
        row = [with_simplexes(part) for part in space]
        return space if all(x is space[i] for i, x in enumerate(row)) else spaces.Tuple(row)
    if not type(space).__module__.startswith("gymnasium.") and getattr(space, "shape", None):
        with suppress(NotImplementedError, AttributeError):
            sample = deepcopy(space).sample
            if np.dtype(space.dtype).kind == "f" and _are_shares(
                [sample() for _ in range(SAMPLES)]
            ):
                return Simplex(space.shape, space.dtype)
    return space


def _are_shares(values: Any) -> bool:
    return bool(np.min(values) >= 0 and np.allclose(np.sum(values, -1), 1, atol=1e-4))

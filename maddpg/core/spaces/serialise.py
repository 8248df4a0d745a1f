"""Spaces as JSON, and back."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maddpg.core.spaces.simplex import Simplex

MAX_NUMBERS = 10**8  # in one space read from a file


def to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "items": [[k, to_json(s)] for k, s in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "items": [to_json(child) for child in space.spaces]}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    dtype = str(space.dtype)
    if isinstance(space, spaces.Box):
        bounds = {"low": _bound(space.low), "high": _bound(space.high)}
        shares = {"simplex": True} if isinstance(space, Simplex) else {}
        return {"type": "Box", "shape": list(space.shape), "dtype": dtype} | bounds | shares
    single = isinstance(space, spaces.Discrete)
    kind, n = ("Discrete", space.n) if single else ("MultiDiscrete", space.nvec)
    return {"type": kind, "n": n.tolist(), "start": space.start.tolist(), "dtype": dtype}


def from_json(data: dict[str, Any]) -> Space:
    kind = data["type"]
    if kind == "Dict":
        return spaces.Dict([(key, from_json(child)) for key, child in data["items"]])
    if kind == "Tuple":
        return spaces.Tuple([from_json(child) for child in data["items"]])
    size = np.asarray(data["shape" if kind == "Box" else "n"], float)
    if (size.sum() if kind == "MultiDiscrete" else size.prod()) > MAX_NUMBERS:
        raise ValueError(f"a space has more than {MAX_NUMBERS} numbers")
    if kind == "MultiBinary":
        return spaces.MultiBinary(data["n"])
    dtype = np.dtype(data["dtype"]).type
    if kind == "Discrete":
        return spaces.Discrete(data["n"], start=data["start"], dtype=dtype)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(data["n"], start=data["start"], dtype=dtype)
    shape = tuple(data["shape"])
    if data.get("simplex"):
        return Simplex(shape, dtype)
    low, high = (np.resize(np.array(data[key], dtype), shape) for key in ("low", "high"))
    return spaces.Box(low, high, shape, dtype)


def _bound(values: np.ndarray) -> list:
    """One entry if all are equal. JSON has no infinity, so that is spelled as text."""
    flat = values.ravel()
    flat = flat[:1] if (flat == flat[:1]).all() else flat
    return [value if np.isfinite(value) else str(value) for value in flat.tolist()]

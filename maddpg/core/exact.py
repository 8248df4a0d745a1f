"""Settings in a form that JSON and plain YAML give back unchanged."""

import math
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

from maddpg.core.user_code import name_of

TAGS: dict[str, Any] = {"!tuple": tuple, "!pairs": dict, "!float": float}


def to_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and key not in TAGS for key in value):
            return {str(key): to_json(item) for key, item in value.items()}
        return {"!pairs": [[to_json(key), to_json(item)] for key, item in value.items()]}
    if type(value) in (list, tuple):
        items = [to_json(item) for item in value]
        return items if isinstance(value, list) else {"!tuple": items}
    if isinstance(value, float) and not math.isfinite(value):
        return {"!float": str(value)}
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, str) and not isinstance(value, Enum):
        return str(value)
    return f"${{python:{name_of(value)}}}"  # to be passed again, like a variable


def from_json(value: Any) -> Any:
    if type(value) is list:
        return [from_json(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    items = {key: from_json(item) for key, item in value.items()}
    with suppress(TypeError, ValueError):  # then it only looks like ours
        return next((TAGS[tag](items[tag]) for tag in TAGS if items.keys() == {tag}), items)
    return items

"""Plain mappings to checked dataclasses, with errors that name the key."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from maddpg.core.errors import MaddpgError, suggest
from maddpg.runs.config import Config

T = TypeVar("T")


def check(schema: type[T], values: Any, prefix: str = "") -> T:
    """Build `schema` from `values`. `prefix` goes before the key in an error."""
    try:
        return TypeAdapter(schema).validate_python(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(str(part) for part in problem["loc"])
        if problem["type"] == "unexpected_keyword_argument":
            known = [*dict(flatten(asdict(Config()))), *getattr(schema, "__dataclass_fields__", ())]
            raise MaddpgError(f"Unknown key '{prefix}{key}'. {suggest(key, known)}") from None
        if problem["type"] == "missing":
            raise MaddpgError(f"{prefix}{key} is missing.") from None
        given = str(problem["input"])[:80]
        raise MaddpgError(f"{prefix}{key}={given} is not valid. {problem['msg']}.") from None


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys with their values."""
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def merge(base: Mapping[str, Any], changes: Mapping[str, Any], dots: bool = False) -> dict:
    """`base` with `changes` laid over it, level by level. With `dots`, keys may be dotted."""
    merged = dict(base)
    for key, value in changes.items():
        if dots and "." in key:
            key, rest = key.split(".", 1)
            value = merge({}, {rest: value}, dots)
        if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            value = merge(merged[key], value)
        merged[key] = value
    return merged

"""Plain mappings to checked settings, with errors that name the key."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from maddpg.core.errors import MaddpgError, suggest

T = TypeVar("T")

CHECKED = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
Count = Annotated[int, Field(ge=1, le=10**12)]
Natural = Annotated[int, Field(ge=0, le=10**12)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]


def check(schema: type[T], values: Any, prefix: str = "") -> T:
    """Build `schema` from `values`. `prefix` goes before the key in an error."""
    try:
        return TypeAdapter(schema).validate_python(values)
    except ValidationError as error:
        problem = error.errors()[0]
        place = problem["loc"]
        key = ".".join(map(str, place if problem["type"] == "missing" else _path(values, place)))
        if problem["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
            known = [prefix + name for name in keys_of(schema)]
            hint = suggest(prefix + key, known)
            raise MaddpgError(f"Unknown key '{prefix}{key}'. {hint}") from None
        if problem["type"] == "missing":
            raise MaddpgError(f"{prefix}{key} is missing.") from None
        given = str(problem["input"])[:80]
        reason = problem["msg"].removeprefix("Value error, ")
        raise MaddpgError(f"{prefix}{key}={given} is not valid. {reason}.") from None


def _path(values: Any, place: Iterable[Any]) -> Iterator[Any]:
    """The parts of `place` that lead into `values`. The others name the members of a union."""
    for part in place:
        keys = range(len(values)) if isinstance(values, list | tuple) else values
        if isinstance(keys, Mapping | range) and part in keys:
            values = values[part]
            yield part


def keys_of(schema: Any) -> Iterator[str]:
    """The dotted keys of a class of settings."""
    members: Iterable[tuple[str, Any]] = ()
    if is_dataclass(schema):
        members = ((field.name, field.type) for field in fields(schema))
    elif isinstance(schema, type) and issubclass(schema, BaseModel):
        members = ((name, field.annotation) for name, field in schema.model_fields.items())
    for name, kind in members:
        yield from [f"{name}.{key}" for key in keys_of(kind)] or [name]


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

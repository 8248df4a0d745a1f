"""Plain mappings to checked settings, with errors that name the key."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import lru_cache
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from maddpg.core.errors import MaddpgError, hide, suggest

T = TypeVar("T")

CHECKED = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
Count = Annotated[int, Field(ge=1, le=10**12)]
Natural = Annotated[int, Field(ge=0, le=10**12)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]

# In the mappings under these keys, a dot is part of a name.
VERBATIM = ("env.kwargs.", "env.options.", "train.eval_kwargs.", "hydra.")
# What follows these is one name, even in a dotted key.
NAMED = (("env", "teams"), ("env", "limits"), ("seats",), ("labels",))


class Key(str):
    """A dotted key that remembers its parts, since those may hold dots or not be text."""

    path: tuple[Any, ...]

    def __new__(cls, path: tuple[Any, ...]) -> Self:
        key = super().__new__(cls, ".".join(map(str, path)))
        key.path = path
        return key

    def __reduce__(self) -> tuple[Any, ...]:
        return Key, (self.path,)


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
        given = hide(str(problem["input"]))[:80]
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


def flatten(values: Mapping[Any, Any], under: tuple = ()) -> Iterator[tuple[Key, Any]]:
    """Dotted keys with their values. `values` may have dotted keys too, at any level."""
    verbatim = f"{Key(under)}.".startswith(VERBATIM)
    for name, value in values.items():
        named = under in (("teams",), ("env", "entities")) and isinstance(value, Mapping)
        whole = named or verbatim or not isinstance(name, str)
        key = Key((*under, name)) if whole else split(name, under)
        if isinstance(value, Mapping) and value:
            yield from flatten(value, key.path)
        else:
            yield key, value


def split(name: str, under: tuple = ()) -> Key:
    return Key((*under, *name.path)) if isinstance(name, Key) else _split_text(name, under)


@lru_cache(4096, typed=True)
def _split_text(name: str, under: tuple) -> Key:
    path = (*under, *name.split("."))
    for section in (s for s in NAMED if path[: len(s)] == s and len(path) > len(s)):
        return Key((*section, str(Key(path[len(section) :]))))
    if path[:2] == ("env", "entities") and len(path) > 4:
        return Key((*path[:2], str(Key(path[2:-1])), path[-1]))
    return Key(path)


def merge(base: Mapping[str, Any], changes: Mapping[str, Any], dots: bool = False) -> dict:
    """`base` with `changes` laid over it, level by level. With `dots`, keys may be dotted."""
    merged = dict(base)
    for name, value in changes.items():
        key, *rest = split(name).path if dots else (name,)
        for part in reversed(rest):
            value = {part: value}
        if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            value = merge(merged[key], value)
        merged[key] = value
    return merged


def nest(values: Mapping[Any, Any]) -> dict[str, Any]:
    """`values` with a level for each part of a dotted key."""
    nested: dict[str, Any] = {}
    for key, value in flatten(values):
        level = nested
        for part in key.path[:-1]:
            if not isinstance(level.get(part), dict):
                level[part] = {}
            level = level[part]
        if not (isinstance(value, Mapping) and isinstance(level.get(key.path[-1]), dict)):
            level[key.path[-1]] = {} if isinstance(value, Mapping) else value
    return nested

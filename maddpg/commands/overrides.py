"""KEY=VALUE arguments. Hydra parses lists, mappings and sweeps, and YAML each value in them."""

import math
import os
import re
from ast import literal_eval
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from maddpg.core.checks import Key, check, flatten, nest
from maddpg.core.errors import MaddpgError
from maddpg.core.presets import dump_yaml, load_yaml

T = TypeVar("T")

PATH_KEY = re.compile(r"run_dir|resume|init|runs?|out|video|env\.id|.*\.run|seats\..*", re.DOTALL)
QUOTED = r"'(?:[^']|'')*'" + r'|"(?:[^"\\]|\\.)*"'
# Hydra's grammar rejects most characters and reads `no` as text, so it gets each word in hex.
REFERENCE, EMPTY = r"\$\{(?:[^{}]|\{[^{}]*\})*\}", r"(?<![^,:])(?=\s*(?:[,\]}]|$))"
WORD = re.compile(
    rf"(?<![^\s\[{{,:])(?:{QUOTED})|(?:{REFERENCE}|[^\[\]{{}},:\s])+|{EMPTY}", re.DOTALL
)
# Anything else is text, even where YAML would see a comment, an alias or a mapping.
MAYBE_NOT_TEXT = re.compile(r"~?|[-+]?\.?\w[\w.+:-]*(?<!:)", re.ASCII)


def divide(argument: str) -> tuple[str, str]:
    """Hydra's `+` before a key is allowed, and never needed."""
    key, equals, text = argument.partition("=")
    if not equals:
        raise MaddpgError(f"'{argument}' is not of the form key=value.")
    return key.lstrip("+"), text


def read(key: str, text: str) -> Any:
    if os.environ.get("WANDB_SWEEP_ID") and text.startswith(("[", "{")):
        with suppress(ValueError, SyntaxError):  # W&B writes Python, whose backslashes are escapes
            return literal_eval(text)
    try:
        if not PATH_KEY.fullmatch(key):
            return _value(text)
        if key == "runs" and text.startswith("[") and text.endswith("]"):
            return [_path(item.strip()) for item in choices(text[1:-1]) if item.strip()]
        return _path(text)
    except (ValueError, TypeError):
        raise MaddpgError(f"Cannot read '{key}={text}'. Check its brackets and quotes.") from None


def leaves(key: str, text: str) -> dict[str, Any]:
    """What one argument sets, by dotted keys. So a mapping leaves its keys' siblings alone."""
    value = read(key, text)
    return dict(flatten({key: value})) if isinstance(value, dict) else {key: value}


def values(arguments: Sequence[str]) -> dict[str, Any]:
    """The arguments as a mapping with dotted keys."""
    found: dict[str, Any] = {}
    for key, text in map(divide, arguments):
        if re.fullmatch(r"[\w./+-]+(,[\w./+-]+)+", text) and not PATH_KEY.fullmatch(key):
            raise MaddpgError(
                f"{key}={text} gives several values. Write a list as [a,b], and text as \"'a,b'\". "
                "To train with each in turn, add -m."
            )
        found |= leaves(key, text)
    return found


def settings(schema: type[T], arguments: Sequence[str]) -> T:
    """A command's checked settings."""
    return check(schema, nest(values(arguments)))


def written(key: Key, value: Any) -> str:
    """The argument that gives `key` this `value`. What dots cannot spell goes in braces."""
    inner = value
    for depth in range(len(key.path), 0, -1):
        for word in (str, _quote):
            argument = f"{Key(key.path[:depth])}={_text(inner, word)}"
            with suppress(MaddpgError):
                if [(k.path, v) for k, v in flatten(values([argument]))] == [(key.path, value)]:
                    return argument
        inner = {key.path[depth - 1]: inner}
    return argument


def parse(argument: str) -> Override | None:
    """None if Hydra's grammar rejects it."""
    with suppress(HydraException, RecursionError):
        return OverridesParser.create().parse_override(argument)
    return None


def choices(text: str) -> list[str]:
    """The values of a sweep such as `a,[b,c]`, or else the text alone."""
    found = _parse_encoded(text)
    if found is None or not found.is_sweep_override():
        return [text]
    return [_decoded(choice) for choice in found.sweep_string_iterator()]


def _parse_encoded(text: str) -> Override | None:
    encoded = WORD.sub(lambda word: "x" + os.fsencode(word[0]).hex(), text)
    return parse("key=" + re.sub(r"\s", " ", encoded).replace(",x}", "}"))


def _decoded(text: str) -> str:
    unescaped = text.replace("\\", "")
    return re.sub("x([0-9a-f]*)", lambda word: os.fsdecode(bytes.fromhex(word[1])), unescaped)


def _value(text: str) -> Any:
    if not text.lstrip().startswith(("[", "{")):
        return _scalar(text)
    if (found := _parse_encoded(text)) is None or found.is_sweep_override():
        raise ValueError(text)
    return _nested(found.value())


def _nested(value: Any) -> Any:
    if isinstance(value, list):
        return [_nested(item) for item in value if item != "x"]  # a comma may end a list
    if isinstance(value, dict):
        return {_nested(name): _nested(item) for name, item in value.items()}
    return _scalar(_decoded(value))


def _scalar(text: str) -> Any:
    text = text.strip()
    return load_yaml(text) if MAYBE_NOT_TEXT.fullmatch(text) and text != "None" else _path(text)


def _path(text: str) -> str | None:
    if text in ("None", "null"):  # W&B writes the first
        return None
    if not re.fullmatch(QUOTED, text, re.DOTALL):
        return text
    return text[1:-1].replace("''", "'") if text[0] == "'" else load_yaml(text)


def _text(value: Any, word: Callable[[str], str]) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{_text(k, word)}:{_text(value[k], word)}" for k in value) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(_text(item, word) for item in value)}]"
    return word(value) if isinstance(value, str) else dump_yaml(value, width=math.inf).split()[0]


def _quote(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"

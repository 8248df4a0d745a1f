"""KEY=VALUE arguments. A value means what it would in a YAML file, and needs fewer quotes."""

import math
import os
import re
from ast import literal_eval
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from maddpg.core.checks import Key, check, flatten, nest
from maddpg.core.errors import MaddpgError
from maddpg.core.presets import MAX_DEPTH, dump_yaml, load_yaml

T = TypeVar("T")

PATH_KEY = re.compile(r"run_dir|resume|init|runs?|out|video|env\.id|.*\.run|seats\..*", re.DOTALL)
QUOTED = r"'(?:[^']|'')*'" + r'|"(?:[^"\\]|\\.)*"'
MARK = re.compile(rf"(?<![^\s\[{{,:])(?:{QUOTED})|[\[\]{{}},]", re.DOTALL)
PAIR = re.compile(rf"\s*({QUOTED}|[^:]+?)\s*:(.*)", re.DOTALL)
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
            return [_path(item.strip()) for item in items(text[1:-1]) if item.strip()]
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


def items(text: str) -> list[str]:
    """What lies between the commas that are outside all brackets and quotes."""
    found, start, depth = [], 0, 0
    for mark in MARK.finditer(text):
        depth += (mark[0] in "[{") - (mark[0] in "]}")
        if depth > MAX_DEPTH:
            break
        if mark[0] == "," and not depth:
            found.append(text[start : mark.start()])
            start = mark.end()
    return [*found, text[start:]]


def _value(text: str, depth: int = 0) -> Any:
    text = text.strip()
    if not text.startswith(("[", "{")):
        return load_yaml(text) if MAYBE_NOT_TEXT.fullmatch(text) and text != "None" else _path(text)
    if text[0] + text[-1] not in ("[]", "{}") or depth > MAX_DEPTH:
        raise ValueError(text)
    inside = [item for item in items(text[1:-1]) if item.strip()]
    if text[0] == "[":
        return [_value(item, depth + 1) for item in inside]
    pairs = [pair.groups() for item in inside if (pair := PAIR.fullmatch(item))]
    if len(pairs) < len(inside):
        raise ValueError(text)
    return {_value(name, depth + 1): _value(item, depth + 1) for name, item in pairs}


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

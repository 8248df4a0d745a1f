"""KEY=VALUE arguments in Hydra's grammar, made to accept what people and sweeps really type."""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from maddpg.core.checks import check, merge
from maddpg.core.errors import MaddpgError

T = TypeVar("T")

PATH_KEYS = ("run_dir", "resume", "init", "run", "runs", "out", "video", "env.id")
LIST_ITEM = re.compile(r"""\s*(?:'[^']*'|"[^"]*"|[^,]+)""")
QUOTED = r"'[^']*'" + r'|"[^"]*"'
KEY = r"(?<=[{,])[\w./+\s-]+:"
WORD = r"""[^\s\[\]{},'"][^\[\]{},]*"""  # one bare value in a list, a mapping or a sweep


def tidy(argument: str, sweeping: bool = False) -> str:
    """Quote paths and other text that the grammar would reject, and read W&B's None as null."""
    key, equals, value = argument.partition("=")
    if not equals and not key.startswith("~"):
        raise MaddpgError(f"'{argument}' is not of the form key=value.")
    if value in ("None", "null"):
        return f"{key}=null"
    name = key.lstrip("+")
    is_path = name in PATH_KEYS or name.endswith(".run") or name.startswith("seats.")
    quoted = value[:1] in ("'", '"')
    if _parses(argument) and (quoted or not is_path or (sweeping and "," in value)):
        return argument
    if is_path and value.startswith("[") and value.endswith("]"):
        items = (item.strip().strip("'\"") for item in LIST_ITEM.findall(value[1:-1]))
        argument = f"{key}=[{','.join(_quote(item) for item in items if item)}]"
    elif sweeping and "," in value and name != "run_dir":
        choices = value[7:-1] if value.startswith("choice(") and value.endswith(")") else value
        argument = f"{key}={_quote_words(choices)}"
    elif is_path or not (quoted or value.startswith(("[", "{"))):
        argument = f"{key}={_quote(value)}"
    else:
        argument = f"{key}={_quote_words(value)}"
    if not _parses(argument):
        if not "".join([key, *re.findall(KEY, value)]).isascii():
            raise MaddpgError(f"Hydra takes only ASCII keys here. Set {name} in a YAML preset.")
        raise MaddpgError(f"Cannot read '{key}={value}'. Check its brackets and quotes.")
    return argument


def parse(argument: str) -> Override:
    return OverridesParser.create().parse_override(argument)


def values(arguments: Sequence[str]) -> dict[str, Any]:
    """The arguments as a mapping with dotted keys."""
    overrides = [parse(tidy(argument)) for argument in arguments]
    for override in overrides:
        if override.is_sweep_override():
            raise MaddpgError(f"{override.input_line} gives several values. Write a list as [a,b].")
    return {override.key_or_group: override.value() for override in overrides}


def settings(schema: type[T], arguments: Sequence[str]) -> T:
    """A command's checked settings."""
    return check(schema, merge({}, values(arguments), dots=True))


def written(value: Any) -> str:
    """`value` as it must be typed to be read back."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(written, value))}]"
    if isinstance(value, str):
        is_word = re.fullmatch(r"[\w./:-]+", value) and values([f"key={value}"])["key"] == value
        return value if is_word else _quote(value)
    return "null" if value is None else str(value).lower()


def _quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _quote_words(text: str) -> str:
    """Quote the values that the grammar rejects. Numbers stay numbers, and keys stay bare."""
    kept = f"{QUOTED}|{KEY}" if "{" in text else QUOTED

    def quote(found: re.Match[str]) -> str:
        word = found[1]
        return found[0] if word is None or _parses(f"key={word}") else _quote(word.rstrip())

    return re.sub(f"{kept}|({WORD})", quote, text)


def _parses(argument: str) -> bool:
    try:
        parse(argument)
    except HydraException:
        return False
    return True

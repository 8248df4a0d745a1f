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

PATH_KEYS = ("run_dir", "resume", "run", "runs", "out", "video", "env.id")
LIST_ITEM = re.compile(r"""\s*(?:'[^']*'|"[^"]*"|[^,]+)""")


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
    if value.startswith("[") and value.endswith("]"):
        if is_path:
            items = (item.strip().strip("'\"") for item in LIST_ITEM.findall(value[1:-1]))
            argument = f"{key}=[{','.join(_quote(item) for item in items if item)}]"
    elif is_path or not (quoted or value.startswith(("[", "{"))):
        argument = f"{key}={_quote(value)}"
    if not _parses(argument):
        raise MaddpgError(f"Cannot read '{argument}'. Check its brackets and quotes.")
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


def _quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _parses(argument: str) -> bool:
    try:
        parse(argument)
    except HydraException:
        return False
    return True

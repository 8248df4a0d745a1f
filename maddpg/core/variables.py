"""Values from environment variables, as in `${oc.env:TOKEN}`. Only such a reference is stored."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from maddpg.core.checks import Key, flatten, nest
from maddpg.core.errors import SECRETS, MaddpgError

# `python` stands for an object that was passed from Python, and that no file can hold.
REFERENCE = re.compile(r"\$\{\s*(?:oc\.env|python)\s*:\s*['\"]?(\w*)")
OTHER_KEY = re.compile(r"(?<!\\)\$\{([\w.]+)\}")
LABELS = ("name", "env.name", "agent.name")  # they exist to be written down, so they stay as given

References = dict[Key, Any]


class Stored(str):
    """Text from a run or a policy. It may be a stranger's, so it never names a variable to read."""


def map_texts(change: Callable[[str], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: map_texts(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_texts(change, item) for item in value)
    return change(value) if isinstance(value, str) else value


def as_stored(values: Any) -> Any:
    return map_texts(lambda text: Stored(text) if "${" in text else text, values)


def references_in(values: Mapping[str, Any]) -> References:
    return {
        key: value
        for key, value in flatten(values)
        if key not in (*LABELS, "run_dir") and REFERENCE.search(str(value))
    }


def reveal(values: Mapping[str, Any], interpolate: bool = False) -> tuple[dict, References]:
    """`values` with the variables read, and what to store for the keys that had them.

    With `interpolate`, `${other.key}` and the rest of OmegaConf's grammar count too.
    """
    filled = {key: fill(key, value, values, interpolate) for key, value in flatten(values)}
    inlined = map_texts(partial(_inlined, values), values) if interpolate else values
    return nest(filled), references_in(inlined)


def fill(key: Key, value: Any, values: Mapping[str, Any], interpolate: bool = False) -> Any:
    """What `value` stands for, at `key` among `values`."""

    def one(text: str) -> Any:
        if isinstance(text, Stored):
            if REFERENCE.search(text) and key not in LABELS:
                raise MaddpgError(
                    f"The run took {key} from {str(text)!r}, and did not store the value. Pass it "
                    f"again as {key}=... (from Python, in overrides)."
                )
            return str(text)
        text = _inlined(values, text) if interpolate else text
        names = REFERENCE.findall(text)
        if (names and key in LABELS) or not (names or (interpolate and "${" in text)):
            return text
        from omegaconf import OmegaConf, errors  # slow to import, and seldom needed

        for name in (name for name in names if name in os.environ):
            SECRETS[os.environ[name]] = f"${{oc.env:{name}}}"
        # A variable that came by way of another key would go unnoticed, so those keys are left out.
        others = {k: v for k, v in flatten(values) if not REFERENCE.search(str(v))}
        path = tuple(map(str, key.path))
        try:
            tree = nest({**(others if interpolate else {}), Key(path): text})
            found: Any = OmegaConf.create(tree, flags={"allow_objects": True})
            for part in path:
                found = found[part]
            return OmegaConf.to_object(found) if OmegaConf.is_config(found) else found
        except errors.OmegaConfBaseException as error:
            raise MaddpgError(f"{key}={text}: {str(error).splitlines()[0]}") from None

    return map_texts(one, value)


def _inlined(values: Mapping[str, Any], text: str, depth: int = 3) -> str:
    """If `text` leads to a variable, the same without the keys in between."""
    if isinstance(text, Stored) or not depth or not OTHER_KEY.search(text):
        return text
    known = {str(k): str(v) for k, v in flatten(values) if isinstance(v, str | int | float)}
    whole = OTHER_KEY.sub(lambda m: _inlined(values, known.get(m[1], m[0]), depth - 1), text)
    return whole if REFERENCE.search(whole) else text

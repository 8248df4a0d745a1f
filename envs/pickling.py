"""Sending a user's functions and classes to a process of our own."""

import dataclasses
import io
from typing import Any

import cloudpickle

from maddpg.core.errors import EnvError, describe

# Dataclasses compare these by identity. cloudpickle 2, which Hydra's Ray launcher demands, would
# copy them, and a class from the user's script would arrive without its fields.
MARKERS = ("MISSING", "_FIELD", "_FIELD_CLASSVAR", "_FIELD_INITVAR", "_HAS_DEFAULT_FACTORY")
_NAMES = {id(getattr(dataclasses, name)): name for name in MARKERS}


class _Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, value: Any) -> Any:
        if id(value) in _NAMES:
            return getattr, (dataclasses, _NAMES[id(value)])
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value)
    except Exception as error:
        raise EnvError(
            f"The environment cannot be sent to a process of its own: {describe(error)}. Its "
            "function must build a new environment each time, and not hold the same object."
        ) from error
    return file.getvalue()

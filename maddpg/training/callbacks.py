"""The user's functions that see each logged record."""

import json
import math
from collections.abc import Sequence
from typing import Any

from maddpg.acting.policy import Policy
from maddpg.core.user_code import UserCodeError, blame, name_of, resolve


class Callbacks:
    def __init__(self, given: Sequence[Any]) -> None:
        self.functions = [resolve(each, "train.callbacks") for each in given]

    def __bool__(self) -> bool:
        return bool(self.functions)

    def __call__(self, record: dict[str, Any], policy: Policy) -> bool:
        """Adds their keys to `record`. Returns whether any of them asks to stop."""
        stop, ours = False, dict(record)
        for function in self.functions:
            label, seen = f"The callback {name_of(function)}", dict(record)
            with blame(label):
                stop |= bool(function(seen, policy))
            # Our own keys stay as measured: resuming and reports rely on them.
            record |= {str(k): _loggable(v, k, label) for k, v in seen.items() if k not in ours}
        return stop


def _loggable(value: Any, key: Any, label: str) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, float) and not math.isfinite(value):
        return None
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UserCodeError(
            f"{label} set '{key}' to a {type(value).__name__}, which cannot be logged: {error}."
        ) from error
    return value

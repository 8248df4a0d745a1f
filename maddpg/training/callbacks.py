"""The user's functions that see each logged record."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from maddpg.acting.policy import Policy
from maddpg.core.user_code import blame, name_of, resolve


class Callbacks:
    def __init__(self, given: Sequence[Any]) -> None:
        self.functions = [resolve(each, "train.callbacks") for each in given]

    def __bool__(self) -> bool:
        return bool(self.functions)

    def __call__(
        self, record: dict[str, Any], policy: Policy, warn: Callable[[str, str], None]
    ) -> bool:
        """Adds their keys to `record`. Returns whether any of them asks to stop."""
        stop, ours = False, {*record, "eval_score"}
        for function in self.functions:
            label, seen = f"The callback {name_of(function)}", dict(record)
            with blame(label):
                answer = function(seen, policy)
            # Whatever a user's object raises here, it is not worth a run.
            try:
                stop |= bool(answer)
            except Exception:
                warn("callback", f"{label} returned a value that is neither true nor false.")
            # Our own keys stay as measured: resuming and reports rely on them.
            for key in (key for key in seen if key not in ours):
                try:
                    text = json.dumps(seen[key], default=lambda value: value.tolist())
                    record[str(key)] = json.loads(text, parse_constant=lambda _: None)  # NaN: null
                except Exception:
                    problem = f"set '{key}' to a {type(seen[key]).__name__}, which cannot be logged"
                    warn(f"callback/{key}", f"{label} {problem}.")
        return stop

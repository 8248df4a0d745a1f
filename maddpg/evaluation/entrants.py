"""Who takes part in cross-play, and the task that they have in common."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from maddpg.acting.policy import Policy
from maddpg.acting.policy_mapping import RANDOM, sampling
from maddpg.core.errors import MaddpgError
from maddpg.core.files import expanded
from maddpg.core.text import printable
from maddpg.envs.config import EnvConfig, changes_task
from maddpg.evaluation.sources import env_config


class Entrant(NamedTuple):
    source: str
    label: str
    policy: Policy | None  # None plays at random


def find_entrants(runs: Sequence[str], network: Any, sample: bool | None) -> list[Entrant]:
    """A `policies` folder stands for its snapshots, and so does a run that is listed alone."""
    sources = []
    for run in runs:
        folder = Path(run, "policies") if len(runs) == 1 else Path(run)
        sources += [run] if run == RANDOM else _snapshots(folder) or _snapshots(Path(run)) or [run]
    players = {s: None if s == RANDOM else Policy.load(s, network) for s in sources}
    policies: Any = sampling(players, sample).values()
    places = [s if s == RANDOM else os.path.abspath(os.path.expanduser(s)) for s in sources]
    for source, place in zip(sources, places, strict=True):
        if places.count(place) > 1:
            raise MaddpgError(f"runs lists {printable(source)} more than once.")
    if len(sources) < 2:
        raise MaddpgError(
            "Cross-play needs two players or more. List them as runs=[A,B], or give one run with "
            "several snapshots (policies/step_N)."
        )
    shared = os.path.commonpath([os.path.dirname(place) for place in places if place != RANDOM])
    labels = [place if place == RANDOM else os.path.relpath(place, shared) for place in places]
    if len(set(labels)) < len(labels):  # a folder called "random"
        labels = sources
    return list(map(Entrant, sources, labels, policies))


def common_task(entrants: Sequence[Entrant], changes: Mapping[str, Any]) -> EnvConfig:
    """The environment that all trained on, after the user's `env.*` `changes`."""
    tasks = {e.source: env_config(e.source, e.policy, changes) for e in entrants if e.policy}
    first, task = next(iter(tasks.items()))
    for source, other in tasks.items():
        for key in filter(changes_task, (field.name for field in fields(task) if field.compare)):
            ours, theirs = getattr(task, key), getattr(other, key)
            # Where "auto" reads a Tuple otherwise, the policies do not fit their seats.
            if ours != theirs and not (key == "tuple_of" and "auto" in (ours, theirs)):
                raise MaddpgError(
                    f"These runs are of different tasks: env.{key} is {ours!r} in "
                    f"{printable(first)}, and {theirs!r} in {printable(source)}."
                )
    trained = {str(e.policy._env.get("id")) for e in entrants if e.policy}
    # One file may be named from further up, or as a module.
    spellings = [re.sub(r"[./]+", ".", f".{name}".replace(".py:", ":")) for name in trained]
    if not all(max(spellings, key=len).endswith(each) for each in spellings):
        # env.id= may have been given only to confirm the code.
        warning = f"These runs trained on {' and '.join(sorted(trained))}. All play on {task.id}."
        print(printable(f"Warning: {warning}"), file=sys.stderr)
    return replace(task, vectorized=all(other.vectorized for other in tasks.values()))


def _snapshots(folder: Path) -> list[str]:
    names = [path.name for path in expanded(folder).glob("step_*")]
    steps = {name: int(found[1]) for name in names if (found := re.fullmatch(r"step_(\d+)", name))}
    return [str(folder / name) for name in sorted(steps, key=steps.__getitem__)]

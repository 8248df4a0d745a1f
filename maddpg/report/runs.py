"""Finds run folders and reads them. A damaged file becomes a stated problem, not an error."""

import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from maddpg.core.checks import flatten
from maddpg.core.errors import MaddpgError
from maddpg.core.presets import load_yaml
from maddpg.core.text import printable
from maddpg.settings.migrations import upgrade_settings

RUN_FILES = ("config.yaml", "metrics.jsonl", "summary.json")
METRICS = ("env_steps", "seconds", "score", "eval_score")


@dataclass
class Run:
    folder: Path
    settings: dict[str, str] = field(default_factory=dict)  # by dotted key; empty if unreadable
    written: set[str] = field(default_factory=set)  # the keys that its file has
    summary: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, np.ndarray] = field(default_factory=dict)  # NaN where a line has no value
    problems: list[str] = field(default_factory=list)

    @property
    def status(self) -> str:
        return str(self.summary.get("status", "unknown")) if self.settings else "unreadable"

    @property
    def finished(self) -> bool:
        return self.status == "finished"

    def result(self, key: str) -> float:
        """A number from the summary, or NaN."""
        return _number(self.summary.get(key))

    def curve(self, x: str, y: str) -> tuple[np.ndarray, np.ndarray]:
        """The logged points that have both values, in order of `x`."""
        known = np.flatnonzero(~np.isnan(self.metrics[x]) & ~np.isnan(self.metrics[y]))
        known = known[np.argsort(self.metrics[x][known], kind="stable")]
        return self.metrics[x][known], self.metrics[y][known]


def find_runs(paths: Sequence[Path]) -> list[Run]:
    """Every run in or under `paths`, once each however it is reached."""
    runs: list[Run] = []
    seen: set[Path] = set()

    def list_unsearchable(error: OSError) -> None:
        runs.append(Run(Path(error.filename), problems=[f"cannot be searched: {error.strerror}"]))

    for path in paths:
        if not os.path.isdir(path):
            fault = "is not a folder" if os.path.exists(path) else "does not exist"
            raise MaddpgError(printable(f"Cannot report on '{path}': it {fault}."))
        for name, children, files in os.walk(path, onerror=list_unsearchable, followlinks=True):
            folder = Path(name)
            if folder.resolve() in seen:
                children.clear()
                continue
            seen.add(folder.resolve())
            is_run = any(file in files for file in RUN_FILES)
            # Hydra's hidden folder, W&B's and a run's own parts may hold a config.yaml too.
            parts = ("checkpoint", "policies") if is_run else ()
            children[:] = sorted(
                child
                for child in children
                if not child.startswith(".")
                and child not in parts
                and (child != "wandb" or os.path.exists(folder / child / "metrics.jsonl"))
            )
            if is_run:
                runs.append(read_run(folder))
    if not runs:
        places = printable(", ".join(f"'{path}'" for path in paths)) or "an empty list of folders"
        raise MaddpgError(f"No runs found in {places}. A run folder holds {', '.join(RUN_FILES)}.")
    return runs


def read_run(folder: Path) -> Run:
    run = Run(folder)

    def read(name: str, parse: Callable[[str], Any]) -> Any:
        try:
            return parse((folder / name).read_text(encoding="utf-8-sig", errors="replace"))
        except FileNotFoundError:
            run.problems.append(f"{name} is missing")
        except (OSError, ValueError, RecursionError) as error:
            run.problems.append(f"{name} is unreadable ({' '.join(str(error).split())[:200]})")
        return None

    run.settings, run.written = read("config.yaml", _parse_settings) or ({}, set())
    if run.settings and (folder / "chosen.json").exists():  # seeds may have chosen differently
        chosen = read("chosen.json", _parse_json) or {}
        fitted = {(str(key), as_text(x)) for key, x in flatten(chosen)} & run.settings.items()
        run.settings |= {key: "fitted" for key, _ in fitted}
    run.summary = read("summary.json", _parse_json) or {}
    lines = read("metrics.jsonl", str.splitlines) or []
    rows = [_parse_line(line) for line in lines if line.strip()]
    run.metrics = {
        key: np.array([_number(row.get(key)) for row in rows if row is not None]) for key in METRICS
    }
    earlier = run.metrics["env_steps"] < run.result("scored_since")  # against another opponent
    run.metrics["eval_score"][earlier] = math.nan
    if damaged := rows[:-1].count(None):  # a last line that was cut off is normal
        run.problems.append(f"skipped {damaged} damaged line(s) of metrics.jsonl")
    if run.summary and run.summary.get("status") != "finished":
        status = run.summary.get("status", "status unknown")
        run.problems.append(f"{status}: {run.summary.get('error') or 'it has not finished'}")
    elif run.finished and math.isnan(run.result("eval_score")):
        run.problems.append("it has no finite eval_score")
    for name, cost in costs.items() if isinstance(costs := run.summary.get("costs"), dict) else ():
        own = cost if isinstance(cost, dict) else {}
        if own.get("bound") is not None and not _number(own.get("mean")) <= _number(own["bound"]):
            run.problems.append(f"it does not keep env.limits.{name} in its test episodes")
    if run.result("eval_cut_off") > 0:
        run.problems.append("its score is of episodes that were cut off")
    return run


def _parse_json(text: str) -> dict:
    return _mapping(json.loads(text))


def _parse_settings(text: str) -> tuple[dict[str, str], set[str]]:
    stored = _mapping(load_yaml(text))
    settings: dict[str, str] = {
        key: as_text(value) for key, value in flatten(upgrade_settings(stored)) if value != {}
    }
    return settings, {key for key, _ in flatten(stored)}


def as_text(value: Any) -> str:
    """Equal settings give equal text, whether written as 1 or 1.0."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_text, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(sorted(f"{key}:{as_text(item)}" for key, item in value.items())) + "}"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def _parse_line(line: str) -> dict[str, Any] | None:
    try:
        return _mapping(json.loads(line))
    except (ValueError, RecursionError):
        return None


def _mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not value:
        raise ValueError("it holds no keys and values")
    return value


def _number(value: Any) -> float:
    is_finite = type(value) in (int, float) and abs(value) <= sys.float_info.max
    return float(value) if is_finite else math.nan

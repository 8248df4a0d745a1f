"""The settings of `benchmark`."""

from collections.abc import Collection, Iterable
from dataclasses import field
from typing import Annotated, Any

from pydantic import AfterValidator
from pydantic.dataclasses import dataclass

from maddpg.core.checks import CHECKED, Count, Positive, Seed, flatten
from maddpg.core.errors import MaddpgError, suggest

Dotted = Annotated[dict[str, Any], AfterValidator(lambda values: dict(flatten(values)))]


@dataclass(config=CHECKED)
class BenchmarkConfig:
    what: str | list[str] = field(default_factory=lambda: ["update", "loop", "collect"])
    agents: Count = 3
    batch: Count = 1024
    seconds: Positive = 2.0  # for each contender in each round
    rounds: Count = 3
    device: str = "cpu"
    peers: dict[str, str] = field(default_factory=dict)  # name -> command line
    steps: list[Count] = field(default_factory=lambda: [100_000, 1_000_000])
    env: str = "mpe/spread"
    agent: str | None = None  # null: what a user gets who names none
    seeds: list[Seed] = field(default_factory=list)  # empty: five for what=suite, and else one
    jobs: Count = 1  # runs at a time, for what=paper, suite, scoreboard and algorithms
    tasks: list[str] = field(default_factory=list)  # for those; empty for all
    algorithms: list[str] = field(default_factory=list)  # empty for each task's usual ones
    episodes: Count = 100
    target: float | None = None
    at: list[Positive] = field(default_factory=list)
    overrides: Dotted = field(default_factory=dict)
    cells: str | None = None  # where what=suite and scoreboard keep runs. null: runs/ and its name
    released: str | None = None  # another checkout of maddpg, to compare whole runs with
    window: Positive = 15.0  # the seconds of training that what=vmas and cores time
    stop_at: dict[str, Positive] = field(default_factory=dict)  # name -> a multiple of our time
    out: str | None = None


def check_known(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in (name for name in names if name not in known):
        raise MaddpgError(f"This benchmark has no {kind} '{name}'. {suggest(name, set(known))}")

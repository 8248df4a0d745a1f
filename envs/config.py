"""The `env.*` settings."""

from collections.abc import Mapping
from dataclasses import field
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, Field
from pydantic.dataclasses import dataclass

from maddpg.core.checks import CHECKED
from maddpg.core.exact import from_json
from maddpg.core.spaces.entities import Block


def _plain(value: Any) -> Any:
    """NumPy's values as Python's, so that they can be saved with the run."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value


MOST_WORKERS = 256
Keywords = Annotated[dict[str, Any], AfterValidator(_plain), AfterValidator(from_json)]
Bound = Annotated[float, Field(ge=-1e20, le=1e20)]
Range = Bound | Annotated[list[Bound], Field(min_length=2, max_length=2)]


@dataclass(config=CHECKED)
class EnvConfig:
    name: str = "custom"  # the preset, as a label
    id: str | None = None  # a registered id, or file.py:function
    kwargs: Keywords = field(default_factory=dict)  # keywords for the environment's function
    options: Keywords = field(default_factory=dict)  # for every reset(options=...)
    # SuperSuit's or PettingZoo's, by name.
    wrappers: list[str | dict[str, Keywords | None]] = field(default_factory=list)
    # The latest frames of an image that are observed together.
    frame_stack: Annotated[int, Field(ge=1, le=64)] = 1
    max_steps: Annotated[int, Field(ge=1)] | None = None  # truncate longer episodes
    action_range: Range | None = None  # bounds for a Box that has none: 5 is [-5, 5]
    # What a Gymnasium environment's Tuples hold.
    tuple_of: Literal["auto", "agents", "parts"] = "auto"
    # The sets of rows that agent.encoder=entities reads.
    entities: dict[str, Block] = field(default_factory=dict)
    num_envs: Annotated[int, Field(ge=1, le=65_536)] = 8  # copies that step together
    # Processes for the copies. 0: this one.
    workers: Annotated[int, Field(ge=0, le=MOST_WORKERS)] = 0
    workers_on: Literal["processes", "ray"] = "processes"  # what the workers are
    isolated: bool | None = None  # a process for each copy; null: if copies disturb each other
    vectorized: bool = False  # train on our batched copy of an mpe2 task
    # Who wins together: each name's agents or patterns.
    teams: dict[str, list[str]] = field(default_factory=dict)
    score: Literal["mean", "max", "sum"] = "mean"  # of the returns of one team's agents
    solved_score: float | None = None  # the mean of 100 training episodes that counts as solved
    # The most that each of these costs, or metrics, may be in a mean episode.
    limits: dict[str, Bound] = field(default_factory=dict)
    references: Any = field(default_factory=dict, compare=False)  # what `plain` gives for secrets

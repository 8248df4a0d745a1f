"""The `env.*` settings."""

from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

CHECKED = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


@dataclass(config=CHECKED)
class EnvConfig:
    name: str = "custom"  # the preset, as a label
    id: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: list[str | dict[str, dict[str, Any] | None]] = field(default_factory=list)
    frame_stack: Annotated[int, Field(ge=1, le=64)] = 1  # images only; stored once a frame
    max_steps: Annotated[int, Field(ge=1)] | None = None  # truncate longer episodes
    num_envs: Annotated[int, Field(ge=1, le=65_536)] = 8
    workers: Annotated[int, Field(ge=0, le=256)] = 0  # 0 steps every copy in this process
    twin: bool = False  # train on the batched twin of an mpe2 task
    teams: dict[str, list[str]] = field(default_factory=dict)  # name -> agents or patterns
    score: Literal["mean", "max", "sum"] = "mean"  # over the returns of one team's agents
    solved_score: float | None = None  # for the mean of the last 100 training episodes

"""The settings of `report`."""

from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass

from maddpg.core.checks import CHECKED

Format = Literal["png", "pdf", "svg"]
Level = float | str  # a score, or who plays for it


@dataclass(config=CHECKED)
class ReportConfig:
    runs: str | list[str]
    out: str = "report"
    formats: Format | list[Format] = field(default_factory=lambda: ["png", "pdf", "svg"])
    labels: dict[str, str] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)
    baselines: dict[str, Level | dict[str, Level]] = field(default_factory=dict)
    episodes: Annotated[int, Field(ge=1, le=10**6)] | None = None  # null: each run's own
    env: dict[str, Any] = field(default_factory=dict)  # changes to the task that it plays

"""The settings of `crossplay`."""

from dataclasses import field
from typing import Any

from pydantic.dataclasses import dataclass

from maddpg.core.checks import CHECKED, Count, Seed
from maddpg.evaluation.config import EpisodeCount, OwnNetworks


@dataclass(config=CHECKED)
class CrossplayConfig:
    runs: str | list[str]
    episodes: EpisodeCount = 100
    seed: Seed = 0
    sample: bool | None = None  # null: as each policy was saved
    out: str = "crossplay"
    max_steps: Count | None = None
    env: dict[str, Any] = field(default_factory=dict)
    agent: OwnNetworks = field(default_factory=OwnNetworks)

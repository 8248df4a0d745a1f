"""The settings of the commands that work on saved runs."""

from dataclasses import field
from typing import Annotated, Any

from pydantic import Field
from pydantic.dataclasses import dataclass

from maddpg.core.checks import CHECKED, Count, Seed
from maddpg.core.user_code import Code

EpisodeCount = Annotated[int, Field(ge=1, le=10**6)]
MAX_STEPS = 10_000  # a greedy policy may never end an episode that has no time limit


@dataclass(config=CHECKED)
class OwnNetworks:
    """The user's modules that the policies were trained with."""

    actor_network: Code | list[Code] | None = None


@dataclass(config=CHECKED)
class EvaluateConfig:
    run: str
    episodes: EpisodeCount = 100
    seed: Seed = 0
    sample: bool | None = None  # stochastic policies draw their actions; null: as saved
    seats: dict[str, str] = field(default_factory=dict)
    out: str | None = None
    video: str | None = None
    video_frames: Annotated[int, Field(ge=1, le=5000)] = 300
    window: bool = False
    max_steps: Count | None = None  # null: MAX_STEPS, or env.max_steps if that is more
    env: dict[str, Any] = field(default_factory=dict)
    agent: OwnNetworks = field(default_factory=OwnNetworks)


@dataclass(config=CHECKED)
class BestResponseConfig:
    run: str
    team: str  # the one that is frozen
    episodes: EpisodeCount = 200
    seed: Seed = 0
    out: str | None = None  # null: best_response.json in the new run's folder
    max_steps: Count | None = None
    # Changes to the run's settings, for training the opponent.
    run_dir: str | None = None
    device: str = "auto"
    env: dict[str, Any] = field(default_factory=dict)
    agent: dict[str, Any] = field(default_factory=dict)
    teams: dict[str, dict[str, Any]] = field(default_factory=dict)
    train: dict[str, Any] = field(default_factory=dict)
    logger: dict[str, Any] = field(default_factory=dict)

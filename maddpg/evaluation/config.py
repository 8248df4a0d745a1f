"""The settings of the commands that work on saved runs."""

from dataclasses import field
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic.dataclasses import dataclass

from maddpg.core import files
from maddpg.core.checks import CHECKED, Count, Fraction, Key, Seed
from maddpg.core.user_code import Code
from maddpg.core.variables import fill
from maddpg.envs.scenarios import Split


def _check_out(name: str) -> str:
    path = files.expanded(name)
    if path.is_dir() or any(folder.is_file() for folder in path.parents):
        raise ValueError("It is a folder, or lies in none. Name a file, such as result.json")
    return name


OutFile = Annotated[str, AfterValidator(_check_out)]
EpisodeCount = Annotated[int, Field(ge=1, le=10**6)]
# A greedy policy may never end an episode that has no time limit. So all are cut at the first of
# these, unless one that is played on alone ends before the second.
MAX_STEPS, LONGEST_EPISODE = 10_000, 1_000_000


@dataclass(config=CHECKED)
class OwnNetworks:
    """The user's modules that the policies were trained with."""

    actor_network: Code | list[Code] | None = None


@dataclass(config=CHECKED)
class EvaluateConfig:
    run: str
    episodes: EpisodeCount | None = None  # null: 100, or each listed scenario once
    split: Split | None = None
    seed: Annotated[Seed, BeforeValidator(lambda seed: fill(Key(("seed",)), seed, {}))] = 0
    sample: bool | None = None  # stochastic or greedy actions; null: as saved
    message_loss: Fraction | None = None  # the share of messages that is lost; null: as in training
    seats: dict[str, str] = field(default_factory=dict)
    out: OutFile | None = None
    baseline: str | None = None  # a script or a run, scored on the same episodes
    fallback: str | None = None  # a script for the steps whose inputs are unfamiliar
    record: OutFile | None = None
    plot: OutFile | None = None
    video: str | None = None
    video_frames: Annotated[int, Field(ge=1, le=5000)] = 300
    window: bool = False
    max_steps: Count | None = None  # cut off longer episodes
    env: dict[str, Any] = field(default_factory=dict)
    agent: OwnNetworks = field(default_factory=OwnNetworks)


@dataclass(config=CHECKED)
class BestResponseConfig:
    run: str
    team: str | None = None  # the one that is frozen, for a trained opponent
    episodes: EpisodeCount = 200
    seed: Seed = 0
    out: OutFile | None = None  # null: best_response.json in the new run's folder
    max_steps: Count | None = None
    # Changes to the run's settings, for training the opponent.
    run_dir: str | None = None
    device: str = "auto"
    env: dict[str, Any] = field(default_factory=dict)
    agent: dict[str, Any] = field(default_factory=dict)
    teams: dict[str, dict[str, Any]] = field(default_factory=dict)
    train: dict[str, Any] = field(default_factory=dict)
    logger: dict[str, Any] = field(default_factory=dict)

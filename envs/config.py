"""The `env.*` settings."""

from collections.abc import Mapping
from dataclasses import field
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field
from pydantic.dataclasses import dataclass

from maddpg.core.checks import CHECKED
from maddpg.core.errors import MaddpgError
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


def _listed(scenarios: Any) -> Any:
    given = list(scenarios) if isinstance(scenarios, range | tuple) else scenarios
    if not isinstance(given := _plain([] if given is None else given), list):
        raise ValueError("Give a list of seeds or of options, such as [1,2] or [{week:1},{week:2}]")
    for item in given:
        if isinstance(item, bool) or not isinstance(item, int | Mapping):
            raise ValueError(f"{item!r} is neither a seed nor a mapping of options for reset()")
    return given


MOST_WORKERS, MOST_AGENTS = 256, 2048
Keywords = Annotated[dict[str, Any], AfterValidator(_plain), AfterValidator(from_json)]
Bound = Annotated[float, Field(ge=-1e20, le=1e20)]
SEEDS, MOST_SCENARIOS = 2**32, 10_000
Scenario = Annotated[int, Field(ge=0, lt=SEEDS)] | Keywords
ScenarioList = Annotated[list[Scenario], Field(max_length=MOST_SCENARIOS), BeforeValidator(_listed)]
Range = Bound | Annotated[list[Bound], Field(min_length=2, max_length=2)]


@dataclass(config=CHECKED)
class Scenarios:
    """An integer is a seed for `reset`, and a mapping is its `options`."""

    train: ScenarioList = field(default_factory=list)  # the seeds or options that training plays
    validation: ScenarioList = field(default_factory=list)  # those that pick `policies/best`
    test: ScenarioList = field(default_factory=list)  # those of the final score

    def __post_init__(self) -> None:
        splits: dict[str, str] = {}
        for split, scenarios in vars(self).items():
            for scenario in scenarios:
                if (key := _canonical(scenario)) in splits and split != "train":
                    where = f"both {splits[key]} and {split}" if splits[key] != split else None
                    raise MaddpgError(
                        f"env.scenarios has {scenario} in {where or f'{split} twice'}. A score "
                        "must come from episodes that had no other use, so list it once."
                    )
                splits[key] = split

    def played(self, split: str) -> list[Scenario]:
        """A split with no list takes new seeds, and any options of the split before it."""
        if listed := getattr(self, split):
            return listed
        earlier = self.validation if split == "test" and self.validation else self.train
        return [each for each in earlier if self.train and not isinstance(each, int)]

    @property
    def options(self) -> list[dict[str, Any]]:
        return [x for x in self.train + self.validation + self.test if not isinstance(x, int)]

    @property
    def has_options(self) -> bool:
        return bool(self.options)


def _canonical(value: Any) -> str:
    if isinstance(value, Mapping):
        return str(sorted((str(key), _canonical(item)) for key, item in value.items()))
    if isinstance(value, list | tuple):
        return str([_canonical(item) for item in value])
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


@dataclass(config=CHECKED)
class EnvConfig:
    name: str = "custom"  # the preset, as a label
    id: str | None = None  # a registered id, or file.py:function
    kwargs: Keywords = field(default_factory=dict)  # keywords for the environment's function
    options: Keywords = field(default_factory=dict)  # for every reset(options=...)
    scenarios: Scenarios = field(default_factory=Scenarios)
    # SuperSuit's or PettingZoo's, by name.
    wrappers: list[str | dict[str, Keywords | None]] = field(default_factory=list)
    # The latest frames of an image that are observed together.
    frame_stack: Annotated[int, Field(ge=1, le=64)] = 1
    max_steps: Annotated[int, Field(ge=1)] | None = None  # truncate longer episodes
    # The most agents that are alive at once, if their names are not known in advance.
    max_agents: Annotated[int, Field(ge=1, le=MOST_AGENTS)] | None = None
    action_range: Range | None = None  # bounds for a Box that has none: 5 is [-5, 5]
    # What a Gymnasium environment's Tuples hold.
    tuple_of: Literal["auto", "agents", "parts"] = "auto"
    # The sets of rows that agent.encoder=entities reads.
    entities: dict[str, Block] = field(default_factory=dict)
    num_envs: Annotated[int, Field(ge=1, le=65_536)] = 8  # parallel environments
    # Processes that step them. 0: this one.
    workers: Annotated[int, Field(ge=0, le=MOST_WORKERS)] = 0
    workers_on: Literal["processes", "ray"] = "processes"  # what the workers are
    isolated: bool | None = None  # a process for each; null: if they disturb each other
    vectorized: bool = False  # train on our batched version of an mpe2 task
    # Who wins together: each name's agents or patterns.
    teams: dict[str, list[str]] = field(default_factory=dict)
    score: Literal["mean", "max", "sum"] = "mean"  # of the returns of one team's agents
    solved_score: float | None = None  # the mean of 100 training episodes that counts as solved
    # The most that each of these costs, or metrics, may be in a mean episode.
    limits: dict[str, Bound] = field(default_factory=dict)
    references: Any = field(default_factory=dict, compare=False)  # what `plain` gives for secrets

    def teams_of(self, agent: str) -> list[str]:
        return [
            team
            for team, patterns in self.teams.items()
            if any(agent == pattern or fnmatchcase(agent, pattern) for pattern in patterns)
        ]


# These keys leave the task as it is. Any other changes it.
TRAINING_KEYS = {"name", "entities", "solved_score", "limits"}
TRAINING_KEYS |= {"num_envs", "workers", "workers_on", "isolated", "vectorized"}


def changes_task(key: str) -> bool:
    """`key` is dotted, and comes without `env.`."""
    return key.partition(".")[0] not in TRAINING_KEYS

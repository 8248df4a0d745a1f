"""Every setting of a training run. Those under `agent` are in each algorithm's own file."""

from collections.abc import Mapping
from dataclasses import field, fields, is_dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic.dataclasses import dataclass

from maddpg.core.checks import (
    CHECKED,
    Count,
    Fraction,
    Key,
    Natural,
    Positive,
    Seed,
    flatten,
    merge,
)
from maddpg.core.errors import hide
from maddpg.core.exact import to_json
from maddpg.core.user_code import Code, CodeOrPath, name_of
from maddpg.core.variables import References
from maddpg.envs.config import EnvConfig, Keywords

DEFAULT_AGENT = {"name": "maddpg", "algorithm": "maddpg"}
VERBATIM = ("kwargs", "options", "eval_kwargs")
UNSTORED = ("references", "choices", "origins", "recipe")


def _listed(value: Any) -> Any:
    return [value] if callable(value) or isinstance(value, str) else value or []


@dataclass(config=CHECKED)
class TeamConfig:
    """Who plays for a team, or for one agent. Any agent setting may stand beside these keys."""

    agent: str | None = None  # an agent preset, or "random"
    run: str | None = None  # frozen from this run or policy folder
    script: Code | None = None  # a function from its agents' observations to their actions
    pool: str | None = None  # past snapshots of this other team
    pool_size: Annotated[int, Field(ge=1, le=64)] = 8  # the snapshots that the pool keeps
    pool_every: Count = 10_000  # steps between snapshots
    pool_random: Fraction = 0.0  # the share of episodes that the pool plays at random

    @property
    def learns(self) -> bool:
        return self.agent != "random" and all(x is None for x in (self.run, self.script, self.pool))


@dataclass(config=CHECKED)
class TrainConfig:
    # The budget, summed over the parallel environments. 0 learns from `init` alone.
    steps: Natural = 100_000
    episodes: Count | None = None  # ends the run after so many
    stop_when_solved: bool = False  # ends the run at `env.solved_score`
    max_seconds: Positive | None = None  # ends the run after so long, evaluation included
    log_every: Count = 1000  # steps between records
    eval_every: Count = 10_000  # steps between validations
    # The episodes of a validation. 0 turns evaluation off.
    eval_episodes: Annotated[int, Field(ge=0, le=10**6)] = 10
    # Of the run's steps, about the most for all evaluation. null: no bound.
    eval_share: Annotated[float, Field(gt=0, le=1000)] | None = None
    # Who plays for the other teams that learn, when scoring.
    eval_opponent: Literal["trained", "random"] = "trained"
    eval_sample: bool | None = None  # stochastic play when scoring. null: automatic
    eval_kwargs: Keywords = field(default_factory=dict)  # laid over `env.kwargs` when scoring
    # A script or a run that is scored on the same episodes. null: `init`, if that is a script.
    baseline: CodeOrPath | None = None
    snapshot_every: Count | None = None  # steps between snapshots. null: a tenth of the budget
    checkpoint_every: Count | None = None  # steps between saves. null: by the clock
    # Torch's threads. null: by the update's size.
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    # Compile the update. auto: if the run is long enough to gain.
    compile: bool | Literal["auto"] = "auto"
    # Functions of yours, called with each record.
    callbacks: Annotated[list[Code], BeforeValidator(_listed)] = field(default_factory=list)


@dataclass(config=CHECKED)
class LoggerConfig:
    # Where metrics go, beside the run folder.
    name: Literal["local", "wandb", "tensorboard"] = "local"
    project: str = "maddpg"  # W&B's project
    entity: str | None = None  # W&B's user or team. null: your own
    group: str | None = None  # W&B's group. null: the experiment, or else the presets
    mode: Literal["online", "offline"] | None = None  # null: as WANDB_MODE says
    video: bool = True  # send videos to W&B


@dataclass(config=CHECKED)
class Config:
    name: str | None = None  # the experiment, as a label
    seed: Seed = 0  # decides the first weights, the exploration and the episodes
    run_dir: str | None = None  # the run's folder. null: a new one under runs/
    init: CodeOrPath | None = None  # to start from: a run, a policy, a script or a table of steps
    # Auto, cpu, cuda or cuda:N.
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    env: EnvConfig = field(default_factory=EnvConfig)
    agent: Annotated[dict[str, Any], AfterValidator(lambda own: DEFAULT_AGENT | own)] = field(
        default_factory=DEFAULT_AGENT.copy
    )
    teams: dict[str, dict[str, Any]] = field(default_factory=dict)  # name -> TeamConfig keys
    train: TrainConfig = field(default_factory=TrainConfig)
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    references: Any = field(default_factory=dict, compare=False)  # what `plain` gives for secrets
    # The keys that must have an effect. An agent key has the teams that it reaches: effects.py.
    choices: Any = field(default_factory=dict, compare=False)
    origins: Any = field(default_factory=dict, compare=False, repr=False)  # the layer of each key
    recipe: Any = field(default=None, compare=False, repr=False)  # to resolve it again


def with_references(config: Config, references: References) -> Config:
    """`config.env` keeps its own, since it is also saved alone."""
    kept = dict(flatten(_data(config)))
    own = {key: references[key] for key in references if key in kept and key.path[0] != "env"}
    return replace(config, env=env_with_references(config.env, references), references=own)


def env_with_references(env: EnvConfig, references: References) -> EnvConfig:
    own = {Key(key.path[1:]): value for key, value in references.items() if key.path[0] == "env"}
    return replace(env, references=own)


def scored_env(config: Config) -> EnvConfig:
    """The environment of validation and of the final score."""
    changes, prefix = config.train.eval_kwargs, ("train", "eval_kwargs")
    changed = [key.path for key, _ in flatten(changes, ("kwargs",))]
    secrets = {key: x for key, x in config.env.references.items() if key.path not in changed}
    secrets |= {
        Key(("kwargs", *key.path[2:])): x
        for key, x in config.references.items()
        if key.path[:2] == prefix
    }
    return replace(config.env, kwargs=merge(config.env.kwargs, changes), references=secrets)


def plain(settings: Any) -> Any:
    """Settings as data to save or show, with code by its name and secrets by their reference."""
    return to_json(shown(settings))


def shown(settings: Any) -> Any:
    """As `plain`, but an environment's arguments keep their types."""
    data = _data(settings)
    if isinstance(settings, Config) and settings.run_dir:
        data["run_dir"] = hide(settings.run_dir)
    return data


def _data(value: Any) -> Any:
    if callable(value):
        return name_of(value)
    if is_dataclass(value):
        own = {f.name: getattr(value, f.name) for f in fields(value) if f.name not in UNSTORED}
        data = _data(own) | {key: own[key] for key in VERBATIM if key in own}
        return merge(data, getattr(value, "references", {}), dots=True)
    if isinstance(value, Mapping):
        return {key: _data(item) for key, item in value.items()}
    return [_data(item) for item in value] if isinstance(value, list) else value

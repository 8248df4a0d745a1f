"""Every setting of a training run. Those under `agent` are in each algorithm's own file."""

from collections.abc import Mapping
from dataclasses import field, fields, is_dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, create_model
from pydantic.dataclasses import dataclass

from maddpg.algorithms import ALGORITHMS, find
from maddpg.core.checks import CHECKED, Count, Fraction, Positive, Seed, check
from maddpg.core.code import is_code
from maddpg.core.user_code import Code, name_of
from maddpg.envs.config import EnvConfig

# A preset tunes a task for whichever algorithm meets it, and teams may differ in theirs. So the
# `agent` section holds the keys of all, and each algorithm takes its own. The defaults here
# are those of the first that has the key.
_FIELDS: dict[str, Any] = {}
for _algorithm in ALGORITHMS.values():
    for _key, _field in _algorithm.Settings.model_fields.items():
        _FIELDS.setdefault(_key, (_field.annotation, _field))
AnySettings: Any = create_model("AnySettings", __config__=CHECKED, **_FIELDS)


def _check_agent(values: dict[str, Any]) -> dict[str, Any]:
    """This runs no user's code, so the keys of a user's algorithm are checked later."""
    algorithm, own = values.get("algorithm", "maddpg"), {}
    if callable(algorithm) or is_code(str(algorithm)):
        own = {key: value for key, value in values.items() if key not in AnySettings.model_fields}
    else:
        find(algorithm)
    known = {key: value for key, value in values.items() if key not in own}
    return check(AnySettings, known, "agent.").model_dump() | own


def _listed(value: Any) -> Any:
    return [value] if callable(value) or isinstance(value, str) else value or []


@dataclass(config=CHECKED)
class TeamConfig:
    """Who plays for a team, or for one agent. Any agent setting may stand beside these keys."""

    agent: str | None = None  # an agent preset, or "random"
    run: str | None = None  # frozen from this run or policy folder
    script: Code | None = None  # a function from its agents' observations to their actions
    pool: str | None = None  # past snapshots of this other team
    pool_size: Annotated[int, Field(ge=1, le=64)] = 8
    pool_every: Count = 10_000  # steps between snapshots
    pool_random: Fraction = 0.0  # the share of episodes that the pool plays at random

    @property
    def learns(self) -> bool:
        return self.agent != "random" and all(x is None for x in (self.run, self.script, self.pool))


@dataclass(config=CHECKED)
class TrainConfig:
    steps: Count = 100_000
    episodes: Count | None = None  # these three end a run before `steps`
    stop_when_solved: bool = False
    max_seconds: Positive | None = None
    log_every: Count = 1000
    eval_every: Count = 10_000
    eval_episodes: Annotated[int, Field(ge=0, le=10**6)] = 10  # 0 turns evaluation off
    eval_opponent: Literal["trained", "random"] = "trained"  # in the other teams that learn
    eval_sample: bool | None = None  # draw actions when scoring; null: as the policy was saved
    snapshot_every: Count | None = None  # null: a tenth of `steps`
    checkpoint_every: Count | None = None  # null: by the clock, at under 3% of the run's time
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None  # null: by the update's size
    compile: bool | Literal["auto"] = "auto"  # auto: if the run is long enough to gain
    cuda_graph: bool = False
    callbacks: Annotated[list[Code], BeforeValidator(_listed)] = field(default_factory=list)


@dataclass(config=CHECKED)
class LoggerConfig:
    name: Literal["local", "wandb"] = "local"
    project: str = "maddpg"
    entity: str | None = None
    group: str | None = None  # null: the experiment, or else the env and agent presets
    mode: Literal["online", "offline"] | None = None  # null: as WANDB_MODE says
    video: bool = True


@dataclass(config=CHECKED)
class Config:
    name: str | None = None  # the experiment, as a label
    seed: Seed = 0
    run_dir: str | None = None  # null: a new folder under runs/
    init: str | None = None  # a run or a policy whose actors this run starts from
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    env: EnvConfig = field(default_factory=EnvConfig)
    agent: Annotated[dict[str, Any], AfterValidator(_check_agent)] = field(
        default_factory=lambda: AnySettings().model_dump()
    )
    teams: dict[str, dict[str, Any]] = field(default_factory=dict)  # name -> TeamConfig keys
    train: TrainConfig = field(default_factory=TrainConfig)
    logger: LoggerConfig = field(default_factory=LoggerConfig)


def plain(settings: Any) -> Any:
    """Settings as data to save or show, with code by its name."""
    if callable(settings):
        return name_of(settings)
    if is_dataclass(settings):
        return {each.name: plain(getattr(settings, each.name)) for each in fields(settings)}
    if isinstance(settings, Mapping):
        return {key: plain(value) for key, value in settings.items()}
    return [plain(value) for value in settings] if isinstance(settings, list) else settings

"""Every setting of a training run, with its default and its range."""

from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass

from maddpg.envs.config import CHECKED, EnvConfig

Count = Annotated[int, Field(ge=1, le=10**12)]
Natural = Annotated[int, Field(ge=0, le=10**12)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Layers = Annotated[list[Annotated[int, Field(ge=1, le=16_384)]], Field(min_length=1, max_length=32)]
Unit = Literal["steps", "episodes"]
Norm = Literal["none", "layer", "batch"]  # of the first hidden layer
Encoder = Literal["auto", "nature", "small"]  # auto: nature for images of 64x64 or more


@dataclass(config=CHECKED)
class Schedule:
    """Linear from `start` to `end` over `duration`, or times `decay` a unit down to `end`."""

    start: NonNegative = 1.0
    end: NonNegative = 1.0
    duration: Count = 20_000
    decay: Fraction | None = None
    unit: Unit = "steps"

    def value(self, steps: int, episodes: int) -> float:
        elapsed = steps if self.unit == "steps" else episodes
        if self.decay is not None:
            return max(self.end, self.start * self.decay**elapsed)
        return self.start + (self.end - self.start) * min(1, elapsed / self.duration)


@dataclass(config=CHECKED)
class Noise(Schedule):
    """The scale of the noise on Box actions, as a share of half their range."""

    start: NonNegative = 0.3
    end: NonNegative = 0.1
    kind: Literal["gaussian", "ou"] = "gaussian"
    theta: Fraction = 0.15  # theta and sigma shape Ornstein-Uhlenbeck noise before scaling
    sigma: NonNegative = 0.2


@dataclass(config=CHECKED)
class Epsilon(Schedule):
    """The chance that an agent's discrete action is drawn uniformly."""

    start: Fraction = 0.2
    end: Fraction = 0.02


@dataclass(config=CHECKED)
class Priority:
    enabled: bool = False
    alpha: Fraction = 0.6
    beta: Fraction = 0.4  # the importance exponent; it rises to 1 over `beta_steps`
    beta_steps: Count = 100_000
    floor: Positive = 1e-3  # added to each error, so that every step can be drawn


@dataclass(config=CHECKED)
class AgentConfig:
    name: str = "maddpg"  # the preset, as a label
    algorithm: Literal["maddpg", "dqn"] = "maddpg"

    # Networks
    hidden: Layers = field(default_factory=lambda: [64, 64])
    critic_hidden: Layers | None = None  # null: the same as `hidden`
    share_parameters: bool = False  # one set of weights for teammates with the same spaces
    agent_id: bool = True  # shared networks learn a first-layer bias for each agent
    actor_norm: Norm = "none"
    critic_norm: Norm = "none"
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    encoder: Encoder = "auto"
    normalize_observations: bool = True
    critic: Literal["mlp", "invariant"] = "mlp"
    critic_scope: Literal["own", "team", "everyone"] = "everyone"
    critic_state: bool = False  # the critic also sees state()
    action_layer: Natural = 0  # the critic layer at which actions join

    # Targets
    gamma: Fraction = 0.98
    n_step: Annotated[int, Field(ge=1, le=1000)] = 3
    reward_scale: Positive = 1.0
    reward_clip: Positive | None = None
    team_reward: bool = False  # learn from the sum of the team's rewards
    tau: Annotated[float, Field(gt=0, le=1)] = 0.02  # 1 makes each target update a hard copy
    target_every: Count = 1  # updates between target updates
    target_actor: bool = True
    twin_critics: bool = False
    target_noise: NonNegative = 0.0
    target_noise_clip: NonNegative = 0.5
    policy_delay: Count = 1
    double_dqn: bool = False

    # Optimisation
    optimizer: Literal["adam", "rmsprop"] = "adam"
    rmsprop_decay: Fraction = 0.95
    rmsprop_epsilon: Positive = 0.01
    actor_lr: Positive = 1e-3
    critic_lr: Positive = 2e-3  # also of DQN's network
    lr_scale: Schedule = field(default_factory=Schedule)  # multiplies both rates
    weight_decay: NonNegative = 0.0  # L2, on critics and DQN's network
    grad_clip: Positive | None = 10.0
    grad_clip_by: Literal["norm", "value"] = "norm"
    logit_penalty: NonNegative = 1e-3  # on the actor's squared outputs before tanh
    discrete_penalty: NonNegative = 0.02  # the same before softmax; it keeps options open
    gumbel_temperature: Positive = 0.3
    straight_through: bool = True  # false shows the critic the soft sample itself
    precision: Literal["fp32", "bf16"] = "fp32"  # of an update's matrix products

    # Replay
    buffer_size: Count = 200_000
    batch_size: Annotated[int, Field(ge=2, le=2**20)] = 128
    batch_of: Literal["steps", "agents"] = "steps"  # agents: a sample is one agent's step
    priority: Priority = field(default_factory=Priority)
    warmup_steps: Natural = 1000  # before the first update
    random_warmup: bool = True
    update_every: Count | None = 4  # steps between rounds of updates
    update_every_episodes: Count | None = None  # episodes between rounds; the two add up
    updates: Count = 1  # in a round

    # Exploration
    noise: Noise = field(default_factory=Noise)
    epsilon: Epsilon = field(default_factory=Epsilon)

    # Sections 4.2 and 4.3 of the paper
    infer_policies: bool = False
    infer_entropy: NonNegative = 1e-3
    ensemble: Annotated[int, Field(ge=1, le=64)] = 1


@dataclass(config=CHECKED)
class TeamConfig:
    """Who plays for a team. Any agent setting may stand beside these keys."""

    agent: str | None = None  # an agent preset, or "random"
    run: str | None = None  # frozen from this run or policy folder
    pool: str | None = None  # past snapshots of this other team
    pool_size: Annotated[int, Field(ge=1, le=64)] = 8
    pool_every: Count = 10_000  # steps between snapshots
    pool_random: Fraction = 0.0  # the share of episodes that the pool plays at random


@dataclass(config=CHECKED)
class TrainConfig:
    steps: Count = 100_000
    episodes: Count | None = None  # these three end a run before `steps`
    stop_when_solved: bool = False
    max_seconds: Positive | None = None
    log_every: Count = 1000
    eval_every: Count = 10_000
    eval_episodes: Annotated[int, Field(ge=0, le=10**6)] = 10  # 0 turns evaluation off
    snapshot_every: Count | None = None  # null: a tenth of `steps`
    checkpoint_every: Count | None = None  # null: by the clock, at under 3% of the run's time
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None  # null: by the update's size
    cuda_graph: bool = False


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
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    env: EnvConfig = field(default_factory=EnvConfig)
    agent: AgentConfig = field(default_factory=AgentConfig)
    teams: dict[str, dict[str, Any]] = field(default_factory=dict)  # name -> TeamConfig keys
    train: TrainConfig = field(default_factory=TrainConfig)
    logger: LoggerConfig = field(default_factory=LoggerConfig)

"""The `agent.*` keys that algorithms share. Each says, beside its range, what it needs to count."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, Field

from maddpg.core.checks import CHECKED, Count, Fraction, Natural, NonNegative, Positive
from maddpg.core.errors import refuse_if
from maddpg.core.schedules import Epsilon, Falling, Schedule
from maddpg.core.spaces.layout import Agent, Layout
from maddpg.core.user_code import Code
from maddpg.data.priorities import PrioritySettings
from maddpg.learning import effects
from maddpg.learning.effects import Needs, needs
from maddpg.networks.mlp import Activation, Norm

BYTES_A_PARAMETER = 20  # itself, its gradient, its target and two moments
WORK_A_PIXEL = 300  # multiplications in a convolutional encoder, roughly
Width = Annotated[int, Field(ge=1, le=4096)]
Steps = Annotated[int, Field(ge=1, le=1000)]
Share = Annotated[float, Field(ge=0, le=0.9)]
Decay = Annotated[float, Field(gt=0, lt=1), needs("optimizer", "adam")]
Layers = Annotated[list[Annotated[int, Field(ge=1, le=16_384)]], Field(min_length=1, max_length=32)]
Encoder = Literal["auto", "nature", "small", "grid", "entities"]
CriticKind = Literal["heads", "mlp", "invariant", "options"]


class Cost(NamedTuple):
    """A rough lower bound, known before anything is built."""

    memory: float = 0  # bytes
    work: float = 0  # multiplications in a forward pass of one update


class Settings(BaseModel):
    """Of every algorithm."""

    model_config = CHECKED
    is_sequential: ClassVar[bool] = False  # agents have their own actors, and update in turn

    name: str = "maddpg"  # the preset, as a label
    algorithm: Any = "maddpg"  # a built-in name, or a subclass

    # The sizes of the actors' layers, or of DQN's.
    hidden: Annotated[Layers, effects.HIDDEN] = [128, 128]
    activation: Annotated[Activation, effects.LAYERS] = "relu"  # of hidden layers
    # Normalises an actor's first hidden layer. layers: all of them.
    actor_norm: Annotated[Norm, effects.ACTOR_LAYERS] = "none"
    # The share of hidden units that an update drops.
    dropout: Annotated[float, Field(ge=0, lt=1), effects.LAYERS] = 0.0
    actor_network: Code | None = None  # a module of your own for those layers, or a TeamPolicy
    # What reads the observations. auto: images get nature from 64x64 up, and small below.
    encoder: Annotated[Encoder, effects.IMAGES, effects.PLANES] = "auto"
    entity_width: Annotated[Width, effects.ENTITIES] = 32  # the size of the entity encoder's layers
    # The rows kept of each kind of entity.
    nearest: Annotated[Width | None, effects.ENTITIES] = None
    # A recurrent memory for actors and critics, within an episode.
    memory: Literal["none", "gru"] = "none"
    memory_size: Annotated[Width, effects.MEMORY] = 64  # the numbers that it holds
    # With a memory, a sample's steps that carry a loss.
    sequence_length: Annotated[Steps, effects.MEMORY] = 8
    # With a memory, the steps before those, which only fill it.
    burn_in: Annotated[int, Field(ge=0, le=1000), effects.MEMORY] = 24
    # attention: teammates exchange learned messages before they act.
    communication: Literal["none", "attention"] = "none"
    message_size: Annotated[int, Field(ge=1, le=1024), effects.MESSAGES] = 16  # the numbers in one
    message_loss: Annotated[Fraction, effects.MESSAGES] = 0.0  # the share that fails to arrive
    normalize_observations: bool = True  # standardise them by running statistics
    share_parameters: bool = False  # parameter sharing among teammates with the same spaces
    # A shared network is told whom it serves.
    agent_id: Annotated[bool, needs("share_parameters")] = True
    ensemble: Annotated[int, Field(ge=1, le=64)] = 1  # actors that each agent samples one from
    weight_init: Literal["fan_in", "fan_out"] = "fan_in"  # hidden weights: ±1/sqrt of this
    same_start: bool = False  # a group's unshared networks start from the same weights

    gamma: Fraction | Literal["auto"] = "auto"  # the discount. auto: by the time limit
    reward_clip: Positive | None = None  # the largest size of a reward that is learned from
    # terminal: a truncated episode is not bootstrapped.
    time_limits: Literal["bootstrap", "terminal"] = "bootstrap"
    team_reward: bool = False  # learn from the sum of the team's rewards
    # Builds one value for the team from its agents'.
    mixer: Literal["none", "sum", "monotonic"] = "none"
    critic_state: bool = False  # critics and a monotonic mixer also see state()
    curiosity: NonNegative = 0.0  # the weight of an intrinsic reward for new observations

    optimizer: Literal["adam", "rmsprop"] = "adam"  # of every network
    adam_decay: Decay = 0.999  # of Adam's mean squared gradient
    rmsprop_decay: Annotated[Fraction, needs("optimizer", "rmsprop")] = 0.95  # of RMSProp's means
    # Added to its mean squared gradient.
    rmsprop_epsilon: Annotated[Positive, needs("optimizer", "rmsprop")] = 0.01
    critic_lr: Positive = 1e-3  # the critics' learning rate, and DQN's
    lr_scale: Schedule = Field(default_factory=Schedule)  # multiplies every rate
    weight_decay: NonNegative = 0.0  # L2, on critics and DQN's network
    grad_clip: Positive | None = 10.0  # the largest gradient of one agent's network
    # Whether that bounds its norm or each entry.
    grad_clip_by: Annotated[Literal["norm", "value"], needs("grad_clip")] = "norm"
    precision: Literal["fp32", "bf16"] = "fp32"  # of matrix products. bf16 needs a CPU made for it

    @property
    def policy_kind(self) -> str:
        """Its name in networks/catalogue.py."""
        usual = "independent" if self.communication == "none" else self.communication
        return getattr(self, "team_policy", usual)

    def unused(self, agents: Sequence[Agent] = ()) -> dict[str, str]:
        """Its keys that have no effect, as the others are set or for these agents, and why."""
        return {
            key: need.reason
            for name, field in type(self).model_fields.items()
            for need in field.metadata
            if isinstance(need, Needs) and not need.holds(self, agents)
            for key in [f"{name}.{part}" for part in need.parts] or [name]
        }

    def check(self, num_envs: int) -> None:
        """Refuse keys that cannot go together."""

    def replay_size(self, num_envs: int, frame_stack: int) -> int:
        raise NotImplementedError

    def batch_shape(self, agents: int) -> tuple[int, int]:
        """The samples in an update, and how many of the `agents` each holds."""
        raise NotImplementedError

    def needs_state(self) -> bool:
        return self.critic_state and "critic_state" not in self.unused()

    def critic_size(self, layout: Layout, names: Sequence[str]) -> int:
        """The parameters of these agents' critics."""
        return 0

    def cost(self, layout: Layout, names: Sequence[str]) -> Cost:
        samples, agents = self.batch_shape(len(names))
        work = self.critic_size(layout, names[:agents])
        memory = work * (8 if self.share_parameters else BYTES_A_PARAMETER)
        for group in layout.groups(names[:agents]):
            widths, sets = layout[group[0]].widths, 1 if self.share_parameters else len(group)
            size = _parameters_in(widths["features"], *self.hidden, widths["actions"])
            size += 3 * self.memory_size**2 * (self.memory != "none")
            memory += BYTES_A_PARAMETER * self.ensemble * sets * size
            work += self.ensemble * len(group) * (size + WORK_A_PIXEL * widths["pixels"])
        row = 2 * layout.width("features") + self.ensemble * agents * sum(self.hidden)
        return Cost(memory + 8 * samples * row, samples * work)


class ReplaySettings(Settings):
    """Of the algorithms that learn from the replay."""

    actor_norm: Annotated[Norm, effects.ACTOR_LAYERS] = "layers"
    adam_decay: Decay = 0.99
    critic_lr: Positive = 2e-3
    lr_scale: Falling = Field(default_factory=Falling)

    # The steps in an n-step return. shortest: 1, or as many as a late reward takes. auto: up to 3.
    n_step: Steps | Literal["shortest", "auto"] = "shortest"
    # Multiplies the rewards. auto: values are standardised.
    reward_scale: Positive | Literal["auto"] = "auto"
    # The Polyak rate of the target networks. 1 is a hard copy.
    tau: Annotated[float, Field(gt=0, le=1)] = 0.05
    target_every: Count = 1  # updates between target updates
    policy_delay: Count = 1  # targets, and a critic's actors, move once in so many updates

    buffer_size: Count = 200_000  # the joint observations that the replay holds
    # The oldest share of its steps that a run no longer samples, by its end.
    # auto: 80% to 97% in self-play, and otherwise half unless episodes vary in length.
    forget: Annotated[Share | Literal["auto"], effects.UNIFORM] = 0.0
    batch_size: Annotated[int, Field(ge=2, le=2**20)] = 128  # the samples of an update
    batch_of: Literal["steps", "agents"] = "steps"  # agents: a sample is one agent's step
    # The share of a batch that is drawn from around rewards, for as long as those are rare.
    rare_share: Annotated[Share, effects.UNIFORM, effects.WEIGHED] = 0.25
    # Prioritised replay.
    priority: Annotated[PrioritySettings, effects.PRIORITIES] = Field(
        default_factory=PrioritySettings
    )
    warmup_steps: Natural = 1000  # steps before the first update
    # The warm-up is played at random. auto: so is what follows, until two returns differ.
    random_warmup: Annotated[bool | Literal["auto"], needs("warmup_steps")] = "auto"
    # Steps between rounds of updates. auto: 1 for the first 5,000, and then 4.
    update_every: Count | Literal["auto"] | None = 2
    # Whether those steps count from the run's first, or from each episode's.
    update_clock: Annotated[Literal["run", "episode"], needs("update_every")] = "run"
    update_every_episodes: Count | None = None  # episodes between rounds; the two add up
    updates: Count = 1  # the updates in a round
    # The next actions are chosen before a round of updates, which then runs beside the simulator.
    overlap: bool = True
    # The chance that a discrete action is sampled uniformly (ε-greedy).
    epsilon: Annotated[Epsilon, effects.CHOICES] = Field(default_factory=Epsilon)

    def check(self, num_envs: int) -> None:
        refuse_if(
            not (self.update_every or self.update_every_episodes),
            "Set agent.update_every or agent.update_every_episodes, or nothing is learned.",
        )
        refuse_if(
            self.buffer_size < 4 * num_envs,
            f"agent.buffer_size must be {4 * num_envs} or more: 4 times env.num_envs.",
        )
        refuse_if(
            self.mixer != "none" and self.batch_of == "agents",
            "agent.mixer needs the whole team in each sample: agent.batch_of=steps.",
        )

    def replay_size(self, num_envs: int, frame_stack: int) -> int:
        return self.buffer_size

    def batch_shape(self, agents: int) -> tuple[int, int]:
        return self.batch_size, 1 if self.batch_of == "agents" else agents


class CriticSettings(BaseModel):
    """The further keys of an algorithm whose actors have critics."""

    # mlp: a network for each agent. heads: one for a group. invariant, options: for large teams.
    critic: Annotated[CriticKind, effects.CRITIC_LAYERS] = "mlp"
    # The sizes of the critics' layers. null, or `hidden` given alone: the same as `hidden`.
    critic_hidden: Annotated[Layers | None, effects.CRITIC_LAYERS] = None
    critic_norm: Annotated[Norm, effects.CRITIC_LAYERS] = "layer"  # as `actor_norm`
    critic_network: Code | None = None  # a module of your own in place of those layers
    # Whose observations and actions a critic sees.
    critic_scope: Annotated[
        Literal["own", "team", "everyone"],
        Needs(lambda s, _: s.mixer == "none", "under a mixer, each critic sees its own agent"),
    ] = "everyone"
    actor_lr: Positive = 1e-3  # the actors' learning rate
    # The weight of a Box's squared outputs before tanh, in the actors' loss.
    logit_penalty: Annotated[NonNegative, effects.BOXES] = 0.01
    # Whose gradients are clipped.
    grad_clip_of: Annotated[Literal["all", "critics"], needs("grad_clip")] = "all"

    def is_local(self: Any) -> bool:
        return self.critic_scope == "own" or self.mixer != "none"

    def is_invariant(self: Any) -> bool:
        return self.critic in ("invariant", "options")

    def has_heads(self: Any) -> bool:
        """They need critics that read the same inputs in the same order."""
        apart = self.is_local() or self.share_parameters or self.critic_network is not None
        return self.critic == "heads" and not apart

    def critic_size(self: Any, layout: Layout, names: Sequence[str]) -> int:
        seen = names if self.critic_scope == "team" else layout.names
        if self.is_local() or self.is_invariant() or getattr(self, "batch_of", 0) == "agents":
            seen = names[:1]
        inputs = sum(layout[n].widths["features"] + layout[n].widths["actions"] for n in seen)
        # Even a shared critic lays out its first layer, and that gradient, for each agent.
        networks = len(layout.groups(names) if self.has_heads() else names)
        return networks * _parameters_in(inputs, *(self.critic_hidden or self.hidden))


def _parameters_in(*sizes: int) -> int:
    return sum(inputs * outputs for inputs, outputs in pairwise(sizes))

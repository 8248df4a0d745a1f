"""What algorithms that learn from the replay share: exploring, sampling and target networks."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from maddpg.acting.exploration import Exploration, Explorer
from maddpg.acting.policy import Policy
from maddpg.algorithms.base import Algorithm, Context, Cost, refuse_if
from maddpg.algorithms.cuda_graph import Graphed
from maddpg.algorithms.diagnostics import diagnose
from maddpg.algorithms.optimizer import Optimizer, OptimizerSettings
from maddpg.algorithms.value_scale import ValueScale
from maddpg.core.checks import Count, Fraction, Natural, Positive
from maddpg.core.errors import MaddpgError, NotFiniteError
from maddpg.core.schedules import Epsilon, Noise
from maddpg.core.spaces.layout import Layout
from maddpg.data.batch import Batch, Draw
from maddpg.data.priorities import Priorities, PrioritySettings
from maddpg.data.returns import ReturnRule
from maddpg.networks.actor import Actor
from maddpg.networks.linear import keep_freed_memory
from maddpg.networks.network import Network
from maddpg.networks.observations import Place

N = TypeVar("N", bound=Network)

STANDARDIZE_EVERY = 32  # updates between readings of the observations' moments
RESCALE_EVERY, RESCALE_SAMPLES = 128, 512  # the same for the returns'
MAX_HORIZON = 200  # steps that such a measurement looks ahead
HORIZON_SHARE, HORIZON_RANGE = 0.4, (10, 100)  # gamma=auto: 1 / (1 - gamma), of the time limit


@dataclass(eq=False)
class Group:
    """A team's agents that have the same spaces."""

    names: list[str]
    place: Place  # in a batch
    actor: Actor
    latest: Tensor  # (the algorithm's `reported`, agents), from the latest update

    def report(self, rows: list[Tensor]) -> None:
        for row in rows:
            if (shape := getattr(row, "shape", None)) != self.latest.shape[1:]:
                raise MaddpgError(
                    f"A loss must return a number for each agent, of shape ({len(self.names)},), "
                    f"not {row if shape is None else tuple(shape)}. Average over axis 1 alone."
                )
        self.latest[: len(rows)] = torch.stack(rows).detach()


class OffPolicy(Algorithm):
    """A subclass passes its networks to `add_network`, and implements `update`."""

    reported: tuple[str, ...]

    class Settings(Algorithm.Settings, OptimizerSettings):
        gamma: Fraction | Literal["auto"] = "auto"  # auto: by the episodes' time limit
        n_step: Annotated[int, Field(ge=1, le=1000)] = 3
        reward_scale: Positive | Literal["auto"] = "auto"  # auto: see value_scale.py
        reward_clip: Positive | None = None
        team_reward: bool = False  # learn from the sum of the team's rewards
        tau: Annotated[float, Field(gt=0, le=1)] = 0.05  # 1 makes each target update a hard copy
        target_every: Count = 1  # updates between target updates
        policy_delay: Count = 1  # targets, and a critic's actors, move once in so many updates
        precision: Literal["fp32", "bf16"] = "fp32"  # of an update's matrix products

        buffer_size: Count = 200_000
        batch_size: Annotated[int, Field(ge=2, le=2**20)] = 128
        batch_of: Literal["steps", "agents"] = "steps"  # agents: a sample is one agent's step
        priority: PrioritySettings = Field(default_factory=PrioritySettings)
        warmup_steps: Natural = 1000  # before the first update
        random_warmup: bool = True
        update_every: Count | None = 4  # steps between rounds of updates
        update_every_episodes: Count | None = None  # episodes between rounds; the two add up
        updates: Count = 1  # in a round
        epsilon: Epsilon = Field(default_factory=Epsilon)

        def check(self, copies: int) -> None:
            refuse_if(
                (
                    not (self.update_every or self.update_every_episodes),
                    "Set agent.update_every or agent.update_every_episodes, or nothing is learned.",
                ),
                (
                    self.buffer_size < 4 * copies,
                    f"agent.buffer_size must be {4 * copies} or more: 4 times env.num_envs.",
                ),
            )

        def replay_size(self) -> int:
            return self.buffer_size

        def cost(self, layout: Layout, names: Sequence[str], batch: int = 1) -> Cost:
            names = names[:1] if self.batch_of == "agents" else names
            memory, work = super().cost(layout, names, self.batch_size)
            row = 2 * layout.width("features") + self.ensemble * len(names) * sum(self.hidden)
            return Cost(memory + 8 * self.batch_size * row, work)

    def __init__(self, settings: Any, names: Sequence[str], context: Context) -> None:
        super().__init__(settings, names, context)
        keep_freed_memory()
        assert context.replay is not None
        self.replay, layout = context.replay, context.layout
        self.optimizers: dict[str, Optimizer] = {}
        self.targets: dict[Any, Any] = {}  # each network's target

        # The agents of a batch: with batch_of=agents, the first stands for all of them.
        self.batch_layout, members = layout, [actor.names for actor in self.actors]
        if settings.batch_of == "agents":
            refuse_if(
                (
                    members != [layout.names] or not settings.share_parameters or settings.agent_id,
                    "agent.batch_of=agents needs one team whose agents have the same spaces, "
                    "agent.share_parameters=true and agent.agent_id=false.",
                )
            )
            self.batch_layout, members = Layout(layout.agents[:1]), [layout.names[:1]]
        self.groups = [
            Group(
                group,
                Place(self.batch_layout, group, self.device),
                actor,
                torch.zeros(len(self.reported), len(group), device=self.device),
            )
            for group, actor in zip(members, self.actors, strict=True)
        ]

        learners, team = (layout.columns("agents", agents) for agents in (names, self.team))
        self._paid = learners, team if settings.team_reward else None, settings.reward_clip
        pools = [layout.columns("agents", actor.names) for actor in self.actors]
        if settings.team_reward or not settings.share_parameters:
            pools = [learners] if settings.team_reward else list(learners[:, None])
        self.scale = ValueScale(len(layout.names), pools)
        self.priorities = None
        if settings.priority.enabled:
            self.priorities = Priorities(self.replay.capacity, settings.priority)
            self.replay.priorities.append(self.priorities)
        self.skipped = np.zeros(1, np.int64)  # updates that fell due during the warm-up
        self.logged: dict[str, Tensor] = {}
        self._run = Graphed(self._update, self.generator) if context.cuda_graph else self._update

    @property
    def rule(self) -> ReturnRule:
        if (gamma := self.settings.gamma) == "auto":
            shortest, longest = HORIZON_RANGE
            horizon = HORIZON_SHARE * self.context.progress.time_limit or longest
            gamma = 1 - 1 / min(max(horizon, shortest), longest)
        return ReturnRule(self.settings.n_step, gamma, *self._paid)

    def add_network(self, name: str, network: N, lr: float, weight_decay: float = 0) -> N:
        """Give `network` an optimiser and a target, and a `name` in checkpoints."""
        self.optimizers[name] = Optimizer(network, self.settings, lr, weight_decay)
        self.targets[network] = network.target().hold_fixed()
        return network.hold_fixed()

    @abstractmethod
    def update(self, batch: Batch) -> list[Tensor]:
        """One gradient step. Has each group `report`, and returns its (G, B) TD errors."""

    @abstractmethod
    def next_values(self, batch: Batch, batches: Sequence[Batch]) -> list[Tensor]:
        """What each group bootstraps from, (G, B). `batches` holds the groups' parts of `batch`."""

    @abstractmethod
    def played_values(self, batch: Batch, batches: Sequence[Batch]) -> list[Tensor]:
        """Each group's (G, B) values of the actions that were played."""

    def log(self, name: str, value: Tensor | float) -> None:
        """Put the mean of `value`, from the latest update, in the run's metrics."""
        self.logged[name] = torch.as_tensor(value).detach().float().mean()

    def explorer(self, actor: Actor, noise: Noise, sample: bool) -> Explorer:
        settings, context = self.settings, self.context
        random_steps = settings.warmup_steps * (settings.random_warmup and not context.warm_start)
        exploration = Exploration(noise, settings.epsilon, sample, random_steps)
        return Explorer(actor, context.layout, self.generator, exploration, context.progress)

    def learn(self) -> None:
        settings, progress = self.settings, self.context.progress
        clocks = (
            (progress.steps, settings.update_every),
            (progress.episodes, settings.update_every_episodes),
        )
        due = settings.updates * sum(elapsed // every for elapsed, every in clocks if every)
        if progress.steps <= settings.warmup_steps:
            self.skipped[0] = due
        if (count := due - int(self.skipped[0] + self.updates[0])) > 0:
            self.set_rates(settings.lr_scale.value(progress))
            for _ in range(count):
                self.step()
            self._check_finite()

    def set_rates(self, scale: float) -> None:
        for optimizer in self.optimizers.values():
            optimizer.lr.fill_(optimizer.base_lr * scale)

    def step(self) -> None:
        """Sample a batch, update on it, and let the targets follow."""
        settings, rng, importance = self.settings, self.context.rng, None
        if settings.normalize_observations and self.updates[0] % STANDARDIZE_EVERY == 0:
            self.standardize()
        if settings.reward_scale == "auto" and self.updates[0] % RESCALE_EVERY == 0:
            rows = self.replay.uniform(RESCALE_SAMPLES, rng)
            self.scale.measure(self.replay.links.look_ahead(rows, self.far_rule(1), rng))
        if self.priorities is None:
            rows = self.replay.uniform(settings.batch_size, rng)
        else:
            steps = self.context.progress.steps
            rows, importance = self.priorities.draw(settings.batch_size, steps, rng)
        self.updates += 1
        for actor in self.actors:
            actor.set_training(True)
        errors = self._run(self.draw(rows, self.rule, rng, importance), self.actors_are_due)
        for actor in self.actors:
            actor.set_training(False)
        if self.priorities is not None and errors is not None:
            self.priorities.learn(rows, errors.cpu().numpy())
        if self.updates[0] % (settings.policy_delay * settings.target_every) == 0:
            for network, target in self.targets.items():
                target.follow(network, settings.tau)

    @property
    def actors_are_due(self) -> bool:
        return bool(self.updates[0] % self.settings.policy_delay == 0)

    def far_rule(self, horizons: int) -> ReturnRule:
        """Returns that look so many times 1 / (1 - gamma) steps ahead."""
        horizon = min(1 / max(1 - self.rule.gamma, 1e-9), MAX_HORIZON)
        return self.rule._replace(n_step=round(horizons * horizon))

    def draw(
        self,
        rows: np.ndarray,
        rule: ReturnRule,
        rng: np.random.Generator,
        importance: np.ndarray | None = None,
    ) -> Draw:
        outcomes = self.replay.links.look_ahead(rows, rule, rng)
        if self.settings.reward_scale == "auto":
            outcomes.returns = self.scale.to_critic_units(outcomes)
        else:
            outcomes.returns *= self.settings.reward_scale
        if importance is not None:
            outcomes.weights = outcomes.weights * importance[:, None]
        return self.replay.draw(rows, outcomes)

    def gather(self, draw: Draw) -> Batch:
        batch = self.replay.gather(draw)
        return batch.one_agent_each(self.generator) if self.settings.batch_of == "agents" else batch

    def td_target(self, batch: Batch, next_values: Tensor) -> Tensor:
        """y = R + gamma^n Q'. A group's batch and (G, B) -> (G, B)."""
        if next_values.shape != batch.returns.shape:  # it would broadcast in silence
            raise ValueError(f"next_values must have the shape {[*batch.returns.shape]}")
        return torch.addcmul(batch.returns, batch.discounts, next_values)

    def td_targets(self, batches: Sequence[Batch], next_values: Sequence[Tensor]) -> list[Tensor]:
        """Under `team_reward`, an agent that has left takes its teammates' next value."""
        if batches[0].uneven and self.settings.team_reward:
            staying = torch.cat([batch.continues for batch in batches])
            team = (torch.cat([*next_values]) * staying).sum(0) / staying.sum(0).clamp(min=1)
            pairs = zip(batches, next_values, strict=True)
            next_values = [torch.where(batch.continues > 0, own, team) for batch, own in pairs]
        return [self.td_target(*pair) for pair in zip(batches, next_values, strict=True)]

    def total(self, losses: Tensor) -> Tensor:
        """A group's (G,) losses as one, such that each set of parameters gets a mean's gradient."""
        return losses.mean() if self.settings.share_parameters else losses.sum()

    def autocast(self) -> torch.autocast:
        kind = "cuda" if self.device.type == "cuda" else "cpu"
        return torch.autocast(kind, torch.bfloat16, self.settings.precision == "bf16", False)

    def standardize(self) -> None:
        super().standardize()
        for actor in (actor for actor in self.actors if actor.input is not None):
            for own, target in zip(
                actor.input.buffers(),  # type: ignore[union-attr]
                self.targets[actor].input.buffers(),
                strict=True,
            ):
                target.copy_(own)

    def start_from(self, policy: Policy) -> None:
        super().start_from(policy)
        for actor in self.actors:
            self.targets[actor].load_stacked(actor.stacked())

    def metrics(self) -> dict[str, float]:
        if not self.updates[0]:
            return {}
        record = {
            f"{kind}/{name}": value
            for group in self.groups
            for kind, row in zip(self.reported, group.latest.tolist(), strict=True)
            for name, value in zip(group.names, row, strict=True)
        }
        if self.settings.reward_scale == "auto":  # a number scales `q` too
            for name in (name for group in self.groups for name in group.names):
                record[f"q/{name}"] = self.to_env_units(name, record[f"q/{name}"])
        if self.settings.gamma == "auto":
            record["gamma"] = self.rule.gamma
        return record | diagnose(self) | {name: x.item() for name, x in self.logged.items()}

    def largest_value(self) -> float:
        rule, rewards = self.rule, self.replay.links.rewards[: len(self.replay)]
        paying = len(rule.team) if rule.team is not None else 1
        horizon = min(1 / max(1 - rule.gamma, 1e-9), self.context.progress.steps)
        return float(max(rewards.max(initial=0), -rewards.min(initial=0))) * paying * horizon

    def is_finite(self) -> bool:
        return all(network.flat.isfinite().all() for network in self.targets)

    def to_env_units(self, name: str, value: float) -> float:
        """A value of `name`'s critic, as a sum of the environment's rewards."""
        if self.settings.reward_scale != "auto":
            return value / self.settings.reward_scale
        index = self.context.layout.index[name]
        return float(self.scale.mean[index] + self.scale.unit()[index] * value)

    def state(self) -> dict:
        networks = {
            name: {
                "live": optimizer.network.state(),
                "target": self.targets[optimizer.network].state(),
                "optimizer": optimizer.state(),
            }
            for name, optimizer in self.optimizers.items()
        }
        return {
            "updates": self.updates,
            "skipped": self.skipped,
            "networks": networks,
            "latest": {
                group.names[0]: dict(zip(self.reported, group.latest, strict=True))
                for group in self.groups
            },
            "scale": self.scale.state(),
            "priorities": self.priorities.state() if self.priorities else {},
        }

    def _update(self, draw: Draw, actors_are_due: bool) -> Tensor | None:
        """All of an update that runs on the device. With priorities, returns (B,) errors."""
        batch = self.gather(draw)
        errors = self.update(batch)
        if self.priorities is None:
            return None
        acted = torch.cat([batch.of(group.place).weights for group in self.groups]) > 0
        return (torch.cat(errors).abs() * acted).sum(0) / acted.sum(0).clamp(min=1)

    def _check_finite(self) -> None:
        for group in self.groups:
            if not (finite := np.isfinite(group.latest.cpu().numpy())).all():
                kind, row = np.argwhere(~finite)[0]
                raise NotFiniteError(
                    f"The {self.reported[kind].replace('_', ' ')} of '{group.names[row]}' is not "
                    f"finite at step {self.context.progress.steps}. Lower the learning rates, or "
                    "use agent.reward_scale=auto."
                )

"""What algorithms that learn from the replay share: exploring, sampling and target networks."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from maddpg.acting.exploration import Exploration, Explorer
from maddpg.acting.policy import Policy
from maddpg.algorithms.base import Context, lacking, refuse_if, without_effect
from maddpg.algorithms.cuda_graph import Graphed
from maddpg.algorithms.diagnostics import diagnose
from maddpg.algorithms.learner import Learner, N
from maddpg.algorithms.mixing import Mixing
from maddpg.core.checks import Count, Natural, Positive
from maddpg.core.schedules import Epsilon, Noise
from maddpg.core.spaces.layout import Agent, Layout
from maddpg.data import sequences
from maddpg.data.batch import Batch, Draw
from maddpg.data.priorities import Priorities, PrioritySettings
from maddpg.data.returns import ReturnRule
from maddpg.data.trajectory import Trajectory
from maddpg.networks.actor import Actor
from maddpg.networks.normalization import Standardizer

STANDARDIZE_EVERY = 32  # updates between readings of the observations' moments
RESCALE_EVERY, RESCALE_SAMPLES = 128, 512  # the same for the returns'


class OffPolicy(Learner):
    """Each network gets a target. A subclass implements `update` and the two kinds of value."""

    class Settings(Learner.Settings):
        n_step: Annotated[int, Field(ge=1, le=1000)] = 3
        reward_scale: Positive | Literal["auto"] = "auto"  # auto: see value_scale.py
        tau: Annotated[float, Field(gt=0, le=1)] = 0.05  # 1 makes each target update a hard copy
        target_every: Count = 1  # updates between target updates
        policy_delay: Count = 1  # targets, and a critic's actors, move once in so many updates

        buffer_size: Count = 200_000
        batch_size: Annotated[int, Field(ge=2, le=2**20)] = 128
        batch_of: Literal["steps", "agents"] = "steps"  # agents: a sample is one agent's step
        priority: PrioritySettings = Field(default_factory=PrioritySettings)
        warmup_steps: Natural = 1000  # before the first update
        random_warmup: bool = True
        update_every: Count | None = 4  # steps between rounds of updates
        update_clock: Literal["run", "episode"] = "run"  # episode: those steps count from its first
        update_every_episodes: Count | None = None  # episodes between rounds; the two add up
        updates: Count = 1  # in a round
        epsilon: Epsilon = Field(default_factory=Epsilon)

        def unused(self, agents: Sequence[Agent] = ()) -> dict[str, str]:
            details = "priority.alpha priority.beta priority.beta_steps priority.floor"
            return (
                super().unused(agents)
                | lacking(agents, "", "epsilon")
                | without_effect(
                    (details, not self.priority.enabled, "it needs agent.priority.enabled=true"),
                )
            )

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
                (
                    self.mixer != "none" and self.batch_of == "agents",
                    "agent.mixer needs the whole team in each sample: agent.batch_of=steps.",
                ),
            )

        def replay_size(self, copies: int, frame_stack: int) -> int:
            return self.buffer_size

        def batch_shape(self, agents: int) -> tuple[int, int]:
            return self.batch_size, 1 if self.batch_of == "agents" else agents

    def __init__(self, settings: Any, names: Sequence[str], context: Context) -> None:
        super().__init__(settings, names, context)
        self.targets: dict[Any, Any] = {}  # each network's target
        self.mixing = Mixing(self)
        self.priorities = None
        if settings.priority.enabled:
            self.priorities = Priorities(self.replay.capacity, settings.priority)
            self.replay.priorities.append(self.priorities)
        self.skipped = np.zeros(1, np.int64)  # updates that fell due during the warm-up
        self.rounds = np.zeros(1, np.int64)  # that have fallen due by update_clock=episode
        self._run = Graphed(self._update, self.generator) if context.cuda_graph else self._update

    def batch_agents(self) -> tuple[Layout, list[list[str]]]:
        """With batch_of=agents, the first stands for all of them."""
        (layout, members), settings = super().batch_agents(), self.settings
        if settings.batch_of != "agents":
            return layout, members
        refuse_if(
            (
                members != [layout.names] or not settings.share_parameters or settings.agent_id,
                "agent.batch_of=agents needs one team whose agents have the same spaces, "
                "agent.share_parameters=true and agent.agent_id=false.",
            )
        )
        return Layout(layout.agents[:1]), [layout.names[:1]]

    @property
    def rule(self) -> ReturnRule:
        return super().rule._replace(n_step=self.settings.n_step)

    def add_network(self, name: str, network: N, lr: float, weight_decay: float = 0) -> N:
        super().add_network(name, network, lr, weight_decay)
        self.targets[network] = network.target().hold_fixed()
        return network

    @abstractmethod
    def update(self, batch: Batch) -> list[Tensor]:
        """One gradient step. Has each group `report`, and returns its (G, B) TD errors."""

    @abstractmethod
    def next_values(self, batch: Batch, batches: Sequence[Batch]) -> list[Tensor]:
        """What each group bootstraps from, (G, B). `batches` holds the groups' parts of `batch`."""

    @abstractmethod
    def played_values(self, batch: Batch, batches: Sequence[Batch]) -> list[Tensor]:
        """Each group's (G, B) values of the actions that were played."""

    def explorer(self, actor: Actor, noise: Noise, sample: bool) -> Explorer:
        settings, context = self.settings, self.context
        random_steps = settings.warmup_steps * (settings.random_warmup and not context.warm_start)
        exploration = Exploration(noise, settings.epsilon, sample, random_steps)
        return Explorer(
            actor, context.layout, self.generator, exploration, context.progress, self.updates
        )

    def observe(self, trajectory: Trajectory) -> None:
        if self.settings.update_clock == "episode" and (every := self.settings.update_every):
            self.rounds += sum((each.age % every == 0).sum() for each in trajectory)

    def learn(self) -> None:
        settings, progress = self.settings, self.context.progress
        clocks = (
            (progress.steps, settings.update_every if settings.update_clock == "run" else None),
            (int(self.rounds[0]), 1),
            (progress.episodes, settings.update_every_episodes),
        )
        due = settings.updates * sum(elapsed // every for elapsed, every in clocks if every)
        if progress.steps <= settings.warmup_steps:
            self.skipped[0] = due
        if (count := due - int(self.skipped[0] + self.updates[0])) > 0:
            self.set_rates()
            for _ in range(count):
                self.step()
            self.check_finite()

    def step(self) -> None:
        """Sample a batch, update on it, and let the targets follow."""
        settings, rng, importance = self.settings, self.context.rng, None
        if self.updates[0] % STANDARDIZE_EVERY == 0:
            self.standardize()
        if settings.reward_scale == "auto" and self.updates[0] % RESCALE_EVERY == 0:
            rows = self.replay.uniform(RESCALE_SAMPLES, rng)
            self.scale.measure(self.replay.links.look_ahead(rows, self.far_rule(1), rng))
        if self.priorities is None:
            rows = self.recent_rows(settings.batch_size, None, rng)
        else:
            count, steps = self._sequences_in(settings.batch_size), self.context.progress.steps
            rows, importance = self.priorities.draw(count, steps, rng)
            rows = self._widen(rows, rng)
            importance = np.broadcast_to(importance, rows.shape).ravel()
        self.updates += 1
        for actor in self.actors:
            actor.set_training(True)
        errors = self._run(self.draw(rows, self.rule, rng, importance), self.actors_are_due)
        for actor in self.actors:
            actor.set_training(False)
        if self.priorities is not None and errors is not None:
            self.priorities.learn(rows.ravel(), errors.cpu().numpy())
        if self.updates[0] % (settings.policy_delay * settings.target_every) == 0:
            for network, target in self.targets.items():
                target.follow(network, settings.tau)

    @property
    def actors_are_due(self) -> bool:
        return bool(self.updates[0] % self.settings.policy_delay == 0)

    def recent_rows(self, count: int, latest: int | None, rng: np.random.Generator) -> np.ndarray:
        """About `count` rows, from the `latest` or from all. With a memory, (L, S) sequences."""
        return self._widen(self.replay.uniform(self._sequences_in(count), rng, latest), rng)

    def draw(
        self,
        rows: np.ndarray,
        rule: ReturnRule,
        rng: np.random.Generator,
        importance: np.ndarray | None = None,
    ) -> Draw:
        outcomes = self.replay.links.look_ahead(rows.ravel(), rule, rng)
        if self.settings.reward_scale == "auto":
            outcomes.returns = self.scale.to_critic_units(outcomes)
        else:
            outcomes.returns *= self.settings.reward_scale
        if importance is not None:
            outcomes.weights = outcomes.weights * importance[:, None]
        return self.replay.draw(rows, outcomes, self.burn_in)

    def gather(self, draw: Draw) -> Batch:
        batch = self.replay.gather(draw)
        return batch.one_agent_each(self.generator) if self.settings.batch_of == "agents" else batch

    def td_target(self, batch: Batch, next_values: Tensor) -> Tensor:
        """y = R + gamma^n Q'. A group's batch and (G, B) -> (G, B)."""
        if next_values.shape != batch.returns.shape:  # it would broadcast in silence
            raise ValueError(f"next_values must have the shape {[*batch.returns.shape]}")
        return torch.addcmul(batch.returns, batch.discounts, next_values)

    def td_targets(self, batch: Batch, batches: Sequence[Batch]) -> list[Tensor]:
        """Under `team_reward`, an agent that has left takes its teammates' next value."""
        next_values = self.mixing.next(self.next_values(batch, batches), batch, batches)
        if batch.uneven and self.as_team:
            staying = torch.cat([own.continues for own in batches])
            team = (torch.cat(next_values) * staying).sum(0) / staying.sum(0).clamp(min=1)
            pairs = zip(batches, next_values, strict=True)
            next_values = [torch.where(own.continues > 0, value, team) for own, value in pairs]
        return [self.td_target(*pair) for pair in zip(batches, next_values, strict=True)]

    def standardize(self) -> None:
        super().standardize()
        for network, target in self.targets.items():
            for own, theirs in zip(network.modules(), target.modules(), strict=True):
                if isinstance(own, Standardizer):
                    theirs.mean.copy_(own.mean)
                    theirs.scale.copy_(own.scale)

    def start_from(self, policy: Policy) -> None:
        super().start_from(policy)
        for actor in self.actors:
            self.targets[actor].load_stacked(actor.stacked())

    def metrics(self) -> dict[str, float]:
        record = super().metrics()
        if record and self.settings.reward_scale == "auto":  # a number scales `q` too
            for name in (name for group in self.groups for name in group.names):
                record[f"q/{name}"] = float(self.to_env_units(name, record[f"q/{name}"]))
        return record

    def diagnose(self) -> dict[str, float]:
        return diagnose(self)

    def to_env_units(self, name: str, values: Any) -> Any:
        """Values of `name`'s critic, as sums of the environment's rewards."""
        if self.settings.reward_scale != "auto":
            return values / self.settings.reward_scale
        index = self.context.layout.index[name]
        return self.scale.mean[index] + self.scale.unit()[index] * values

    def state(self) -> dict:
        state = super().state()
        for name, optimizer in self.optimizers.items():
            state["networks"][name]["target"] = self.targets[optimizer.network].state()
        priorities = self.priorities.state() if self.priorities else {}
        rounds = {"rounds": self.rounds} if self.settings.update_clock == "episode" else {}
        return state | rounds | {"skipped": self.skipped, "priorities": priorities}

    def _sequences_in(self, count: int) -> int:
        return count if self.burn_in is None else -(-count // self.settings.sequence_length)

    def _widen(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.burn_in is None:
            return rows
        return sequences.around(self.replay.links, rows, self.settings.sequence_length, rng)

    def _update(self, draw: Draw, actors_are_due: bool) -> Tensor | None:
        """All of an update that runs on the device. With priorities, returns (B,) errors."""
        batch = self.gather(draw)
        if self.curiosity:  # the last of a return's steps stands for them all
            bonus = self.curiosity.bonus(batch.next_observations, batch.continues)
            batch.returns.addcmul_(bonus, 1 - batch.discounts)
        errors = self.update(batch)
        if self.priorities is None:
            return None
        acted = torch.cat([batch.of(group.place).weights for group in self.groups]) > 0
        return (torch.cat(errors).abs() * acted).sum(0) / acted.sum(0).clamp(min=1)

"""What MADDPG and DQN share: actors, exploration, the update schedule and sampling."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from maddpg.acting.exploration import Explorer
from maddpg.acting.players import Player, Progress
from maddpg.algorithms.cuda_graph import Graphed
from maddpg.algorithms.optimizer import Optimizer
from maddpg.core.errors import MaddpgError, NotFiniteError
from maddpg.core.spaces.layout import Layout
from maddpg.data.batch import Batch, Draw
from maddpg.data.moments import Moments
from maddpg.data.priorities import Priorities
from maddpg.data.replay import Replay
from maddpg.networks.actor import Actor, ActorShape
from maddpg.networks.frames import Frames, Place
from maddpg.networks.linear import keep_freed_memory
from maddpg.networks.mlp import Training
from maddpg.networks.weights import Weights
from maddpg.runs.config import AgentConfig

STANDARDIZE_EVERY = 32  # updates between readings of the running moments


@dataclass
class World:
    """What all of a run's players have in common."""

    layout: Layout
    replay: Replay
    moments: Moments
    num_envs: int
    initializer: torch.Generator  # on the CPU, so that weights start the same on any device
    generator: torch.Generator
    rng: np.random.Generator
    cuda_graph: bool = False
    players: list[Player] = field(default_factory=list)


class Learner(Player):
    """A subclass builds `optimizers` and `targets`, and implements `update`."""

    reported: tuple[str, ...]  # the rows of `latest`

    def __init__(self, config: AgentConfig, names: Sequence[str], world: World) -> None:
        self.config, self.world, self.device = config, world, world.replay.device
        keep_freed_memory()
        layout = world.layout
        actors = [self._new_actor(group) for group in layout.groups(names)]
        super().__init__(actors, layout, world.generator)
        self.explorers = [Explorer(actor, config, world.num_envs) for actor in actors]
        self.target_actors = [actor.weights.copy() for actor in actors]
        self.training = Training(world.generator)
        self.optimizers: list[Optimizer] = []
        self.targets: list[tuple[Weights, Weights]] = [  # each target with what it follows
            (target, actor.weights)
            for target, actor in zip(self.target_actors, actors, strict=True)
        ]

        # The agents of a batch: with batch_of=agents, the first stands for all of them.
        self.batch_layout, self.groups = layout, [actor.names for actor in actors]
        if config.batch_of == "agents":
            if self.groups != [layout.names] or not config.share_parameters or config.agent_id:
                raise MaddpgError(
                    "agent.batch_of=agents needs one team whose agents have the same spaces, "
                    "agent.share_parameters=true and agent.agent_id=false."
                )
            self.batch_layout, self.groups = Layout(layout.agents[:1]), [layout.names[:1]]
        self.batch_places = [Place(self.batch_layout, g, self.device) for g in self.groups]
        self.names = [name for group in self.groups for name in group]
        self._team = torch.from_numpy(layout.columns("agents", names)).to(self.device)

        self.priorities = None
        if config.priority.enabled:
            alpha, floor = config.priority.alpha, config.priority.floor
            self.priorities = Priorities(world.replay.capacity, alpha, floor)
            world.replay.priorities.append(self.priorities)
        self.updates = np.zeros(1, np.int64)
        self.skipped = np.zeros(1, np.int64)  # updates that fell due during the warm-up
        self.latest = [
            torch.zeros(len(self.reported), len(g), device=self.device) for g in self.groups
        ]
        self._run = Graphed(self._update, world.generator) if world.cuda_graph else self._update

    def update(self, batch: Batch, move_actors: bool) -> list[Tensor]:
        """One gradient step. Fills `latest`, and returns each group's (G, B) TD errors."""
        raise NotImplementedError

    def act(self, frames: Frames, joint: Tensor, progress: Progress | None = None) -> None:
        assert progress is not None
        for explorer, place in zip(self.explorers, self.places, strict=True):
            own = place.own(frames)
            place.actions.put(
                joint, explorer.act(own, progress.steps, progress.episodes, self.generator)
            )

    def start_episodes(self, copies: np.ndarray) -> None:
        for explorer in self.explorers:
            explorer.start_episodes(copies)

    def learn(self, progress: Progress) -> None:
        config = self.config
        clocks = (
            (progress.steps, config.update_every),
            (progress.episodes, config.update_every_episodes),
        )
        due = config.updates * sum(elapsed // every for elapsed, every in clocks if every)
        if progress.steps <= config.warmup_steps:
            self.skipped[0] = due
        if (count := due - int(self.skipped[0] + self.updates[0])) > 0:
            scale = config.lr_scale.value(progress.steps, progress.episodes)
            for optimizer in self.optimizers:
                optimizer.lr.fill_(optimizer.base_lr * scale)
            for _ in range(count):
                self.step(progress)
            self._check_finite(progress)

    def step(self, progress: Progress) -> None:
        """Sample a batch and update on it."""
        config, replay, weights = self.config, self.world.replay, None
        if config.normalize_observations and self.updates[0] % STANDARDIZE_EVERY == 0:
            self.standardize()
        if self.priorities is None:
            rows = replay.uniform(config.batch_size, self.world.rng)
        else:
            beta = np.interp(
                progress.steps, (0, config.priority.beta_steps), (config.priority.beta, 1)
            )
            rows, weights = self.priorities.draw(config.batch_size, beta, self.world.rng)
        self.updates += 1
        move_actors = bool(self.updates[0] % config.policy_delay == 0)
        errors = self._run(replay.plan(rows, config.n_step, config.gamma, weights), move_actors)
        if self.priorities is not None and errors is not None:
            self.priorities.learn(rows, errors.cpu().numpy())
        if move_actors and (self.updates[0] // config.policy_delay) % config.target_every == 0:
            for target, source in self.targets:
                target.follow(source, config.tau)

    def standardize(self) -> None:
        """Bring the networks' input statistics up to date. Shared weights get pooled ones."""
        for actor in self.actors:
            columns = self.world.layout.columns("features", actor.names)
            shape = (len(actor.names), 1) if actor.shape.shared else (1, len(actor.names))
            values = self.world.moments.mean_and_scale(columns.reshape(*shape, 1, -1))
            for key, value in zip(("input.mean", "input.scale"), values, strict=True):
                actor.statistics[key].copy_(value.repeat(actor.shape.ensemble, 1, 1))

    def autocast(self) -> torch.autocast:
        enabled = self.config.precision == "bf16"
        return torch.autocast(
            "cuda" if self.device.type == "cuda" else "cpu", torch.bfloat16, enabled, False
        )

    def total(self, losses: Tensor) -> Tensor:
        """A group's (G,) losses as one, such that each set of weights gets a mean's gradient."""
        return losses.mean() if self.config.share_parameters else losses.sum()

    def metrics(self) -> dict[str, float]:
        if not self.updates[0]:
            return {}
        return {
            f"{kind}/{name}": value
            for kind, row in zip(self.reported, torch.cat(self.latest, 1).tolist(), strict=True)
            for name, value in zip(self.names, row, strict=True)
        }

    def state(self) -> dict:
        return {
            "updates": self.updates,
            "skipped": self.skipped,
            "latest": self.latest,
            "optimizers": [optimizer.state() for optimizer in self.optimizers],
            "targets": [target.flat for target, _ in self.targets],
            "statistics": [actor.statistics for actor in self.actors],
            "drift": [explorer.drift for explorer in self.explorers],
            "priorities": self.priorities.state() if self.priorities else {},
        }

    def _new_actor(self, names: Sequence[str]) -> Actor:
        config = self.config
        shape = ActorShape(
            hidden=config.hidden,
            norm=config.actor_norm,
            dropout=config.dropout,
            encoder=config.encoder,
            normalize=config.normalize_observations,
            shared=config.share_parameters,
            agent_id=config.share_parameters and config.agent_id and len(names) > 1,
            ensemble=config.ensemble,
        )
        agents = [self.world.layout[name] for name in names]
        return Actor(agents, shape, self.world.initializer, self.device)

    def _update(self, draw: Draw, move_actors: bool) -> Tensor | None:
        """All of an update that runs on the device. With priorities, returns (B,) errors."""
        config = self.config
        batch = self.world.replay.gather(draw, config.reward_clip)
        returns = batch.returns
        if config.team_reward:
            returns = returns[:, self._team].sum(1, keepdim=True).expand_as(returns)
        batch = batch._replace(returns=returns * config.reward_scale)
        if config.batch_of == "agents":
            batch = batch.one_agent_each(self.generator)
        errors = self.update(batch, move_actors)
        if self.priorities is None:
            return None
        acted = (
            torch.cat([place.agents.take(batch.weights)[..., 0] for place in self.batch_places]) > 0
        )
        return (torch.cat(errors).abs() * acted).sum(0) / acted.sum(0).clamp(min=1)

    def _check_finite(self, progress: Progress) -> None:
        if not np.isfinite(torch.cat(self.latest, 1).cpu().numpy()).all():
            key = next(key for key, value in self.metrics().items() if not np.isfinite(value))
            kind, name = key.split("/", 1)
            raise NotFiniteError(
                f"The {kind.replace('_', ' ')} of '{name}' is not finite at step {progress.steps}. "
                "Lower the learning rates or agent.reward_scale."
            )

"""What the built-in algorithms share: groups, optimisers, returns and the units of values."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from maddpg.algorithms.base import Algorithm, Context, refuse_if, without_effect
from maddpg.algorithms.curiosity import Curiosity
from maddpg.algorithms.optimizer import Optimizer, OptimizerSettings
from maddpg.algorithms.value_scale import ValueScale
from maddpg.core.checks import Fraction, NonNegative, Positive
from maddpg.core.errors import MaddpgError, NotFiniteError
from maddpg.core.spaces.layout import Agent, Layout
from maddpg.data.returns import ReturnRule
from maddpg.networks.actor import MEMORY, Actor
from maddpg.networks.critic_input import CriticInput
from maddpg.networks.initial import redraw_by_fan_out
from maddpg.networks.linear import keep_freed_memory
from maddpg.networks.network import Network
from maddpg.networks.observations import Place

N = TypeVar("N", bound=Network)

MAX_HORIZON = 200  # steps that a measurement of returns looks ahead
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


class Learner(Algorithm):
    """A subclass passes its networks to `add_network`, and has each group `report` its losses."""

    reported: tuple[str, ...]

    class Settings(Algorithm.Settings, OptimizerSettings):
        gamma: Fraction | Literal["auto"] = "auto"  # auto: by the episodes' time limit
        reward_clip: Positive | None = None
        time_limits: Literal["bootstrap", "terminal"] = "bootstrap"  # terminal: worth 0 from there
        team_reward: bool = False  # learn from the sum of the team's rewards
        mixer: Literal["none", "sum", "monotonic"] = "none"  # one value for the team: mixing.py
        critic_state: bool = False  # critics and a monotonic mixer also see state()
        curiosity: NonNegative = 0.0  # the weight of a novelty bonus: curiosity.py
        precision: Literal["fp32", "bf16"] = "fp32"  # of an update's matrix products
        weight_init: Literal["fan_in", "fan_out"] = "fan_in"  # hidden weights: ±1/sqrt of this
        same_start: bool = False  # a group's unshared networks start from the same weights

        # With a memory, a sample is so many steps with a loss, after so many that only fill it.
        sequence_length: Annotated[int, Field(ge=1, le=1000)] = 8
        burn_in: Annotated[int, Field(ge=0, le=1000)] = 24

        def unused(self, agents: Sequence[Agent] = ()) -> dict[str, str]:
            return super().unused(agents) | without_effect(
                ("sequence_length burn_in", self.memory == "none", "it needs agent.memory=gru"),
                (
                    "rmsprop_decay rmsprop_epsilon",
                    self.optimizer == "adam",
                    "it needs agent.optimizer=rmsprop",
                ),
                ("grad_clip_by", self.grad_clip is None, "agent.grad_clip is null"),
            )

        def needs_state(self) -> bool:
            return self.critic_state

    def __init__(self, settings: Any, names: Sequence[str], context: Context) -> None:
        super().__init__(settings, names, context)
        keep_freed_memory()
        assert context.replay is not None
        self.replay, layout = context.replay, context.layout
        self.optimizers: dict[str, Optimizer] = {}
        self.views: dict[str, CriticInput] = {}
        self.logged: dict[str, Tensor] = {}
        self.batch_layout, members = self.batch_agents()
        self.groups = [
            Group(
                group,
                Place(self.batch_layout, group, self.device),
                actor,
                torch.zeros(len(self.reported), len(group), device=self.device),
            )
            for group, actor in zip(members, self.actors, strict=True)
        ]

        jointly = settings.mixer != "none"
        self.as_team = settings.team_reward or jointly
        learners, team = (layout.columns("agents", agents) for agents in (names, self.team))
        self._paid = learners, team if self.as_team else None, settings.reward_clip, jointly
        pools = [layout.columns("agents", actor.names) for actor in self.actors]
        if self.as_team or not settings.share_parameters:
            pools = [learners] if self.as_team else list(learners[:, None])
        self.scale = ValueScale(len(layout.names), pools)
        self.curiosity = Curiosity(self) if settings.curiosity else None

    def batch_agents(self) -> tuple[Layout, list[list[str]]]:
        """The agents of a batch, and those of them that each actor plays for."""
        return self.context.layout, [actor.names for actor in self.actors]

    @property
    def rule(self) -> ReturnRule:
        if (gamma := self.settings.gamma) == "auto":
            shortest, longest = HORIZON_RANGE
            horizon = HORIZON_SHARE * self.context.progress.time_limit or longest
            gamma = 1 - 1 / min(max(horizon, shortest), longest)
        return ReturnRule(1, gamma, *self._paid, self.settings.time_limits == "bootstrap")

    def far_rule(self, horizons: int) -> ReturnRule:
        """Returns that look so many times 1 / (1 - gamma) steps ahead."""
        horizon = min(1 / max(1 - self.rule.gamma, 1e-9), MAX_HORIZON)
        return self.rule._replace(n_step=round(horizons * horizon))

    @cached_property
    def burn_in(self) -> int | None:
        """None if samples need no history. Other teams' memories count: targets may ask them."""
        remembers = any(MEMORY in each.initial_carry(1) for each in self.context.behaviours)
        refuse_if(
            (
                remembers and self.context.cuda_graph,
                "train.cuda_graph cannot go with agent.memory=gru, whose sequences vary in length.",
            )
        )
        return self.settings.burn_in if remembers else None

    def add_network(self, name: str, network: N, lr: float, weight_decay: float = 0) -> N:
        """Give `network` an optimiser, and a `name` in checkpoints."""
        if self.settings.weight_init == "fan_out":
            redraw_by_fan_out(network, self.context.initializer)
        if self.settings.same_start:
            network.flat[1:] = network.flat[0]
        self.optimizers[name] = Optimizer(network, self.settings, lr, weight_decay)
        return network.hold_fixed()

    def add_critic(self, name: str, network: N) -> N:
        return self.add_network(name, network, self.settings.critic_lr, self.settings.weight_decay)

    def add_view(self, name: str, everyone: bool, remembers: bool, actions: bool) -> CriticInput:
        """What critics or a mixer see, of `everyone` or of the team."""
        settings, layout = self.settings, self.batch_layout
        seen = [name for name in layout.names if everyone or name in self.team]
        if not everyone:  # a team's critic reads its agents group by group
            seen = [name for group in layout.groups(seen) for name in group]
        state = self.replay.tables["state"].shape[1] if settings.critic_state else 0
        plan = replace(self.actors[0].architecture, entities=dict(self.context.entities))
        self.views[name] = CriticInput(
            layout,
            seen,
            state,
            plan if remembers else replace(plan, memory=0),
            actions,
            self.context.initializer,
            self.device,
        )
        return self.views[name]

    def log(self, name: str, value: Tensor | float) -> None:
        """Put the mean of `value`, from the latest update, in the run's metrics."""
        self.logged[name] = torch.as_tensor(value).detach().float().mean()

    def set_rates(self) -> None:
        scale = self.settings.lr_scale.value(self.context.progress, self.updates[0])
        for optimizer in self.optimizers.values():
            optimizer.lr.fill_(optimizer.base_lr * scale)

    def total(self, losses: Tensor) -> Tensor:
        """A group's (G,) losses as one, such that each set of parameters gets a mean's gradient."""
        return losses.mean() if self.settings.share_parameters else losses.sum()

    def autocast(self) -> torch.autocast:
        kind = "cuda" if self.device.type == "cuda" else "cpu"
        return torch.autocast(kind, torch.bfloat16, self.settings.precision == "bf16", False)

    def standardize(self) -> None:
        super().standardize()
        context = self.context
        if self.curiosity:
            self.curiosity.standardize()
        for view in (view for view in self.views.values() if view.normalize):
            view.measure(
                context.moments.mean_and_scale, context.layout, self.settings.share_parameters
            )

    def metrics(self) -> dict[str, float]:
        if not self.updates[0]:
            return {}
        record = {
            f"{kind}/{name}": value
            for group in self.groups
            for kind, row in zip(self.reported, group.latest.tolist(), strict=True)
            for name, value in zip(group.names, row, strict=True)
        }
        if self.settings.gamma == "auto":
            record["gamma"] = self.rule.gamma
        for name, optimizer in self.optimizers.items():
            if np.isfinite(norm := optimizer.norms.mean().item()):
                record[f"grad_norm/{name}"] = norm
        return record | self.diagnose() | {name: x.item() for name, x in self.logged.items()}

    @abstractmethod
    def diagnose(self) -> dict[str, float]:
        """The figures of diagnostics.py."""

    def largest_value(self) -> float:
        if self.curiosity:  # its values hold the bonus too
            return np.inf
        rule, rewards = self.rule, self.replay.links.rewards[: len(self.replay)]
        paying = len(rule.team) if rule.team is not None else 1
        horizon = min(1 / max(1 - rule.gamma, 1e-9), self.context.progress.steps)
        return float(max(rewards.max(initial=0), -rewards.min(initial=0))) * paying * horizon

    def is_finite(self) -> bool:
        return all(each.network.flat.isfinite().all() for each in self.optimizers.values())

    def state(self) -> dict:
        networks = {
            name: {"live": optimizer.network.state(), "optimizer": optimizer.state()}
            for name, optimizer in self.optimizers.items()
        }
        return {name: dict(view.named_buffers()) for name, view in self.views.items()} | {
            "updates": self.updates,
            "networks": networks,
            "latest": {
                group.names[0]: dict(zip(self.reported, group.latest, strict=True))
                for group in self.groups
            },
            "scale": self.scale.state(),
            "curiosity": self.curiosity.state() if self.curiosity else {},
        }

    def check_finite(self) -> None:
        for group in self.groups:
            if not (finite := np.isfinite(group.latest.cpu().numpy())).all():
                kind, row = np.argwhere(~finite)[0]
                fixed = getattr(self.settings, "reward_scale", "auto") != "auto"
                raise NotFiniteError(
                    f"The {self.reported[kind].replace('_', ' ')} of '{group.names[row]}' is not "
                    f"finite at step {self.context.progress.steps}. Lower the learning rates"
                    f"{', or use agent.reward_scale=auto' * fixed}."
                )

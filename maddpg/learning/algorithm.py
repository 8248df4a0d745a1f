"""What every algorithm has: its parts and their optimisers, its returns, and its metrics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from maddpg.acting.behaviour import Behaviour
from maddpg.acting.policy import Policy
from maddpg.core.errors import NotFiniteError, refuse_if
from maddpg.core.spaces.layout import Layout
from maddpg.data import sequences
from maddpg.data.returns import ReturnRule
from maddpg.data.trajectory import Trajectory
from maddpg.learning import imitation, self_play
from maddpg.learning import settings as keys
from maddpg.learning.actors import Actors
from maddpg.learning.compiling import Engine
from maddpg.learning.context import AgentGroups, Context, join
from maddpg.learning.critics import Critics
from maddpg.learning.curiosity import MOST_NOVEL, Curiosity
from maddpg.learning.input_ranges import with_range
from maddpg.learning.limits import Limits
from maddpg.learning.optimizer import Optimizer
from maddpg.learning.step import Due, Metrics, Nets, Plan, Step
from maddpg.learning.value_scale import ValueScale
from maddpg.networks.actor import MEMORY, Actor, Draws
from maddpg.networks.initial import redraw_by_fan_out
from maddpg.networks.linear import keep_freed_memory
from maddpg.networks.observations import Place
from maddpg.networks.random_generator import RandomGenerator

MAX_HORIZON = 200  # steps that a measurement of returns looks ahead
HORIZON_SHARE, HORIZON_RANGE = 0.4, (10, 100)  # gamma=auto: 1 / (1 - gamma), of the time limit
SHORT_GAME, UNDISCOUNTED = 50, 0.999  # gamma=auto in self-play, if episodes end in so many steps
AUTO_STEPS = 3  # n_step=auto: the most
MOSTLY_RANDOM = 0.5  # an epsilon
LIMIT_SHARE = 1 / 15  # of a run, at most, for a price to change e-fold
LOGGED = "log/"  # starts the name of a figure that came from `log`


class Algorithm(ABC):
    """Learns for the agents `names` of one team. A subclass has its own `Settings`."""

    family = "maddpg"  # a task's tuning is for one family: maddpg, dqn or mappo
    reported: tuple[str, ...]  # the figures of `losses` that a run logs for each agent
    roles: tuple[str, ...] = ("critic", "actor")  # that its updates move
    draws: Draws = "nothing"  # which parts of an action its policy can draw at random
    warm_start_updates = 2000  # over which trained actors' rate rises, while new critics catch up
    temperature = 1.0  # by which its actors' logits differ, for a choice to be clear
    cost_critics: Literal["actions", "states"] | None = None  # what they value; None: no limits

    Settings: Any = keys.Settings

    def __init__(self, settings: Any, names: Sequence[str], context: Context) -> None:
        keep_freed_memory()
        self.settings, self.names, self.context = settings, list(names), context
        self.replay, self.device, layout = context.replay, context.device, context.layout
        self.updates, self.largest_reward = np.zeros(1, np.int64), np.zeros(1)
        team = next(members for members in context.teams.values() if names[0] in members)
        batch_layout, groups = self.batch_agents()
        places = [Place(batch_layout, group, self.device) for group in groups]
        self.agent_groups = AgentGroups(batch_layout, places, team)

        jointly = settings.mixer != "none"
        self.as_team = settings.team_reward or jointly
        learners, paid = (layout.columns("agents", agents) for agents in (names, team))
        self._paid = learners, paid if self.as_team else None, settings.reward_clip, jointly
        pools = [layout.columns("agents", group) for group in layout.groups(names)]
        if self.as_team or not settings.share_parameters:
            pools = [learners] if self.as_team else list(learners[:, None])
        self.scale = ValueScale(len(layout.names), pools)

        self.nets: Any = nn.Module()  # the parts, by name
        self.optimizers: dict[str, Optimizer] = {}
        self.views: dict[str, Any] = {}  # what critics and mixers read
        self.team_actors = Actors(settings, context, self.agent_groups, names, self.draws)
        self.actors: list[Actor] = self.team_actors.each
        self.heads = {actor.names[0]: actor.head for actor in self.actors}
        self.curiosity = None
        if settings.curiosity:
            self.curiosity = Curiosity(settings, context, self.agent_groups, self.actors)
        in_use = "self_play" not in settings.unused([layout[name] for name in names])
        self._self_plays = in_use and getattr(settings, "self_play", False)
        self.build()
        refuse_if(
            getattr(self.nets, "actor", None) is not self.team_actors,
            'build() must add self.team_actors under the name "actor".',
        )
        refuse_if(jointly and not hasattr(self.nets, "mixer"), "agent.mixer needs a Mixer part.")
        self.limits = self._add_limits() if names[0] in context.limited else None
        self.nets.eval()
        self.self_play = self_play.SelfPlay(self.team_actors, context) if self._self_plays else None
        self.target: Any = self.new_target()
        self.engine = Engine(Step(self.nets, list(self.optimizers.values()), self.target), self)

        # Each set of parameters gets the gradient of a mean over the agents that share it.
        shares = [1 / len(g) if settings.share_parameters else 1.0 for g in groups for _ in g]
        self._shares = torch.tensor(shares, device=self.device)
        self.latest = {kind: torch.zeros_like(self._shares) for kind in self.reported}
        self.logged, self._logging = Metrics(), dict[str, list[Tensor]]()

    @abstractmethod
    def build(self) -> None:
        """`add` each part, `self.team_actors` among them."""

    @abstractmethod
    def losses(self, nets: Nets, batch: Any, noise: RandomGenerator, due: Due) -> Metrics:
        """(N,) figures by name, of which those that end in "_loss" are descended.

        It must be a function of its arguments and of the settings alone.
        """

    @abstractmethod
    def behaviours(self) -> list[Behaviour]:
        """How its agents play while they learn."""

    @abstractmethod
    def observe(self, trajectory: Trajectory) -> None:
        """Take in what has just been played. The replay has it already."""

    @abstractmethod
    def learn(self) -> None:
        """Make the updates that are due. Calling it twice does no more than calling it once."""

    @abstractmethod
    def diagnose(self) -> dict[str, float]:
        """The figures of diagnostics.py."""

    def first_update(self) -> tuple[str, int]:
        """The key that decides when it comes, and the step."""
        return "", 0

    def limit_patience(self) -> float:
        """The steps in which its actors follow a change of price."""
        raise NotImplementedError

    def limit_losses(self, nets: Nets, batch: Any, noise: RandomGenerator, due: Due) -> Metrics:
        """As `losses`, for the critics of `cost_parts` and what they tell the actors."""
        raise NotImplementedError

    def cost_parts(self, nets: Any) -> list[Critics]:
        return [getattr(nets, f"cost_{index}") for index in range(len(self.context.limits))]

    def _add_limits(self) -> Limits:
        settings, context = self.settings, self.context
        refuse_if(
            not self.cost_critics,
            f"agent={settings.name} cannot keep env.limits. Use maddpg, masac or mappo.",
        )
        # A cost is the team's, so its critic sees more than those under a mixer do.
        central = settings.model_copy(update={"mixer": "none", "infer_policies": False})
        for index in range(len(context.limits)):
            part = Critics(
                central, context, self.agent_groups, self.actors, self.cost_critics == "actions"
            )
            self.add(f"cost_{index}", part, "critic")
        patience = min(self.limit_patience(), LIMIT_SHARE * context.train.steps)
        return Limits(context.limits, self.scale, len(self.replay.latest), patience)

    def batch_agents(self) -> tuple[Layout, list[list[str]]]:
        """The agents of a batch, and those of them that each actor plays for."""
        return self.context.layout, self.context.layout.groups(self.names)

    def new_target(self) -> nn.Module | None:
        return None

    def add(self, name: str, part: Any, role: str, lr: float | None = None, **options: Any) -> None:
        """Make `part`, a module with named `networks`, `nets.NAME`. It moves when `role` is due."""
        settings, critic = self.settings, role == "critic"
        refuse_if(role not in self.roles, f"A role is {' or '.join(self.roles)}, not '{role}'.")
        self.nets.add_module(name, part)
        prefix = f"{name}/" * any(key in self.optimizers for key in part.networks)
        self.views |= {prefix + key: view for key, view in getattr(part, "views", {}).items()}
        options["decay"] = settings.weight_decay * critic
        options["clipped"] = name != "actor" or getattr(settings, "grad_clip_of", "all") == "all"
        if name == "actor" and self._self_plays:
            options["momentum"] = self_play.MOMENTUM
        lr = lr or getattr(settings, f"{'critic' if critic else 'actor'}_lr", settings.critic_lr)
        for key, network in part.networks.items():
            if settings.weight_init == "fan_out":
                redraw_by_fan_out(network, self.context.initializer)
            if settings.same_start:
                network.flat[1:] = network.flat[0]
            self.optimizers[prefix + key] = Optimizer(network, settings, role, lr, **options)

    def by_group(self, method: Callable[..., Tensor], batch: Any, *arguments: Any) -> Tensor:
        """(N,) from a loss that takes one group's part of the batch and of each argument."""
        split = (self.agent_groups.split(x) if isinstance(x, Tensor) else x for x in arguments)
        results = [*map(method, batch.groups, *split)]
        for own, result in zip(batch.groups, results, strict=True):
            shape = getattr(result, "shape", None)
            refuse_if(
                shape != (len(own.agents),),
                f"A loss must return a number for each agent, of shape ({len(own.agents)},), not "
                f"{type(result).__name__ if shape is None else tuple(shape)}. "
                "Average over axis 1 alone.",
            )
        return join(results)

    def log(self, name: str, value: Tensor | float) -> None:
        """Put the mean of `value`, from the latest update, in the run's metrics."""
        value = torch.as_tensor(value, device=self.device).float().flatten()
        self._logging.setdefault(LOGGED + name, []).append(value)  # from each group

    def objective(
        self, nets: Nets, batch: Any, noise: RandomGenerator, due: Due
    ) -> tuple[Tensor, Metrics]:
        """`losses` as `Step` needs them."""
        batch = batch._replace(groups=[batch.of(place) for place in self.agent_groups.groups])
        self._logging = {}
        with torch.autocast(
            self.device.type, torch.bfloat16, self.settings.precision == "bf16", False
        ):
            metrics = self.losses(nets, batch, noise, due)
            if self.context.limits and self.names[0] in self.context.limited:
                metrics |= self.limit_losses(nets, batch, noise, due)
            if batch.expert_actions is not None and self.actors_role in due:
                metrics["pull_loss"] = imitation.pull_loss(nets, batch, self.temperature)
        losses = {name: value for name, value in metrics.items() if name.endswith("_loss")}
        for name, loss in losses.items():
            refuse_if(loss.shape != self._shares.shape, f"{name} needs a number for each learner.")
        logged = {name: torch.cat(values).mean() for name, values in self._logging.items()}
        return (reduce(torch.add, losses.values()) * self._shares).sum(), metrics | logged

    @cached_property
    def actors_role(self) -> str:
        return self.optimizers[next(iter(self.team_actors.networks))].role

    def study(self, updates: int) -> None:  # noqa: B027 (optional for subclasses)
        """Make so many updates on what the replay holds, if it can learn from others' steps."""

    def recent_rows(self, count: int, latest: int | None, rng: np.random.Generator) -> np.ndarray:
        """About `count` rows, from the `latest` or from all. With a memory, (L, S) sequences."""
        actors = self.rule.learners if self.self_play else None  # half are the opponent's turns
        return self._widen(self.replay.uniform(self._sequences_in(count), rng, latest, actors), rng)

    def _sequences_in(self, count: int) -> int:
        return count if self.burn_in is None else -(-count // self.settings.sequence_length)

    def _widen(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.burn_in is None:
            return rows
        return sequences.around(self.replay.links, rows, self.settings.sequence_length, rng)

    def update(self, plan: Plan, batch: Any) -> Metrics:
        metrics = self.engine(plan, batch)
        if {"critic", "actor"} <= {role for due in plan.phases for role in due}:
            missing = ", ".join(name for name in self.reported if name not in metrics)
            refuse_if(missing, f"`reported` names {missing}, which `losses` does not give.")
        for name, value in metrics.items():
            if name in self.latest:
                self.latest[name] = value
            elif name.startswith(LOGGED):
                self.logged[name.removeprefix(LOGGED)] = value
        return metrics

    def set_rates(self, actor_lr_factor: float = 1) -> None:
        step, updates = self.engine.step, self.updates[0]
        scale = self.settings.lr_scale.value(self.context.progress, updates)
        if self.context.warm_start:
            actor_lr_factor *= min(1, updates / self.warm_start_updates) ** 2
        rates = [
            o.lr * scale * (actor_lr_factor if o.role == "actor" else 1) for o in step.optimizers
        ]
        step.rates.copy_(torch.tensor(rates))

    @property
    def rule(self) -> ReturnRule:
        if (gamma := self.settings.gamma) == "auto":
            shortest, longest = HORIZON_RANGE
            horizon = HORIZON_SHARE * self.context.progress.time_limit or longest
            gamma = 1 - 1 / min(max(horizon, shortest), longest)
            if self._plays_short_games():  # a discount would change their equilibrium
                gamma = UNDISCOUNTED
        steps = getattr(self.settings, "n_step", 1)
        bootstrap = self.settings.time_limits == "bootstrap"
        if steps == "auto" and self.settings.epsilon.end >= MOSTLY_RANDOM:
            steps = 1  # what follows an action is then chance, and no guide to the best play
        if steps != "auto":
            return ReturnRule(steps, gamma, *self._paid, bootstrap)
        # Longer returns bring a crash or a rare reward back sooner, but judge an action by what
        # older policies did after it. With neither to wait for, that only does harm.
        until_paid = not self.context.progress.lengths_vary
        return ReturnRule(AUTO_STEPS, gamma, *self._paid, bootstrap, until_paid)

    def _plays_short_games(self) -> bool:
        progress = self.context.progress
        short = not progress.time_limit and progress.steps < SHORT_GAME * progress.episodes
        return bool(self.self_play and short and not self.curiosity)

    def far_rule(self, horizons: int) -> ReturnRule:
        """Returns that look so many times 1 / (1 - gamma) steps ahead."""
        horizon = min(1 / max(1 - self.rule.gamma, 1e-9), MAX_HORIZON)
        return self.rule._replace(n_step=round(horizons * horizon), until_paid=False)

    @cached_property
    def burn_in(self) -> int | None:
        """None if samples need no history. Other teams' memories count: targets may ask them."""
        remembers = any(MEMORY in each.initial_carry(1) for each in self.context.behaviours)
        return self.settings.burn_in if remembers else None

    def measure_returns(self, rows: np.ndarray) -> None:
        """Bring the units of values up to date, from the returns that follow these rows."""
        links, rule, rng = self.replay.links, self.far_rule(1), self.context.rng
        self.scale.measure(links.look_ahead(rows, rule, rng))
        for index, scale in enumerate(self.limits.scales if self.limits else ()):
            outcomes = links.look_ahead(rows, rule._replace(cost=index), rng)
            outcomes.weights = outcomes.weights * ~np.isnan(outcomes.returns)
            scale.measure(outcomes)

    def standardize_critics(self) -> None:
        statistics, layout = self.context.moments.mean_and_scale, self.context.layout
        for view in (view for view in self.views.values() if view.normalize):
            view.measure(statistics, layout, self.settings.share_parameters)
        if self.curiosity:
            self.curiosity.standardize()

    def start_from(self, policy: Policy) -> None:
        self.team_actors.start_from(policy, self.context)

    def policy(self) -> list[Actor]:
        """Copies of the actors that it now stands for."""
        actors = self.self_play.policy() if self.self_play else [a.snapshot() for a in self.actors]
        return [with_range(actor, self.context) for actor in actors]

    def metrics(self) -> dict[str, float]:
        if not self.updates[0]:
            return {}
        record = {
            f"{kind}/{name}": value
            for kind, row in self.latest.items()
            for name, value in zip(self.agent_groups.names, row.tolist(), strict=True)
        }
        record |= self.limits.metrics() if self.limits else {}
        if self.self_play:
            for kind, weight in zip(("pull", "barrier"), self.self_play.weights(), strict=True):
                record[f"self_play_{kind}/{self.names[0]}"] = float(weight)
        if self.settings.gamma == "auto":
            record["gamma"] = self.rule.gamma
        for name, optimizer in self.optimizers.items():
            if np.isfinite(norm := optimizer.weights.norms.mean().item()):
                record[f"grad_norm/{name}"] = norm
        return record | self.diagnose() | {name: x.item() for name, x in self.logged.items()}

    def rewards_reach(self) -> float:
        """The largest so far. The replay forgets, and values do so far more slowly."""
        rewards = self.replay.links.rewards[: len(self.replay)]
        return float(max(self.largest_reward[0], rewards.max(initial=0), -rewards.min(initial=0)))

    def largest_value(self) -> float:
        """No right value is further from 0, in the environment's units."""
        rule, novelty = self.rule, MOST_NOVEL * self.settings.curiosity
        paying = len(rule.team) if rule.team is not None else 1
        horizon = min(1 / max(1 - rule.gamma, 1e-9), self.context.progress.steps)
        return self.rewards_reach() * paying * horizon + novelty * self.scale.unit().max()

    def is_finite(self) -> bool:
        return all(each.network.flat.isfinite().all() for each in self.optimizers.values())

    def check_finite(self) -> None:
        if not (finite := np.isfinite(torch.stack([*self.latest.values()]).cpu().numpy())).all():
            kind, row = np.argwhere(~finite)[0]
            fixed = getattr(self.settings, "reward_scale", "auto") != "auto"
            raise NotFiniteError(
                f"The {self.reported[kind].replace('_', ' ')} of '{self.agent_groups.names[row]}' "
                f"is not finite at step {self.context.progress.steps}. Lower the learning rates"
                f"{', or use agent.reward_scale=auto' * fixed}."
            )

    def state(self) -> dict:
        """Everything that changes, as a tree of live arrays that a checkpoint restores in place."""
        latest = zip(*map(self.agent_groups.split, self.latest.values()), strict=True)
        inputs = {
            k: view.standardizer.state_dict(prefix="standardizer.")
            for k, view in self.views.items()
        }
        return inputs | {
            "updates": self.updates,
            "compiled_from": self.engine.first,
            "largest_reward": self.largest_reward,
            "networks": {
                name: {"live": optimizer.network.state(), "optimizer": optimizer.state()}
                for name, optimizer in self.optimizers.items()
            },
            "latest": {
                group.names[0]: dict(zip(self.reported, rows, strict=True))
                for group, rows in zip(self.agent_groups.groups, latest, strict=True)
            },
            "scale": self.scale.state(),
            "limits": self.limits.state() if self.limits else {},
            "self_play": self.self_play.state() if self.self_play else {},
            "curiosity": self.curiosity.state() if self.curiosity else {},
        }

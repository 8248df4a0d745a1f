"""What every algorithm has: its parts and their optimisers, its add-ons, and its metrics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from maddpg.acting.behaviour import Behaviour
from maddpg.acting.policy import Policy
from maddpg.core.errors import NotFiniteError, refuse_if
from maddpg.core.spaces.layout import Layout
from maddpg.data.batch import Extras
from maddpg.data.returns import ReturnRule
from maddpg.data.trajectory import Trajectory
from maddpg.learning import settings as keys
from maddpg.learning.actors import Actors
from maddpg.learning.add_on import AddOn
from maddpg.learning.compiling import Engine
from maddpg.learning.context import AgentGroups, Context, join
from maddpg.learning.curiosity import Curiosity
from maddpg.learning.discount import Returns
from maddpg.learning.imitation import Imitation
from maddpg.learning.input_ranges import with_range
from maddpg.learning.limits import Limits
from maddpg.learning.optimizer import Optimizer
from maddpg.learning.own_state import kept_parameters, refuse_kept
from maddpg.learning.self_play import SelfPlay
from maddpg.learning.step import Due, Metrics, Nets, Plan, Step
from maddpg.learning.value_scale import ValueScale
from maddpg.networks.actor import Actor, Draws
from maddpg.networks.initial import redraw_by_fan_out
from maddpg.networks.linear import keep_freed_memory
from maddpg.networks.network import Network, networks_in
from maddpg.networks.observations import Observations, Place
from maddpg.networks.random_generator import RandomGenerator

LOGGED = "log/"  # starts the name of a metric that came from `log`


class Algorithm(ABC):
    """Learns for the agents `names` of one team. A subclass has its own `Settings`."""

    family = "maddpg"  # a task's tuning is for one family: maddpg, dqn or mappo
    reported: tuple[str, ...]  # the metrics of `losses` that a run logs for each agent
    roles: tuple[str, ...] = ("critic", "actor")  # that its updates move
    draws: Draws = "nothing"  # which parts of an action its policy can sample
    warm_start_updates = 2000  # over which trained actors' rate rises, while new critics catch up
    temperature = 1.0  # by which its actors' logits differ, for a choice to be clear
    actor_loss_scale = 1.0  # the size of its actors' loss, beside one in the critic's units
    add_ons: tuple[type[AddOn], ...] = (SelfPlay, Limits, Imitation, Curiosity)

    unsettled: Metrics | None = None  # the `latest` of updates that may still be running

    Settings: Any = keys.Settings
    Source: Any  # the `BatchSource` that feeds it

    def __init__(self, settings: Any, names: Sequence[str], context: Context) -> None:
        keep_freed_memory()
        self.settings, self.names, self.context = settings, list(names), context
        self.replay, self.device, layout = context.replay, context.device, context.layout
        self.updates = np.zeros(1, np.int64)
        team = next(members for members in context.teams.values() if names[0] in members)
        batch_layout, groups = self.batch_agents()
        places = [Place(batch_layout, group, self.device) for group in groups]
        self.agent_groups = AgentGroups(batch_layout, places, team)

        self.returns = Returns(settings, context, names, team)
        self.as_team, learners = self.rule.team is not None, self.rule.learners
        pools = [layout.columns("agents", group) for group in layout.groups(names)]
        if self.as_team or not settings.share_parameters:
            pools = [learners] if self.as_team else list(learners[:, None])
        self.scale = ValueScale(len(layout.names), pools)
        self.scales: dict[int | None, ValueScale] = {None: self.scale}  # by `ReturnRule.cost`

        self.nets: Any = nn.Module()  # the parts, by name
        self.optimizers: dict[str, Optimizer] = {}
        self.views: dict[str, Any] = {}  # what critics and mixers read
        self.team_actors = Actors(settings, context, self.agent_groups, names, self.draws)
        self.actors: list[Actor] = self.team_actors.each
        self.heads = {actor.names[0]: actor.head for actor in self.actors}
        self.source = self.Source(self)
        kinds = {kind.name or kind.__name__: kind for kind in self.add_ons}
        self.active_add_ons = {k: kind(self) for k, kind in kinds.items() if kind.is_wanted(self)}
        self.build()
        refuse_if(
            getattr(self.nets, "actor", None) is not self.team_actors,
            'build() must add self.team_actors under the name "actor".',
        )
        self.actors_role = self.optimizers[next(iter(self.team_actors.networks))].role
        unmixed = settings.mixer != "none" and not hasattr(self.nets, "mixer")
        refuse_if(unmixed, "agent.mixer needs a Mixer part.")
        for add_on in self.each_add_on:
            add_on.build()
        self.nets.eval()
        self._kept = kept_parameters(self)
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
        """(N,) metrics by name, of which those that end in "_loss" are descended.

        It must be a function of its arguments and of the settings alone. If it gives the actors'
        "policy" on the batch, add-ons need no forward pass of their own.
        """

    @abstractmethod
    def behaviours(self) -> list[Behaviour]:
        """How its agents play while they learn."""

    @abstractmethod
    def learn(self) -> None:
        """Make the updates that are due. Calling it twice does no more than calling it once."""

    @abstractmethod
    def diagnose(self) -> dict[str, float]:
        """The metrics of diagnostics.py."""

    def settle(self) -> None:
        """Wait for the updates that `learn` left running, before anything reads their results."""
        if metrics := self.unsettled:
            self.unsettled = None
            self.engine.stream.wait()
            self.team_actors.catch_up()
            self.check_finite(metrics)

    def first_update(self) -> tuple[str, int]:
        """The keys that keep it from coming within the run, and its step."""
        return "", 0

    def observe(self, trajectory: Trajectory) -> None:
        """Take in what its agents have just played. The replay has it already."""
        self.source.add(trajectory)

    def pretrain(self, updates: int) -> None:  # noqa: B027 (optional for subclasses)
        """After behaviour cloning, make so many updates on the demonstrations, if it can."""

    def batch_agents(self) -> tuple[Layout, list[list[str]]]:
        """The agents of a batch, and those of them that each actor plays for."""
        return self.context.layout, self.context.layout.groups(self.names)

    def new_target(self) -> nn.Module | None:
        return None

    def add(self, name: str, part: Any, role: str, lr: float | None = None, **options: Any) -> None:
        """Make the module `part` `nets.NAME`. It moves when `role` is due.

        It has one optimiser, or one for each of its `networks` if it has such a dict.
        """
        settings, critic = self.settings, role == "critic"
        refuse_if(role not in self.roles, f"A role is {' or '.join(self.roles)}, not '{role}'.")
        self.nets.add_module(name, part)
        named = part.networks if isinstance(getattr(part, "networks", None), dict) else {name: part}
        networks = {key: self._packed(name, key, module) for key, module in named.items()}
        prefix = f"{name}/" * any(key in self.optimizers for key in networks)
        self.views |= {prefix + key: view for key, view in getattr(part, "views", {}).items()}
        options["decay"] = settings.weight_decay * critic
        options["clipped"] = name != "actor" or getattr(settings, "grad_clip_of", "all") == "all"
        lr = lr or getattr(settings, f"{'critic' if critic else 'actor'}_lr", settings.critic_lr)
        for key, network in networks.items():
            if settings.weight_init == "fan_out":
                redraw_by_fan_out(network, self.context.initializer)
            if settings.same_start:
                sets = network.flat.unflatten(0, (getattr(network, "twins", 1), -1))
                sets[:, 1:] = sets[:, :1]
            options["name"] = prefix + key
            self.optimizers[prefix + key] = Optimizer(network, settings, role, lr, **options)

    def _packed(self, name: str, key: str, module: nn.Module) -> Network:
        """A plain module stays what it is, and a `Network` beside it holds its weights."""
        if isinstance(module, Network):
            return module
        own = {p for p in module.parameters() if p.requires_grad}
        taken = {p for each in self.optimizers.values() for p in each.network.parameters()}
        refuse_if(
            own & taken or networks_in(module) or {p.dtype for p in own} != {torch.float32},
            f"The module '{key}' must have float32 parameters to learn, and none of another part.",
        )
        holder: Any = Network()
        holder.module, holder.changes_buffers = module, True
        holder.pack(1, self.device)
        self.nets.add_module(f"{name}/{key}", holder)
        return holder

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

    @property
    def each_add_on(self) -> Iterable[AddOn]:
        return self.active_add_ons.values()

    @property
    def has_reward_bonus(self) -> bool:
        return any(add_on.overrides("reward_bonus") for add_on in self.each_add_on)

    def prepare(self, batch: Any, *extras: Mapping[str, Tensor]) -> Any:
        """`batch`, from any source, with those `extras` and the ones that add-ons' losses need."""
        prepared = (add_on.prepare(batch) for add_on in self.each_add_on)
        return batch._replace(extras=Extras.of([batch.extras, *extras, *prepared]))

    def reward_bonus(self, reached: Observations, counts: Tensor) -> Tensor | None:
        """The sum of the add-ons', if any gives one."""
        given = (add_on.reward_bonus(reached, counts) for add_on in self.each_add_on)
        bonuses = [bonus for bonus in given if bonus is not None]
        return reduce(torch.add, bonuses) if bonuses else None

    def grouped(self, batch: Any) -> Any:
        return batch._replace(groups=[batch.of(place) for place in self.agent_groups.groups])

    def objective(
        self, nets: Nets, batch: Any, noise: RandomGenerator, due: Due
    ) -> tuple[Tensor, Metrics]:
        """`losses` and the add-ons' terms, as `Step` needs them."""
        batch, self._logging, halved = self.grouped(batch), {}, self.settings.precision == "bf16"
        with torch.autocast(self.device.type, torch.bfloat16, halved, cache_enabled=False):
            metrics = self.losses(nets, batch, noise, due)
            policy: Any = metrics.pop("policy", None)
            if self.actors_role not in due:
                policy = None
            elif policy is None and self.active_add_ons:
                policy = nets.live.actor(batch.observations, actions=batch.actions)
            for add_on in self.each_add_on:
                terms = add_on.loss_terms(nets, batch, policy, noise)
                taken = ", ".join(terms.keys() & metrics.keys())
                refuse_if(taken, f"{type(add_on).__name__} needs another name for {taken}.")
                metrics |= terms
        losses = {name: value for name, value in metrics.items() if name.endswith("_loss")}
        for name, loss in losses.items():
            refuse_if(loss.shape != self._shares.shape, f"{name} needs a number for each learner.")
        logged = {name: torch.cat(values).mean() for name, values in self._logging.items()}
        total = (reduce(torch.add, losses.values()) * self._shares).sum()
        refuse_kept(total, self._kept)
        return total, metrics | logged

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
        return self.returns.rule()

    def measure_returns(self, rows: np.ndarray) -> None:
        """Bring the units of values up to date, from the returns that follow these rows."""
        links, rule = self.replay.links, self.returns.far_rule(1)
        for cost, scale in self.scales.items():
            scale.measure(links.look_ahead(rows, rule._replace(cost=cost), self.context.rng))

    def standardize_critics(self) -> None:
        statistics, layout = self.context.moments.mean_and_scale, self.context.layout
        for view in (view for view in self.views.values() if view.normalize):
            view.measure(statistics, layout, self.settings.share_parameters)
        for add_on in self.each_add_on:
            add_on.standardize()

    def start_from(self, policy: Policy) -> None:
        self.team_actors.start_from(policy, self.context)

    def policy(self) -> list[Actor]:
        """Copies of the actors that a run evaluates and saves."""
        actors = reduce(lambda actors, add_on: add_on.policy(actors), self.each_add_on, self.actors)
        return [with_range(actor.snapshot(), self.context) for actor in actors]

    def metrics(self) -> dict[str, float]:
        if not self.updates[0]:
            return {}
        record = {
            f"{kind}/{name}": value
            for kind, row in self.latest.items()
            for name, value in zip(self.agent_groups.names, row.tolist(), strict=True)
        }
        for add_on in self.each_add_on:
            record |= add_on.metrics()
        if self.settings.gamma == "auto":
            record["gamma"] = self.rule.gamma
        for name, optimizer in self.optimizers.items():
            if np.isfinite(norm := optimizer.weights.norms.mean().item()):
                record[f"grad_norm/{name}"] = norm
        return record | self.diagnose() | {name: x.item() for name, x in self.logged.items()}

    def largest_value(self) -> float:
        """No right value is further from 0, in the environment's units."""
        bonus = sum(add_on.largest_bonus for add_on in self.each_add_on)
        return self.returns.largest() + bonus * self.scale.unit().max()

    def is_finite(self) -> bool:
        return all(each.network.flat.isfinite().all() for each in self.optimizers.values())

    def check_finite(self, latest: Metrics | None = None) -> None:
        metrics = torch.stack([*(latest or self.latest).values()])
        if not (finite := np.isfinite(metrics.cpu().numpy())).all():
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
        add_ons = {name: add_on.state() for name, add_on in self.active_add_ons.items()}
        own = {
            "updates": self.updates,
            "compiled_from": self.engine.first,
            "largest_reward": self.returns.largest_reward,
            "networks": {
                name: {"live": optimizer.network.state(), "optimizer": optimizer.state()}
                for name, optimizer in self.optimizers.items()
            },
            "latest": {
                group.names[0]: dict(zip(self.reported, rows, strict=True))
                for group, rows in zip(self.agent_groups.groups, latest, strict=True)
            },
            "scale": self.scale.state(),
        }
        return inputs | add_ons | self.source.state() | own

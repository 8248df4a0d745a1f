"""Learning from the replay: exploring, targets, and which update comes when."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from maddpg.acting.behaviour import Behaviour
from maddpg.acting.exploration import Choose, Exploration, Explorer
from maddpg.acting.policy import Policy
from maddpg.core.errors import refuse_if
from maddpg.core.schedules import Noise
from maddpg.core.spaces.layout import Layout
from maddpg.data.batch import Batch
from maddpg.data.trajectory import Trajectory
from maddpg.learning.algorithm import Algorithm
from maddpg.learning.context import Context, join
from maddpg.learning.diagnostics import compare, leaving_no_trace
from maddpg.learning.own_state import put_back
from maddpg.learning.schedule import Clock
from maddpg.learning.settings import ReplaySettings
from maddpg.learning.sources import ReplaySource
from maddpg.learning.step import Due, Metrics, Nets, Plan
from maddpg.networks.actor import Actor
from maddpg.networks.network import duplicate, networks_in
from maddpg.networks.random_generator import RandomGenerator

STANDARDIZE_EVERY = 32  # updates between readings of the observations' moments
RESCALE_EVERY, RESCALE_SAMPLES = 128, 512  # the same for the returns'
DELAY_MEASURED_AT = 0, 512  # updates. At the first, the steps may still be too few
SAMPLED_BYTES = 2**22  # at once, for as many updates as that serves: it stays in the cache
DIAGNOSED, RECENT_STEPS = 256, 10_000
HORIZONS = 2  # of real rewards, which are then 86% of a return; the critic gives the rest


class OffPolicy(Algorithm):
    """Each part gets a target. `losses` must also give (N, B) "values" and their "targets"."""

    Settings: Any = ReplaySettings
    Source: Any = ReplaySource
    noiseless_envs: np.ndarray | None = None  # (E,) bool: the environments that do not explore

    def __init__(self, settings: Any, names: Sequence[str], context: Context) -> None:
        self.clock = Clock(settings, context.progress)
        super().__init__(settings, names, context)

    def learn(self) -> None:
        if self.clock.due() > self.updates[0]:
            self.update_round()
            if not self.unsettled:
                self.check_finite()

    def pretrain(self, updates: int) -> None:
        self.clock.pretrain(updates)
        self.learn()

    def update_round(self) -> None:
        """All the updates that are due."""
        context, due = self.context, self.clock.due()
        self.engine.decide(self.clock.expected(context.train.steps) + context.pretraining_updates)
        # Actors that come from `init` have a rise of their own.
        risen = np.inf if context.warm_start else self.updates[0]
        self.set_rates(self.clock.actor_lr_factor(risen))
        self.returns.watch_lengths()
        self.source.forget()
        while self.updates[0] < due:
            self.step()
        for add_on in self.each_add_on:
            add_on.after_updates()

    def step(self) -> None:
        """Sample once, for one update or for many of those that are due, and make them."""
        batches = self._sample()
        if self._can_leave_running():  # those before may be running still, so these are queued
            with self.engine.queueing():
                self._update_on(batches)
            self._before_updates()
            self.unsettled = dict(self.latest)
            self.engine.stream.start()
        else:
            self._before_updates()
            metrics = self._update_on(batches)
            self.team_actors.catch_up()
            self.source.learned(metrics)

    def plan(self) -> Plan:
        """Critics move in every update. Actors and targets wait for their turns."""
        settings, updates = self.settings, self.updates[0]
        phases: tuple[tuple[str, ...], ...] = (("critic",),)
        if updates % settings.policy_delay == 0:
            first = getattr(settings, "critic_first", False)
            phases = (("critic",), ("actor",)) if first else (("critic", "actor"),)
        follows = updates % (settings.policy_delay * settings.target_every) == 0
        return Plan(self.objective, phases, settings.tau * bool(follows))

    def after_update(self) -> None:
        pass

    def td_target(self, batch: Batch, next_values: Tensor) -> Tensor:
        """y = R + gamma^n Q'. A group's batch and (G, B) -> (G, B)."""
        if next_values.shape != batch.returns.shape:  # it would broadcast in silence
            raise ValueError(f"next_values must have the shape {[*batch.returns.shape]}")
        return torch.addcmul(batch.returns, batch.discounts, next_values)

    def td_targets(self, batch: Batch, next_values: Tensor) -> Tensor:
        """(N, B) each. Under `team_reward`, an agent that has left takes its teammates' value."""
        if batch.uneven and self.as_team:
            staying = self.agent_groups.take(batch.continues)
            team = (next_values * staying).sum(0) / staying.sum(0).clamp(min=1)
            next_values = torch.where(staying > 0, next_values, team)
        return join([*map(self.td_target, batch.groups, self.agent_groups.split(next_values))])

    def objective(
        self, nets: Nets, batch: Any, noise: RandomGenerator, due: Due
    ) -> tuple[Tensor, Metrics]:
        loss, metrics = super().objective(nets, batch, noise, due)
        if "values" not in metrics:
            return loss, metrics
        values, weights = metrics["values"].detach(), self.agent_groups.take(batch.weights)
        metrics["q"] = values.mean(1)
        if self.settings.priority.enabled:
            acted = weights > 0
            metrics["errors"] = ((values - metrics["targets"]).abs() * acted).sum(0) / acted.sum(0)
        elif self.settings.rare_share:
            metrics["q"] = (values * weights).sum(1) / weights.sum(1).clamp(min=1e-6)
        return loss, metrics

    def first_update(self) -> tuple[str, int]:
        return "agent.warmup_steps", self.settings.warmup_steps + 1

    def measure(self) -> None:
        """Now and then, bring the units of inputs and of values up to date."""
        if self.updates[0] in DELAY_MEASURED_AT and isinstance(self.settings.n_step, str):
            self.returns.measure_delay()
        if self.updates[0] % RESCALE_EVERY == 0:
            self.returns.measure_rewards()
            if self.settings.reward_scale == "auto" or len(self.scales) > 1:
                latest = self.source.remembered()
                self.measure_returns(self.replay.uniform(RESCALE_SAMPLES, self.context.rng, latest))
        if self.updates[0] % STANDARDIZE_EVERY == 0:
            self.settle()
            self.standardize_actors()
            self.standardize_critics()

    def standardize_actors(self) -> None:
        self.team_actors.standardize(self.context)

    def batch_agents(self) -> tuple[Layout, list[list[str]]]:
        """With batch_of=agents, the first stands for all of them."""
        (layout, groups), settings = super().batch_agents(), self.settings
        if settings.batch_of != "agents":
            return layout, groups
        refuse_if(
            groups != [layout.names] or not settings.share_parameters or settings.agent_id,
            "agent.batch_of=agents needs one team whose agents have the same spaces, "
            "agent.share_parameters=true and agent.agent_id=false.",
        )
        return Layout(layout.agents[:1]), [layout.names[:1]]

    def new_target(self) -> nn.Module:
        return duplicate(self.nets)

    def behaviours(self) -> list[Behaviour]:
        return self.explorers(Noise(), self.actors, lambda p, _: p.head.greedy(p.logits, p.masks))

    def explorers(self, noise: Noise, expected: Sequence[Actor], choose: Choose) -> list[Behaviour]:
        """Other teams' critics count on what `choose` makes of the `expected` actors' policies."""
        context, exploration = self.context, self._exploration(noise)
        shared = context.layout, context.generator, exploration, context.progress, self.updates
        pairs = zip(self.actors, expected, strict=True)
        return [Explorer(actor, *shared, other, choose) for actor, other in pairs]

    def observe(self, trajectory: Trajectory) -> None:
        super().observe(trajectory)
        self.clock.observe(trajectory)

    def start_from(self, policy: Policy) -> None:
        super().start_from(policy)
        for actor, target in zip(self.actors, self.target.actor.each, strict=True):
            target.load(actor.state())

    def metrics(self) -> dict[str, float]:
        record = super().metrics()
        # A `reward_scale` that is a number scales `q` too.
        if record and "q" in self.reported and self.settings.reward_scale == "auto":
            for name in self.agent_groups.names:
                record[f"q/{name}"] = float(self.to_env_units(name, record[f"q/{name}"]))
        return record

    def diagnose(self) -> dict[str, float]:
        """From an update on recent steps with far longer returns, whose result is thrown away."""
        rng, step = np.random.default_rng(self.context.progress.steps), self.engine.step
        with leaving_no_trace(generator := self.context.generator), put_back(self):
            rows = self.source.recent_rows(DIAGNOSED, RECENT_STEPS, rng)
            batch = self.prepare(self.source.batch_at(rows, self.returns.far_rule(HORIZONS), rng))
            plan = Plan(self.objective, (("critic",),))
            _, metrics = step.apply(plan, step.state, step.rates, batch, RandomGenerator(generator))
            with torch.no_grad():
                policies = self.nets.actor(batch.observations).by_agent()
        record: dict[str, float] = {}
        values, targets = (metrics[key].double().cpu().numpy() for key in ("values", "targets"))
        acted = self.agent_groups.take(batch.weights).cpu().numpy() > 0
        for row, name in enumerate(self.agent_groups.names):
            (head, logits), own = policies[row], acted[row]
            predicted, real = (self.to_env_units(name, x[row, own]) for x in (values, targets))
            found = compare(predicted, real, logits[own], head)
            record |= {f"{kind}/{name}": x for kind, x in found.items() if np.isfinite(x)}
        return record

    def to_env_units(self, name: str, values: Any) -> Any:
        """Values of `name`'s critic, as sums of the environment's rewards."""
        if self.settings.reward_scale != "auto":
            return values / self.settings.reward_scale
        index = self.context.layout.index[name]
        return self.scale.mean[index] + self.scale.unit()[index] * values

    def state(self) -> dict:
        state = super().state()
        targets = dict(zip(networks_in(self.nets), networks_in(self.target), strict=True))
        for name, own in state["networks"].items():
            live = self.optimizers[name].network
            own["target"] = targets[live].state_apart_from(live)
        return state | self.clock.state() | {"delay": self.returns.delay}

    def _exploration(self, noise: Noise) -> Exploration:
        settings, noiseless = self.settings, None
        is_random = settings.random_warmup and not self.context.warm_start
        steps = settings.warmup_steps if is_random else 0
        bonus = any(add_on.largest_bonus for add_on in self.each_add_on)  # it gives a way to go
        measured = settings.reward_scale == "auto" and not bonus
        is_lost = self._is_lost if steps and settings.random_warmup == "auto" and measured else None
        if self.noiseless_envs is not None:
            noiseless = torch.tensor(self.noiseless_envs, device=self.device)[None, :, None]
        samples = self.draws != "nothing"
        return Exploration(noise, settings.epsilon, samples, steps, noiseless, is_lost)

    def _sample(self) -> list[Batch]:
        self.measure()
        count = self._updates_at_once()
        batches = self.source.sample(count * self.settings.batch_size, self.context.rng)
        # The last of a return's steps stands for them all.
        if (bonus := self.reward_bonus(batches.next_observations, batches.continues)) is not None:
            batches.returns.addcmul_(bonus, 1 - batches.discounts)
        return self.prepare(batches).split(count)

    def _before_updates(self) -> None:
        self.settle()
        self.context.before_updates()

    def _update_on(self, batches: Sequence[Batch]) -> Metrics:
        for batch in batches:
            self.updates += 1
            metrics = self.update(self.plan(), batch)
            self.after_update()
        return metrics

    def _can_leave_running(self) -> bool:
        """Whether nothing reads the weights or the metrics before `settle`."""
        hooks = "after_updates", "reward_bonus"
        return (
            self.context.plays_meanwhile
            and self.engine.has_switched
            and not (self.engine.subclassed or self.engine.on_gpu)
            and type(self).update_round is OffPolicy.update_round
            and not (self.source.one_at_a_time or getattr(self.settings, "infer_policies", False))
            and not any(add_on.overrides(hook) for add_on in self.each_add_on for hook in hooks)
        )

    def _updates_at_once(self) -> int:
        if self.source.one_at_a_time or self.source.burn_in is not None:
            return 1
        most = SAMPLED_BYTES // (2 * self.settings.batch_size * self.replay.row_bytes)
        until_measured = STANDARDIZE_EVERY - self.updates[0] % STANDARDIZE_EVERY
        return int(max(1, min(self.clock.due() - self.updates[0], until_measured, most)))

    def _is_lost(self) -> bool:
        return bool(self.updates[0]) and not any(scale.std.any() for scale in self.scales.values())

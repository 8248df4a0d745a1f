"""Learning from the replay: exploring, sampling, and which update comes when."""

from collections.abc import Sequence
from copy import deepcopy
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
from maddpg.data.delay import reward_delay
from maddpg.data.priorities import Priorities
from maddpg.data.returns import ACTING, ReturnRule
from maddpg.data.trajectory import Trajectory
from maddpg.learning import imitation
from maddpg.learning.algorithm import Algorithm
from maddpg.learning.context import Context, join
from maddpg.learning.diagnostics import compare, leaving_no_trace
from maddpg.learning.limits import Limits
from maddpg.learning.own_state import put_back
from maddpg.learning.schedule import LATER_EVERY, Clock
from maddpg.learning.settings import ReplaySettings
from maddpg.learning.step import Due, Metrics, Nets, Plan
from maddpg.networks.actor import Actor
from maddpg.networks.network import duplicate, networks_in
from maddpg.networks.random_generator import RandomGenerator

STANDARDIZE_EVERY = 32  # updates between readings of the observations' moments
RESCALE_EVERY, RESCALE_SAMPLES = 128, 512  # the same for the returns'
DELAY_MEASURED_AT = 0, 512  # updates. At the first, the steps may still be too few
SAMPLED_BYTES = 2**22  # at once, for as many updates as that serves: it stays in the cache
LIMIT_UPDATES = 500  # in which actors follow a change of price
DIAGNOSED, RECENT_STEPS = 256, 10_000
HORIZONS = 2  # of real rewards, which are then 86% of a return; the critic gives the rest


class OffPolicy(Algorithm):
    """Each part gets a target. `losses` must also give (N, B) "values" and their "targets"."""

    Settings: Any = ReplaySettings

    def __init__(self, settings: Any, names: Sequence[str], context: Context) -> None:
        super().__init__(settings, names, context)
        self.clock, self.priorities = Clock(settings, context.progress), None
        if settings.priority.enabled:
            self.priorities = Priorities(self.replay.capacity, settings.priority)
            self.replay.priorities.append(self.priorities)
        # Once a batch is `uneven`, all are treated so, and one compiled graph serves them.
        self.uneven = np.zeros(1, bool)
        self.delay = np.zeros(1, np.int64)  # the steps by which rewards come late

    @property
    def rule(self) -> ReturnRule:
        """A return must reach as far as its first action's reward."""
        rule, delay = super().rule, int(self.delay[0])
        return (
            rule._replace(n_step=max(rule.n_step, delay + 1), until_paid=False) if delay else rule
        )

    def learn(self) -> None:
        if (due := self.clock.due()) > self.updates[0]:
            graphs = 1 + (self.settings.policy_delay * self.settings.target_every > 1)
            expected = self.clock.expected(self.context.train.steps) + self.context.study
            self.engine.decide(expected, graphs, self.burn_in is not None)
            # Actors that come from `init` have a rise of their own.
            risen = np.inf if self.context.warm_start else self.updates[0]
            self.set_rates(self.clock.actor_lr_factor(risen))
            if self.priorities is not None:
                self.priorities.set(self.replay.older_than(self.remembered()), 0)
            while self.updates[0] < due:
                self.step()
            if self.self_play:
                self.self_play.follow(int(self.updates[0]), replays=True)
            self.check_finite()

    def study(self, updates: int) -> None:
        self.clock.study(updates)
        self.learn()

    def step(self) -> None:
        """Sample once, for one update or for many of those that are due, and make them."""
        settings, rng, importance = self.settings, self.context.rng, None
        self.measure()
        if self.priorities is not None:  # each draw follows the errors of the update before it
            size, steps = self._sequences_in(settings.batch_size), self.context.progress.steps
            rows, importance = self.priorities.draw(size, steps, rng)
            rows, count = self._widen(rows, rng), 1
            importance = np.broadcast_to(importance, rows.shape).ravel()
        else:
            count = self._updates_at_once()
            rows = self.recent_rows(count * settings.batch_size, self.remembered(), rng)
        batches = self.sample(rows, self.rule, rng, importance)
        self.uneven |= batches.uneven
        if self.curiosity:  # the last of a return's steps stands for them all
            bonus = self.curiosity.bonus(batches.next_observations, batches.continues)
            batches.returns.addcmul_(bonus, 1 - batches.discounts)
        if self.self_play:
            batches = batches._replace(anchor=self.self_play.anchor(batches))
        for batch in batches._replace(uneven=bool(self.uneven[0])).split(count):
            self.updates += 1
            metrics = self.update(self.plan(), batch)
            self.after_update()
        self.team_actors.catch_up()
        if self.priorities is not None:
            self._prioritise(self.priorities, rows.ravel(), metrics["errors"].cpu().numpy())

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
            staying = join([own.continues for own in batch.groups])
            team = (next_values * staying).sum(0) / staying.sum(0).clamp(min=1)
            next_values = torch.where(staying > 0, next_values, team)
        return join([*map(self.td_target, batch.groups, self.agent_groups.split(next_values))])

    def objective(
        self, nets: Nets, batch: Any, noise: RandomGenerator, due: Due
    ) -> tuple[Tensor, Metrics]:
        loss, metrics = super().objective(nets, batch, noise, due)
        if "values" in metrics:
            metrics["q"] = (values := metrics["values"].detach()).mean(1)
        if "values" in metrics and self.priorities is not None:
            acted = (
                join(
                    [place.agents.take(batch.weights)[..., 0] for place in self.agent_groups.groups]
                )
                > 0
            )
            metrics["errors"] = ((values - metrics["targets"]).abs() * acted).sum(0) / acted.sum(0)
        return loss, metrics

    def sample(
        self,
        rows: np.ndarray,
        rule: ReturnRule,
        rng: np.random.Generator,
        importance: np.ndarray | None = None,
    ) -> Batch:
        more = self._costs(self.limits, rows.ravel(), rule, rng) if self.limits else ()
        outcomes = self.replay.links.look_ahead(rows.ravel(), rule, rng)
        outcomes.more = more
        if self.settings.reward_scale == "auto":
            outcomes.returns = self.scale.to_critic_units(outcomes)
        else:
            outcomes.returns *= self.settings.reward_scale
        if importance is not None:
            outcomes.weights = outcomes.weights * importance[:, None]
        batch = self.replay.gather(rows, outcomes, self.burn_in, even=self.engine.compiles)
        if self.settings.batch_of == "agents":
            batch = batch.one_agent_each(self.context.generator)
        joint = torch.zeros_like(batch.actions)
        needed = {name for part in self.nets.children() for name in getattr(part, "outsiders", ())}
        with torch.no_grad():
            for other in self.context.behaviours:
                if other.predictable and other.names[0] in needed:
                    other.columns.put(joint, other.predict(batch.next_observations))
        progress = self.context.progress
        pull = (
            None if batch.expert_actions is None else joint.new_full((), imitation.pull(progress))
        )
        return batch._replace(
            next_actions=joint, spent=joint.new_full((), progress.share), pull=pull
        )

    def first_update(self) -> tuple[str, int]:
        return "warmup_steps", self.settings.warmup_steps + 1

    def limit_patience(self) -> float:
        settings = self.settings
        every = settings.update_every if isinstance(settings.update_every, int) else LATER_EVERY
        return LIMIT_UPDATES * every / settings.updates

    def remembered(self) -> int:
        """How many of the latest rows are drawn."""
        written, rivals = self.replay.written[0], self.self_play
        kept = round((1 - self.clock.forgotten()) * written)
        if rivals and self.settings.forget == "auto" and self.context.progress.steps:
            kept = rivals.remembered(written)
        return max(kept, 4 * len(self.replay.latest))  # the very latest have no step yet

    def measure(self) -> None:
        """Now and then, bring the units of inputs and of values up to date."""
        if self.updates[0] in DELAY_MEASURED_AT and self.settings.n_step == "auto":
            delay = reward_delay(self.replay, self.context.layout, self.rule.learners)
            if delay > self.delay[0]:
                self.delay[0] = delay
                self.context.announce(
                    f"Rewards come late, so returns span {self.rule.n_step} steps."
                )
        if self.updates[0] % STANDARDIZE_EVERY == 0:
            self.team_actors.standardize(self.context)
            self.standardize_critics()
        if self.updates[0] % RESCALE_EVERY == 0:
            self.largest_reward[0], rng = self.rewards_reach(), self.context.rng
            if self.settings.reward_scale == "auto" or self.limits:
                rows = self.replay.uniform(RESCALE_SAMPLES, rng, self.remembered())
                self.measure_returns(rows)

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
            rows = self.recent_rows(DIAGNOSED, RECENT_STEPS, rng)
            batch = self.sample(rows, self.far_rule(HORIZONS), rng)
            plan = Plan(self.objective, (("critic",),))
            _, metrics = step.apply(plan, step.state, step.rates, batch, RandomGenerator(generator))
            with torch.no_grad():
                policies = self.nets.actor(batch.observations).by_agent()
        record: dict[str, float] = {}
        for row, (name, (head, logits)) in enumerate(
            zip(self.agent_groups.names, policies, strict=True)
        ):
            acted = batch.weights[:, self.agent_groups.layout.index[name]] > 0
            pair = (
                metrics[key][row, acted].double().cpu().numpy() for key in ("values", "targets")
            )
            predicted, real = (self.to_env_units(name, x) for x in pair)
            found = compare(predicted, real, logits[acted], head)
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
        priorities = self.priorities.state() if self.priorities else {}
        own = {"uneven": self.uneven, "delay": self.delay, "priorities": priorities}
        return state | self.clock.state() | own

    def _exploration(self, noise: Noise) -> Exploration:
        settings, copies, calm = self.settings, len(self.replay.latest), None
        is_random = settings.random_warmup and not self.context.warm_start
        steps = settings.warmup_steps if is_random else 0
        measured = settings.reward_scale == "auto" and not settings.curiosity
        is_lost = self._is_lost if steps and settings.random_warmup == "auto" and measured else None
        if self.limits and copies > 1:  # noise adds costs that the saved policy will not have
            self.limits.counted = np.arange(copies) % 2 == 1
            calm = torch.tensor(self.limits.counted, device=self.device)[None, :, None]
        return Exploration(noise, settings.epsilon, self.draws != "nothing", steps, calm, is_lost)

    def _is_lost(self) -> bool:
        scales = self.scale, *(self.limits.scales if self.limits else ())
        return bool(self.updates[0]) and not any(scale.spread.any() for scale in scales)

    def _costs(
        self, limits: Limits, rows: np.ndarray, rule: ReturnRule, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """For `Outcomes.more`. A copy of `rng` takes the same path as the rewards will."""
        more, fixed = [], self.settings.reward_scale
        weights = limits.weights() * (1 if fixed == "auto" else fixed * self.scale.unit())
        for index, scale in enumerate(limits.scales):
            outcomes = self.replay.links.look_ahead(rows, rule._replace(cost=index), deepcopy(rng))
            costs = scale.to_critic_units(outcomes)
            more += [costs, np.broadcast_to(weights[index], costs.shape)]
        return more

    def _updates_at_once(self) -> int:
        if self.burn_in is not None or self.curiosity:
            return 1
        size = 2 * self.settings.batch_size * self.replay.row_bytes
        until_measured = STANDARDIZE_EVERY - self.updates[0] % STANDARDIZE_EVERY
        return int(
            max(1, min(self.clock.due() - self.updates[0], until_measured, SAMPLED_BYTES // size))
        )

    def _prioritise(self, priorities: Priorities, rows: np.ndarray, errors: np.ndarray) -> None:
        """A row with no error, such as a move that awaits its reply, keeps its priority."""
        idle = ~(self.replay.links.status[rows][:, self.rule.learners] == ACTING).any(1)
        known = idle | ~np.isnan(errors)
        priorities.learn(rows[known], np.where(idle, 0, errors)[known])

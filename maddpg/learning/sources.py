"""Where an algorithm's batches come from. A log feeds it through the replay, which reads it in."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maddpg.data import sequences
from maddpg.data.batch import Batch, Extras
from maddpg.data.priorities import Priorities
from maddpg.data.rare_rewards import oversample
from maddpg.data.returns import ACTING, ReturnRule
from maddpg.data.trajectory import Trajectory
from maddpg.learning.step import Metrics
from maddpg.networks.actor import MEMORY

ALIKE = "alike"  # in `extras`, it marks a batch whose outcomes are the same for every learner


class BatchSource(ABC):
    prefers_acting = False  # rows in which a learner acts are sampled first
    one_at_a_time = False  # each call of `sample` serves one update

    def __init__(self, learner: Any) -> None:
        self.learner, self.settings, self.replay = learner, learner.settings, learner.replay

    @abstractmethod
    def sample(self, size: int, rng: np.random.Generator) -> Any:
        """A batch of about `size` steps, as tensors on the learner's device."""

    def add(self, trajectory: Trajectory) -> None:  # noqa: B027 (optional for subclasses)
        """Take in what has just been played. The replay has it already."""

    def state(self) -> dict:
        return {}

    @cached_property
    def burn_in(self) -> int | None:
        """None if samples need no history. Other teams' memories count: targets may ask them."""
        remembers = any(MEMORY in each.initial_carry(1) for each in self.learner.context.behaviours)
        return self.settings.burn_in if remembers else None

    def recent_rows(self, count: int, latest: int | None, rng: np.random.Generator) -> np.ndarray:
        """About `count` rows, from the `latest` or from all. With a memory, (L, S) sequences."""
        return self._widen(self._uniform(self._sequences_in(count), latest, rng), rng)

    def _uniform(self, count: int, latest: int | None, rng: np.random.Generator) -> np.ndarray:
        actors = self.learner.rule.learners if self.prefers_acting else None
        return self.replay.uniform(count, rng, latest, actors)

    def _sequences_in(self, count: int) -> int:
        return count if self.burn_in is None else -(-count // self.settings.sequence_length)

    def _widen(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.burn_in is None:
            return rows
        return sequences.around(self.replay.links, rows, self.settings.sequence_length, rng)

    def _read_extras(self, rows: np.ndarray, rule: ReturnRule, rng: np.random.Generator) -> Extras:
        return Extras.of(each.read(rows.ravel(), rule, rng) for each in self.learner.each_add_on)


class ReplaySource(BatchSource):
    """n-step transitions, sampled uniformly, around rare rewards or by priority."""

    window: Callable[[int], int] | None = None  # of so many rows written, how many are sampled

    def __init__(self, learner: Any) -> None:
        super().__init__(learner)
        self.priorities, self._rows = None, np.zeros(0, int)
        if self.settings.priority.enabled:  # each sample follows the errors of the update before
            self.priorities = Priorities(self.replay.capacity, self.settings.priority)
            self.replay.priorities.append(self.priorities)
            self.one_at_a_time = True
        # Once a batch is `uneven`, all are treated so, and one compiled graph serves them.
        self.uneven = np.zeros(1, bool)
        # Whether one value serves all learners. It ends for good when their outcomes first differ.
        self.alike = np.zeros(1, bool)

    @cached_property
    def oversamples(self) -> bool:
        """Not if something takes statistics of a batch with no weights, as any bonus may."""
        unused = "rare_share" in self.settings.unused()
        return bool(self.settings.rare_share) and not (unused or self.learner.has_reward_bonus)

    def sample(self, size: int, rng: np.random.Generator) -> Batch:
        rows, importance = self._draw(self._sequences_in(size), rng)
        rows = self._widen(rows, rng)
        if importance is not None:
            importance = np.broadcast_to(importance, rows.shape).ravel()
        self._rows, batch = rows.ravel(), self.batch_at(rows, self.learner.rule, rng, importance)
        self.uneven |= batch.uneven
        if self.alike[0]:
            outcomes = batch.outcomes[..., self.learner.rule.learners]
            self.alike[0] = bool((outcomes == outcomes[..., :1]).all()) and not batch.uneven
        if self.alike[0]:
            batch = batch._replace(extras=Extras(batch.extras | {ALIKE: True}))
        return batch._replace(uneven=bool(self.uneven[0]))

    def batch_at(
        self,
        rows: np.ndarray,
        rule: ReturnRule,
        rng: np.random.Generator,
        importance: np.ndarray | None = None,
    ) -> Batch:
        learner, context = self.learner, self.learner.context
        extras = self._read_extras(rows, rule, rng)
        outcomes = self.replay.links.look_ahead(rows.ravel(), rule, rng)
        if self.settings.reward_scale == "auto":
            outcomes.returns = learner.scale.to_critic_units(outcomes)
        else:
            outcomes.returns *= self.settings.reward_scale
        if importance is not None:
            outcomes.weights = outcomes.weights * importance[:, None]
        batch = self.replay.gather(rows, outcomes, self.burn_in, even=learner.engine.compiles)
        batch = batch._replace(extras=extras)
        if self.settings.batch_of == "agents":
            batch = batch.one_agent_each(context.generator)
        spent = batch.actions.new_full((), context.progress.share)
        return batch._replace(next_actions=self._outsiders_actions(batch), spent=spent)

    def remembered(self) -> int:
        """How many of the latest rows are sampled."""
        written = self.replay.written[0]
        kept = round((1 - self.learner.clock.forgotten()) * written)
        if self.window and self.learner.context.progress.steps:
            kept = self.window(written)
        return max(kept, 4 * len(self.replay.latest))  # the very latest have no step yet

    def forget(self) -> None:
        if self.priorities is not None:
            self.priorities.set(self.replay.older_than(self.remembered()), 0)

    def learned(self, metrics: Metrics) -> None:
        """From the latest sample. A row with no error, as it awaits a reply, keeps its priority."""
        if self.priorities is not None:
            rows, errors = self._rows, metrics["errors"].cpu().numpy()
            idle = ~(self.replay.links.status[rows][:, self.learner.rule.learners] == ACTING).any(1)
            known = idle | ~np.isnan(errors)
            self.priorities.learn(rows[known], np.where(idle, 0, errors)[known])

    def state(self) -> dict:
        priorities = self.priorities and self.priorities.state()
        return {"uneven": self.uneven, "alike": self.alike, "priorities": priorities}

    def _draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray | None]:
        """Rows, and their importance weights unless they were drawn uniformly."""
        if self.priorities is not None:
            return self.priorities.sample(count, self.learner.context.progress.steps, rng)
        rows = self._uniform(count, latest := self.remembered(), rng)
        if not self.oversamples:
            return rows, None
        return oversample(self.replay, rows, self.settings.rare_share, latest, rng)

    @torch.no_grad()
    def _outsiders_actions(self, batch: Batch) -> Tensor:
        joint, parts = torch.zeros_like(batch.actions), self.learner.nets.children()
        needed = {name for part in parts for name in getattr(part, "outsiders", ())}
        for other in self.learner.context.behaviours:
            if other.predictable and other.names[0] in needed:
                other.columns.put(joint, other.predict(batch.next_observations))
        return joint

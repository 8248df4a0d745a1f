"""Minibatches of the latest steps, with their generalised advantage estimates."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maddpg.data.advantages import lambda_returns
from maddpg.data.batch import Extras
from maddpg.data.returns import ACTING, WAITING
from maddpg.data.rollout import Rollout, Steps
from maddpg.data.trajectory import Trajectory
from maddpg.learning.critics import Critics
from maddpg.learning.diagnostics import DIAGNOSTICS, compare
from maddpg.learning.sources import BatchSource
from maddpg.learning.value_scale import ValueScale

RESCALE_SAMPLES = 1024


class RolloutSource(BatchSource):
    """Once its rollout is full, `assess` it. Each pass of `sample` then gives every step once."""

    def __init__(self, learner: Any) -> None:
        super().__init__(learner)
        length, layout = (
            self.settings.rollout_length(len(self.replay.latest)),
            learner.context.layout,
        )
        self.rollout = Rollout(self.replay, length, learner.actors[0].architecture)
        self.diagnostics = np.full((len(DIAGNOSTICS), len(layout.names)), np.nan)
        self._agents = layout.columns("agents", learner.agent_groups.names).tolist()
        self._left: list[np.ndarray] = []  # the minibatches of this pass

    def add(self, trajectory: Trajectory) -> None:
        self.rollout.extend()

    def sample(self, size: int, rng: np.random.Generator) -> Steps:
        """A pass has `agent.minibatches`, whatever the `size`."""
        rollout, even = self.rollout, self.learner.engine.compiles
        self._left = self._left or rollout.deal(self._runs, self.settings.minibatches, rng, even)
        part = self._left.pop(0)
        batch = rollout.steps(part, self.burn_in, self._table, self._extras, even)
        stored = self._read_extras(rollout.at(part, rollout.rows), self.learner.rule, rng)
        return batch._replace(extras=Extras.of([batch.extras, stored]))

    def assess(self) -> int:
        """Work out what the losses need, before any network changes. Returns a pass's length."""
        learner, rollout, links = self.learner, self.rollout, self.replay.links
        scale, rule, rng = learner.scale, learner.rule, learner.context.rng
        self._runs = rollout.cut(1 if self.burn_in is None else self.settings.sequence_length)
        learner.measure_returns(rng.choice(rollout.rows.ravel(), RESCALE_SAMPLES))
        # In a random order, since a bonus for novelty is measured against the rest of each part.
        self._parts = rollout.deal(self._runs, self.settings.minibatches, rng)
        log_probabilities, bonus = self._by_step(self._play_again, self._parts)
        rewards = links.paid(rollout.rows, rule) + (1 - rule.gamma) * scale.unit() * bonus
        values, returns = self.estimate(learner.nets.critic, rewards, scale)

        status, advantages = links.status[rollout.rows], (returns - values) / scale.unit()
        extras = Extras.of(each.shape_advantages(advantages) for each in learner.each_add_on)
        acted = status == ACTING
        for pool in (pool for pool in scale.pools if acted[..., pool].any()):
            real = advantages[..., pool][acted[..., pool]]
            advantages[..., pool] = (advantages[..., pool] - real.mean()) / (real.std() + 1e-6)
        self._diagnose(values, returns, acted)

        targets = (returns - scale.mean) / scale.unit()
        numbers = [acted, acted | (status == WAITING), targets, advantages, log_probabilities]
        table = torch.from_numpy(np.array([*numbers, *extras.values()], np.float32))
        self._table, self._extras = table.flatten(1, 2).to(learner.device), list(extras)
        return len(self._parts)

    def estimate(
        self, critic: Critics, rewards: np.ndarray, scale: ValueScale
    ) -> tuple[np.ndarray, np.ndarray]:
        """A critic's values and the lambda-returns: (T, E, agents), in the environment's units."""
        rollout, rule = self.rollout, self.learner.rule
        (now,) = self._by_step(partial(self._values, critic, False), self._parts)
        # With no memory, most next observations have just been valued as the next step's own.
        known, parts = rollout.goes_on & (self.burn_in is None), self._parts
        if self.burn_in is None:
            others = np.flatnonzero(~known)[None]
            parts = np.array_split(others, -(-others.size // parts[0].size), 1)
        (after,) = self._by_step(partial(self._values, critic, True), parts)
        after = np.where(known[..., None], np.roll(now, -1, 0), after)
        # Until returns have varied, a critic's outputs are noise in no unit.
        now, after = (scale.mean + scale.std * x for x in (now, after))
        status, trace = self.replay.links.status[rollout.following], self.settings.gae_lambda
        return now, lambda_returns(rewards, after, status, rollout.goes_on, rule, trace)

    def state(self) -> dict:
        return {"rollout": self.rollout.state(), "figures": self.diagnostics}

    def _play_again(self, part: np.ndarray) -> list[Tensor]:
        """The log-probabilities of what was played, and the reward bonus."""
        learner, rollout = self.learner, self.rollout
        now, actions = rollout.read(part, self.burn_in)
        with torch.no_grad():
            self._policy = learner.nets.actor(now, actions=actions)
            own = [place.actions.take(actions) for place in learner.agent_groups.groups]
            played = self._policy.log_probability(own)
        bonus = None
        if learner.active_add_ons:
            reached = rollout.read_next(part, self.burn_in)
            bonus = learner.reward_bonus(reached, rollout.acting(part, rollout.following))
        return [played, torch.zeros_like(played) if bonus is None else bonus[:, self._agents].T]

    @torch.no_grad()
    def _values(self, critic: Critics, following: bool, part: np.ndarray) -> list[Tensor]:
        rollout, burn_in = self.rollout, self.burn_in
        seen = rollout.read_next(part, burn_in) if following else rollout.read(part, burn_in)[0]
        return [critic(seen, seen.features[:, :0]).twins[0]]

    def _by_step(
        self, measure: Callable[[np.ndarray], list[Tensor]], parts: list[np.ndarray]
    ) -> np.ndarray:
        """K numbers of shape (N, B) for each part -> (K, T, E, agents)."""
        rows, agents = self.rollout.rows, len(self.learner.context.layout.names)
        measured = torch.cat([torch.stack(measure(part)) for part in parts], 2).mT.cpu().numpy()
        numbers = np.concatenate([part.reshape(-1, 1) for part in parts])
        found = np.zeros((len(measured), rows.size + 1, agents))  # padding goes to the last row
        found[:, numbers, self._agents] = measured
        return found[:, :-1].reshape(-1, *rows.shape, agents)

    def _diagnose(self, values: np.ndarray, returns: np.ndarray, acted: np.ndarray) -> None:
        """The logits are those of the last part."""
        acting = self.rollout.acting(self._parts[-1], self.rollout.rows) > 0
        for index, (head, logits) in zip(self._agents, self._policy.by_agent(), strict=True):
            predicted, real = (x[..., index][acted[..., index]] for x in (values, returns))
            found = compare(predicted, real, logits[acting[:, index]], head)
            self.diagnostics[:, index] = [*found.values()]

"""How a team's returns are summed: the discount, the steps, and whose rewards count."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from maddpg.core import automatic
from maddpg.data.delay import reward_delay
from maddpg.data.returns import ReturnRule
from maddpg.learning.context import Context

MAX_HORIZON = 200  # steps that a measurement of returns looks ahead


class Returns:
    is_game = False  # a discount would change its equilibrium
    _lengths_varied: bool | None = None  # at the latest update

    def __init__(
        self, settings: Any, context: Context, names: Sequence[str], team: Sequence[str]
    ) -> None:
        self.settings, self.context = settings, context
        jointly, bootstrap = settings.mixer != "none", settings.time_limits == "bootstrap"
        learners, paid = (context.layout.columns("agents", agents) for agents in (names, team))
        shared = paid if settings.team_reward or jointly else None
        self._rule = ReturnRule(1, 1, learners, shared, settings.reward_clip, jointly, bootstrap)
        self.delay = np.zeros(1, np.int64)  # the steps by which rewards come late
        self.largest_reward = np.zeros(1)  # the replay forgets, and values do so far more slowly

    def rule(self) -> ReturnRule:
        steps, until_paid = getattr(self.settings, "n_step", 1), False
        if steps == "shortest":
            steps = 1 + int(self.delay[0])
        elif steps == "auto":
            steps, delay = 1 if self.settings.epsilon.end >= 0.5 else 3, int(self.delay[0])
            until_paid = steps > 1 and not (delay or self.context.progress.lengths_vary)
            steps = max(steps, delay + 1)
        return self._rule._replace(n_step=steps, gamma=self.gamma(), until_paid=until_paid)

    def gamma(self) -> float:
        gamma = self.settings.gamma
        return automatic.discount(self.context.progress, self.is_game) if gamma == "auto" else gamma

    def far_rule(self, horizons: int) -> ReturnRule:
        """Returns that look so many times 1 / (1 - gamma) steps ahead."""
        steps = round(horizons * min(self._horizon(), MAX_HORIZON))
        return self.rule()._replace(n_step=steps, until_paid=False)

    def measure_delay(self) -> None:
        context = self.context
        delay = reward_delay(context.replay, context.layout, self._rule.learners)
        if delay > self.delay[0]:
            self.delay[0] = delay
            context.announce(f"Rewards come late, so returns span {self.rule().n_step} steps.")

    def watch_lengths(self) -> None:
        before, self._lengths_varied = self._lengths_varied, self.context.progress.lengths_vary
        follows = "auto" in (self.settings.n_step, self.settings.forget)
        if before is False and self._lengths_varied and follows:
            self.context.announce(
                "Episodes now vary in length, so n_step=auto and forget=auto change."
            )

    def measure_rewards(self) -> None:
        self.largest_reward[0] = self._largest_reward()

    def largest(self) -> float:
        """No return is further from 0, in the environment's units."""
        paying = 1 if self._rule.team is None else len(self._rule.team)
        return self._largest_reward() * paying * min(self._horizon(), self.context.progress.steps)

    def _largest_reward(self) -> float:
        rewards = self.context.replay.links.rewards[: len(self.context.replay)]
        return float(max(self.largest_reward[0], rewards.max(initial=0), -rewards.min(initial=0)))

    def _horizon(self) -> float:
        return 1 / max(1 - self.gamma(), 1e-9)

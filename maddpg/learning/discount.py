"""How a team's returns are summed: the discount, the steps, and whose rewards count."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from maddpg.data.delay import reward_delay
from maddpg.data.returns import ReturnRule
from maddpg.learning.context import Context

MAX_HORIZON = 200  # steps that a measurement of returns looks ahead
HORIZON_SHARE, HORIZON_RANGE = 0.4, (10, 100)  # gamma=auto: 1 / (1 - gamma), of the time limit
SHORT_GAME, UNDISCOUNTED = 50, 0.999  # gamma=auto in self-play, if episodes end in so many steps
AUTO_STEPS = 3  # n_step=auto: the most
MOSTLY_RANDOM = 0.5  # an epsilon


class Returns:
    is_game = False  # a discount would change its equilibrium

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
        if steps == "auto" and self.settings.epsilon.end >= MOSTLY_RANDOM:
            steps = 1  # what follows an action is then chance, and no guide to the best play
        elif steps == "auto":
            # Longer returns bring a crash or a rare reward back sooner, but value an action by what
            # older policies did after it. With neither to wait for, that only does harm.
            steps, until_paid = AUTO_STEPS, not self.context.progress.lengths_vary
        if delay := int(self.delay[0]):  # a return must reach its first action's reward
            steps, until_paid = max(steps, delay + 1), False
        return self._rule._replace(n_step=steps, gamma=self.gamma(), until_paid=until_paid)

    def gamma(self) -> float:
        progress, (shortest, longest) = self.context.progress, HORIZON_RANGE
        if self.settings.gamma != "auto":
            return self.settings.gamma
        short = not progress.time_limit and progress.steps < SHORT_GAME * progress.episodes
        if self.is_game and short:
            return UNDISCOUNTED
        horizon = HORIZON_SHARE * progress.time_limit or longest
        return 1 - 1 / min(max(horizon, shortest), longest)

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

"""n-step returns, worked out on the host by following the replay's links."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

GONE, ACTING, WAITING, TRUNCATED = range(4)  # an agent's status at one observation


class ReturnRule(NamedTuple):
    n_step: int
    gamma: float
    learners: np.ndarray  # the agents whose returns matter
    team: np.ndarray | None = None  # agents who each get the sum of all their rewards
    clip: float | None = None  # of each agent's reward
    jointly: bool = False  # the team has one value, so it waits only while no learner acts
    past_limits: bool = True  # one who is truncated is valued as if it played on
    until_paid: bool = False  # a return stops early, at the first step with a reward
    cost: int | None = None  # sum what the team spent of this limit, in place of rewards


@dataclass
class Outcomes:
    """(B, N) each, as `Batch` describes them, with the (B,) rows at which the returns end."""

    ends: np.ndarray
    returns: np.ndarray
    discounts: np.ndarray
    weights: np.ndarray
    continues: np.ndarray
    acts_next: np.ndarray
    uneven: bool


class Links:
    """Which row follows which, with the rewards on the way. Row `none` stands for no link."""

    def __init__(self, capacity: int, agents: int, limits: int = 0) -> None:
        self.none = capacity
        self.forward = np.full(capacity + 1, capacity, np.int32)
        self.back = self.forward.copy()
        self.halts = np.zeros(capacity + 1, bool)  # an agent left here, so n-step returns stop
        self.status = np.zeros((capacity + 1, agents), np.int8)
        self.rewards = np.zeros((capacity + 1, agents), np.float32)  # of the step from each row
        self.costs = np.zeros((capacity + 1, limits), np.float32)  # NaN: a log did not have it

    def look_ahead(self, rows: np.ndarray, rule: ReturnRule, rng: np.random.Generator) -> Outcomes:
        """Up to n steps from each of `rows`, and then on through any wait."""
        path, going, ends = [rows], [np.ones(len(rows), bool)], self.forward[rows]
        for _ in range(1, rule.n_step):
            following = self.forward[ends]
            more = (following != self.none) & ~self.halts[ends]
            if rule.until_paid:
                more &= going[-1] & ~self.rewards[path[-1]].any(1)
            if not more.any():
                break
            path.append(ends)
            going.append(more)
            ends = np.where(more, following, ends)
        steps, powers = np.array(going), rule.gamma ** np.arange(len(going) + 1)
        rewards = self.paid(np.array(path), rule)
        returns = np.einsum("kb,kbn->bn", steps * powers[:-1, None], rewards)
        discounts, weights = powers[steps.sum(0)], self.status[rows] == ACTING
        if (self.status[ends] == WAITING).any():
            ends, returns, discounts, weights = self._wait(
                ends, returns, discounts, weights, rule, rng
            )

        status = self.status[ends]
        acting, truncated = status == ACTING, (status == TRUNCATED) & rule.past_limits
        continues = bootstraps = acting | truncated
        if rule.team is not None:  # one who has left still shares in what the others earn
            bootstraps = continues | continues[:, rule.learners].any(1, keepdims=True)
        # At a time limit everyone would have acted. One cut off alone never acts again.
        acts_next = np.where(acting.any(1, keepdims=True), acting, truncated)
        uneven = bool((bootstraps & ~acts_next).any())
        discounts = discounts[:, None] * bootstraps
        return Outcomes(ends, returns, discounts, weights, continues, acts_next, uneven)

    def shorten_waits(self, rows: np.ndarray, terminated: np.ndarray) -> None:
        """An agent that ends while it waits has been gone since its last reward.

        No return changes, but none has to follow a silent exit to the episode's end.
        """
        envs, agents = np.nonzero(terminated)
        rows = rows[envs]
        while len(rows):
            idle = (self.status[rows, agents] == WAITING) & (self.rewards[rows, agents] == 0)
            rows, agents = rows[idle], agents[idle]
            self.status[rows, agents] = GONE
            rows = self.back[rows]

    def paid(self, rows: np.ndarray, rule: ReturnRule) -> np.ndarray:
        """The rewards that count, for the step from each of `rows`."""
        if rule.cost is not None:
            return self.costs[rows, rule.cost, None].repeat(self.rewards.shape[1], -1)
        rewards = self.rewards.take(rows, 0)
        if rule.clip is not None:
            rewards = rewards.clip(-rule.clip, rule.clip)
        if rule.team is not None:
            rewards[..., rule.team] = rewards[..., rule.team].sum(-1, keepdims=True)
        return rewards

    def _wait(
        self,
        rows: np.ndarray,
        returns: np.ndarray,
        discount: np.ndarray,
        acted: np.ndarray,
        rule: ReturnRule,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Go on from `rows` until each learner that acted stops waiting.

        They may stop at different rows, and a sample has one next observation. So it keeps one
        learner, chosen at random, and those who stop with it, weighted to make up for the rest.
        """
        samples, learning = np.arange(len(rows)), np.zeros(acted.shape[1], bool)
        learning[rule.learners] = True
        acted = acted & learning
        ends, discounts = (np.repeat(x[:, None], acted.shape[1], 1) for x in (rows, discount))
        pending = acted.copy()
        while True:
            status, following = self.status[rows], self.forward[rows]
            waits = status == WAITING
            if rule.team is not None:  # one who has left waits for a teammate who has a value
                own = status[:, learning]
                unready = (own == WAITING).any(1) & ~(own == ACTING).any(1)
                waits |= (status == GONE) & unready[:, None]
                if rule.jointly:
                    waits[:] = unready[:, None]
            pending &= waits
            acted &= ~(pending & (following == self.none)[:, None])  # it is waiting still
            pending &= acted
            if not pending.any():
                break
            returns += pending * discounts * self.paid(rows, rule)
            discounts[pending] *= rule.gamma
            rows, ends = following, np.where(pending, following[:, None], ends)
        chosen = np.where(acted, rng.random(acted.shape), -1).argmax(1)
        kept = acted & (ends == ends[samples, chosen, None])
        weights = kept * (acted.sum(1) / kept.sum(1).clip(min=1))[:, None]
        return ends[samples, chosen], returns, discounts[samples, chosen], weights

"""What the team's actions can change. Other inputs, such as the weather, are exogenous.

The noise on an action is independent of all that the team cannot change, at that step and at every
later one. So whatever correlates with earlier noise is controlled. This test needs no second play
of an episode, and is not misled by a policy that reacts to the weather.
"""

import numpy as np
import torch
from torch import Tensor, nn

from maddpg.data.replay import Replay
from maddpg.model_based.additive import Additive
from maddpg.model_based.dynamics import Dynamics
from maddpg.model_based.unroll import team_actions
from maddpg.model_based.windows import following

KEPT = 8192  # the latest steps, whose noise is known
LAGS = 12  # steps by which an effect may come late
SIGNIFICANT = 6.0  # a t-statistic that chance does not reach among a million
LEAST_NOISE = 0.03  # of half a Box's range. Less is a clone's error, and no experiment
MIXTURES, MOST_ROWS = 64, 2048  # of the regressions that look for what a controlled feature drives
DRIVEN = 0.25  # the share of a change's error that is left, at most, once its driver is known
ROUNDING = 1e-4  # of a standardised number


class Experiments:
    """The noise on the latest actions: what was played, less what the actors would have."""

    def __init__(self, replay: Replay, model: Dynamics) -> None:
        self.replay, self.model = replay, model
        agents, width = model.actions.shape
        self.noise = model.flat.new_zeros(agents, KEPT, width)
        self.noted = np.zeros(1, np.int64)  # of the rows ever written

    @torch.no_grad()
    def note(self, actors: nn.Module, fewest: int = 1) -> None:
        """Call it before the actors move on."""
        replay, model = self.replay, self.model
        complete = int(replay.written[0]) - 2 * len(replay.latest)  # later rows may lack a step
        numbers = self._kept(complete)
        if len(numbers := numbers[numbers >= self.noted[0]]) >= fewest:
            (seen,), actions = replay.read([numbers % replay.capacity], None)
            played = model.by_agent(actions, model.actions)
            noise = played - team_actions(actors, seen.features, played)
            self.noise[:, replay.send(numbers % KEPT)], self.noted[0] = noise, complete

    def steps(self) -> np.ndarray:
        """The rows that `effects` needs: those with known noise, and all that came after."""
        replay, first = self.replay, self._kept(self.noted[0])[:1].sum()
        rows = np.arange(first, replay.written[0]) % replay.capacity
        return rows[replay.links.forward[rows] != replay.links.none]

    def effects(self, features: Tensor, acting: Tensor, results: Tensor) -> Tensor:
        """(N, lags, outputs): each of the `results`' strongest correlation with earlier noise.

        It is 0 unless it is significant. The arguments are (N, R, ...), for the rows of `steps`.
        """
        replay, rows = self.replay, self.steps()
        places = np.zeros(replay.capacity, np.int64)
        places[rows] = np.arange(len(rows))
        numbers = self._kept(self.noted[0])
        numbers = numbers[replay.links.forward[numbers % replay.capacity] != replay.links.none]
        if not len(numbers):
            return torch.zeros_like(results[:, :1])
        later_rows, real = following(replay, numbers % replay.capacity, LAGS)
        path, counted = replay.send(places[later_rows]), replay.send(real)[..., None]
        noise = self.noise[:, replay.send(numbers % KEPT)] * acting[:, path[0], None]
        noise *= noise.std(1, keepdim=True) > LEAST_NOISE
        found = []
        for agent, own in enumerate(noise):
            others = torch.cat([noise[:agent], noise[agent + 1 :]]).transpose(0, 1).flatten(1)
            counts = counted * acting[agent, path, None]
            now, later = features[agent, path[0]], results[agent, path]
            found.append(correlations(now, own, others, later, counts))
        return torch.stack(found)

    def state(self) -> dict:
        return {"noise": self.noise, "noted": self.noted}

    def _kept(self, end: int) -> np.ndarray:
        return np.arange(max(end - KEPT, self.replay.written[0] - self.replay.capacity, 0), end)


def with_driven(controlled: Tensor, now: Tensor, after: Tensor) -> Tensor:
    """One agent's `controlled` features, and those whose change is mostly their doing.

    Noise may reach a position too faintly to be seen, but a velocity explains it.
    """
    stride = -(-len(now) // MOST_ROWS)
    now, change = now[::stride], (after - now)[::stride]
    informed = Additive(now, MIXTURES).residuals(change).var(0)
    while controlled.any() and not controlled.all():
        blind = Additive(now * ~controlled, MIXTURES).residuals(change).var(0)
        driven = (informed < DRIVEN * blind) & (blind > DRIVEN * change.var(0) + ROUNDING**2)
        if not (driven & ~controlled).any():
            break
        controlled = controlled | driven
    return controlled


def correlations(now: Tensor, own: Tensor, others: Tensor, later: Tensor, counts: Tensor) -> Tensor:
    """(lags, outputs), for one agent that sees `now`, with its `own` noise and the `others`'.

    These are (R, width). `later` is (lags, R, outputs), and counts where `counts` is 1.
    """
    fit = Additive(now)  # what it explains would only hide an effect
    own, others = fit.residuals(own), fit.residuals(others)
    # An effect's sign may depend on the state, as that of a turn does on the heading.
    signed = torch.cat([own, others.sum(1, keepdim=True)], 1)[:, :, None] * now[:, None]
    causes = torch.cat([own, others, signed.flatten(1)], 1)
    effects = fit.residuals(torch.where(counts > 0, later, later[:1])) * counts
    products, squares = (causes.T @ effects).abs(), causes.T.square()
    significant = products > SIGNIFICANT * (squares @ effects.square()).sqrt()
    sizes = effects.square().sum(1, keepdim=True).clamp(min=ROUNDING**2 * len(now))
    return torch.where(significant, products / ((squares @ counts) * sizes).sqrt(), 0).amax(1)

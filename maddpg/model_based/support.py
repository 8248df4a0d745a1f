"""Where the model has data. An imagined step pays for going beyond that."""

import torch
from torch import Tensor

from maddpg.model_based.additive import Additive
from maddpg.model_based.dynamics import Dynamics, Rows
from maddpg.networks.normalization import OBSERVATION_CLIP

AT_BOUND = 0.005  # the share of steps at an extreme that shows it to be a wall, as of a full tank
TAIL = 0.002  # the share of steps at each end that counts as too rare to be known
MARGIN = 0.5  # standard deviations beyond the data, where play will soon test it
LOG_TAIL, LEAST_SPREAD = 0.01, 0.01


class Range:
    """Of each controlled feature, in standard deviations."""

    def __init__(self, model: Dynamics) -> None:
        self.model = model
        self.floor, self.ceiling, self.low, self.high = self.all = model.mean.new_zeros(
            4, *model.mean.shape
        )

    def measure(self, rows: Rows) -> None:
        x = torch.cat([rows.features, rows.next_features], 1)
        ends = torch.stack(x.aminmax(dim=1, keepdim=True))
        is_wall = (x == ends).float().mean(2, keepdim=True) > AT_BOUND
        outward = x.new_tensor([-1, 1]).view(2, 1, 1, 1)
        inner = x.quantile(x.new_tensor([TAIL, 1 - TAIL]), 1, keepdim=True)
        self.all[:2] = torch.where(is_wall, ends, outward * OBSERVATION_CLIP)
        self.all[2:] = torch.where(is_wall, ends, inner + outward * MARGIN)

    def excess(self, controlled: Tensor) -> Tensor:
        """(N, R, C) -> (N, R)."""
        low, high, counts = map(self.model.of_moving, (self.low, self.high, self.model.controlled))
        return (_beyond(controlled, low, high) * counts).sum(2)


class LoggedBands:
    """With a log alone, nothing will correct the model, so the bounds are narrower.

    A controlled feature stays among those logged at such an hour and in such weather, and an action
    among those logged in such a state.
    """

    def __init__(self, model: Dynamics, rows: Rows) -> None:
        self.model, self.bands = model, list[tuple[Band, Band]]()
        controlled, exogenous = model.of_moving(rows.next_features), self._exogenous(rows)
        for agent, acting in enumerate(rows.acting > 0):
            acting = acting | ~acting.any()
            states = Band(exogenous[agent, acting], controlled[agent, acting])
            actions = Band(rows.features[agent, acting], rows.actions[agent, acting])
            self.bands.append((states, actions))

    def excess(self, imagined: Rows) -> Tensor:
        """(N, R)."""
        model, found = self.model, []
        controlled, exogenous = model.of_moving(imagined.next_features), self._exogenous(imagined)
        counts = model.of_moving(model.controlled)
        for agent, (states, actions) in enumerate(self.bands):
            of_states = states.excess(exogenous[agent].detach(), controlled[agent]) * counts[agent]
            of_actions = actions.excess(imagined.features[agent], imagined.actions[agent])
            found.append(of_states.sum(1) + of_actions.sum(1))
        return torch.stack(found)

    def _exogenous(self, rows: Rows) -> Tensor:
        return rows.next_features * (1 - self.model.controlled)


class Band:
    """The quantiles of `y` around a regression on `x`, whose width is a regression too."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.fit = fit = Additive(x)
        residuals = fit.residuals(y)
        self.least = (residuals.abs().mean(0) / 4).clamp(min=LEAST_SPREAD)
        self.centre, self.width = fit.coefficients(y), fit.coefficients(residuals.abs())
        scores = residuals / (fit.basis @ self.width).maximum(self.least)
        tails = y.new_tensor([LOG_TAIL, 1 - LOG_TAIL])
        self.low, self.high = scores.quantile(tails, 0)
        self.lowest, self.highest = y.quantile(tails, 0)

    def excess(self, x: Tensor, y: Tensor) -> Tensor:
        basis = self.fit.expand(x)
        centre, width = basis @ self.centre, (basis.detach() @ self.width).maximum(self.least)
        low, high = centre + self.low * width, centre + self.high * width
        return _beyond(y, low.maximum(self.lowest), high.minimum(self.highest))


def _beyond(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    distance = (low - x).relu() + (x - high).relu()
    return distance * (1 + distance)

"""Costs: `infos[agent]["cost"]` at each step, as in Safety-Gymnasium."""

from collections.abc import Mapping, Sequence
from itertools import compress
from numbers import Real
from typing import Any

import numpy as np

from maddpg.core.errors import EnvError
from maddpg.envs.protocol import Step

COST = "cost"  # the key in an info, and the name of a cost that is one number


class Counted(float):
    """A cost that has been read, in an info that lasts until the environment writes it again."""


def costs_in(info: Any) -> dict[str, float]:
    """By name. Anything that is no number is the environment's own business."""
    if not hasattr(info, "get") or (given := info.get(COST)) is None:
        return {}
    costs = {}
    for name, value in given.items() if isinstance(given, Mapping) else [(COST, given)]:
        # item() unwraps NumPy's and torch's numbers, and arrays of one.
        if hasattr(value, "item") and np.prod(value.shape) == 1:
            value = value.item()
        if isinstance(value, Real) and not isinstance(value, Counted):
            costs[str(name)] = float(value)
    return costs


def read_once(infos: Mapping[Any, Any]) -> dict[Any, Any]:
    """A copy of infos that last from turn to turn. Their costs count now, and not again."""
    fresh = dict(infos)
    for agent, info in infos.items():
        if costs := costs_in(info):
            fresh[agent], own = {**info, COST: costs}, info[COST]
            if isinstance(own, dict):
                own |= {name: Counted(costs[str(name)]) for name in own if str(name) in costs}
            else:
                info[COST] = Counted(costs[COST])
    return fresh


def share_cost(cost: Any, agents: Sequence[Any], acting: Sequence[Any]) -> dict[Any, Any]:
    """By agent, from a cost that stands beside their infos. One for all is split evenly."""
    if isinstance(cost, Mapping) and any(agent in cost for agent in agents):
        return dict(cost)
    if np.ndim(cost) == 1 and len(cost) == len(agents):
        return dict(zip(agents, cost, strict=True))
    whole = costs_in({COST: cost})
    return {agent: {name: x / len(acting) for name, x in whole.items()} for agent in acting}


class Meter:
    """What a team spends of each of some limits. A metric is spent as its episode ends."""

    def __init__(self, names: Sequence[str], members: np.ndarray) -> None:
        self.names, self.members = list(names), members
        self.as_cost, self.as_metric = np.zeros((2, len(names)), bool)  # has been reported so

    @property
    def unreported(self) -> list[str]:
        return list(compress(self.names, ~(self.as_cost | self.as_metric)))

    @property
    def costs(self) -> list[str]:
        return list(compress(self.names, self.as_cost))

    def read(self, step: Step) -> np.ndarray:
        """(E, limits)."""
        spent = np.zeros((len(step.rewards), len(self.names)))
        for column, name in enumerate(self.names):
            if name in step.costs:
                self.as_cost[column] = True
                spent[:, column] = step.costs[name][:, self.members].sum(1)
            elif name in step.metrics and not self.as_cost[column]:
                ended = step.observation.over & ~np.isnan(step.metrics[name])
                self.as_metric[column] |= ended.any()
                spent[ended, column] = step.metrics[name][ended]
            if not np.isfinite(spent[:, column]).all():
                raise EnvError(f"The cost '{name}' is not finite. Fix the environment.")
        return spent

    def state(self) -> dict:
        return {"as_cost": self.as_cost, "as_metric": self.as_metric}

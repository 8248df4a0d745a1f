"""Costs: `infos[agent]["cost"]` at each step, in the forms that environments give it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, zip_longest
from typing import Any

import numpy as np

from maddpg.core.errors import EnvError
from maddpg.envs.protocol import Finding, Step

COST = "cost"  # the key in an info, and the name of a cost that is one number
PENALTY = 10  # times its bound: how far above it an episode with no finite metric counts


class Counted(float):
    """A cost that has been read, in an info that lasts until the environment writes it again."""


def cost_of(info: Any) -> Any:
    return info.get(COST) if hasattr(info, "get") else None


def named(cost: Any) -> dict[str, float | str]:
    """Numbers by name, and text for what is no number. The parts of a list are NAME_0, NAME_1..."""
    if cost is None:
        return {}
    parts = cost.items() if isinstance(cost, Mapping) else [(COST, cost)]
    return dict(each for name, value in parts for each in _parts(str(name), value))


def _parts(name: str, value: Any) -> Iterator[tuple[str, float | str]]:
    value = _plain(value)
    if isinstance(value, list | tuple) and len(value) == 1:
        yield from _parts(name, value[0])
    elif isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _parts(f"{name}_{key}", part)
    elif not isinstance(value, Counted):
        try:
            yield name, float(value)
        except (TypeError, ValueError):
            yield name, str(value)


def add(total: Any, cost: Any) -> Any:
    """The sum of two costs, in their own form. It shares nothing with `cost`, which may change."""
    if (cost := _plain(cost)) is None or (total and not cost):
        return total
    if isinstance(total, Mapping) or isinstance(cost, Mapping):
        total, cost = (x if isinstance(x, Mapping) else {COST: x} for x in (total or {}, cost))
        return {**total, **{name: add(total.get(name), x) for name, x in cost.items()}}
    try:
        if isinstance(cost, list | tuple):
            rows = [add(*pair) for pair in zip_longest(total or (), cost)]
            return rows[:1] * len(rows) if _repeats_a_row(cost) else rows
        return float(total) + float(cost) if total else cost
    except (TypeError, ValueError):
        return f"{total} + {cost}"


def add_costs(infos: Mapping, others: Mapping) -> dict:
    """`infos`, with the costs in `others` added to their own."""
    summed = dict(infos)
    for agent, other in others.items():
        if costs := named(cost_of(other)):
            own = infos.get(agent) or {}
            summed[agent] = {**own, COST: add(named(cost_of(own)), costs)}
    return summed


def with_costs(infos: Mapping, costs: Mapping) -> dict:
    """`infos`, with these costs by agent in place of their own."""
    return {**infos, **{key: {**(infos.get(key) or {}), COST: x} for key, x in costs.items()}}


def share_cost(cost: Any, agents: Sequence[Any], payers: Sequence[Any]) -> dict[Any, Any]:
    """By agent, from a cost that is not one agent's own. One for all is split among `payers`."""
    shares = dict.fromkeys(agents)
    if isinstance(cost := _plain(cost), Mapping) and any(agent in cost for agent in agents):
        return shares | dict(cost)
    if _repeats_a_row(cost):
        cost = cost[0]
    elif isinstance(cost, list | tuple) and len(cost) == len(agents):
        return dict(zip(agents, cost, strict=True))
    part = {k: x if isinstance(x, str) else x / len(payers) for k, x in named(cost).items()}
    return shares | dict.fromkeys(payers, part)


def share_costs(infos: Any, agents: Sequence[Any], acting: Sequence[Any]) -> Any:
    """Infos by agent, in which a cost that several were handed counts once."""
    holders: dict[tuple[int, bool], list] = {}
    for key, info in infos.items():
        if (cost := cost_of(info)) is not None:
            rows = _plain(cost)
            by_agent = isinstance(rows, list) and len(rows) == len(agents) > 1
            is_column = by_agent and all(type(row) is list and len(row) == 1 for row in rows)
            holders.setdefault((id(cost if by_agent else info), is_column), []).append(key)
    costs: dict = {}
    for (_, is_column), keys in holders.items():
        if len(keys) > 1 or is_column:
            cost = infos[keys[0]][COST]
            among = agents if is_column else keys
            shares = share_cost(cost, agents, [key for key in among if key in acting] or among)
            costs |= {key: shares.get(key) for key in keys}
    return with_costs(infos, costs) if costs else infos


def read_once(infos: Mapping, lasting: Mapping) -> dict:
    """A copy of `infos`, whose costs come from the `lasting` ones, and will not count again."""
    given = {key: cost for key, info in infos.items() if (cost := cost_of(info)) is not None}
    fresh = with_costs(infos, {key: named(cost) for key, cost in given.items()})
    for info in lasting.values() if given else ():
        if (cost := cost_of(info)) is not None:
            info[COST] = _counted(cost)
    return fresh


def _counted(cost: Any) -> Any:
    cost = list(cost) if type(cost) is tuple else _plain(cost)
    if not isinstance(cost, dict | list):
        return Counted(cost) if isinstance(cost, int | float) else cost
    for key in cost if isinstance(cost, dict) else range(len(cost)):
        cost[key] = _counted(cost[key])
    return cost


def _plain(value: Any) -> Any:
    """NumPy's and torch's values as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _repeats_a_row(cost: Any) -> bool:
    """MACPO writes the team's one cost as `[[cost]] * n_agents`."""
    is_table = isinstance(cost, list) and len(cost) > 1 and isinstance(cost[0], list)
    return is_table and all(row is cost[0] for row in cost)


class Meter:
    """What a team spends of each of some limits. A metric is spent as its episode ends."""

    def __init__(self, limits: Mapping[str, float], members: np.ndarray) -> None:
        self.names, self.bounds, self.members = list(limits), list(limits.values()), members
        self.as_cost, self.as_metric = np.zeros((2, len(self.names)), bool)  # has been reported so

    @property
    def unreported(self) -> list[str]:
        return list(compress(self.names, ~(self.as_cost | self.as_metric)))

    @property
    def costs(self) -> list[str]:
        return list(compress(self.names, self.as_cost))

    def read(self, step: Step) -> np.ndarray:
        """(E, limits). A metric that is unknown or infinite adds to the step's findings."""
        spent = np.zeros((len(step.rewards), len(self.names)))
        for column, name in enumerate(self.names):
            if name in step.costs:
                self.as_cost[column] = True
                spent[:, column] = step.costs[name][:, self.members].sum(1)
                if not np.isfinite(spent[:, column]).all():
                    raise EnvError(
                        f"The cost '{name}' is not a finite number. Fix the environment."
                    )
            elif not self.as_cost[column] and (ended := step.observation.over).any():
                self.as_metric[column] |= name in step.metrics
                if self.as_metric[column]:
                    spent[ended, column] = self._metric(step, name, self.bounds[column], ended)
        return spent

    def state(self) -> dict:
        return {"as_cost": self.as_cost, "as_metric": self.as_metric}

    @staticmethod
    def _metric(step: Step, name: str, bound: float, ended: np.ndarray) -> np.ndarray:
        values = step.metrics.get(name, np.full(len(ended), np.nan))[ended]
        margin = PENALTY * (abs(bound) or 1)
        if not np.isfinite(values).all():
            step.findings[f"unknown {name}"] = Finding(
                f"The limited metric '{name}' is missing, NaN or infinite in some episodes. Unless "
                f"it is -inf, training counts it as {bound + margin:g}, which breaks the limit."
            )
        return np.nan_to_num(
            values, nan=bound + margin, posinf=bound + margin, neginf=bound - margin
        )

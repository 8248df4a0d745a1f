"""The critics of one group of agents: G agents, batch B, H hidden units.

Both kinds work in two steps. `encode` does the costly part once, for the joint observation and
the stored joint action. `value` finishes from there, and can swap in each agent's own new action
without touching the joint input again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maddpg.networks.critic_view import CriticView
from maddpg.networks.frames import Columns
from maddpg.networks.linear import linear, linear_of_one_input
from maddpg.networks.mlp import Mlp, Training, regroup
from maddpg.networks.weights import IDENTITY_BOUND, Params, Weights, uniform


class CriticShape(NamedTuple):
    hidden: Sequence[int]
    norm: str
    dropout: float
    action_layer: int
    shared: bool
    agent_id: bool
    local: bool  # each critic sees only its own agent


class Encoded(NamedTuple):
    joined: Tensor  # (G, B, H): the output of the layer at which actions join
    context: Tensor | None = None  # (1, B, H): the invariant critic's summary of everyone


class Reader:
    """Multiplies the joint columns that each agent sees by that agent's weights.

    `orders` is (G, K): agent g's k-th input. When all see the same columns, each in its own
    order, the small weights are reordered rather than the batch.
    """

    def __init__(self, orders: np.ndarray, device: torch.device) -> None:
        common = np.sort(orders[0])
        self.joint = bool((np.sort(orders, axis=1) == common).all())
        self.columns = Columns(common[None] if self.joint else orders, device)
        self.rows = None
        if self.joint and (orders != common).any():
            self.rows = torch.from_numpy(orders.argsort(axis=1)).to(device)

    def __call__(self, joint: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """(B, W), or (G, B, W) with a row for each agent -> (G, B, H)."""
        if not self.joint:
            return _each(self.columns.take(joint), weight, bias)
        if self.rows is not None:
            weight = F.embedding(self.rows, weight[0])
        x = joint[..., self.columns.index]
        return (linear_of_one_input if x.ndim == 2 else _each)(x, weight, bias)


class MlpCritic:
    def __init__(
        self, view: CriticView, names: Sequence[str], shape: CriticShape, generator: torch.Generator
    ) -> None:
        self.shape, layout, device = shape, view.layout, view.device
        orders = [_agents_seen(name, names, view.seen, shape) for name in names]
        observations = np.stack([view.observation_columns(order) for order in orders])
        actions = np.stack([layout.columns("actions", order) for order in orders])
        self.read_observations = Reader(observations, device)
        self.read_actions = Reader(actions, device)
        own = [
            np.isin(a, layout.columns("actions", [n])) for a, n in zip(actions, names, strict=True)
        ]
        own_rows = np.stack([np.flatnonzero(columns) for columns in own])
        if not shape.shared:
            own_rows += actions.shape[1] * np.arange(len(names))[:, None]
        self.own_rows = torch.from_numpy(own_rows).to(device)  # of all sets' action weights

        sets = 1 if shape.shared else len(names)
        self.mlp = Mlp((observations.shape[1], *shape.hidden, 1), shape.norm, shape.dropout)
        inputs, outputs = self.mlp.sizes[shape.action_layer : shape.action_layer + 2]
        initial = self.mlp.initial(sets, generator)
        bound = (inputs + actions.shape[1]) ** -0.5
        initial["actions.weight"] = uniform((sets, actions.shape[1], outputs), bound, generator)
        if shape.agent_id:
            initial["identity"] = uniform(
                (1, len(names), shape.hidden[0]), IDENTITY_BOUND, generator
            )
        self.weights = Weights(initial, device)

    def encode(
        self, params: Params, observations: Tensor, actions: Tensor, training: Training
    ) -> Encoded:
        x = self.read_observations(observations, params["0.weight"], _first_bias(params))
        if self.shape.action_layer:
            x = self.mlp.after(params, x, training, stop=self.shape.action_layer)
        return Encoded(self.read_actions(actions, params["actions.weight"], x))

    def value(
        self, params: Params, encoded: Encoded, training: Training, change: Tensor | None = None
    ) -> Tensor:
        """(G, B) values. `change` (G, B, a) is each agent's new action minus its stored one."""
        x = encoded.joined
        if change is not None:
            weight = F.embedding(self.own_rows, params["actions.weight"].flatten(0, 1))
            x = linear(change, weight, x.detach())
        return self.mlp.after(params, x, training, self.shape.action_layer)[..., 0].float()


class InvariantCritic:
    """Q_i = head(token_i, mean of each group's tokens), with token_j = f(o_j, a_j).

    Reordering the other agents of a group changes nothing, and the cost is linear in their number.
    """

    def __init__(
        self, view: CriticView, names: Sequence[str], shape: CriticShape, generator: torch.Generator
    ) -> None:
        layout, device, width = view.layout, view.device, shape.hidden[0]
        groups = [names, *layout.groups(name for name in view.seen if name not in names)]
        self.mlp = Mlp((width, *(shape.hidden[1:] or shape.hidden), 1), shape.norm, shape.dropout)
        initial = self.mlp.initial(1, generator)
        self.columns = []
        for index, group in enumerate(groups):
            observations = np.stack([view.observation_columns([name]) for name in group])
            actions = np.stack([layout.columns("actions", [name]) for name in group])
            self.columns.append((Columns(observations, device), Columns(actions, device)))
            bound = (observations.shape[1] + actions.shape[1]) ** -0.5
            for part, rows in (("observations", observations), ("actions", actions)):
                initial[f"token.{index}.{part}"] = uniform(
                    (1, rows.shape[1], width), bound, generator
                )
            initial[f"token.{index}.bias"] = uniform((1, 1, width), bound, generator)
            initial[f"pool.{index}"] = uniform(
                (1, width, self.mlp.sizes[1]), width**-0.5, generator
            )
        if shape.agent_id:
            initial["identity"] = uniform(
                (1, len(names), self.mlp.sizes[1]), IDENTITY_BOUND, generator
            )
        self.weights = Weights(initial, device)

    def encode(
        self, params: Params, observations: Tensor, actions: Tensor, training: Training
    ) -> Encoded:
        tokens, context = [], observations.new_zeros(1, 1, 1)
        for index, (seen, done) in enumerate(self.columns):
            x = params[f"token.{index}.bias"]
            x = _each(seen.take(observations), params[f"token.{index}.observations"], x)
            x = _each(done.take(actions), params[f"token.{index}.actions"], x)
            context = linear(x.relu().mean(0, keepdim=True), params[f"pool.{index}"], context)
            tokens.append(x)
        return Encoded(tokens[0], context)

    def value(
        self, params: Params, encoded: Encoded, training: Training, change: Tensor | None = None
    ) -> Tensor:
        tokens, context = encoded
        assert context is not None
        if change is None:
            tokens = tokens.relu()
        else:
            stored = tokens.detach()
            tokens = _each(change, params["token.0.actions"], stored).relu()
            shift = tokens - stored.relu()  # only the agent's own token moves in the mean
            context = _each(shift, params["pool.0"] / len(tokens), context.detach())
        x = _each(tokens, params["0.weight"], context + _first_bias(params))
        return self.mlp.after(params, x, training)[..., 0].float()


def _agents_seen(
    name: str, group: Sequence[str], seen: Sequence[str], shape: CriticShape
) -> list[str]:
    """A shared critic tells whose value it gives by finding that agent first."""
    if shape.local:
        return [name]
    if not shape.shared:
        return list(seen)
    return [name, *(n for n in group if n != name), *(n for n in seen if n not in group)]


def _first_bias(params: Params) -> Tensor:
    if "identity" in params:
        return params["0.bias"] + params["identity"].transpose(0, 1)
    return params["0.bias"]


def _each(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`linear` for (G, B, in), with a set of weights for each agent or one for all."""
    agents = x.shape[0]
    if weight.shape[0] == agents:
        return linear(x, weight, bias)
    if bias.shape[:2] == (1, 1):
        return regroup(linear(regroup(x, 1), weight, bias), agents)
    return regroup(linear(regroup(x, 1), weight, x.new_zeros(1, 1, 1)), agents) + bias

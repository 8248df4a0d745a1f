"""The critics of one group of agents: G agents, batch B, H hidden units."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maddpg.networks.critic_input import CriticInput
from maddpg.networks.linear import linear, linear_by_agent, linear_of_one_input
from maddpg.networks.mlp import Activation, Mlp, Norm
from maddpg.networks.network import Network, uniform
from maddpg.networks.observations import Columns
from maddpg.networks.user_network import Factory, UserNetwork


class CriticArchitecture(NamedTuple):
    hidden: Sequence[int]
    activation: Activation
    norm: Norm
    dropout: float
    action_layer: int
    shared: bool
    agent_id: bool
    local: bool  # each critic sees only its own agent
    heads: bool  # one network serves the group, with an output for each agent

    def mlp(self, sizes: Sequence[int], sets: int, generator: torch.Generator) -> Mlp:
        # Momentum 1: batch norm keeps the played actions' statistics for passes at other actions.
        return Mlp(sizes, sets, generator, self.activation, self.norm, self.dropout, momentum=1)


class Critic(Network):
    """A subclass splits its pass into `encode` and `finish`, with `amend` to go between."""

    body: Mlp | UserNetwork
    normalizes_actions: bool  # they pass through a batch norm
    options_at_once = False  # `of_options` takes no pass for each

    def __init__(self, view: CriticInput, names: Sequence[str], plan: CriticArchitecture) -> None:
        super().__init__()
        self.normalizes_actions = plan.norm == "batch" and not plan.action_layer
        columns = np.stack([view.action_columns([name]) for name in names])
        self.own_actions = torch.from_numpy(columns[:, None]).to(view.device)

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        """(G, B): Q_i(x, a)."""
        return self.finish(self.encode(observations, actions))

    def with_own(self, encoded: list[Tensor], actions: Tensor, own: Tensor) -> Tensor:
        """(G, B): Q_i(x, a), where x and `actions` are `encoded`, with a_i replaced by `own`.

        The first layer is linear in the actions, so it is amended and not computed again. With a
        large team that layer is most of a critic's work.
        """
        index = self.own_actions.expand(-1, own.shape[1], -1)
        change = own - actions.expand(len(own), -1, -1).gather(2, index)
        return self.finish(self.amend(encoded, change))

    @torch.no_grad()
    def of_options(self, encoded: list[Tensor], actions: Tensor) -> Tensor:
        """(G, B, K): `with_own` for each of the K options of an action that is one choice."""
        (agents, _, options), samples = self.own_actions.shape, len(actions)
        own = torch.eye(options, device=actions.device).repeat_interleave(samples, 0)
        encoded, actions = [x.repeat(1, options, 1) for x in encoded], actions.repeat(options, 1)
        values = self.with_own(encoded, actions, own.expand(agents, -1, -1))
        return values.unflatten(1, (options, samples)).mT

    def encode(self, observations: Tensor, actions: Tensor) -> list[Tensor]:
        """(B, W) from `CriticInput`, and (B, A) joint actions or (G, B, A), one for each agent."""
        raise NotImplementedError

    def amend(self, encoded: list[Tensor], change: Tensor) -> list[Tensor]:
        """What `encode` would give, had each agent's own action been greater by `change`."""
        raise NotImplementedError

    def finish(self, encoded: list[Tensor]) -> Tensor:
        raise NotImplementedError


class MlpCritic(Critic):
    body: Mlp

    def __init__(
        self,
        view: CriticInput,
        names: Sequence[str],
        plan: CriticArchitecture,
        generator: torch.Generator,
    ) -> None:
        super().__init__(view, names, plan)
        self.action_layer, sets = plan.action_layer, 1 if plan.shared or plan.heads else len(names)
        self.heads = len(names) if plan.heads else 1
        observations, actions, own = inputs_of(view, names, plan)
        # Where inputs need reordering, separate critics too all read them by the first set's
        # weights. Stored runs have trained no others.
        readers = 1 if plan.heads else len(names)
        self.read_observations = Reader(observations[:readers], view.device)
        self.read_actions = Reader(actions[:readers], view.device)
        self.own_rows = _rows(own, actions.shape[1], sets, view.device)
        self.body = plan.mlp((observations.shape[1], *plan.hidden, self.heads), sets, generator)
        inputs, outputs = self.body.sizes[plan.action_layer : plan.action_layer + 2]
        bound = (inputs + actions.shape[1]) ** -0.5
        self.action_weight = uniform((sets, actions.shape[1], outputs), bound, generator)
        if plan.agent_id:
            self.body.tell_apart(len(names), generator)
        self.pack(sets, view.device)

    def encode(self, observations: Tensor, actions: Tensor) -> list[Tensor]:
        body, seen, done = self.body, self.read_observations, self.read_actions
        alike = seen.in_place and done.in_place and actions.ndim == 2
        if alike and not self.action_layer:  # one product for the whole first layer
            x = torch.cat([observations[:, seen.columns.index], actions[:, done.columns.index]], 1)
            weight = torch.cat([body.first.weight, self.action_weight], 1)
            return [linear_of_one_input(x, weight, body.first_bias())]
        x = seen(observations, body.first.weight, body.first_bias())
        if self.action_layer:
            x = body.finish(x, stop=self.action_layer)
        return [done(actions, self.action_weight, x) if self.own_rows.numel() else x]

    def amend(self, encoded: list[Tensor], change: Tensor) -> list[Tensor]:
        weight = F.embedding(self.own_rows, self.action_weight.flatten(0, 1))
        return [linear(change, weight, encoded[0])]

    def finish(self, encoded: list[Tensor]) -> Tensor:
        x = self.body.finish(encoded[0], self.action_layer).float()
        if self.heads == 1:
            return x[..., 0]
        # Either all agents value one input, or each has its own.
        return x[0].T if len(x) == 1 else x.diagonal(0, 0, 2).T


class UserCritic(Critic):
    """A user's module gets the observations that it sees, then the actions.

    If it begins with a linear layer, that is worked out as `MlpCritic`'s is.
    """

    body: UserNetwork

    def __init__(
        self,
        view: CriticInput,
        names: Sequence[str],
        plan: CriticArchitecture,
        generator: torch.Generator,
        factory: Factory,
    ) -> None:
        super().__init__(view, names, plan)
        observations, actions, own = inputs_of(view, names, plan)
        self.columns = Columns(observations, view.device), Columns(actions, view.device)
        self.own_inputs = torch.from_numpy(observations.shape[1] + own[:, None]).to(view.device)
        agents, inputs = len(names), observations.shape[1] + actions.shape[1]
        sets = 1 if plan.shared else agents
        self.body = UserNetwork(factory, inputs, 1, sets, agents, agents * plan.agent_id, generator)
        self.readers = [Reader(each, view.device, sets) for each in (observations, actions)]
        self.own_rows = _rows(observations.shape[1] + own, inputs, sets, view.device)
        self.normalizes_actions = any(isinstance(m, nn.BatchNorm1d) for m in self.modules())
        self.pack(sets, view.device)

    def encode(self, observations: Tensor, actions: Tensor) -> list[Tensor]:
        seen, done = self.columns
        if self.body.entry is not None:
            weight, bias = self.body.entry_layer()
            by_seen, by_done = weight.split([seen.shape[1], done.shape[1]], 1)
            x = self.readers[0](observations, by_seen, bias)
            return [self.readers[1](actions, by_done, x) if done.shape[1] else x]
        if actions.ndim == 2:
            return [torch.cat([seen.take(observations), done.take(actions)], 2)]
        own = torch.stack([done.take(joint)[row] for row, joint in enumerate(actions)])
        return [torch.cat([seen.take(observations), own], 2)]

    def amend(self, encoded: list[Tensor], change: Tensor) -> list[Tensor]:
        if self.body.entry is not None:
            weight = F.embedding(self.own_rows, self.body.entry_layer()[0].flatten(0, 1))
            return [linear(change, weight, encoded[0])]
        return [encoded[0].scatter_add(2, self.own_inputs.expand_as(change), change)]

    def finish(self, encoded: list[Tensor]) -> Tensor:
        rest = self.body if self.body.entry is None else self.body.after_entry
        return rest(encoded[0])[..., 0].float()


class Reader:
    """Multiplies the joint columns that each agent sees by that agent's weights.

    `orders` is (G, K): agent g's k-th input. When all see the same columns, each in its own
    order, the small weights of the first `sets` are reordered rather than the batch.
    """

    def __init__(self, orders: np.ndarray, device: torch.device, sets: int = 1) -> None:
        common = np.sort(orders[0])
        self.joint = bool((np.sort(orders, axis=1) == common).all())
        self.columns = Columns(common[None] if self.joint else orders, device)
        self.rows = None
        if self.joint and (orders != common).any():
            self.rows = _rows(orders.argsort(axis=1), orders.shape[1], sets, device)
        self.in_place = self.joint and self.rows is None  # all read the same, in its own order

    def __call__(self, joint: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """(B, W), or (G, B, W) with a row for each agent -> (G, B, H)."""
        if not self.joint:
            return linear_by_agent(self.columns.take(joint), weight, bias)
        if self.rows is not None:
            weight = F.embedding(self.rows, weight.flatten(0, 1))
        x = joint[..., self.columns.index]
        return (linear_of_one_input if x.ndim == 2 else linear_by_agent)(x, weight, bias)


def _rows(own: np.ndarray, inputs: int, sets: int, device: torch.device) -> Tensor:
    """Each agent's `own` rows of its set's weights, among those of all `sets`."""
    return torch.from_numpy(own + inputs * (np.arange(len(own)) % sets)[:, None]).to(device)


def inputs_of(
    view: CriticInput, names: Sequence[str], plan: CriticArchitecture
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each agent: its observation columns, its action columns, and which of those are its own.

    A shared critic tells whose value it gives by finding that agent first.
    """
    others = [name for name in view.seen if name not in names]
    orders = [
        [name]
        if plan.local
        else [name, *(n for n in names if n != name), *others]
        if plan.shared
        else view.seen
        for name in names
    ]
    actions = [view.action_columns(order) for order in orders]
    own = [
        np.flatnonzero(np.isin(seen, view.action_columns([name])))
        for seen, name in zip(actions, names, strict=True)
    ]
    observations = [view.observation_columns(order) for order in orders]
    return np.stack(observations), np.stack(actions), np.stack(own)

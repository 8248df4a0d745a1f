"""Twin critics that give a distribution of returns: T twins, G agents, batch B, H hidden units."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maddpg.networks.critic_input import CriticInput
from maddpg.networks.critics import CriticArchitecture, inputs_of
from maddpg.networks.linear import linear, regroup
from maddpg.networks.network import Network
from maddpg.networks.observations import Columns


class OwnHeads(Network):
    """What each agent adds to the output layer that its team has in common. It starts at zero."""

    idles = True  # it gets no gradient while the agents' values are alike

    def __init__(
        self, twins: int, agents: int, inputs: int, atoms: int, device: torch.device
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(twins, agents, inputs, atoms))
        self.bias = nn.Parameter(torch.zeros(twins, agents, 1, atoms))
        self.pack(twins, device)


class CategoricalCritic(Network):
    """The twins of `names`, as sets of one network. Tensors are (T, G, B, width).

    G is 1 where one pass serves them all: with `plan.heads`, or where their values are `alike`.
    """

    def __init__(
        self,
        view: CriticInput,
        names: Sequence[str],
        plan: CriticArchitecture,
        twins: int,
        atoms: int,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        readers = names[:1] if plan.heads else names
        observations, actions, _ = inputs_of(view, readers, plan)
        self.twins, self.copies = twins, 1 if plan.shared else len(readers)
        self.columns = Columns(observations, view.device), Columns(actions, view.device)
        self.orders = [torch.from_numpy(x).to(view.device) for x in (observations, actions)]
        inputs, sets = observations.shape[1] + actions.shape[1], twins * self.copies
        self.body = plan.mlp((inputs, *plan.hidden, atoms), sets, generator)
        if plan.agent_id:
            self.body.tell_apart(len(names), generator)
        self.own_rows = {}  # (T, G, A) for each group: its actions, among all first-layer weights
        for group in view.layout.groups(names):
            index = np.array([names.index(name) for name in group])
            seen = zip(actions[index % len(readers)], group, strict=True)
            own = np.stack([np.flatnonzero(np.isin(x, view.action_columns([n]))) for x, n in seen])
            owners = np.arange(sets).reshape(twins, -1)[:, index % self.copies, None]
            rows = inputs * owners + observations.shape[1] + own
            self.own_rows[group[0]] = torch.from_numpy(rows).to(view.device)
        self.pack(sets, view.device)

    def encode(self, observations: Tensor, actions: Tensor, alike: bool = False) -> Tensor:
        """The first layer, from `CriticInput`'s (B, W) and the (B, A) joint actions."""
        x = torch.cat([self._read(0, observations, alike), self._read(1, actions, alike)], 2)
        x = self._layer(x, self.body.first.weight, self.body.first.bias)
        if (identity := self.body.identity) is None:
            return x
        if alike:
            return x + identity.index_select(1, self._turns(len(actions)))[:, None]
        return x + identity[:, :, None]

    def amend(self, encoded: Tensor, change: Tensor, alike: bool = False) -> Tensor:
        """What `encode` would give, had the joint actions been greater by the (B, A) `change`."""
        change = self._read(1, change, alike)
        weight = self.body.first.weight[:, -change.shape[2] :]
        return self._layer(change, weight, encoded.reshape(self.sets, -1, encoded.shape[3]))

    def own_weights(self, group: Sequence[str]) -> Tensor:
        """(T, G, A, H): by which each agent of a group reads its own action."""
        return F.embedding(self.own_rows[group[0]], self.body.first.weight.flatten(0, 1))

    def finish(self, encoded: Tensor, own: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """The logits of the atoms. `own` is these agents' weight and bias from `OwnHeads`."""
        last = self.body.last
        x = self.body.last_hidden(encoded.reshape(self.sets, -1, encoded.shape[3]))
        if own is None:
            return last.forward(x).view(*encoded.shape[:3], -1).float()
        weight, bias = last.weight[:, None] + own[0], last.bias[:, None] + own[1]
        return (x.view(*encoded.shape[:3], -1) @ weight + bias).float()

    def _read(self, kind: int, joint: Tensor, alike: bool) -> Tensor:
        if alike and len(orders := self.orders[kind]) > 1:
            return joint.gather(1, orders.index_select(0, self._turns(len(joint))))[None]
        return self.columns[kind].take(joint)

    def _turns(self, samples: int) -> Tensor:
        """A shared critic reads each sample as one agent sees it, so that all views are learned."""
        orders = self.orders[0]
        return torch.arange(samples, device=orders.device) % len(orders)

    def _layer(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        rows = regroup(x, self.copies).expand(self.twins, -1, -1, -1).flatten(0, 1)
        return linear(rows, weight, bias).view(self.twins, *x.shape[:2], -1)

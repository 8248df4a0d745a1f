"""The model of the joint step. Tensors are (N agents, R rows, width), padded to the widest."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maddpg.core.spaces.layout import Layout
from maddpg.model_based.regressor import MEMBERS, Layers, Regressor
from maddpg.model_based.windows import Steps
from maddpg.networks.network import Network
from maddpg.networks.normalization import OBSERVATION_CLIP

LASSO, ENDING_WEIGHT = 1e-3, 0.1
CLOSE = 0.05  # standard deviations. A smaller error of a feature counts by its square
RARELY = -6.0  # the first logit of an ending


class Rows(NamedTuple):
    """Real steps as the model reads them, with standardised features."""

    features: Tensor
    actions: Tensor
    next_features: Tensor
    rewards: Tensor  # (N, R), as are `acting` and `ends`
    costs: Tensor  # (limits, R)
    acting: Tensor
    ends: Tensor


class Outcomes(NamedTuple):
    rewards: Tensor  # (N, R), in the environment's units
    costs: Tensor  # (limits, R)
    ending: Tensor  # (N, R): the logit of the chance that an agent's episode ends


class Dynamics(Network):
    """Its transition gives the change of the controlled features, and its outcome the rest.

    Both read the features, the actions and the next exogenous features. The outcome also reads
    the transition's mean, and not what chance made of it: that would hide what a risk costs.
    """

    mean: Tensor  # (N, 1, width), as are the next three
    std: Tensor
    change_std: Tensor
    controlled: Tensor  # 1 or 0
    reward_mean: Tensor  # (N, 1)
    reward_std: Tensor
    cost_mean: Tensor  # (limits, 1)
    cost_std: Tensor
    counted: Tensor  # (N, 1): 1 for an agent whose rewards the learners climb, and so no rival
    shared: Tensor  # 1 if those all get one reward

    def __init__(
        self,
        layout: Layout,
        names: Sequence[str],
        limits: int,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        """`names` is the order of its agents, with the learners first."""
        super().__init__()
        self.agents = torch.tensor([layout.index[name] for name in names], device=device)
        self.features = _padded_columns(layout, names, "features").to(device)
        self.actions = _padded_columns(layout, names, "actions").to(device)
        self.owners = torch.from_numpy(layout.owners("features")).to(device)
        agents, width = self.features.shape
        inputs = 2 * width + self.actions.shape[1]
        self.transition = Regressor(agents, inputs, width, generator)
        self.outcome = Regressor(agents, inputs, 2 + limits, generator)
        for shape, buffers in [
            ((agents, 1, width), "mean std change_std controlled"),
            ((agents, 1), "reward_mean reward_std counted"),
            ((limits, 1), "cost_mean cost_std"),
            ((), "shared"),
        ]:
            for name in buffers.split():
                self.register_buffer(name, torch.zeros(shape))
        self.pack(agents * MEMBERS, device)

    @property
    def moving(self) -> Tensor:
        """(N, C): the indices of each agent's controlled features, padded with others."""
        controlled = self.controlled[:, 0]
        most = max(int(controlled.sum(1).max()), 1)
        return controlled.argsort(dim=1, descending=True, stable=True)[:, :most]

    def of_moving(self, x: Tensor) -> Tensor:
        return x.take_along_dim(self.moving[:, None], 2)

    def by_agent(self, joint: Tensor, columns: Tensor) -> Tensor:
        """(R, joint width) -> (N, R, width). `columns` is its `features` or its `actions`."""
        padded = F.pad(joint, (1, 0)).index_select(1, columns.flatten() + 1)
        return padded.unflatten(1, columns.shape).transpose(0, 1)

    def joint(self, x: Tensor, columns: Tensor) -> Tensor:
        """The reverse of `by_agent`."""
        order = columns.flatten().argsort()[int((columns < 0).sum()) :]
        return x.transpose(0, 1).flatten(1).index_select(1, order)

    def filled(self, steps: Steps) -> Steps:
        """An agent that ends keeps its features. The replay's blanks would give the ending away."""
        ended = steps.ends[:, self.owners] > 0
        return steps._replace(next_features=torch.where(ended, steps.features, steps.next_features))

    def measure(self, steps: Steps) -> None:
        """Take the units of inputs and outputs from these steps."""
        now, after = (self.by_agent(x, self.features) for x in steps[:3:2])
        acting, rewards = steps.acting.T[self.agents], steps.rewards.T[self.agents]
        self.mean[:], self.std[:] = _moments(after, acting[..., None])
        self.change_std[:] = _moments((after - now) / self.std, acting[..., None])[1]
        self.reward_mean[:], self.reward_std[:] = _moments(rewards, acting)
        costs = steps.costs.T
        self.cost_mean[:], self.cost_std[:] = _moments(costs.nan_to_num(), ~costs.isnan())
        own = rewards[self.counted[:, 0] > 0]
        self.shared.fill_(len(own) > 1 and bool((own == own[0]).all()))

    def read(self, steps: Steps) -> Rows:
        rewards, acting, ends = (x.T[self.agents] for x in (steps.rewards, *steps[-2:]))
        scale, limit = acting[..., None] / self.std, OBSERVATION_CLIP
        now, after = (
            ((self.by_agent(x, self.features) - self.mean) * scale).clamp_(-limit, limit)
            for x in steps[:3:2]
        )
        actions = self.by_agent(steps.actions, self.actions)
        return Rows(now, actions, after, rewards, steps.costs.T, acting, ends)

    def layers(self) -> tuple[Layers, Layers]:
        known = torch.ones_like(torch.cat([self.features, self.actions], 1))
        used = torch.cat([known, 1 - self.controlled[:, 0]], 1)
        return self.transition.layers(used, self.moving), self.outcome.layers(torch.ones_like(used))

    def encode(self, rows: Rows, transition: Layers, outcome: Layers) -> tuple[Tensor, ...]:
        """The transition's code, its output, that output's errors, and the outcome's code."""
        inputs = torch.cat(rows[:3], 2)
        change = transition.finish(code := transition.encode(inputs))
        size, controlled = self.of_moving(self.change_std), self.of_moving(self.controlled)
        real = self.of_moving(rows.next_features - rows.features) / size
        errors = (change - real) * controlled * rows.acting[..., None]
        places = self.moving[:, None] + inputs.shape[2] - self.features.shape[1]
        foreseen = inputs.scatter_add(2, places.expand_as(errors), errors.detach() * size)
        return code, change, errors * (1 - rows.ends[..., None]), outcome.encode(foreseen)

    def outcomes(self, outputs: Tensor, acting: Tensor) -> Outcomes:
        """What the team has in common is a sum of its agents' parts."""
        total = (outputs * acting[..., None]).sum(0).T / len(outputs) ** 0.5
        rewards = self.reward_mean + self.reward_std * outputs[..., 0].lerp(total[0], self.shared)
        costs = self.cost_mean + self.cost_std * total[2:]
        return Outcomes(rewards, costs, outputs[..., 1] + RARELY)

    def errors(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Standardised, of the features, the rewards and the costs. Then the logits of endings."""
        transition, outcome = self.layers()
        *_, of_features, code = self.encode(rows, transition, outcome)
        rewards, costs, ending = self.outcomes(outcome.finish(code), rows.acting)
        of_rewards = (rewards - rows.rewards) / self.reward_std * rows.acting * self.counted
        return of_features, of_rewards, ((costs - rows.costs) / self.cost_std).nan_to_num(), ending

    def loss(self, rows: Rows) -> Tensor:
        """Rewards and costs need their means, so their errors are squared: rare ones count."""
        features, rewards, costs, ending = self.errors(rows)
        transition = F.smooth_l1_loss(features, 0 * features.detach(), reduction="none", beta=CLOSE)
        ends = F.binary_cross_entropy_with_logits(ending, rows.ends, rows.acting, reduction="none")
        own = transition.mean((1, 2)) + _root_mean_square(rewards) + ENDING_WEIGHT * ends.mean(1)
        lasso = self.transition.lasso() + self.outcome.lasso()
        return (own + _root_mean_square(costs).sum()).sum() + LASSO * lasso


def _root_mean_square(errors: Tensor) -> Tensor:
    return (errors.square().mean(1) + 1e-8).sqrt()


def _moments(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Over axis 1. A constant gets the standard deviation 1."""
    shares = weights.double() / weights.sum(1, keepdim=True).clamp(min=1)
    mean = (values * shares).sum(1, keepdim=True)
    std = ((values - mean).square() * shares).sum(1, keepdim=True).sqrt()
    return mean.float(), torch.where(std > 1e-6 * mean.abs(), std, 1).float()


def _padded_columns(layout: Layout, names: Sequence[str], kind: str) -> Tensor:
    """(N, the widest): each agent's columns of a joint row, and then -1."""
    each = [torch.from_numpy(layout.columns(kind, [name])) for name in names]
    return nn.utils.rnn.pad_sequence(each, batch_first=True, padding_value=-1)

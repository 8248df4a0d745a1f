"""Critics that learn the distribution of returns over fixed atoms (Bellemare et al., 2017).

The twin with the lower mean gives the targets, and what actors climb unless they are `TRUSTING`.
While teammates' values are `alike`, as under one reward, a single pass serves them all.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from maddpg.data.batch import Batch
from maddpg.learning.actors import Policies
from maddpg.learning.context import AgentGroups, Context, join
from maddpg.learning.critics import MOST_OPTIONS, Critics, architecture_of
from maddpg.learning.sources import ALIKE
from maddpg.learning.value_scale import LAST_ATOM
from maddpg.networks.actor import Architecture
from maddpg.networks.categorical_critic import CategoricalCritic, OwnHeads
from maddpg.networks.distribution import Distribution
from maddpg.networks.observations import Observations, Place

TRUSTING = "trusting"  # in `extras`, 1 if Boxes climb the twins' mean
DRAWS = 3  # from a policy with too many options, or parts, to value them all
REVIVAL = 0.1  # the weight of one more, which is uniform
WHOLE = 2.0**50  # a chance of 1, in units whose sums a double holds exactly


class Distributions(NamedTuple):
    """As `Values`, with what their means come from."""

    seen: Tensor
    twins: list[Tensor]
    encoded: list[Tensor]  # of each network
    log_chances: Tensor  # (T, N, B, atoms), or (T, 1, B, atoms) if `alike`
    alike: bool


class CategoricalCritics(Critics):
    """With heads, one network serves the whole team. Otherwise each group has its own."""

    def _build(
        self,
        settings: Any,
        context: Context,
        agent_groups: AgentGroups,
        plans: Sequence[Architecture],
        twins: int,
    ) -> None:
        self.agent_groups, names = agent_groups, agent_groups.names
        self.view.merges_copies = not settings.is_local()
        self.atoms = torch.linspace(-LAST_ATOM, LAST_ATOM, settings.atoms, device=context.device)
        served = [names] if settings.has_heads() else [place.names for place in self.places]
        self.critics = nn.ModuleList()
        for own, actor in zip(served, plans, strict=False):
            plan = architecture_of(settings, actor)
            parts = self.view, list(own), plan, twins, settings.atoms, context.initializer
            self.networks[f"critic/{own[0]}"] = critic = CategoricalCritic(*parts)
            self.critics.append(critic)
        self.heads = None
        if plan.heads and len(names) > 1:
            sizes = twins, len(names), plan.hidden[-1], settings.atoms
            self.networks["critic_heads"] = self.heads = OwnHeads(*sizes, context.device)
        one_network = len(served) == 1 and (plan.heads or plan.shared)
        self.can_serve_all = one_network and len(names) > 1 and not plan.local
        discrete = any(not context.layout[name].action.continuous.all() for name in names)
        self.climbed_jointly = self.current and not discrete

    def forward(  # type: ignore[override]
        self, observations: Observations, actions: Tensor, alike: bool = False
    ) -> Distributions:
        seen = self.view(observations)
        encoded = [critic.encode(seen, actions, alike) for critic in self._networks()]
        log_chances = self._logits(encoded, alike).log_softmax(3)
        means = self._for_each_agent(self._mean(log_chances.exp()))
        return Distributions(seen, list(means.unbind()), encoded, log_chances, alike)

    def played(self, batch: Batch) -> Distributions:  # type: ignore[override]
        return self.forward(batch.observations, batch.actions, ALIKE in batch.extras)

    def with_own(
        self,
        q: Any,
        batch: Batch,
        own: Sequence[Tensor],
        policy: Policies | None = None,
        noise: Any = None,
    ) -> Tensor:
        """As in `Critics`, but of the twin with the lower mean, unless `TRUSTING`.

        With a `policy`, other discrete actions are valued by a few draws from it.
        """
        joint, encoded = self.teammates_actions(batch, own), [x.detach() for x in q.encoded]
        critics = self._networks()
        if q.alike and self.climbed_jointly:
            return self._climb_jointly(encoded[0], batch, joint, own)
        if q.alike and self.heads is None:  # each agent needs its own view of every sample
            encoded = [critics[0].encode(q.seen.detach(), joint)]
        elif self.current:
            change = joint - batch.actions
            encoded = [critic.amend(x, change) for critic, x in zip(critics, encoded, strict=True)]
        values = []
        for index, (place, critic, x, heads) in enumerate(self._by_group(encoded)):
            weight, others = critic.own_weights(place.names), place.actions.take(joint)
            group = policy and policy.groups[index]
            if group and group.head.is_one_choice and group.head.width <= MOST_OPTIONS:
                each = (x - others @ weight)[:, :, None] + weight[:, :, :, None]
                options = self._climbed(critic.finish(each.flatten(2, 3), heads), batch, False)
                values.append((group.chances() * options.unflatten(1, each.shape[2:4]).mT).sum(2))
            elif group and group.head.has_discrete:
                uniform = group._replace(logits=group.logits * group.head.continuous)
                draws = [source.sample(noise) for source in [group] * DRAWS + [uniform]]
                each = torch.cat([x + (draw - others) @ weight for draw in draws], 2)
                drawn = self._climbed(critic.finish(each, heads), batch, group.head.has_box)
                values.append(mean_of_draws(group, draws, drawn.unflatten(1, (len(draws), -1))))
            else:
                x = x + (own[index] - others) @ weight
                values.append(self._climbed(critic.finish(x, heads), batch))
        return join(values)

    def lowest_next(
        self, batch: Batch, seen: Tensor, joint: Tensor, inferred: Sequence[Tensor] = ()
    ) -> Tensor:
        return self.next_distribution(batch, seen, joint)[0]

    def next_distribution(self, batch: Batch, seen: Tensor, joint: Tensor) -> tuple[Tensor, Tensor]:
        """The lower twin at the next observations: its (N, B) means, and its atoms' chances."""
        alike = ALIKE in batch.extras
        expected = joint * batch.acts_next.index_select(1, self.owners)
        encoded = [critic.encode(seen, expected, alike) for critic in self._networks()]
        if batch.uneven and not alike:
            # One who is cut off alone is valued as if it played on, but not by teammates.
            groups = []
            for place, critic, x, heads in self._by_group(encoded):
                change = place.actions.take(joint - expected)
                groups.append(critic.finish(x + change @ critic.own_weights(place.names), heads))
            chances = torch.cat(groups, 1).softmax(3)
        else:
            chances = self._logits(encoded, alike).softmax(3)
        means = self._mean(chances)
        first = means[0] <= means[-1]
        lowest = self._for_each_agent(torch.where(first, means[0], means[-1]))
        return lowest, torch.where(first[..., None], chances[0], chances[-1])

    def cross_entropy(self, q: Distributions, batch: Batch, after: Tensor, y: Tensor) -> Tensor:
        """(T, N, B), to the chances `after`, shrunk by the discount and moved to the mean `y`."""
        discounts = self.agent_groups.take(batch.discounts)
        if q.alike:
            y, discounts = y.mean(0, keepdim=True), discounts[:1]
        returns = y[..., None] + discounts[..., None] * (self.atoms - self._mean(after)[..., None])
        return self._for_each_agent(-(project(returns, after) * q.log_chances).sum(3))

    def _climb_jointly(
        self, encoded: Tensor, batch: Batch, joint: Tensor, own: Sequence[Tensor]
    ) -> Tensor:
        """One pass gives the team's value and its slope. Each agent's moves by its own action."""
        (critic,), joint = self._networks(), joint.detach().requires_grad_()
        with torch.enable_grad():
            amended = critic.amend(encoded, joint - batch.actions, True)
            value = self._climbed(critic.finish(amended), batch)
            (slope,) = torch.autograd.grad(value.sum(), joint)
        rises = (
            (place.actions.take(slope) * (actions - actions.detach())).sum(2)
            for place, actions in zip(self.places, own, strict=True)
        )
        return value.detach() + join(list(rises))

    def _networks(self) -> list[Any]:
        return list(self.critics)

    def _by_group(self, encoded: Sequence[Tensor]) -> Iterator[tuple[Place, Any, Tensor, Any]]:
        """Each group with its network, that network's first layer, and the group's own heads."""
        critics, start = self._networks(), 0
        for index, place in enumerate(self.places):
            rows, heads = slice(start, start := start + len(place.names)), self.heads
            own = None if heads is None else (heads.weight[:, rows], heads.bias[:, rows])
            yield place, critics[index % len(critics)], encoded[index % len(critics)], own

    def _logits(self, encoded: Sequence[Tensor], alike: bool) -> Tensor:
        own = None if alike or self.heads is None else (self.heads.weight, self.heads.bias)
        logits = [c.finish(x, own) for c, x in zip(self._networks(), encoded, strict=True)]
        return torch.cat(logits, 1) if len(logits) > 1 else logits[0]

    def _mean(self, chances: Tensor) -> Tensor:
        return (chances * self.atoms).sum(-1)

    def _climbed(self, logits: Tensor, batch: Batch, has_box: bool = True) -> Tensor:
        means = self._mean(logits.softmax(3))
        lowest = torch.where(means[0] <= means[-1], means[0], means[-1])
        if has_box and TRUSTING in batch.extras:
            return torch.where(batch.extras[TRUSTING] > 0, means.mean(0), lowest)
        return lowest

    def _for_each_agent(self, numbers: Tensor) -> Tensor:
        return numbers.expand(*numbers.shape[:-2], len(self.agent_groups.names), -1)


def mean_of_draws(policy: Distribution, draws: Sequence[Tensor], values: Tensor) -> Tensor:
    """A (G, B) estimate of the policy's value, from the (G, K, B) values of K draws.

    A critic never sees half an option, so its slope there misleads. Discrete parts instead move
    toward the draws that beat the others, as in REINFORCE. The last draw is uniform, and counts
    only if it beats their mean: an option that the policy gave up early would never be drawn again.
    """
    discrete, mean = policy._replace(log_std=None), values[:, :-1].mean(1)
    *own, uniform = (values - mean[:, None]).detach().unbind(1)
    gains = [gain / (len(own) - 1) for gain in own] + [REVIVAL * uniform.relu()]
    log_chances = [discrete.log_probability(draw.detach()) for draw in draws]
    rise = (torch.stack(gains) * torch.stack(log_chances)).sum(0)
    return mean + (rise - rise.detach())


def project(returns: Tensor, chances: Tensor) -> Tensor:
    """Share each return's chance between the two atoms around it, which keeps the mean."""
    last = returns.shape[-1] - 1
    places = ((returns + LAST_ATOM) * (last / 2 / LAST_ATOM)).clamp(0, last)
    below = places.long().clamp(0, last - 1)  # even for a NaN, which then shows in the loss
    upper = chances * (places - below)
    shares = [chances - upper, upper]
    if chances.is_cuda:  # it adds in any order, and only whole numbers then give the same sum
        shares = [(share.double() * WHOLE).round() for share in shares]
    shared = torch.zeros_like(shares[0]).scatter_add(-1, below, shares[0])
    shared = shared.scatter_add(-1, below + 1, shares[1])
    return (shared / WHOLE).float() if chances.is_cuda else shared

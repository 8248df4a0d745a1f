"""A critic whose size does not grow with the team."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from maddpg.networks.critic_input import CriticInput
from maddpg.networks.critics import Critic, CriticArchitecture
from maddpg.networks.linear import linear, linear_by_agent
from maddpg.networks.mlp import Mlp
from maddpg.networks.network import uniform
from maddpg.networks.observations import Columns


class Tokens(nn.Module):
    """How the invariant critic reads one group: a token for each agent, and their pooled mean."""

    def __init__(
        self, view: CriticInput, names: Sequence[str], mlp: Mlp, generator: torch.Generator
    ) -> None:
        super().__init__()
        observations = np.stack([view.observation_columns([name]) for name in names])
        actions = np.stack([view.action_columns([name]) for name in names])
        self.columns = Columns(observations, view.device), Columns(actions, view.device)
        (width, pooled, *_), seen, done = mlp.sizes, observations.shape[1], actions.shape[1]
        self.observations = uniform((1, seen, width), (seen + done) ** -0.5, generator)
        self.actions = uniform((1, done, width), (seen + done) ** -0.5, generator)
        self.bias = uniform((1, 1, width), (seen + done) ** -0.5, generator)
        self.pool = uniform((1, width, pooled), width**-0.5, generator)

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        return self.acted(self.observed(observations), actions)

    def observed(self, observations: Tensor) -> Tensor:
        return linear_by_agent(self.columns[0].take(observations), self.observations, self.bias)

    def acted(self, x: Tensor, actions: Tensor) -> Tensor:
        done = self.columns[1]
        return linear_by_agent(done.take(actions), self.actions, x) if done.shape[1] else x


class InvariantCritic(Critic):
    """Q_i = head(token_i, mean of each group's tokens), with token_j = f(o_j, a_j).

    Reordering the other agents of a group changes nothing, and the cost is linear in their number.
    """

    body: Mlp

    def __init__(
        self,
        view: CriticInput,
        names: Sequence[str],
        plan: CriticArchitecture,
        generator: torch.Generator,
        outputs: int = 1,
    ) -> None:
        super().__init__(view, names, plan)
        groups = [names, *view.layout.groups(name for name in view.seen if name not in names)]
        sizes = plan.hidden[0], *(plan.hidden[1:] or plan.hidden), outputs
        self.body = plan.mlp(sizes, 1, generator)
        self._groups = [Tokens(view, group, self.body, generator) for group in groups]
        self.tokens = nn.ModuleList(self._groups)
        if plan.agent_id:
            self.body.tell_apart(len(names), generator)
        self.pack(1, view.device)

    def encode(self, observations: Tensor, actions: Tensor) -> list[Tensor]:
        """The group's own tokens, before and after their activation, and a summary of everyone."""
        own, context = [], observations.new_zeros(1, 1, 1)
        for group in self._groups:
            raw = group(observations, actions)
            tokens = self.body.activation(raw)
            context = linear(tokens.mean(0, keepdim=True), group.pool, context)
            own.append([raw, tokens])
        return [*own[0], context]

    def amend(self, encoded: list[Tensor], change: Tensor) -> list[Tensor]:
        (raw, before, context), own = encoded, self._groups[0]
        raw = linear_by_agent(change, own.actions, raw)
        tokens = self.body.activation(raw)  # only the agent's own token moves in the mean
        return [raw, tokens, linear_by_agent(tokens - before, own.pool / len(tokens), context)]

    def finish(self, encoded: list[Tensor]) -> Tensor:
        (_, tokens, context), body = encoded, self.body
        x = linear_by_agent(tokens, body.first.weight, context + body.first_bias())
        return body.finish(x)[..., 0].float()


class OptionCritic(InvariantCritic):
    """For one choice among K options: K values from the agent's observation and the others' tokens.

    An option that pays in rare situations gets weights of its own for them. As one input among
    hundreds it would have to be multiplied with them, which a network is slow to learn.
    """

    options_at_once = True

    def __init__(
        self,
        view: CriticInput,
        names: Sequence[str],
        plan: CriticArchitecture,
        generator: torch.Generator,
    ) -> None:
        super().__init__(view, names, plan, generator, 1 + len(view.action_columns(names[:1])))

    def encode(self, observations: Tensor, actions: Tensor) -> list[Tensor]:
        """Each option's value, and the option that was taken. (G, B, K) each."""
        (own, *others), body = self._groups, self.body
        seen = own.observed(observations)
        tokens = body.activation(own.acted(seen, actions))
        context = body.first_bias()
        for group in others:
            pooled = body.activation(group(observations, actions)).mean(0, keepdim=True)
            context = context + pooled @ group.pool
        teammates = tokens.mean(0, keepdim=True) - tokens / len(tokens)
        x = linear_by_agent(teammates, own.pool, context)
        outputs = body.finish(linear_by_agent(body.activation(seen), body.first.weight, x)).float()
        common, advantages = outputs[..., :1], outputs[..., 1:]
        return [
            common + advantages - advantages.mean(2, keepdim=True),
            own.columns[1].take(actions),
        ]

    def amend(self, encoded: list[Tensor], change: Tensor) -> list[Tensor]:
        return [encoded[0], encoded[1] + change]

    def finish(self, encoded: list[Tensor]) -> Tensor:
        return (encoded[0] * encoded[1]).sum(2)

    def of_options(self, encoded: list[Tensor], actions: Tensor) -> Tensor:
        return encoded[0]

"""Actors that exchange one round of messages, as in TarMAC (Das et al., 2019).

A message is its own key, so nothing but its `message_size` numbers passes between agents.
"""

import torch
from torch import Tensor

from maddpg.core.spaces.layout import Agent
from maddpg.networks.actor import Actor
from maddpg.networks.head import FORBIDDEN
from maddpg.networks.mlp import Mlp
from maddpg.networks.network import CPU
from maddpg.networks.observations import Observations
from maddpg.networks.team_policy import TeamPolicy

FEW = 8  # senders, up to which gathering their messages is faster than a product over everyone


class Attention(TeamPolicy):
    """Each agent `send`s a message, and then `respond`s to those that have reached it."""

    any_size = decentralised = True
    keys = ("message_size", "message_loss")

    def build(self, inputs: int, outputs: int) -> None:
        plan, generator = self.architecture, self._initializer
        self.size, width = plan.options["message_size"], plan.hidden[0]
        sizes = inputs, width, 2 * self.size
        # Its outputs start large, so that there is something to listen to from the first update.
        self.sender = Mlp(
            sizes, self.sets, generator, plan.activation, plan.norm, output_bound=2 * width**-0.5
        )
        if plan.identities:
            self.sender.tell_apart(len(self.agents), generator)
        self.body = self.mlp(inputs + self.size, outputs)

    def decide(self, x: Tensor, own: Observations, actions: Tensor | None) -> Tensor:
        assert own.acting is not None
        (agents, count, _), (messages, queries) = x.shape, self.send(x)
        everyone = torch.arange(agents, device=x.device)
        senders, speaks = own.neighbours, own.acting[..., 0]
        if senders is None:
            senders = everyone.expand(agents, count, -1)
        is_other = senders != everyone[:, None, None]
        if senders.shape[2] <= max(FEW, agents // 4):
            rows = (senders * count + torch.arange(count, device=x.device)[:, None]).flatten()
            inbox = messages.flatten(0, 1).index_select(0, rows).view(*senders.shape, -1)
            heard = speaks.flatten().index_select(0, rows).view_as(senders) & is_other
            return self.respond(x, attend(queries, inbox, heard))
        heard = speaks.new_zeros(agents, count, agents).scatter(2, senders, is_other) & speaks.T
        messages, queries = messages.transpose(0, 1), queries.transpose(0, 1)
        weights = attention(queries @ messages.mT / self.size**0.5, heard.transpose(0, 1))
        return self.respond(x, (weights @ messages).transpose(0, 1))

    def send(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """(agents, B, size) each: the messages, within ±1, and the queries, which stay at home."""
        messages, queries = self.sender.forward(x).chunk(2, -1)
        return messages.tanh(), queries

    def respond(self, x: Tensor, gathered: Tensor) -> Tensor:
        return self.body.forward(torch.cat([x, gathered], -1))

    def alone(self, agent: Agent, row: int) -> Actor:
        """A copy with the weights of its agent number `row`, and nobody else's."""
        return Actor.copy_for(self, [agent], [row], CPU)


def attend(queries: Tensor, inbox: Tensor, heard: Tensor) -> Tensor:
    """(..., size), (..., K, size) and (..., K) bool -> the (..., size) weighted sum."""
    scores = (queries[..., None, :] * inbox).sum(-1) / queries.shape[-1] ** 0.5
    return (attention(scores, heard)[..., None] * inbox).sum(-2)


def attention(scores: Tensor, heard: Tensor) -> Tensor:
    """A softmax over what is `heard` and over silence, whose score is 0.

    So an agent that hears nobody gathers zeros, and one can ignore all that it hears.
    """
    scores = torch.where(heard, scores.float(), FORBIDDEN)
    silence = scores.new_zeros(*scores.shape[:-1], 1)
    return torch.cat([silence, scores], -1).softmax(-1)[..., 1:]

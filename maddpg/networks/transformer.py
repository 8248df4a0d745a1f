"""The Multi-Agent Transformer's policy (Wen et al., 2022), which decides for a team at once.

An encoder attends over all the agents' observations. A decoder then gives each agent's logits in
turn, from the actions of those before it. Tensors are (B, agents, width).
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maddpg.networks.head import FORBIDDEN
from maddpg.networks.network import IDENTITY_BOUND, Carry
from maddpg.networks.observations import Observations
from maddpg.networks.team_policy import TeamPolicy

# What a layer adds is scaled down, in place of the paper's norms. The policy then starts near an
# MLP of each agent's own observation, and learns about as soon as one.
BRANCH = 0.1


class Transformer(TeamPolicy):
    """It is as wide as the first of `hidden`, and has a block on each side for each of those."""

    in_turn = any_size = True

    def build(self, inputs: int, outputs: int) -> None:
        plan = self.architecture
        self.encoded_width = width = plan.hidden[0]
        self.of_observation, self.of_action = (nn.Linear(n, width) for n in (inputs, outputs))
        self.identity = None
        if plan.identities:
            self.identity = nn.Parameter(torch.empty(plan.identities, 1, width))
            nn.init.uniform_(self.identity, -IDENTITY_BOUND, IDENTITY_BOUND)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.encoder = nn.ModuleList(EncoderBlock(width, inner) for inner in plan.hidden)
        self.decoder = nn.ModuleList(DecoderBlock(width, inner) for inner in plan.hidden)
        self.body = self.mlp(width, outputs)

    def encode(self, own: Observations, carry: Carry) -> tuple[Tensor, Carry]:
        x, carry = super().encode(own, carry)
        acting = self.acting(own, x)
        x = self.of_observation(torch.where(acting, x, 0))
        x = x if self.identity is None else x + self.identity
        x = self.norms[0](F.relu(x.transpose(0, 1)))
        for block in self.encoder:
            x = block(x, acting.permute(1, 2, 0))
        return x.transpose(0, 1), carry

    def decide(self, x: Tensor, own: Observations, actions: Tensor | None) -> Tensor:
        assert actions is not None and own.acting is not None
        # Each agent's token holds the action before its own, and the first agent's holds zeros.
        earlier = torch.cat([torch.zeros_like(actions[:1]), actions[:-1]]).transpose(0, 1)
        counts = torch.cat([torch.ones_like(own.acting[:1]), own.acting[:-1]]).permute(1, 2, 0)
        turns = torch.arange(len(x), device=x.device)
        visible, tokens = counts & (turns <= turns[:, None]), self.of_action(earlier)
        tokens = self.norms[1](F.relu(tokens))
        for block in self.decoder:
            tokens = block(tokens, x.transpose(0, 1), visible)
        return self.body.forward(tokens.transpose(0, 1))


class AttentionLayer(nn.Module):
    """One head. What it gathers starts at zero, and is added to the `queries`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # With one head, a key's projection would fold into the query's, and an output's into this.
        self.query, self.value = nn.Linear(width, width), nn.Linear(width, width)
        nn.init.zeros_(self.value.weight)

    def forward(self, queries: Tensor, tokens: Tensor, visible: Tensor) -> Tensor:
        scores = self.query(queries) @ tokens.mT / tokens.shape[2] ** 0.5
        weights = torch.where(visible, scores.float(), FORBIDDEN).softmax(2)
        return queries + BRANCH * self.value(weights @ tokens)


class FeedForward(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + BRANCH * self.second(F.relu(self.first(x)))


class EncoderBlock(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.among_agents, self.feed_forward = AttentionLayer(width), FeedForward(width, inner)

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        return self.feed_forward(self.among_agents(x, x, visible))


class DecoderBlock(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.among_actions, self.to_actions = AttentionLayer(width), AttentionLayer(width)
        self.feed_forward = FeedForward(width, inner)

    def forward(self, tokens: Tensor, encoded: Tensor, visible: Tensor) -> Tensor:
        tokens = self.among_actions(tokens, tokens, visible)
        return self.feed_forward(self.to_actions(encoded, tokens, visible))

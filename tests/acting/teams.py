"""Two team policies as a user would write them, and a task that needs each."""

import numpy as np
import torch
from torch import nn

from maddpg.networks.team_policy import TeamPolicy
from tests.probes import Probe


class Messages(TeamPolicy):
    """Each agent hears the sum of what its teammates send."""

    any_size = True

    def build(self, inputs, outputs):
        self.send = self.mlp(inputs, 8)
        self.body = self.mlp(inputs + 8, outputs)

    def decide(self, x, own, actions):
        sent = self.send(x) * own.acting
        return self.body(torch.cat([x, sent.sum(0) - sent], -1))


class InTurn(TeamPolicy):
    """Each agent sees the sum of the earlier agents' actions. Its layers are torch's own."""

    in_turn = True

    def build(self, inputs, outputs):
        self.body = nn.Sequential(
            nn.Linear(inputs + outputs, 32), nn.Tanh(), nn.Linear(32, outputs)
        )

    def decide(self, x, own, actions):
        earlier = torch.cat([torch.zeros_like(actions[:1]), actions[:-1]]).cumsum(0)
        return self.body(torch.cat([x, earlier], -1))


class Crossed(Probe):
    """Each agent sees only the other's goal, so without a message it gets 1/3."""

    def observe(self, agent):
        return super().observe({"a": "b", "b": "a"}[agent])


class Follow(Probe):
    """Both have a's goal, which only a sees. Unless b sees a's action, they get 2/3."""

    def observe(self, agent):
        return super().observe("a") * np.float32(agent == "a")

    def pay(self, agent, actions):
        return super().pay("a", {"a": actions[agent]})

"""MADDPG as it is usually written, with a loop over agents: the baseline for update times."""

import copy

import torch
from torch import nn

from maddpg.algorithms import Maddpg
from maddpg.data.batch import Batch


def plain_mlp(inputs: int, outputs: int) -> nn.Module:
    """The paper's layers."""
    layers = [nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(64, outputs))


class PlainMaddpg:
    """For agents with equal Box spaces."""

    def __init__(
        self, agents: int, observed: int, acted: int, config: Maddpg.Settings, device: torch.device
    ) -> None:
        self.config = config
        self.actors = [plain_mlp(observed, acted).to(device) for _ in range(agents)]
        self.critics = [plain_mlp(agents * (observed + acted), 1).to(device) for _ in range(agents)]
        self.targets = {net: copy.deepcopy(net) for net in self.actors + self.critics}
        self.optimizers = {
            net: torch.optim.Adam(net.parameters(), config.critic_lr) for net in self.targets
        }

    def update(self, batch: Batch) -> None:
        count = len(self.actors)
        before, after = batch.observations.features, batch.next_observations.features
        with torch.no_grad():
            pairs = zip(self.actors, after.chunk(count, 1), strict=True)
            following = torch.cat([after, *(self.targets[a](own).tanh() for a, own in pairs)], 1)
        for index, (actor, critic) in enumerate(zip(self.actors, self.critics, strict=True)):
            with torch.no_grad():
                future = batch.discounts[:, index] * self.targets[critic](following)[:, 0]
            value = critic(torch.cat([before, batch.actions], 1))[:, 0]
            self._descend(critic, (value - batch.returns[:, index] - future).square().mean())
            logits = actor(before.chunk(count, 1)[index])
            actions = list(batch.actions.chunk(count, 1))
            actions[index] = logits.tanh()
            penalty = self.config.logit_penalty * logits.square().mean()
            self._descend(actor, penalty - critic(torch.cat([before, *actions], 1)).mean())
        with torch.no_grad():
            for net, target in self.targets.items():
                for old, new in zip(target.parameters(), net.parameters(), strict=True):
                    old.lerp_(new, self.config.tau)

    def _descend(self, net: nn.Module, loss: torch.Tensor) -> None:
        self.optimizers[net].zero_grad()
        loss.backward(inputs=list(net.parameters()))
        nn.utils.clip_grad_norm_(net.parameters(), self.config.grad_clip or torch.inf)
        self.optimizers[net].step()

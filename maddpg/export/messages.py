"""The two models of an agent that exchanges messages. Each holds that agent's weights alone."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maddpg.export.model import FAMILIAR, Deployed, Port, bounded
from maddpg.networks.actor import MEMORY, Choose
from maddpg.networks.attention import attend
from maddpg.networks.network import Carry
from maddpg.networks.observations import Observations

MESSAGE, MESSAGES, HEARD = "message", "messages", "heard"


class Send(Deployed):
    """From an observation and a memory, which it leaves as it is, to the message."""

    is_whole_team = False
    actor: Any

    def __init__(self, actor: Any) -> None:
        super().__init__(actor, False, False, False)
        self.inputs = [port for port in self.inputs if port.path is not None or port.name == MEMORY]
        message = Port(MESSAGE, "float32", ["batch", actor.size])
        self.outputs = [message, Port(FAMILIAR, "bool", ["batch"])]

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        own, carry, familiar = self._read([*inputs], inputs[0].shape[0])
        messages, _ = self.actor.send(self.actor.encode(own, carry)[0])
        return bounded(messages[0], 1), familiar


class Act(Deployed):
    """It also takes any number of messages, and says of each whether it was `heard`."""

    is_whole_team = False
    actor: Any

    def __init__(self, actor: Any, sample: bool, needs_mask: bool, two_masks: bool) -> None:
        super().__init__(actor, sample, needs_mask, two_masks)
        self.inputs.append(Port(MESSAGES, "float32", ["batch", 2, actor.size], grows=1))
        self.inputs.append(Port(HEARD, "bool", ["batch", 2], grows=1))

    def _decide(
        self, own: Observations, carry: Carry, choose: Choose, inputs: tuple[Tensor, ...]
    ) -> tuple[Tensor, Carry]:
        (x, carry), (messages, heard) = self.actor.encode(own, carry), inputs[-2:]
        # No agent sends a number beyond ±1, so such a message was damaged, and counts as lost.
        damage = torch.where(messages.abs() <= 1, 0.0, 1.0).sum(2)
        inbox, heard = bounded(messages, 1)[None], (heard & (damage == 0))[None]
        return self.actor.respond(x, attend(self.actor.send(x)[1], inbox, heard)), carry


def exchange(
    models: Sequence[Sequence[Callable[[dict], list[np.ndarray]]]],
    send: Send,
    feed: dict[str, np.ndarray],
) -> list[np.ndarray]:
    """Run each agent's two `models` on its part of the (B, agents, ...) `feed`. All hear all."""
    parts = [{name: x[:, row] for name, x in feed.items()} for row in range(len(models))]
    sent = [
        own({port.name: part[port.name] for port in send.inputs})[0]
        for (own, _), part in zip(models, parts, strict=True)
    ]
    messages, others = np.stack(sent, 1), ~np.eye(len(models), dtype=bool)
    outputs = [
        act(part | {MESSAGES: messages, HEARD: np.tile(heard, (len(messages), 1))})
        for (_, act), part, heard in zip(models, parts, others, strict=True)
    ]
    return [np.stack(each, 1) for each in zip(*outputs, strict=True)]

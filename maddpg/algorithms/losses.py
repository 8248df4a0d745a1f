"""The losses as pure functions. G is agents, B the batch, A an action's width.

`weights` (G, B) holds importance weights, and zero where an agent did not act.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from maddpg.core.spaces.actions import Segment
from maddpg.networks.head import FORBIDDEN


def td_target(returns: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor:
    """y = R + gamma^n Q'(x', a'). All (G, B)."""
    if not returns.shape == discounts.shape == next_values.shape:
        raise ValueError("returns, discounts and next_values must have one shape")
    return torch.addcmul(returns, discounts, next_values)


def critic_loss(values: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Mean of (Q - y)^2. (G, B) each -> (G,)."""
    return (weights * (values - targets).square()).mean(1)


def actor_loss(values: Tensor, logits: Tensor, weights: Tensor, penalties: Tensor) -> Tensor:
    """Mean of penalties . logits^2 - Q(x, a_i = mu_i(o_i)).

    (G, B), (G, B, A), (G, B), (A,) -> (G,).
    """
    return (weights * (logits.square() @ penalties - values)).mean(1)


def dqn_loss(values: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Mean Huber loss, which clips the error's gradient to 1. (G, B) each -> (G,)."""
    return (weights * F.huber_loss(values, targets, reduction="none")).mean(1)


def best_next_value(values: Tensor, chooser: Tensor, masks: Tensor | None) -> Tensor:
    """`values` at the allowed action that `chooser` ranks first. (G, B, A) each -> (G, B).

    DQN passes the target's values for both; Double DQN passes the live ones as `chooser`.
    """
    if masks is not None:
        chooser = torch.where(masks, chooser, FORBIDDEN)
    return values.gather(-1, chooser.argmax(-1, keepdim=True))[..., 0]


def inference_loss(
    outputs: Tensor,
    actions: Tensor,
    weights: Tensor,
    segments: list[Segment],
    entropy_bonus: float,
) -> Tensor:
    """Mean of -log p(a) - bonus * entropy, up to constants. (G, B, 2A), (G, B, A), (G, B) -> (G,).

    `outputs` holds logits, then the log standard deviations of Gaussians around their tanh.
    """
    logits, log_stds = outputs.chunk(2, -1)
    total = torch.zeros_like(weights)
    for kind, start, stop in segments:
        x, taken = logits[..., start:stop], actions[..., start:stop]
        if kind == "box":
            entropy = log_stds[..., start:stop].clamp(-5, 2)
            likelihood = -0.5 * ((taken - x.tanh()) / entropy.exp()).square() - entropy
        else:
            if kind == "bits":
                log_p = torch.cat([F.logsigmoid(x), F.logsigmoid(-x)], -1)
                taken = torch.cat([taken, 1 - taken], -1)
            else:
                log_p = x.log_softmax(-1)
            likelihood, entropy = taken * log_p, -log_p.exp() * log_p
        total = total - (likelihood + entropy_bonus * entropy).sum(-1)
    return (weights * total).mean(1)

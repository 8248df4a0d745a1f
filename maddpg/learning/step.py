"""One update: batch -> losses -> gradients -> optimisers -> targets.

`Step.apply` is a pure function of tensors with fixed shapes, which is all that is ever compiled.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from maddpg.learning.functional import FunctionalModule
from maddpg.learning.optimizer import Optimizer, Weights
from maddpg.networks.network import networks_in
from maddpg.networks.random_generator import RandomGenerator

Metrics = dict[str, Any]  # tensors, by name
Due = Collection[str]  # the roles whose networks move in this update
RESTS = "rests/"  # with an optimiser's name, a (sets, 1) metric: those that do not move


class Nets(NamedTuple):
    """An algorithm's parts by name, three times over."""

    live: Any  # these learn
    fixed: Any  # the same weights, with no gradient and in evaluation mode
    target: Any


class State(NamedTuple):
    """All that an update reads of the networks, and all that it may change."""

    weights: list[Weights]
    targets: list[Tensor]
    buffers: list[Tensor]  # of both, such as input statistics and a batch norm's


class Plan(NamedTuple):
    objective: Callable[[Nets, Any, RandomGenerator, Due], tuple[Tensor, Metrics]]
    phases: tuple[tuple[str, ...], ...]  # for each, the roles that move on one backward pass
    tau: float = 0  # how far the targets then follow


class Step:
    """Losses never run the networks that play, but stand-ins that are bound to a `State`."""

    def __init__(
        self, nets: nn.Module, optimizers: Sequence[Optimizer], target: nn.Module | None
    ) -> None:
        target = nn.Module() if target is None else target
        by_network = {optimizer.network: optimizer for optimizer in optimizers}
        self.optimizers = [by_network[network] for network in networks_in(nets)]
        self.rates = optimizers[0].network.flat.new_tensor([each.lr for each in self.optimizers])
        both = nn.ModuleList([nets, target])
        buffers = [*both.buffers(), *(p for p in both.parameters() if not p.requires_grad)]
        changed = {b for m in both.modules() if hasattr(m, "changes_buffers") for b in m.buffers()}
        self._changes = [buffer in changed for buffer in buffers]
        weights = [optimizer.weights for optimizer in self.optimizers]
        self.state = State(weights, [network.flat for network in networks_in(target)], buffers)
        self.live = FunctionalModule(nets, buffers, training=True, learns=True)
        self.fixed = FunctionalModule(nets, buffers, training=False)
        self.target = FunctionalModule(target, buffers, training=True)

    def apply(
        self, plan: Plan, state: State, rates: Tensor, batch: Any, noise: RandomGenerator
    ) -> tuple[State, Metrics]:
        """The next state. What does not change comes back as the same tensor.

        A network that `idles` costs nothing in an update whose loss does not use it.
        """
        weights, metrics, idle = list(state.weights), Metrics(), set[int]()
        buffers = [
            x.clone() if own else x for x, own in zip(state.buffers, self._changes, strict=True)
        ]
        target = self.target.bind(state.targets, buffers)
        for due in plan.phases:
            flats = [each.flat for each in weights]
            nets = Nets(self.live.bind(flats, buffers), self.fixed.bind(flats, buffers), target)
            loss, own_metrics = plan.objective(nets, batch, noise, due)
            metrics |= {name: value.detach() for name, value in own_metrics.items()}

            moving = [index for index, each in enumerate(self.optimizers) if each.role in due]
            leaves = [leaf for index in moving for leaf in self.live.leaves[index]]
            found = iter(torch.autograd.grad(loss, leaves, allow_unused=True))
            for index in moving:
                optimizer, old = self.optimizers[index], weights[index]
                own = [(leaf, next(found)) for leaf in self.live.leaves[index]]
                if getattr(optimizer.network, "idles", False) and all(x is None for _, x in own):
                    idle.add(index)
                    continue
                gradients = (torch.zeros_like(leaf) if x is None else x for leaf, x in own)
                new = optimizer.step(old, optimizer.network.join(gradients), rates[index])
                # Losses can hold weights still with a metric, since they cannot branch on one.
                keys = f"{optimizer.role}_rests", RESTS + optimizer.name
                for key in (key for key in keys if key in metrics):
                    pairs = zip(old, new, strict=True)
                    new = Weights(*(torch.where(metrics[key], *pair) for pair in pairs))
                weights[index] = new

        targets = state.targets
        if plan.tau:
            targets = [
                old if index in idle else old.lerp(new.flat, plan.tau)
                for index, (old, new) in enumerate(zip(targets, weights, strict=True))
            ]
        return State(weights, targets, buffers), metrics

    def take(
        self, plan: Plan, state: State, rates: Tensor, batch: Any, noise: RandomGenerator
    ) -> Metrics:
        """`apply`, with the next state written over `state`."""
        after, metrics = self.apply(plan, state, rates, batch, noise)
        for old, new in zip(_tensors(state), _tensors(after), strict=True):
            if new is not old:
                old.copy_(new)
        return metrics

    def __call__(self, plan: Plan, batch: Any, generator: torch.Generator) -> Metrics:
        return self.take(plan, self.state, self.rates, batch, RandomGenerator(generator))


def _tensors(state: State) -> list[Tensor]:
    return [tensor for part in (*state.weights, *state[1:]) for tensor in part]

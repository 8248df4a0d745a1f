"""What actors and critics have in common: several sets of parameters in one block of memory."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

CPU = torch.device("cpu")
IDENTITY_BOUND = 0.3  # agents that share parameters start out with different first-layer biases

# What a network or a behaviour remembers from one step to the next. Each tensor is
# (agents, num_envs, ...), and is zero at the start of an episode.
Carry = dict[str, Tensor]


class Network(nn.Module):
    """A *set* of parameters belongs to one agent, or to all who share. Call `pack` once built.

    Every parameter has a leading axis of sets, and is then a view of `flat`, which is
    (sets, parameters). So clipping, an optimiser's step and a target's update are one call each.
    """

    flat: Tensor

    def pack(self, sets: int, device: torch.device) -> None:
        self.to(device)
        self.sets = sets
        self.trainable = {name: p for name, p in self.named_parameters() if p.requires_grad}
        self.flat = self.join(parameter.detach() for parameter in self.trainable.values())
        for name, view in self.split(self.flat).items():
            self.trainable[name].data = view

    def join(self, tensors: Iterator[Tensor]) -> Tensor:
        """Takes a tensor for each of `trainable`, and lays them out as `flat` is."""
        return torch.cat([next(tensors).reshape(self.sets, -1) for _ in self.trainable], 1)

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """A tensor shaped like `flat`, as a view for each parameter."""
        parts = flat.split([p.numel() // self.sets for p in self.trainable.values()], 1)
        return {n: x.view(p.shape) for (n, p), x in zip(self.trainable.items(), parts, strict=True)}

    def state(self) -> dict[str, Tensor]:
        """The live parameters and buffers, by name."""
        return {n: t.detach() for n, t in chain(self.named_parameters(), self.named_buffers())}

    def state_apart_from(self, original: "Network") -> dict[str, Tensor]:
        """That of a `duplicate`, less the input statistics that the two share."""
        theirs = original.state()
        return {k: x for k, x in self.state().items() if x.data_ptr() != theirs[k].data_ptr()}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for name, own in self.state().items():
            if tensors[name].shape != own.shape:
                raise ValueError(f"{name} is {[*tensors[name].shape]}, not {[*own.shape]}")
            own.copy_(tensors[name])


def networks_in(root: nn.Module) -> list[Network]:
    return [module for module in root.modules() if isinstance(module, Network)]


def duplicate(root: nn.Module) -> Any:
    """A copy with weights of its own. What is `measured`, and not learned, stays shared."""
    shared = {id(module): module for module in root.modules() if hasattr(module, "measured")}
    twin = copy.deepcopy(root, shared)
    for network in networks_in(twin):
        network.pack(network.sets, network.flat.device)
    return twin


def slots_in(root: nn.Module) -> list[tuple[Any, str, nn.Module]]:
    """Where its parameters and buffers are kept: a table, the name there, and whose it is."""
    return [
        (table, name, module)
        for module in root.modules()
        for table in (module._parameters, module._buffers)
        for name in table
        if table[name] is not None
    ]


@contextmanager
def evaluating(module: nn.Module, wanted: bool = True) -> Iterator[None]:
    if not (wanted and module.training):
        yield
        return
    module.eval()
    try:
        yield
    finally:
        module.train()


@contextmanager
def seeded_by(generator: torch.Generator | None) -> Iterator[None]:
    """For a user's modules, whose random numbers come from the global generator."""
    seed = 0 if generator is None else int(torch.randint(2**62, (), generator=generator))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def uniform(
    shape: tuple[int, ...], bound: float, generator: torch.Generator | None
) -> nn.Parameter:
    """Initial values. Without a generator only the shape matters, as before loading."""
    if generator is None:
        return nn.Parameter(torch.zeros(shape))
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound, generator=generator))

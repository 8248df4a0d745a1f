"""What actors and critics have in common: several sets of parameters in one block of memory."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn

CPU = torch.device("cpu")
IDENTITY_BOUND = 0.3  # agents that share parameters start out with different first-layer biases

# What a network or a behaviour remembers from one step to the next. Each tensor is
# (agents, copies, ...), and is zero at the start of an episode.
Carry = dict[str, Tensor]
_COPY = re.compile(r"^body\.copies\.\d+\.")  # a user's module has a copy for each set


class Network(nn.Module):
    """A *set* of parameters belongs to one agent, or to all who share. Call `pack` once built.

    Every parameter is then a view of `flat`, which is (sets, parameters). That makes clipping, an
    optimiser's step and a target's update one call each, instead of one for each parameter.
    """

    flat: Tensor

    def pack(self, sets: int, device: torch.device) -> None:
        self.to(device)
        self.sets = sets
        self.trainable = {name: p for name, p in self.named_parameters() if p.requires_grad}
        self.blocks = [
            [self.trainable[n] for n in names] for names in _sets(self.trainable).values()
        ]
        self.flat = self.join(leaf.detach() for block in self.blocks for leaf in block)
        for name, view in self.split(self.flat).items():
            self.trainable[name].data = view
        # Switching modes visits every submodule, which shows in a small update's time.
        self.has_modes = any(getattr(module, "needs_mode", False) for module in self.modules())

    def join(self, tensors: Iterator[Tensor]) -> Tensor:
        """Takes a tensor for each parameter in `blocks`, and lays them out as `flat` is."""
        parts = (
            next(tensors) if len(block) == 1 else torch.stack([next(tensors) for _ in block])
            for block in self.blocks
        )
        return torch.cat([part.reshape(self.sets, -1) for part in parts], 1)

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """A tensor shaped like `flat`, as a view for each parameter."""
        views, start = dict[str, Tensor](), 0
        for stacked, names in _sets(self.trainable).items():
            first = self.trainable[names[0]]
            shape = first.shape[1:] if names == [stacked] else first.shape
            block = flat[:, start : start + shape.numel()].view(self.sets, *shape)
            views |= zip(names, [block] if names == [stacked] else block.unbind(), strict=True)
            start += shape.numel()
        return views

    def state(self) -> dict[str, Tensor]:
        """The live parameters and buffers, by name."""
        return {n: t.detach() for n, t in chain(self.named_parameters(), self.named_buffers())}

    def stacked(self) -> dict[str, Tensor]:
        """The same with a leading axis of sets, whether the network is built in or a user's."""
        return _stack(self.state())

    def load_stacked(self, tensors: Mapping[str, Tensor]) -> None:
        own = self.state()
        for stacked, names in _sets(own).items():
            value = tensors[stacked]
            for name, part in zip(names, [value] if names == [stacked] else value, strict=True):
                if part.shape != own[name].shape:
                    raise ValueError(f"{stacked} is {[*part.shape]}, not {[*own[name].shape]}")
                own[name].copy_(part)

    def target(self) -> Self:
        """A copy that follows this network instead of learning."""
        target = copy.deepcopy(self)
        target.pack(self.sets, self.flat.device)
        return target.requires_grad_(False).train()

    def hold_fixed(self) -> Self:
        """Promise that no tensor or layer of ours is replaced from now on.

        They then become plain attributes. `nn.Module`'s own look-up is 5% of a small update.
        """
        for module in (m for m in self.modules() if type(m).__module__.startswith("maddpg.")):
            own = module.named_parameters(recurse=False), module.named_buffers(recurse=False)
            vars(module).update(chain(*own, module.named_children()))
        return self

    def follow(self, source: "Network", tau: float) -> None:
        """The soft target update: self <- (1 - tau) * self + tau * source."""
        self.flat.lerp_(source.flat, tau)

    def set_training(self, mode: bool) -> None:
        if self.has_modes:
            self.train(mode)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Passes inside give the parameters no gradient, and run in evaluation mode."""
        mode, learning = self.training, [p for p in self.trainable.values() if p.requires_grad]
        self.set_training(False)
        for parameter in learning:
            parameter.requires_grad = False
        try:
            yield
        finally:
            self.set_training(mode)
            for parameter in learning:
                parameter.requires_grad = True


def uniform(
    shape: tuple[int, ...], bound: float, generator: torch.Generator | None
) -> nn.Parameter:
    """Initial values. Without a generator only the shape matters, as before loading."""
    if generator is None:
        return nn.Parameter(torch.zeros(shape))
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound, generator=generator))


def _sets(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Each stacked name, with the names of the tensors that make it up."""
    names = defaultdict(list)
    for name in tensors:
        names[_COPY.sub("body.module.", name)].append(name)
    return names


def _stack(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    with torch.no_grad():
        return {
            stacked: tensors[stacked].detach()
            if names == [stacked]
            else torch.stack([tensors[name] for name in names])
            for stacked, names in _sets(tensors).items()
        }

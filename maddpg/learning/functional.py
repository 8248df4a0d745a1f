"""Modules that run on whichever tensors they are given: torch.func's idea, at less cost a call."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from maddpg.networks.network import networks_in, slots_in


class FunctionalModule:
    """A stand-in for `root`, whose tensors that are not learned are all among `buffers`."""

    def __init__(
        self, root: nn.Module, buffers: Sequence[Tensor], training: bool, learns: bool = False
    ) -> None:
        self._networks, self._learns = networks_in(root), learns
        tensors = [*root.parameters(), *buffers, *(network.flat for network in self._networks)]
        self._root = copy.deepcopy(root, {id(tensor): tensor for tensor in tensors}).train(training)
        self._slots = defaultdict(list)
        for table, name, module in slots_in(self._root):
            self._slots[id(table[name])].append((table, name))
            if _is_ours(module):  # as a plain attribute: nn.Module's look-up is 5% of an update
                self._slots[id(table[name])].append((vars(module), name))
        for module in filter(_is_ours, self._root.modules()):
            vars(module).update(module.named_children())
        self._buffers = buffers
        self._bound: dict[int, Tensor] = {}
        self.leaves: list[list[Tensor]] = [[] for _ in self._networks]  # what gradients are for

    def bind(self, flats: Sequence[Tensor], buffers: Sequence[Tensor]) -> Any:
        """The stand-in, with these weights for its networks in their order."""
        for index, (network, flat) in enumerate(zip(self._networks, flats, strict=True)):
            if self._bound.get(index) is not flat:
                views = network.split(flat).values()
                self.leaves[index] = [x.detach().requires_grad_(self._learns) for x in views]
                self._put(network.trainable.values(), self.leaves[index])
                self._bound[index] = flat
        self._put(self._buffers, buffers)
        return self._root

    def _put(self, originals: Any, tensors: Sequence[Tensor]) -> None:
        for original, tensor in zip(originals, tensors, strict=True):
            for table, name in self._slots[id(original)]:
                table[name] = tensor


def _is_ours(module: nn.Module) -> bool:
    return type(module).__module__.startswith("maddpg.")

"""A user's module, written for one agent, made to look like a built-in network."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from maddpg.core.errors import MaddpgError
from maddpg.core.user_code import blame, name_of
from maddpg.networks.linear import regroup
from maddpg.networks.network import evaluating, seeded_by, slots_in

Factory = Callable[[int, int], nn.Module]  # (inputs, outputs) -> a module
PROBE_ROWS = 3


class UserNetwork(nn.Module):
    """`module` holds every set's tensors, stacked, and is run on one set's at a time or by vmap.

    With `identities`, that many more inputs hold the agent's one-hot.
    """

    changes_buffers = True
    identity: Tensor
    entry: str | None = None  # its `nn.Linear` that reads the inputs, if nothing else does

    def __init__(
        self,
        factory: Factory,
        inputs: int,
        outputs: int,
        sets: int,
        agents: int,
        identities: int,
        generator: torch.Generator | None,
    ) -> None:
        super().__init__()
        self.name, self.identities, self.sets = name_of(factory), identities, sets
        self.inputs = inputs + identities
        if isinstance(factory, nn.Module):
            raise MaddpgError(f"Pass the class {type(factory).__name__}, not an instance of it.")
        if identities:
            self.register_buffer("identity", torch.eye(agents, identities).repeat(sets, 1, 1))
        with seeded_by(generator):
            *copies, self.module = (self._build(factory, outputs) for _ in range(sets + 1))
            if generator is not None:
                first = self._probe(copies[0])
                self.entry = _only_reader(copy.deepcopy(copies[0]), self.inputs)
            for own, *each in zip(*map(_tensors_of, (self.module, *copies)), strict=True):
                own.data = torch.stack(each).detach()
            self._slots = slots_in(self.module)
            if generator is not None and not torch.allclose(
                self.signature(), first, equal_nan=True
            ):
                raise MaddpgError(
                    f"{self.name} has random values that would not be saved with it. Keep tensors "
                    "with register_buffer, and lists of layers in a torch.nn.ModuleList."
                )
            self.batched = sets > 1 and copy.deepcopy(self)._can_batch()

    def signature(self) -> Tensor:
        """Its outputs for fixed inputs. Parameters alone do not say which code ran them."""
        with evaluating(self.module):
            return self._probe(lambda x: self._run([t[0].clone() for t in self._tensors()], x))

    def forward(self, x: Tensor) -> Tensor:
        if self.identities:
            x = torch.cat(
                [x, self.identity.reshape(x.shape[0], 1, -1).expand(-1, x.shape[1], -1)], 2
            )
        return self._run_all(x)

    def entry_layer(self) -> tuple[Tensor, Tensor]:
        """(sets, inputs, H) weights and (agents or sets, 1, H) biases, with the one-hots' part."""
        layer: Any = self.module.get_submodule(str(self.entry))
        weight, by_agent = layer.weight.mT.split(
            [self.inputs - self.identities, self.identities], 1
        )
        bias = (
            weight.new_zeros(1, 1, weight.shape[2]) if layer.bias is None else layer.bias[:, None]
        )
        return weight, bias + by_agent.transpose(0, 1) if self.identities else bias

    def after_entry(self, x: Tensor) -> Tensor:
        """The outputs, from those of its `entry`."""
        layer = vars(self.module.get_submodule(str(self.entry)))
        layer["forward"] = torch.clone  # the next layer may work in place
        try:
            return self._run_all(x)
        finally:
            del layer["forward"]

    def _run_all(self, x: Tensor) -> Tensor:
        tensors, rows = self._tensors(), regroup(x, self.sets).contiguous()
        with blame(f"The network {self.name}", MaddpgError):
            if self.batched and not torch.compiler.is_compiling():
                outputs = torch.vmap(self._run, randomness="different")(tensors, rows)
            else:
                each = ([tensor[index] for tensor in tensors] for index in range(self.sets))
                outputs = torch.stack([*map(self._run, each, rows)])
        return regroup(outputs, x.shape[0])

    def _tensors(self) -> list[Tensor]:
        return [table[name] for table, name, _ in self._slots]

    def _run(self, tensors: list[Tensor], x: Tensor) -> Tensor:
        stacked = self._tensors()
        try:
            for (table, name, _), tensor in zip(self._slots, tensors, strict=True):
                table[name] = tensor
            outputs = self.module(x)
            for given, left in zip(tensors, self._tensors(), strict=True):
                if left is not given:  # a buffer that the module replaced
                    given.copy_(left.detach())
            return outputs
        finally:
            for (table, name, _), tensor in zip(self._slots, stacked, strict=True):
                table[name] = tensor

    def _can_batch(self) -> bool:
        """vmap refuses some code, such as an `if` on a tensor, and warns where it would be slow."""
        x = torch.zeros(self.sets, PROBE_ROWS, self.inputs)
        try:
            for training in (True, False):
                self.module.train(training)
                with warnings.catch_warnings(action="error"):
                    torch.vmap(self._run, randomness="different")(
                        [t.clone() for t in self._tensors()], x
                    )
        except Exception:
            return False
        return True

    def _probe(self, module: Callable[[Tensor], Tensor]) -> Tensor:
        with seeded_by(None), torch.no_grad():
            return module(torch.arange(PROBE_ROWS * self.inputs).view(PROBE_ROWS, -1).sin())

    def _build(self, factory: Factory, outputs: int) -> nn.Module:
        inputs = self.inputs
        with blame(f"Building {self.name}({inputs}, {outputs})", MaddpgError):
            module = factory(inputs, outputs)
        if not isinstance(module, nn.Module):
            raise MaddpgError(f"{self.name} gave a {type(module).__name__}, not a torch.nn.Module.")
        with blame(f"{self.name}, given a batch of {inputs} inputs,", MaddpgError), torch.no_grad():
            result = module.cpu().eval()(torch.zeros(PROBE_ROWS, inputs))
        if not isinstance(result, Tensor) or result.shape != (PROBE_ROWS, outputs):
            found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise MaddpgError(
                f"{self.name} must map (batch, {inputs}) to (batch, {outputs}), but for a batch "
                f"of {PROBE_ROWS} it returned {found}."
            )
        if {p.dtype for p in module.parameters() if p.requires_grad} != {torch.float32}:
            raise MaddpgError(f"{self.name} must have parameters to learn, all of them float32.")
        return module


def _only_reader(module: nn.Module, inputs: int) -> str | None:
    x, used = torch.zeros(PROBE_ROWS, inputs), list[set[int]]()

    class Watch(TorchFunctionMode):
        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            used.append({id(function), *map(id, tree_leaves((args, kwargs)))})
            return function(*args, **(kwargs or {}))

    with Watch():
        module.train()(x), module.eval()(x)
    for name, layer in module.named_modules():
        if type(layer) is nn.Linear and isinstance(layer.weight, nn.Parameter):
            own = {id(x), id(layer.weight)}
            calls = [call for call in used if call & own]
            if len(calls) == 2 and all(call >= own | {id(F.linear)} for call in calls):
                return name
    return None


def _tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]

"""A user's module, written for one agent, made to look like a built-in network."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from maddpg.core.errors import MaddpgError
from maddpg.core.user_code import blame, name_of
from maddpg.networks.linear import regroup

Factory = Callable[[int, int], nn.Module]  # (inputs, outputs) -> a module
PROBE_ROWS = 3


class UserNetwork(nn.Module):
    """One copy for each set. With `identities`, that many more inputs hold the agent's one-hot."""

    needs_mode = True
    identity: Tensor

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
        self.name, self.identities = name_of(factory), identities
        self.inputs = inputs + identities
        if isinstance(factory, nn.Module):
            raise MaddpgError(f"Pass the class {type(factory).__name__}, not an instance of it.")
        if identities:
            self.register_buffer("identity", torch.eye(agents, identities).repeat(sets, 1, 1))
        # Modules draw their initial weights from the global generator.
        seed = 0 if generator is None else int(torch.randint(2**62, (), generator=generator))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.copies = nn.ModuleList(self._build(factory, outputs) for _ in range(sets))
            if generator is not None:
                self._check_saved_whole(self._build(factory, outputs))

    def signature(self, module: nn.Module | None = None) -> Tensor:
        """Its outputs for fixed inputs. Parameters alone do not say which code ran them."""
        module = self.copies[0] if module is None else module
        x, mode = torch.arange(PROBE_ROWS * self.inputs).view(PROBE_ROWS, -1).sin(), module.training
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            outputs = module.eval()(x)
        module.train(mode)
        return outputs

    def forward(self, x: Tensor) -> Tensor:
        agents = x.shape[0]
        if self.identities:
            x = torch.cat([x, self.identity.reshape(agents, 1, -1).expand(-1, x.shape[1], -1)], 2)
        rows = regroup(x, len(self.copies)).contiguous()
        with blame(f"The network {self.name}", MaddpgError):
            outputs = [module(own) for module, own in zip(self.copies, rows.unbind(), strict=True)]
        return regroup(torch.stack(outputs), agents)

    def _check_saved_whole(self, fresh: nn.Module) -> None:
        fresh.load_state_dict(self.copies[0].state_dict())
        for own, first in zip(fresh.buffers(), self.copies[0].buffers(), strict=True):
            own.copy_(first)  # we save those that are not persistent too
        if not torch.allclose(self.signature(fresh), self.signature(), equal_nan=True):
            raise MaddpgError(
                f"{self.name} has random values that would not be saved with it. Keep tensors with "
                "register_buffer, and lists of layers in a torch.nn.ModuleList."
            )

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
        return module.train()

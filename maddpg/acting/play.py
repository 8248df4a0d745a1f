"""One step of a learner's actor, compiled once its updates are."""

from collections.abc import Callable, Mapping
from contextlib import suppress

import torch
from torch import Tensor

from maddpg.native.library import BuildError
from maddpg.native.stream import Function, Stream
from maddpg.native.tracing import TraceError
from maddpg.networks.network import Carry
from maddpg.networks.observations import Observations
from maddpg.networks.random_generator import RandomGenerator

ACTIONS = "actions"  # beside the names of the carry


class Play:
    """`act` takes the joint observations, the carry, a source of noise, and then `numbers` by name
    as tensors. It must depend on nothing else but its actor's tensors."""

    def __init__(
        self, act: Callable[..., tuple[Tensor, Carry]], generator: torch.Generator
    ) -> None:
        self.act, self.generator = act, generator
        self.is_compiled: Callable[[], bool] = lambda: False
        self._stream = Stream()
        self._compiled: dict[tuple, tuple[Function, RandomGenerator] | None] = {}

    def __call__(
        self, joint: Observations, carry: Carry, numbers: Mapping[str, float] = {}
    ) -> tuple[Tensor, Carry]:
        scalars = {name: torch.tensor(x) for name, x in numbers.items()}
        if self.is_compiled():
            given = {name: x for name, x in joint._asdict().items() if x is not None}
            key = (*((name, x.shape, x.dtype) for name, x in given.items()), *scalars)
            if key not in self._compiled:
                self._compiled[key] = self._compile(given, carry, scalars)
            if found := self._compiled[key]:
                inputs = *given.values(), *carry.values(), *scalars.values(), *found[1].again()
                results = self._stream.add(found[0], inputs)
                self._stream.finish()
                return results.pop(ACTIONS), results
        return self.act(joint, carry, self.generator, **scalars)

    # In inference mode, torch would not break its operations into those that are lowered.
    @torch.inference_mode(False)
    @torch.no_grad()
    def _compile(self, *parts: dict[str, Tensor]) -> tuple[Function, RandomGenerator] | None:
        noise, state = RandomGenerator(self.generator), self.generator.get_state()

        def flat(*tensors: Tensor) -> dict[str, Tensor]:
            rest = iter(tensors)
            given, carry, scalars = ({name: next(rest) for name in part} for part in parts)
            source = RandomGenerator(self.generator, drawn) if (drawn := [*rest]) else noise
            actions, carried = self.act(Observations(**given), carry, source, **scalars)  # type: ignore[arg-type]
            return {ACTIONS: actions, **carried}

        examples = [tensor.clone() for part in parts for tensor in part.values()]
        flat(*examples)  # to learn the shapes of its noise
        self.generator.set_state(state)
        with suppress(TraceError, BuildError, OSError):  # then it stays eager
            function = Function(flat, [*examples, *noise.tensors], [], {})
            function.wait()
            return function, noise
        return None

"""Running `Step` through torch.compile, and choosing whether to.

The step is first traced to one flat graph of forward, backward and optimiser. torch.compile then
has no Python to read, so a cached start takes seconds and a call checks nothing but shapes.
"""

import gc
import logging
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maddpg.core.errors import describe, refuse_if
from maddpg.data.batch import Extras
from maddpg.learning.compile_cache import compiler, safe_cache
from maddpg.learning.context import Context
from maddpg.learning.diagnostics import leaving_no_trace
from maddpg.learning.own_state import traced_state, without_what_changes
from maddpg.learning.step import Metrics, Plan, Step
from maddpg.networks.random_generator import RandomGenerator

# A first compilation takes about as long as so many compiled updates save.
ENOUGH_UPDATES, ENOUGH_SECONDS = 15_000, 180
EAGER_UPDATES = 2000  # made eagerly first, by a run that may end at any moment
NARROW = 16  # columns
CHANGES = "your code keeps or reads a number that changes between updates"
CPU_OPTIONS: dict = {"cpp_wrapper": True, "size_asserts": False}
GPU_OPTIONS: dict = {"triton.cudagraphs": True}
UNDECIDED, NEVER = -1, 2**62
Kernel = Callable[..., Metrics]  # of a batch's tensors


class Engine:
    """Takes steps, eagerly or compiled. Its choice follows from the run's settings and steps, never
    from the clock or the cache, since the two round differently and a seed must repeat."""

    def __init__(self, step: Step, algorithm: Any) -> None:
        context: Context = algorithm.context
        self.step, self.context, self.algorithm = step, context, algorithm
        subclassed = not type(algorithm).__module__.startswith("maddpg.algorithms.")
        networks = (getattr(algorithm.settings, f"{x}_network", None) for x in ("actor", "critic"))
        self.own_code, self._traced_with = subclassed or any(networks), False
        self.wanted = context.train.compile
        self.first = np.full(1, UNDECIDED)  # the update from which `auto` compiles
        self._kernels: dict[tuple, Kernel] = {}
        if self.wanted is True and (missing := _missing_compiler()):
            self._give_up(missing)

    def decide(self, updates: float, graphs: int) -> None:
        """Before the first of about so many `updates`, which need so many `graphs`."""
        train, progress = self.context.train, self.context.progress
        if self.wanted != "auto" or self.first[0] != UNDECIDED:
            return
        if train.episodes and progress.episodes:
            updates *= min(
                1, train.episodes / progress.episodes * progress.steps / (train.steps or 1)
            )
        self.first[0] = NEVER
        # Each group adds its own code.
        seconds = (train.max_seconds or np.inf) / self.context.learning_groups
        gain = min(updates / ENOUGH_UPDATES, seconds / ENOUGH_SECONDS)
        if gain < graphs:
            self.context.announce("Updates run eagerly: the run is too short to gain by compiling.")
        elif self.algorithm.source.burn_in is not None:
            self._give_up("a memory takes minutes to compile, which train.compile=true accepts")
        elif self.own_code and train.callbacks:
            self._give_up("a callback could change a value that your code reads")
        elif missing := _missing_compiler():
            self._give_up(missing)
        else:
            self.first[0] = EAGER_UPDATES * bool(train.callbacks or train.stop_when_solved)

    @property
    def compiles(self) -> bool:
        begun = 0 <= self.first[0] <= self.algorithm.updates[0]
        return begun if self.wanted == "auto" else self.wanted

    def __call__(self, plan: Plan, batch: Any) -> Metrics:
        generator = self.context.generator
        traced = self.compiles and self._traced_with
        if traced and traced != traced_state(self.algorithm):
            self._give_up(CHANGES)
        if not self.compiles:
            return self.step(plan, batch, generator)
        tensors: dict[Tensor, int] = {}
        key = plan, _swap(batch, lambda x: (tensors.setdefault(x, len(tensors)), x.shape))
        if key not in self._kernels:
            try:
                with leaving_no_trace(generator), _undisturbed(), safe_cache():
                    self._kernels[key] = self._compile(plan, batch)
            except Exception as error:
                reason = f"it cannot be traced or compiled. {describe(error.__cause__ or error)}"
                metrics = self.step(plan, batch, generator)  # a fault in the code shows here
                self._give_up(CHANGES if error.args == (CHANGES,) else reason[:300])
                return metrics
        return self._kernels[key](*(x.contiguous() for x in tensors))

    def _compile(self, plan: Plan, batch: Any) -> Kernel:
        from torch.fx.experimental.proxy_tensor import make_fx

        step, noise = self.step, RandomGenerator(self.context.generator)
        on_gpu = step.rates.is_cuda
        before = self._traced_with = self.own_code and traced_state(self.algorithm)
        with without_what_changes(self.algorithm):
            try:
                step.apply(
                    plan, step.state, step.rates, batch, noise
                )  # to learn its noise's shapes
            except (AttributeError, TypeError):
                raise ValueError(CHANGES) from None
            if before and before != traced_state(self.algorithm):
                raise ValueError(CHANGES)
        given = step.state, step.rates, batch, noise.tensors
        live, places = list[Tensor](), dict[Tensor, int]()
        _swap(given[:2], lambda x: live.append(x.detach()))
        _swap(given, lambda x: places.setdefault(x, len(places)))
        copies = [x.clone() for x in live] + [x.contiguous() for x in list(places)[len(live) :]]

        def flat(*tensors: Tensor) -> Metrics:
            state, rates, own, noises = _swap(given, lambda x: tensors[places[x]])
            return step.take(plan, state, rates, own, RandomGenerator(noise.generator, noises))

        trace = make_fx(flat, {} if on_gpu else CPU_KERNELS, "fake", _allow_non_fake_inputs=True)
        graph = trace(*copies)
        if self.own_code and not _same(graph, trace(*copies)):  # as with Python's own `random`
            raise ValueError(CHANGES)
        self.context.announce("Compiling the update. The first time takes a minute or so.")
        for tensor in live if on_gpu else ():  # or a CUDA graph could not write to them
            torch._dynamo.mark_static_address(tensor)
        options = GPU_OPTIONS if on_gpu else CPU_OPTIONS
        compiled = torch.compile(graph.forward, fullgraph=True, dynamic=False, options=options)
        try:  # the first call compiles, and must leave the state as it was
            compiled(*live, *copies[len(live) :])
        finally:
            torch._foreach_copy_(live, copies[: len(live)])

        def kernel(*tensors: Tensor) -> Metrics:
            metrics = compiled(*live, *tensors, *noise.again())
            # A CUDA graph's next replay overwrites its outputs.
            return {name: x.clone() for name, x in metrics.items()} if on_gpu else metrics

        return kernel

    def _give_up(self, reason: str) -> None:
        refuse_if(
            self.wanted is True, f"The update cannot be compiled: {reason}. Use train.compile=auto."
        )
        self.first[0] = NEVER
        self.context.announce(f"Updates run eagerly: {reason}.")


def _product(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[2] == 1:
        return a * b
    if b.shape[2] == 1:  # these two fuse with their neighbours
        return (a * b.mT).sum(2, keepdim=True)
    if b.shape[2] < NARROW <= a.shape[1]:  # BLAS is four times as fast with the narrow side first
        return torch.bmm(b.mT, a.mT).mT.contiguous()
    return NotImplemented  # torch's own, then


CPU_KERNELS: dict = {  # faster ways to the same numbers
    torch.ops.aten.bmm.default: _product,
    torch.ops.aten.baddbmm.default: lambda bias, a, b: torch.bmm(a, b) + bias,
    torch.ops.aten.tanh.default: lambda x: (2 * (2 * x.float()).sigmoid() - 1).to(x.dtype),
}


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Collecting garbage takes a seventh of a cached start, and torch's notes help no user."""
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True
    collecting = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        if collecting:
            gc.enable()


def _missing_compiler() -> str | None:
    return None if shutil.which(compiler()) else f"there is no C++ compiler ({compiler()})"


def _swap(tree: Any, change: Callable[[Tensor], Any]) -> Any:
    """A batch or a state, with each tensor changed. torch's pytrees take ten times as long."""
    if isinstance(tree, Tensor):
        return change(tree)
    if isinstance(tree, Extras):
        return Extras({name: _swap(part, change) for name, part in tree.items()})
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", tuple)([_swap(part, change) for part in tree])
    return tree


def _same(first: Any, second: Any) -> bool:
    constants = (node.target for node in first.graph.nodes if node.op == "get_attr")
    return first.code == second.code and all(
        torch.equal(getattr(first, name), getattr(second, name)) for name in constants
    )

"""Running `Step` compiled, and choosing whether to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maddpg.core.errors import describe, refuse_if
from maddpg.data.batch import Extras
from maddpg.learning.context import Context
from maddpg.learning.cuda_graph import compile_for_gpu
from maddpg.learning.diagnostics import leaving_no_trace
from maddpg.learning.own_state import traced_state, without_what_changes
from maddpg.learning.step import Metrics, Plan, Step
from maddpg.native.library import BuildError, missing_compiler
from maddpg.native.program import Kernels
from maddpg.native.stream import Function, Stream
from maddpg.networks.random_generator import RandomGenerator

# By device: a first compilation takes about as long as so many compiled updates save.
ENOUGH_UPDATES, ENOUGH_SECONDS = {"cpu": 1000, "cuda": 15_000}, {"cpu": 3, "cuda": 180}
EAGER_SAMPLES = 8192  # in the updates that are made while the C compiler works
CHANGES = "your code keeps or reads a number that changes between updates"
UNDECIDED, NEVER = -1, 2**62
Kernel = Callable[[list[Tensor]], Metrics]  # of a batch's tensors


class Engine:
    """Takes steps, eagerly or compiled. Its choice follows from the run's settings and steps, never
    from the clock or the cache, since the two round differently and a seed must repeat."""

    def __init__(self, step: Step, algorithm: Any) -> None:
        context: Context = algorithm.context
        self.step, self.context, self.algorithm = step, context, algorithm
        self.subclassed = not type(algorithm).__module__.startswith("maddpg.algorithms.")
        networks = (getattr(algorithm.settings, f"{x}_network", None) for x in ("actor", "critic"))
        self.own_code, self._traced_with = self.subclassed or any(networks), False
        self.wanted, self.on_gpu = context.train.compile, step.rates.is_cuda
        self.first = np.full(1, UNDECIDED)  # the update from which `auto` runs compiled
        self.stream, self._is_queueing = Stream(), False
        self._kernels: dict[tuple, Kernel] = {}
        self._built: Kernels = {}
        if self.wanted is True and (missing := missing_compiler()):
            self._give_up(missing)

    def decide(self, updates: float) -> None:
        """Before the first of about so many `updates`."""
        train, progress, device = self.context.train, self.context.progress, self.context.device
        if self.wanted != "auto" or self.first[0] != UNDECIDED:
            return
        if train.episodes and progress.episodes:
            updates *= min(
                1, train.episodes / progress.episodes * progress.steps / (train.steps or 1)
            )
        self.first[0] = NEVER
        # Each group adds its own code.
        seconds = (train.max_seconds or np.inf) / self.context.learning_groups
        if device.type not in ENOUGH_UPDATES:
            return
        if updates < ENOUGH_UPDATES[device.type] or seconds < ENOUGH_SECONDS[device.type]:
            self.context.announce("Updates run eagerly: the run is too short to gain by compiling.")
        elif self.on_gpu and self.algorithm.source.burn_in is not None:
            self._give_up("a memory takes minutes to compile, which train.compile=true accepts")
        elif self.own_code and train.callbacks:
            self._give_up("a callback could change a value that your code reads")
        elif missing := missing_compiler():
            self._give_up(missing)
        else:
            samples, _ = self.algorithm.settings.batch_shape(1)
            self.first[0] = self.algorithm.updates[0] + max(EAGER_SAMPLES // samples, 1)

    @property
    def compiles(self) -> bool:
        """Whether updates are compiled, or soon will be. Batches must then keep their shapes."""
        return 0 <= self.first[0] < NEVER if self.wanted == "auto" else self.wanted

    @property
    def has_switched(self) -> bool:
        return self.compiles and (self.wanted is True or self.algorithm.updates[0] >= self.first[0])

    def compiles_play(self) -> bool:
        """Whether its actors' steps are compiled too. Only losses are watched for changes."""
        return self.has_switched and self.step.rates.is_cpu and not self.own_code

    @contextmanager
    def queueing(self) -> Iterator[None]:
        """Compiled updates inside are left in the `stream`, with their metrics still to come."""
        self._is_queueing = True
        try:
            yield
        finally:
            self._is_queueing = False

    def __call__(self, plan: Plan, batch: Any) -> Metrics:
        traced = self.compiles and self._traced_with
        if traced and traced != traced_state(self.algorithm):
            self._give_up(CHANGES)
        if not self.compiles:
            return self._eagerly(plan, batch)
        tensors: dict[Tensor, int] = {}
        key = plan, _swap(batch, lambda x: (tensors.setdefault(x, len(tensors)), x.shape, x.dtype))
        if key not in self._kernels:
            self.stream.wait()
            if missing := missing_compiler():  # as may be, where a run resumes
                self._give_up(missing)
                return self._eagerly(plan, batch)
            try:
                self._kernels[key] = self._compile(plan, batch)
            except Exception as error:
                return self._fall_back(error, plan, batch)
        if not self.has_switched:
            return self._eagerly(plan, batch)
        try:
            metrics = self._kernels[key]([*tensors])
        except (BuildError, OSError) as error:
            return self._fall_back(error, plan, batch)
        if not self._is_queueing:
            self.stream.finish()
        return metrics

    def _eagerly(self, plan: Plan, batch: Any) -> Metrics:
        self.stream.finish()
        return self.step(plan, batch, self.context.generator)

    def _fall_back(self, error: Exception, plan: Plan, batch: Any) -> Metrics:
        reason = f"it cannot be traced or compiled. {describe(error.__cause__ or error)}"
        metrics = self._eagerly(plan, batch)  # a fault in the code shows here
        self._give_up(CHANGES if error.args == (CHANGES,) else reason[:300])
        return metrics

    def _compile(self, plan: Plan, batch: Any) -> Kernel:
        step, noise = self.step, self._rehearse(plan, batch)
        given = step.state, step.rates, batch, noise.tensors
        places = dict[Tensor, int]()
        _swap(step.state, lambda x: places.setdefault(x, len(places)))
        live = [tensor.detach() for tensor in places]
        _swap(given, lambda x: places.setdefault(x, len(places)))
        examples = [*places][len(live) :]

        def flat(*tensors: Tensor) -> Metrics:
            state, rates, own, noises = _swap(given, lambda x: tensors[places[x]])
            return step.take(plan, state, rates, own, RandomGenerator(noise.generator, noises))

        before = [tensor.clone() for tensor in live]
        try:  # compiling runs it, and must leave the state as it was
            with leaving_no_trace(noise.generator):
                if self.on_gpu:
                    self.context.announce("Compiling the update. The first time takes a minute.")
                    compiled = compile_for_gpu(flat, live, examples)
                    return lambda tensors: compiled(step.rates, *tensors, *noise.again())
                function = Function(partial(flat, *live), examples, live, self._built)
        finally:
            torch._foreach_copy_(live, before)

        def kernel(tensors: list[Tensor]) -> Metrics:
            function.wait()  # if that fails, no noise has been drawn
            return self.stream.add(function, [step.rates.clone(), *tensors, *noise.again()])

        return kernel

    def _rehearse(self, plan: Plan, batch: Any) -> RandomGenerator:
        """The noise that the update asks for. A user's code must give the same result twice."""
        step, generator, results = self.step, self.context.generator, []
        before = self._traced_with = self.own_code and traced_state(self.algorithm)
        for _ in range(1 + self.own_code):
            with leaving_no_trace(generator), without_what_changes(self.algorithm):
                noise = RandomGenerator(generator)
                try:
                    _, metrics = step.apply(plan, step.state, step.rates, batch, noise)
                except (AttributeError, TypeError):
                    raise ValueError(CHANGES) from None
                if before and before != traced_state(self.algorithm):
                    raise ValueError(CHANGES)
            results.append(
                torch.cat([step.rates, *(x.flatten().float() for x in metrics.values())])
            )
        # As with Python's own `random`. A GPU's sums differ a little from one run to the next.
        if not results[0].allclose(results[-1], 1e-4 * self.on_gpu, 1e-6 * self.on_gpu, True):
            raise ValueError(CHANGES)
        return noise

    def _give_up(self, reason: str) -> None:
        refuse_if(
            self.wanted is True, f"The update cannot be compiled: {reason}. Use train.compile=auto."
        )
        self.first[0] = NEVER
        self.context.announce(f"Updates run eagerly: {reason}.")


def _swap(tree: Any, change: Callable[[Tensor], Any]) -> Any:
    """A batch or a state, with each tensor changed. torch's pytrees take ten times as long."""
    if isinstance(tree, Tensor):
        return change(tree)
    if isinstance(tree, Extras):
        return Extras({name: _swap(part, change) for name, part in tree.items()})
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", tuple)([_swap(part, change) for part in tree])
    return tree

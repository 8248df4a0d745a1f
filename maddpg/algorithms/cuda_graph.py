"""Replaying an update as one CUDA graph, which saves launching its kernels one by one."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from maddpg.data.batch import Draw

WARMUP_CALLS = 3  # real updates that let cuBLAS and the allocator set themselves up
Path = tuple[bool, bool]


class Graphed:
    """Stands in for `update(draw, actors_are_due)`, with a graph for each path that it can take."""

    def __init__(
        self, update: Callable[[Draw, bool], Tensor | None], generator: torch.Generator
    ) -> None:
        self.update, self.generator = update, generator
        self.stream = torch.cuda.Stream(generator.device)
        self.calls: Counter[Path] = Counter()
        self.graphs: dict[Path, tuple[torch.cuda.CUDAGraph, Draw, Tensor | None]] = {}

    def __call__(self, draw: Draw, actors_are_due: bool) -> Tensor | None:
        path = draw.uneven, actors_are_due
        self.calls[path] += 1
        if self.calls[path] <= WARMUP_CALLS:
            current = torch.cuda.current_stream(self.generator.device)
            self.stream.wait_stream(current)
            with torch.cuda.stream(self.stream):
                result = self.update(draw, actors_are_due)
            current.wait_stream(self.stream)
            return result
        if path not in self.graphs:
            graph = torch.cuda.CUDAGraph()
            inputs = Draw(draw.before.clone(), draw.after.clone(), draw.outcomes.clone(), path[0])
            graph.register_generator_state(self.generator)
            with torch.cuda.graph(graph, stream=self.stream):
                self.graphs[path] = graph, inputs, self.update(inputs, actors_are_due)
        graph, inputs, result = self.graphs[path]
        for target, source in zip(inputs[:3], draw[:3], strict=True):
            target.copy_(source)
        graph.replay()
        return result

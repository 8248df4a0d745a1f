"""Replaying an update as one CUDA graph, which saves launching its kernels one by one."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from maddpg.data.batch import Draw

WARMUP_CALLS = 3  # real updates that let cuBLAS and the allocator set themselves up


class Graphed:
    """Stands in for `update(draw, move_actors)`, with a graph for each value of the flag."""

    def __init__(
        self, update: Callable[[Draw, bool], Tensor | None], generator: torch.Generator
    ) -> None:
        self.update, self.generator = update, generator
        self.stream = torch.cuda.Stream(generator.device)
        self.calls: Counter[bool] = Counter()
        self.graphs: dict[bool, tuple[torch.cuda.CUDAGraph, Draw, Tensor | None]] = {}

    def __call__(self, draw: Draw, move_actors: bool) -> Tensor | None:
        self.calls[move_actors] += 1
        if self.calls[move_actors] <= WARMUP_CALLS:
            current = torch.cuda.current_stream(self.generator.device)
            self.stream.wait_stream(current)
            with torch.cuda.stream(self.stream):
                result = self.update(draw, move_actors)
            current.wait_stream(self.stream)
            return result
        if move_actors not in self.graphs:
            graph, inputs = torch.cuda.CUDAGraph(), Draw(*(tensor.clone() for tensor in draw))
            graph.register_generator_state(self.generator)
            with torch.cuda.graph(graph, stream=self.stream):
                self.graphs[move_actors] = graph, inputs, self.update(inputs, move_actors)
        graph, inputs, result = self.graphs[move_actors]
        for target, source in zip(inputs, draw, strict=True):
            target.copy_(source)
        graph.replay()
        return result

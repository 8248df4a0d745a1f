"""An update on a GPU, compiled by torch and replayed as a CUDA graph."""

import logging
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from maddpg.learning.step import Metrics


def compile_for_gpu(
    function: Callable[..., Metrics], state: Sequence[Tensor], examples: Sequence[Tensor]
) -> Callable[..., Metrics]:
    """`function` takes the `state`, which it changes, and then tensors like the `examples`.

    It is first traced to one flat graph of forward, backward and optimiser, so that torch.compile
    has no Python to read. It runs once here.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    logging.getLogger("torch._subclasses.fake_tensor").disabled = True  # its notes help no user
    examples = [x.contiguous() for x in examples]
    with warnings.catch_warnings(action="ignore"):
        trace = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)
        graph = trace(*(x.clone() for x in state), *examples)
        for tensor in state:  # or a CUDA graph could not write to them
            torch._dynamo.mark_static_address(tensor)
        options: dict = {"triton.cudagraphs": True}
        compiled = torch.compile(graph.forward, fullgraph=True, dynamic=False, options=options)
        compiled(*state, *examples)

    def kernel(*tensors: Tensor) -> Metrics:
        metrics = compiled(*state, *(x.contiguous() for x in tensors))
        return {name: x.clone() for name, x in metrics.items()}  # the next replay overwrites them

    return kernel

"""Keeping whatever watches a run away from the random numbers that it trains with."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from maddpg.envs.episodes import Stream, derive
from maddpg.training.assembly import Assembly, global_generators


@contextmanager
def set_aside(parts: Assembly, seed: int) -> Iterator[None]:
    """Inside, the global streams give numbers of this step's own. After, every stream is as it was.

    A user's network, environment or callback may draw from the global ones.
    """
    context = parts.context
    seed = derive(seed, Stream.GLOBAL, 1 + context.progress.steps)
    with ExitStack() as after:
        after.callback(random.setstate, random.getstate())
        after.callback(np.random.set_state, np.random.get_state())
        after.callback(context.generator.set_state, context.generator.get_state())
        random.seed(seed)
        np.random.seed(seed)
        for generator in global_generators(context.device):
            after.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield

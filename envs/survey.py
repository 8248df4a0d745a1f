"""A short trial of a user's simulator: what a step costs, and whether instances disturb each other.

It runs in a process of its own, so that nothing of it is left behind, and a crash is an answer.
"""

import random
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import count, islice
from typing import Any, Literal, NamedTuple

import numpy as np

from maddpg.core.errors import EnvError
from maddpg.core.spaces.layout import Layout
from maddpg.envs.protocol import BatchedEnv, Observation
from maddpg.envs.workers import Errand

Build = Callable[[], BatchedEnv]

MOST_STEPS, SECONDS = 1000, 1.0  # of one play
TIMED_STEPS = 25
SEEDS, SEEDS_SECONDS = 12, 0.5  # of the other instance, since some may leave things as they were
ROUNDS, ROUND_SECONDS = 12, 5  # in which a difference must repeat, since it may be chance
BEYOND_CHANCE = 3  # times the largest difference that chance has made
MISSING = 1e30  # stands in the rows of an episode that has ended sooner
COMPARED = 256  # features of a step, beside a checksum of them all
LONGEST_START, PATIENCE = 600.0, 3.0  # seconds; the latter beside twice what a start took


class Survey(NamedTuple):
    """The defaults stand for an environment that was not tried, or that failed."""

    step_seconds: float = 0.0
    length: int | None = None  # of an episode at random, if it ended
    agents: int = 0
    own_state: bool = False  # its convention gives critics a state
    shared: bool = False  # two instances in one process disturb each other
    repeats: bool = True  # a seed and the actions decide an episode
    # What decides an episode, beside the actions: its seed; its seed and the global generators of
    # `random` and NumPy; how many episodes the instance has played; or none of these.
    decided_by: Literal["seed", "global", "order", "chance"] = "seed"


def survey(build: Build, build_other: Build | None = None) -> Survey:
    """Each gives one copy, the latter with other settings. Their faults are left for training."""
    found, patience = Survey(), LONGEST_START
    with suppress(EnvError), closing(Errand(partial(_trial, build, build_other))) as errand:
        if not errand.pipe.poll(PATIENCE):
            print("Trying a few steps of the environment...", file=sys.stderr, flush=True)
        while patience:
            found, patience = errand.receive(patience)
    return found


def _trial(build: Build, build_other: Build | None, tell: Callable[[Any], None]) -> None:
    """It tells what holds if no more is heard within so many seconds: a shared one may hang."""
    with ExitStack() as stack:
        began = time.perf_counter()
        first = stack.enter_context(closing(build()))
        alone, times = _timed(first, 0)
        patience = PATIENCE + 2 * (time.perf_counter() - began - sum(times) + 2 * max(times))
        while len(times) < TIMED_STEPS and sum(times) < SECONDS:  # a first step is always slow
            times += _timed(first, len(times))[1]
        seconds = float(np.quantile(times, 0.5, method="lower"))
        length = len(alone) - 1 if alone[-1][0] else None
        found = Survey(seconds, length, len(first.agents), getattr(first, "own_state", False))
        still_here = partial(tell, (found._replace(shared=True), patience))
        still_here()
        second = stack.enter_context(closing((build_other or build)()))
        shared, repeats = _compare(first, second, np.array(alone), bool(build_other), still_here)
        found = found._replace(shared=shared, repeats=repeats)
        tell((found, patience))  # closing them may fail too
    tell((found, 0))


def _timed(env: BatchedEnv, seed: int) -> tuple[list[np.ndarray], list[float]]:
    """The rows of an episode's start, and the seconds of each step."""
    playing = _play(env, seed)
    rows, ticks = [next(playing)], [time.perf_counter()]
    for row in islice(playing, MOST_STEPS):
        rows.append(row)
        ticks.append(time.perf_counter())
        if ticks[-1] - ticks[0] > SECONDS:
            break
    return rows, np.diff(ticks).tolist()


def _compare(
    first: BatchedEnv,
    second: BatchedEnv,
    alone: np.ndarray,
    unlike: bool,
    on_step: Callable[[], None],
) -> tuple[bool, bool]:
    """Whether some number changes beyond chance when `second` plays; and whether all repeat."""

    def table(rows: Iterator[np.ndarray]) -> np.ndarray:
        found = np.full(alone.shape, MISSING)
        for index, row in enumerate(islice(rows, len(alone))):
            found[index] = row
            on_step()
        return found

    def disturbance(seed: int) -> np.ndarray:
        return abs(table(_disturbed(first, second, seed)) - alone)

    seed, began = 1, time.monotonic()
    while not (disturbed := disturbance(seed)).any():
        if (seed := seed + 1) > SEEDS or time.monotonic() - began > SEEDS_SECONDS:
            return False, True
    # Building one with other settings may have changed `first` for good, which is no chance.
    by_chance, usual = np.zeros(alone.shape), table(_play(first, 0)) if unlike else alone
    for done in count(1):
        by_chance = np.maximum(by_chance, abs(table(_play(first, 0)) - usual))
        shared = bool((disturbed > BEYOND_CHANCE * by_chance).any())
        if not shared or done == ROUNDS or time.monotonic() - began > ROUND_SECONDS:
            break
        disturbed = np.minimum(disturbed, disturbance(seed))
    return shared, not by_chance[:, :-1].any()  # a metric may be a time


def _disturbed(first: BatchedEnv, second: BatchedEnv, seed: int) -> Iterator[np.ndarray]:
    others = (row for own in count(seed) for row in _play(second, own))
    for row in _play(first, 0):
        yield row
        with _own_dice():
            next(others)


def _play(env: BatchedEnv, seed: int) -> Iterator[np.ndarray]:
    """A row for the reset and each step: first whether it is over, and last its metrics."""
    layout, rng = Layout.of(env), np.random.default_rng(seed)
    random.seed(seed)
    np.random.seed(seed)
    seen, rewards = env.reset(np.array([0]), np.array([seed])), np.zeros((1, len(layout.names)))
    costs = metrics = 0.0
    while True:
        checksum = zlib.crc32(digest(seen))
        features = seen.features[0, :: 1 + seen.features.size // COMPARED]
        row: list = [seen.over, checksum, rewards[0], features, costs, metrics]
        yield np.nan_to_num(np.hstack(row, dtype=np.float64))
        if seen.over[0]:
            return
        step = env.step(random_actions(layout, seen, rng))
        seen, rewards = step.observation, step.rewards
        costs, metrics = (sum(map(np.nansum, x.values())) for x in (step.costs, step.metrics))


@contextmanager
def _own_dice() -> Iterator[None]:
    """Instances that share only a library's random numbers still get right scores."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    yield
    random.setstate(states[0])
    np.random.set_state(states[1])
    if torch:
        torch.set_rng_state(states[2])


def random_actions(layout: Layout, seen: Observation, rng: np.random.Generator) -> np.ndarray:
    """(1, A), for one copy."""
    rows = []
    for agent, acts in zip(layout.agents, seen.acting[0], strict=True):
        allowed = np.ones(agent.action.width, bool)
        if seen.masks is not None and acts:
            allowed = seen.masks[0, layout.span("actions", agent.name)]
        rows.append(agent.action.random(rng, allowed))
    return np.concatenate(rows, dtype=np.float32)[None]


def digest(seen: Observation) -> bytes:
    return b"".join(array.tobytes() for array in vars(seen).values() if array is not None)

"""Seeds for episodes, and checks on what an episode returns."""

from collections.abc import Iterable, Sequence
from enum import IntEnum

import numpy as np

from maddpg.core.errors import EnvError, NotFiniteError
from maddpg.core.spaces.layout import Layout
from maddpg.envs.protocol import BatchedEnv, Observation

FLOAT32_MAX = np.finfo(np.float32).max
MAX_HISTORY = 100_000  # actions kept for restoring one unfinished episode


class Stream(IntEnum):
    """Independent uses of one seed, so that evaluation never meets a training episode."""

    TRAINING, VALIDATION, EVALUATION, PARAMETERS, NOISE, SAMPLING, GLOBAL = range(7)


def derive(seed: int, stream: Stream, number: int = 0) -> int:
    """31 bits, which every simulator accepts."""
    sequence = np.random.SeedSequence(seed, spawn_key=(int(stream), int(number)))
    return int(sequence.generate_state(1)[0] >> 1)


def episode_seeds(seed: int, stream: Stream, numbers: Iterable[int]) -> np.ndarray:
    return np.array([derive(seed, stream, number) for number in numbers])


def member_draws(seeds: np.ndarray, agents: int) -> np.ndarray:
    """(episodes, agents) numbers that choose who plays an episode for an ensemble."""
    draws = [
        np.random.SeedSequence(int(seed), spawn_key=(1,)).generate_state(agents) for seed in seeds
    ]
    return (np.array(draws) >> 1).astype(np.int32)


def splice(current: Observation, indices: np.ndarray, rows: Observation) -> None:
    """Put the `rows` of a reset into the observation of all copies."""
    for name, values in vars(current).items():
        if values is not None:
            values[indices] = getattr(rows, name)


def copy_of(observation: Observation) -> Observation:
    return Observation(**{k: a.copy() for k, a in vars(observation).items() if a is not None})


def replay(
    env: BatchedEnv,
    seeds: np.ndarray,
    lengths: np.ndarray,
    history: Sequence[np.ndarray],
    observation: Observation,
    returns: np.ndarray,
) -> np.ndarray:
    """Play each copy's last `lengths` actions again. Which came to `observation` and `returns`?

    Copies step together, so each shadows the longest episode until its own begins.
    """
    longest, copies = lengths.argmax(), np.arange(len(lengths))
    same, earned = np.ones(len(lengths), bool), np.zeros_like(returns)
    restart: np.ndarray = np.ones(len(lengths), bool)
    reached = copy_of(observation)
    for remaining in range(lengths[longest], -1, -1):
        sources = np.where(lengths >= remaining, copies, longest)
        restart |= lengths == remaining
        if restart.any():
            splice(reached, copies[restart], env.reset(copies[restart], seeds[sources[restart]]))
            earned[restart] = 0
        if remaining:
            step = env.step(history[-remaining][sources])
            reached, restart = copy_of(step.observation), step.observation.over
            earned += step.rewards
            same &= ~(restart & (lengths >= remaining))
    for name, saved in vars(observation).items():
        if saved is not None and name != "unmasked":  # which older checkpoints lack
            same &= (saved == getattr(reached, name)).all(1)
    return same & (earned == returns).all(1)


def check_shapes(layout: Layout, observation: Observation, count: int) -> None:
    """Catch a `BatchedEnv` whose arrays do not match its spaces."""
    for name, kind, dtype in (
        ("features", "features", np.float32),
        ("alive", "agents", bool),
        ("present", "agents", bool),
        ("pixels", "pixels", np.uint8),
        ("masks", "actions", bool),
    ):
        array, shape = getattr(observation, name), (count, layout.width(kind))
        if array is None and (name in ("masks", "present") or not shape[1]):
            continue
        if not isinstance(array, np.ndarray) or (array.shape, array.dtype) != (shape, dtype):
            found = f"{getattr(array, 'dtype', type(array).__name__)} {np.shape(array)}"
            raise EnvError(
                f"Observation.{name} must be a {np.dtype(dtype)} {shape} array, not {found}."
            )


def check_finite(
    layout: Layout, observation: Observation, rewards: np.ndarray | None, when: str
) -> None:
    for what, values, kind in (
        ("observation", observation.features, "features"),
        ("reward", rewards, "agents"),
        ("state", observation.state, None),
    ):
        # Past float32's range a number would be stored as infinity. NaN fails the test too.
        if values is not None and not (fine := np.abs(values) <= FLOAT32_MAX).all():
            column = fine.all(0).argmin()
            whose = f"'{layout.names[layout.owners(kind)[column]]}'" if kind else "the environment"
            value = values[fine[:, column].argmin(), column]
            raise NotFiniteError(f"The {what} of {whose} is {value} {when}. Fix the environment.")

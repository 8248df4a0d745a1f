"""Seeds for episodes, the log that replays them, and checks on what they return."""

import random
from collections import deque
from collections.abc import Callable, Iterable
from enum import IntEnum

import numpy as np

from maddpg.core.errors import EnvError
from maddpg.core.spaces.layout import Layout
from maddpg.envs.protocol import Array, Observation, Step
from maddpg.envs.tensors import WIDE, OnHost, clone, is_tensor, like, on_host, to_numpy

FLOAT32_MAX = float(np.finfo(np.float32).max)
MAX_HISTORY, MAX_HISTORY_BYTES = 100_000, 256 * 10**6  # of the actions kept for a replay


class Stream(IntEnum):
    """Independent uses of one seed, so that evaluation never meets a training episode."""

    TRAINING, VALIDATION, EVALUATION, PARAMETERS, NOISE, SAMPLING, GLOBAL, TEST = range(8)


def derive(seed: int, stream: Stream, number: int = 0) -> int:
    """31 bits, which every simulator accepts."""
    sequence = np.random.SeedSequence(seed, spawn_key=(int(stream), int(number)))
    return int(sequence.generate_state(1)[0] >> 1)


def member_draws(seeds: np.ndarray, agents: int) -> np.ndarray:
    """(episodes, agents) numbers that choose who plays an episode for an ensemble."""
    numbers = [
        np.random.SeedSequence(int(seed), spawn_key=(1,)).generate_state(agents) for seed in seeds
    ]
    return (np.array(numbers) >> 1).astype(np.int32)


def hashed_uniform(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's output for each key, strictly between 0 and 1."""
    x = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(((x >> np.uint64(41)).astype(np.float32) + 0.5) / 2**23)


def seed_globals(episode: int) -> None:
    """Some environments use the global generators of `random` and NumPy."""
    random.seed(seed := int(episode) % 2**32)
    np.random.seed(seed)


def blank_rows(layout: Layout, count: int, state_width: int = 0) -> Observation:
    """Nobody is present, and everything is allowed."""
    width, discrete = layout.width, layout.has_discrete
    return Observation(
        np.zeros((count, width("features")), np.float32),
        np.zeros((count, width("agents")), bool),
        np.zeros((count, width("pixels")), np.uint8) if width("pixels") else None,
        np.ones((count, width("actions")), bool) if discrete else None,
        np.zeros((count, state_width), np.float32) if state_width else None,
        np.zeros((count, width("agents")), bool),
        np.ones((count, width("agents")), bool) if discrete else None,
        np.zeros((count, 1), bool),
    )


def splice(current: Observation, indices: np.ndarray, rows: Observation) -> None:
    """Put the `rows` of a reset into the observation of all environments."""
    for name, values in vars(current).items():
        if values is not None:
            values[indices] = like(getattr(rows, name), values)


def copy_of(observation: Observation) -> Observation:
    return Observation(**{k: clone(a) for k, a in vars(observation).items() if a is not None})


class EpisodeLog:
    """The seeds and actions of the unfinished episodes, from which they can be replayed."""

    def __init__(self, layout: Layout, num_envs: int, tensors: bool = False) -> None:
        self.seeds, self.lengths = np.zeros((2, num_envs), np.int64)
        self.returns = np.zeros((num_envs, len(layout.names)))
        # A choice is kept in one column: its option counted from 1, or 0 for none. Tensors are
        # kept whole, on their device, until they are saved.
        parts = [part for agent in layout.agents for part in agent.action.segments]
        widths = [w for k, a, b in parts for w in ([b - a] if k == "choice" else [1] * (b - a))]
        self._widths = np.array(widths)
        self._starts = self._widths.cumsum() - self._widths
        self._options = np.concatenate([np.arange(1, w + 1, dtype=np.float32) for w in widths])
        step_bytes = 4 * num_envs * (sum(widths) if tensors else len(widths))
        self.history: deque[Array] = deque(maxlen=min(MAX_HISTORY, MAX_HISTORY_BYTES // step_bytes))

    @property
    def kept(self) -> np.ndarray:
        """(E,) bool: whose episode is short enough for all its actions to be here."""
        return self.lengths <= len(self.history)

    def start(self, indices: np.ndarray, seeds: np.ndarray) -> None:
        self.seeds[indices], self.lengths[indices], self.returns[indices] = seeds, 0, 0
        self._forget()

    def add(self, actions: Array, rewards: np.ndarray) -> None:
        self.history.append(clone(actions) if is_tensor(actions) else self._compact(actions))
        self.returns += rewards
        self.lengths += 1
        if self.lengths.max() > len(self.history):
            self._forget()

    def saved(self) -> np.ndarray:
        """(steps, E, columns): the history, for `load`."""
        return np.array([self._compact(to_numpy(a)) if is_tensor(a) else a for a in self.history])

    def load(self, history: Iterable[np.ndarray]) -> None:
        """Checkpoints of formats 1 and 2 hold whole rows."""
        width = len(self._widths)
        self.history.extend(a if a.shape[1] == width else self._compact(a) for a in history)

    def replay(
        self,
        env: OnHost,
        observation: Observation,
        watch: Callable[[np.ndarray, Observation, bool], None] = lambda *_: None,
    ) -> np.ndarray:
        """Play the unfinished episodes again. Which came to `observation` and their returns?

        Environments step together, so each follows the longest episode until its own begins.
        `watch` is told which have just begun, what all observe, and whether that is the last of it.
        """
        if not (same := ~observation.over & self.kept).any():
            return same
        lengths, history = self.lengths * same, self.saved()
        longest, indices = lengths.argmax(), np.arange(len(lengths))
        restart: np.ndarray = np.ones(len(lengths), bool)
        observation = on_host(observation)
        reached, earned = copy_of(observation), np.zeros_like(self.returns)
        for remaining in range(lengths[longest], -1, -1):
            sources = np.where(lengths >= remaining, indices, longest)
            restart |= lengths == remaining
            if restart.any():
                first = env.reset(indices[restart], self.seeds[sources[restart]])
                splice(reached, indices[restart], first)
                earned[restart] = 0
            watch(indices[restart], reached, not remaining)
            if remaining:
                step = env.step(self._whole(history[-remaining][sources]))
                reached, restart = copy_of(step.observation), step.observation.over
                earned += step.rewards
                same &= ~(restart & (lengths >= remaining))
        for name, saved in vars(observation).items():
            if saved is not None and name != "unmasked":  # which older checkpoints lack
                same &= (saved == getattr(reached, name)).reshape(len(same), -1).all(1)
        return same & (earned == self.returns).all(1)

    def _forget(self) -> None:
        for _ in range(len(self.history) - self.lengths[self.kept].max(initial=0)):
            self.history.popleft()

    def _compact(self, rows: np.ndarray) -> np.ndarray:
        if len(self._widths) == rows.shape[1]:
            return rows.copy()
        peaks = np.maximum.reduceat(rows, self._starts, 1)
        options = np.where(rows == peaks.repeat(self._widths, 1), self._options, np.float32("inf"))
        chosen = np.minimum.reduceat(options, self._starts, 1)
        return np.where((self._widths > 1) & (peaks > 0), chosen, peaks)

    def _whole(self, compact: np.ndarray) -> np.ndarray:
        rows, is_choice = compact.repeat(self._widths, 1), (self._widths > 1).repeat(self._widths)
        return np.where(is_choice, rows == self._options, rows)


def check_shapes(layout: Layout, observation: Observation, count: int) -> None:
    """Catch a `BatchedEnv` whose arrays do not match its spaces."""
    tensors = is_tensor(observation.features)
    for name, kind, dtype in (
        ("features", "features", np.float32),
        ("acting", "agents", bool),
        ("present", "agents", bool),
        ("pixels", "pixels", np.uint8),
        ("masks", "actions", bool),
    ):
        array, shape = getattr(observation, name), (count, layout.width(kind))
        if array is None and (name in ("masks", "present") or not shape[1]):
            continue
        kinds = isinstance(array, np.ndarray) or (tensors and is_tensor(array))
        found = str(getattr(array, "dtype", type(array).__name__)).removeprefix("torch.")
        if tensors and name in WIDE and not is_tensor(array):
            raise EnvError(f"Observation.{name} must be a tensor, as the features are.")
        if not kinds or (tuple(np.shape(array)), found) != (shape, np.dtype(dtype).name):
            raise EnvError(
                f"Observation.{name} must be a {np.dtype(dtype)} {shape} array, not "
                f"{found}{' tensor' * is_tensor(array)} {tuple(np.shape(array))}."
            )


def check_step(layout: Layout, step: Step, when: str) -> None:
    shape = step.observation.acting.shape
    for name in ("rewards", "terminated", "truncated"):
        if (found := np.shape(getattr(step, name))) != shape:
            raise EnvError(f"Step.{name} must be a {shape} array, not {found}.")
    for name in (name for name, costs in step.costs.items() if np.shape(costs) != shape):
        raise EnvError(f"Step.costs['{name}'] must be a {shape} array.")
    check_finite(layout, step.observation, step.rewards, when)
    if np.count_nonzero(stays := np.logical_and(step.done, step.observation.in_world)):
        raise EnvError(
            f"'{layout.names[stays.any(0).argmax()]}' is terminated or truncated {when}, but is "
            "still acting or present. A BatchedEnv must not reset an environment by itself."
        )


def check_finite(
    layout: Layout, observation: Observation, rewards: np.ndarray | None, when: str
) -> None:
    for what, values, kind in (
        ("observation", observation.features, "features"),
        ("reward", rewards, "agents"),
        ("state", observation.state, None),
    ):
        if values is not None and not _is_finite(values):
            values = np.asarray(to_numpy(values), float)
            fine = np.abs(values) <= FLOAT32_MAX
            column = fine.all(0).argmin()
            whose = f"'{layout.names[layout.owners(kind)[column]]}'" if kind else "the environment"
            value = values[fine[:, column].argmin(), column]
            raise EnvError(f"The {what} of {whose} is {value} {when}. Fix the environment.")


def _is_finite(values: Array) -> bool:
    """Past float32's range a number would be stored as infinity. NaN fails the test too."""
    sizes = values.abs() if is_tensor(values) else np.abs(values)
    return 0 in sizes.shape or float(sizes.max()) <= FLOAT32_MAX

"""Whose messages reach whom: the neighbours that an environment names, less what is lost."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from maddpg.core.errors import EnvError
from maddpg.envs.episodes import hashed_uniform
from maddpg.envs.protocol import BatchedEnv, Observation, Step
from maddpg.envs.tensors import to_numpy

NEIGHBOURS = "neighbours"
SPELLINGS = NEIGHBOURS, "neighbors"


def named_neighbours(agent: Any, info: Any) -> list[str] | None:
    """The names in an agent's info. None if it has no such entry, and so hears every teammate."""
    keys = SPELLINGS if isinstance(info, Mapping) else ()
    given = next((info[key] for key in keys if info.get(key) is not None), None)
    if given is None:
        return None
    names = (
        None if isinstance(given, str | Mapping) or not isinstance(given, Iterable) else [*given]
    )
    if names is None or not all(map(_is_name, names)):
        raise EnvError(
            f"infos[{agent!r}]['{NEIGHBOURS}'] must list the names of those that it hears, but it "
            f"is {given!r:.60}."
        )
    return [str(name) for name in names]


def _is_name(value: Any) -> bool:
    """A row of flags, by which some say who is near, would pass for the agents 0 and 1."""
    return not isinstance(value, bool | np.bool_ | float | np.floating | list | np.ndarray)


class Channel:
    """A `BatchedEnv` whose observations always have `neighbours`, with the lost messages left out.

    Each message is lost on its own for each hearer, by a hash of the episode's seed and its step.
    So a resumed run loses the same ones, and so does every policy that is given that episode.
    Training, which may repeat a seed, sets an environment's `salts` before it resets it.
    """

    def __init__(self, env: BatchedEnv, losses: Mapping[str, float]) -> None:
        """`losses` has the share that is lost for each agent that exchanges messages."""
        env.give_neighbours()
        self._env, self._losses = env, np.array([losses.get(name, 0) for name in env.agents])
        self._others = ~np.eye(len(env.agents), dtype=bool)
        self.has_neighbours = np.zeros(1, bool)  # it has named fewer than everyone
        self.salts, self._seeds, self._ages = np.zeros((3, env.num_envs), np.int64)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, indices: np.ndarray, seeds: np.ndarray) -> Observation:
        self._seeds[indices], self._ages[indices] = seeds, 0
        return self._delivered(self._env.reset(indices, seeds), indices)

    def step(self, actions: Any) -> Step:
        step = self._env.step(actions)
        self._ages += 1
        seen = self._delivered(step.observation, np.arange(len(self._ages)))
        return replace(step, observation=seen)

    def _delivered(self, seen: Observation, envs: np.ndarray) -> Observation:
        agents = len(self._losses)
        shape = len(envs), agents, agents
        given = np.ones(shape, bool) if seen.neighbours is None else to_numpy(seen.neighbours)
        if np.shape(given) != shape:
            raise EnvError(f"Observation.neighbours must be {shape}, not {np.shape(given)}.")
        hears = np.logical_and(given, self._others)
        self.has_neighbours |= (hears != self._others).any()
        if self._losses.any():
            rows, hearers, senders = links = hears.nonzero()
            numbers = (self._ages[envs][rows] * agents + hearers) * agents + senders
            episodes = (self._seeds ^ self.salts)[envs][rows]
            keys = ~(episodes << 32) - numbers  # apart from those of actions
            hears[links] = hashed_uniform(keys) >= self._losses[hearers]
        return replace(seen, neighbours=hears)

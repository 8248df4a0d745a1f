"""Which episodes each split plays. Training and every evaluation get theirs from `episode_ids`.

An episode's id is one integer, so that workers and resumes need know nothing of scenarios. Its low
32 bits are the seed for `reset`. The others count, from 1, the scenario whose options it takes.
"""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any, Literal

import numpy as np
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

from maddpg.envs.config import SEEDS, Scenarios
from maddpg.envs.episodes import Stream, derive
from maddpg.envs.protocol import CONSECUTIVE

Split = Literal["train", "validation", "test"]
STREAMS: dict[Split | None, Stream] = {
    "train": Stream.TRAINING,
    "validation": Stream.VALIDATION,
    "test": Stream.TEST,
    None: Stream.EVALUATION,
}


def episode_ids(
    scenarios: Scenarios, seed: int, split: Split | None, numbers: Iterable[int]
) -> np.ndarray:
    """With no `split`, they are the test's scenarios with seeds that no run has used."""
    listed, ids = scenarios.played(split or "test"), []
    everything = scenarios.train + scenarios.validation + scenarios.test
    for number in map(int, numbers):
        own_seed = derive(seed, STREAMS[split], number)
        if not listed:
            ids.append(own_seed)
            continue
        lap, place = divmod(number, len(listed))
        if split == "train":  # in a new order each time, so that no season is learned last
            place = np.random.default_rng([seed, lap]).permutation(len(listed))[place]
        scenario = listed[place]
        if isinstance(scenario, int):
            ids.append(scenario)
        else:
            ids.append(own_seed + SEEDS * (1 + everything.index(scenario)))
    return np.array(ids, np.int64)


def training_ids(
    scenarios: Scenarios, seed: int, numbers: np.ndarray, consecutive: bool
) -> np.ndarray:
    """`consecutive` is as a `BatchedEnv` asks."""
    if consecutive and not scenarios.train:
        return CONSECUTIVE + (derive(seed, Stream.TRAINING) + numbers) % CONSECUTIVE
    return episode_ids(scenarios, seed, "train", numbers)


def example_ids(scenarios: Scenarios, numbers: Iterable[int]) -> np.ndarray:
    """Episodes that exist, for looking at an environment: those of the first split with a list."""
    listed: list[Split] = [split for split in STREAMS if split and scenarios.played(split)]
    return episode_ids(scenarios, 0, listed[0] if listed else "train", numbers)


def reset_arguments(scenarios: Scenarios, episode_id: int) -> dict[str, Any]:
    number, seed = divmod(int(episode_id), SEEDS)
    if not number:
        return {"seed": seed}
    everything = scenarios.train + scenarios.validation + scenarios.test
    return {"seed": seed, "options": deepcopy(everything[number - 1])}


def scenario_of(ids: np.ndarray) -> np.ndarray:
    """Equal for the episodes of one scenario."""
    return np.where(ids < SEEDS, ids, -(ids // SEEDS))


def whole_laps(scenarios: Scenarios, split: Split | None, wanted: int) -> int:
    """The number of episodes, nearest to `wanted`, that plays each scenario equally often."""
    listed = scenarios.played(split or "test")
    if not (listed and wanted):
        return wanted
    return len(listed) * max(round(wanted / len(listed)), 1)


class WithScenarios(BaseParallelWrapper):
    """Takes an episode's id in place of a seed."""

    def __init__(self, env: ParallelEnv, scenarios: Scenarios) -> None:
        super().__init__(env)
        self._scenarios = scenarios

    def reset(self, seed: int | None = None, options: dict | None = None) -> Any:
        if seed is None:
            return self.env.reset(options=options)
        # Not None, which would get the first scenario's options, and they may be the test's.
        return self.env.reset(**{"options": options or {}} | reset_arguments(self._scenarios, seed))

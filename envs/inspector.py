"""Playing an environment at random, with the checks of training and those that it cannot afford."""

import hashlib
import time
from collections.abc import Iterator
from itertools import compress

import numpy as np

from maddpg.core.spaces.layout import Layout
from maddpg.envs.config import Scenarios
from maddpg.envs.contract import Watch
from maddpg.envs.episodes import Stream, check_finite, check_step, derive
from maddpg.envs.protocol import BatchedEnv, Observation, Step
from maddpg.envs.scenarios import example_ids
from maddpg.envs.survey import digest, random_actions
from maddpg.envs.tensors import OnHost

STEPS, REPLAYED_STEPS, REPLAYED_EPISODES = 1000, 200, 3
WHEN = "in random play"


class Inspector:
    """Inspects a `BatchedEnv` with `num_envs=1`."""

    def __init__(self, env: BatchedEnv, scenarios: Scenarios) -> None:
        self.env, self.layout, self.watch = OnHost(env), Layout.of(env), Watch()
        self._scenarios = scenarios
        self.returns: list[np.ndarray] = []  # of each episode, by agent
        self.rewards: list[np.ndarray] = []  # of each step

    def run(self, seconds: float) -> int:
        """Play for about `seconds` at most, replays included. Returns the steps inspected."""
        seed, began = 0, time.monotonic()
        while len(self.rewards) < STEPS and (left := began + seconds - time.monotonic()) > 0:
            replayed = seed < REPLAYED_EPISODES
            digests = self._episode(seed, left / 2 if replayed else left)
            again = zip(digests[:REPLAYED_STEPS], self._play(seed), strict=False)
            if replayed and any(first != second for first, (second, _) in again):
                self.watch.note("seed")
            seed += 1
        return len(self.rewards)

    def _episode(self, seed: int, seconds: float) -> list[bytes]:
        deadline, began, digests = time.monotonic() + seconds, len(self.rewards), []
        for so_far, step in self._play(seed):
            digests.append(so_far)
            self.rewards.append(np.array(step.rewards[0], float))
            if len(self.rewards) == STEPS or time.monotonic() > deadline:
                break
        if len(digests) == STEPS and not step.observation.over[0]:
            self.watch.note("endless", what=STEPS)
        self.returns.append(np.sum(self.rewards[began:], 0))
        return digests

    def _play(self, seed: int) -> Iterator[tuple[bytes, Step]]:
        """Each step, after a digest of the episode so far. The actions follow from `seed` too."""
        rng = np.random.default_rng(derive(seed, Stream.NOISE))
        seen = self.env.reset(np.array([0]), example_ids(self._scenarios, [seed]))
        check_finite(self.layout, seen, None, WHEN)
        episode = hashlib.sha256(digest(seen))
        while True:
            self._inspect(seen)
            step = self.env.step(random_actions(self.layout, seen, rng))
            self.watch.findings |= step.findings
            check_step(self.layout, step, WHEN)
            episode.update(digest(seen := step.observation) + step.rewards.tobytes())
            yield episode.digest(), step
            if seen.over[0]:
                return

    def _inspect(self, seen: Observation) -> None:
        for agent in compress(self.layout.agents, seen.acting[0]):
            if seen.masks is not None:
                allowed, parts = (
                    seen.masks[0, self.layout.span("actions", agent.name)],
                    agent.action.segments,
                )
                if any(kind == "choice" and not allowed[a:b].any() for kind, a, b in parts):
                    self.watch.note("allows nothing", agent.name)
            features = seen.features[0, self.layout.span("features", agent.name)]
            if not agent.observation.within_bounds(features):
                self.watch.note("bounds", agent.name)

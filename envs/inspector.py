"""Playing an environment at random, with the checks of training and those that it cannot afford."""

import hashlib
import time
from collections.abc import Iterator

import numpy as np

from maddpg.core.spaces.layout import Layout
from maddpg.envs.episodes import check_finite, check_step
from maddpg.envs.protocol import BatchedEnv, Finding, Observation, Step

STEPS, REPLAYED_STEPS, REPLAYED_EPISODES = 1000, 200, 3
WHEN = "in random play"


class Inspector:
    """Inspects a `BatchedEnv` of one copy."""

    def __init__(self, env: BatchedEnv) -> None:
        self.env, self.layout, self.rng = env, Layout.of(env), np.random.default_rng(0)
        self.found: dict[str, Finding] = {}  # the first case of each kind
        self.returns: list[np.ndarray] = []  # of each episode, by agent
        self.rewards: list[np.ndarray] = []  # of each step

    def run(self, seconds: float) -> int:
        """Play for about `seconds` at most, replays included. Returns the steps inspected."""
        seed, began = 0, time.monotonic()
        while len(self.rewards) < STEPS and (left := began + seconds - time.monotonic()) > 0:
            replayed = seed < REPLAYED_EPISODES
            actions, outcomes = self._episode(seed, left / 2 if replayed else left)
            if replayed and outcomes[:REPLAYED_STEPS] != [*self._replay(seed, actions)]:
                self._note(
                    "seed",
                    "The same seed and actions gave a different episode, so runs cannot be "
                    "repeated or resumed exactly. Draw all randomness from reset()'s seed.",
                )
            seed += 1
        return len(self.rewards)

    def _episode(self, seed: int, seconds: float) -> tuple[list[np.ndarray], list[bytes]]:
        deadline, began = time.monotonic() + seconds, len(self.rewards)
        seen = self.env.reset(np.array([0]), np.array([seed]))
        check_finite(self.layout, seen, None, WHEN)
        played: list[np.ndarray] = []
        outcomes = [_digest(seen)]
        while not played or not (seen.over[0] or len(self.rewards) == STEPS):
            played.append(self._random(seen))
            seen = (step := self._step(played[-1])).observation
            outcomes.append(_digest(seen, step.rewards))
            self.rewards.append(np.array(step.rewards[0], float))
            if time.monotonic() > deadline:
                break
        if len(played) == STEPS and not seen.over[0]:
            self._note(
                "endless",
                f"No episode ended in {STEPS} steps. If none ever does, set env.max_steps.",
            )
        self.returns.append(np.sum(self.rewards[began:], 0))
        return played, outcomes

    def _replay(self, seed: int, actions: list[np.ndarray]) -> Iterator[bytes]:
        yield _digest(seen := self.env.reset(np.array([0]), np.array([seed])))
        for action in actions[: REPLAYED_STEPS - 1]:
            if seen.over[0] or not self._allows(seen, action):
                return
            seen = (step := self._step(action)).observation
            yield _digest(seen, step.rewards)

    def _step(self, action: np.ndarray) -> Step:
        step = self.env.step(action.copy())
        self.found = step.findings | self.found
        check_step(self.layout, step, WHEN)
        return step

    def _allows(self, seen: Observation, action: np.ndarray) -> bool:
        """Whether `action` may be played where an episode has gone another way."""
        if seen.masks is None or "allows nothing" in self.found:
            return True
        return not (action * ~seen.masks)[0, seen.acting[0, self.layout.owners("actions")]].any()

    def _random(self, seen: Observation) -> np.ndarray:
        rows = []
        for agent, acts in zip(self.layout.agents, seen.acting[0], strict=True):
            allowed = np.ones(agent.action.width, bool)
            if seen.masks is not None and acts:
                allowed = seen.masks[0, self.layout.span("actions", agent.name)]
            rows.append(agent.action.random(self.rng, allowed))
            if any(k == "choice" and not allowed[a:b].any() for k, a, b in agent.action.segments):
                self._note(
                    "allows nothing",
                    f"The mask of '{agent.name}' allows nothing, so its first option is played.",
                )
            features = seen.features[0, self.layout.span("features", agent.name)]
            if acts and not agent.observation.within_bounds(features):
                self._note(
                    "bounds",
                    f"The observation of '{agent.name}' leaves the bounds of its Box. Widen them; "
                    "only images are read by their bounds.",
                )
        return np.concatenate(rows, dtype=np.float32)[None]

    def _note(self, kind: str, message: str) -> None:
        self.found.setdefault(kind, Finding(message))


def _digest(seen: Observation, *others: np.ndarray) -> bytes:
    arrays = (array for array in (*vars(seen).values(), *others) if array is not None)
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()

"""Playing an adapted environment at random, to find the promises that it breaks."""

import copy
import hashlib
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv

from maddpg.core.spaces.layout import Agent

STEPS, REPLAYED_STEPS = 1000, 200
LIKE_A_MASK = re.compile(
    "action.*mask|^mask|(^|_)legal|avail.*act|valid.*(act|move)", re.IGNORECASE
)


@dataclass(frozen=True)
class Finding:
    message: str
    fatal: bool = False  # training cannot work around it


class Inspector:
    """Wrong shapes are not looked for here: the adapter refuses them."""

    def __init__(self, env: ParallelEnv) -> None:
        self.env, self.rng = env, np.random.default_rng(0)
        self.agents = {
            key: Agent(str(key), env.observation_space(key), env.action_space(key))
            for key in env.possible_agents
        }
        members = (name for name in dir(env.unwrapped) if not name.startswith("_"))
        self._like_masks = list(filter(LIKE_A_MASK.search, members))
        self.found: dict[str, Finding] = {}  # the first case of each kind
        self.returns: list[np.ndarray] = []  # of each episode, by agent
        self.rewards: list[list[float]] = []  # of each step

    def run(self, seconds: float) -> int:
        """Play for about `seconds` at most, replays included. Returns the steps inspected."""
        steps = seed = 0
        began = time.monotonic()
        while steps < STEPS and (left := began + seconds - time.monotonic()) > 0:
            actions, outcomes = self._episode(seed, STEPS - steps, left / 2 if seed < 3 else left)
            if len(actions) == STEPS and self.env.agents:
                self._note(
                    "endless",
                    f"No episode ended in {STEPS} steps. If none ever does, set env.max_steps.",
                )
            if seed < 3 and outcomes[: REPLAYED_STEPS + 1] != list(
                self._replay(seed, actions[:REPLAYED_STEPS])
            ):
                self._note(
                    "seed",
                    "The same seed and actions gave a different episode, so runs cannot be "
                    "repeated or resumed exactly. Draw all randomness from reset()'s seed.",
                )
            steps, seed = steps + max(len(actions), 1), seed + 1
        return steps

    def _episode(self, seed: int, limit: int, seconds: float) -> tuple[list[dict], list[bytes]]:
        deadline = time.monotonic() + seconds
        observations, infos = self.env.reset(seed=seed)
        played: list[dict] = []
        began, gone = len(self.rewards), set()
        outcomes = [self._digest(observations, {})]
        while self.env.agents and len(played) < limit:
            playing = [key for key in self.env.agents if key not in gone]
            self._check_observations(playing, observations)
            played.append({k: self._random(k, observations[k], infos.get(k)) for k in playing})
            held, before = dict(observations), self._digest(observations, {})
            observations, rewards, terminated, truncated, infos = self.env.step(
                copy.deepcopy(played[-1])
            )
            outcomes.append(self._digest(observations, rewards))
            self.rewards.append([rewards.get(key, 0) for key in self.agents])
            if self._digest(held, {}) != before:
                self._note(
                    "reuse",
                    "step() overwrites the observation arrays that it returned before. They are "
                    "copied, so training is safe.",
                )
            for key in rewards.keys() - {*self.agents, "__all__"}:
                self._note("stranger", f"'{key}' is paid, but is no agent. Its rewards are lost.")
            for key in playing:
                done = terminated.get(key) or truncated.get(key)
                self._check_outcome(key, rewards, done)
            gone = self._flagged(terminated, truncated)
            if gone.issuperset(self.env.agents) or time.monotonic() > deadline:
                break
        self.returns.append(np.sum(self.rewards[began:], 0))
        return played, outcomes

    def _replay(self, seed: int, actions: list[dict]) -> Iterator[bytes]:
        yield self._digest(self.env.reset(seed=seed)[0], {})
        gone: set = set()
        for action in actions:
            if set(action) != set(self.env.agents) - gone:
                return
            observations, rewards, terminated, truncated, _ = self.env.step(action)
            gone = self._flagged(terminated, truncated)
            yield self._digest(observations, rewards)

    def _flagged(self, terminated: dict, truncated: dict) -> set:
        """Those who are done, though they stay in `env.agents`."""
        return {key for key in self.env.agents if terminated.get(key) or truncated.get(key)}

    def _check_observations(self, playing: list, observations: dict) -> None:
        for key in playing:
            for leaf in self.agents[key].observation.leaves:
                value = self.agents[key].observation.value(observations[key], leaf)
                if not np.isfinite(value).all():
                    self._note(
                        "nan", f"The observation of '{key}' holds a NaN or an infinity.", True
                    )
                elif (
                    hasattr(leaf.space, "low")
                    and ((value < leaf.space.low) | (value > leaf.space.high)).any()
                ):
                    self._note(
                        "bounds",
                        f"The observation of '{key}' leaves the bounds of its Box. Widen them; "
                        "only images are read by their bounds.",
                    )

    def _check_outcome(self, key: Any, rewards: dict, done: bool) -> None:
        if key not in rewards:
            self._note("reward", f"'{key}' acted but got no reward. It counts as 0.")
        elif not np.isfinite(rewards[key]).all():
            self._note("nan reward", f"The reward of '{key}' is {rewards[key]}.", True)
        if done and key in self.env.agents:
            self._note(
                "stays",
                f"'{key}' stays in env.agents after it is terminated or truncated. It counts as "
                "gone.",
            )
        if not done and not self.env.agents:
            self._note(
                "leaves",
                f"'{key}' ended its episode without being terminated or truncated. It counts as "
                "terminated, which is wrong for a time limit.",
            )

    def _random(self, key: Any, observation: Any, info: Any) -> Any:
        self._check_mask(key, observation, info)
        return self.agents[key].random_action(self.rng, observation, info)

    def _check_mask(self, key: Any, observation: Any, info: Any) -> None:
        if (mask := self.agents[key].mask(observation, info)) is None:
            names = (name for part in (observation, info) if hasattr(part, "keys") for name in part)
            for name in [*filter(LIKE_A_MASK.search, map(str, names)), *self._like_masks]:
                self._note(
                    "unread",
                    f"The '{name}' of '{key}' is not read as a mask. If it says which actions are "
                    "allowed, give it as action_mask.",
                )
            return
        for kind, start, stop in self.agents[key].action.segments:
            if mask.allowed[start:stop].any():
                continue
            if kind == "choice":
                self._note(
                    "mask", f"The mask of '{key}' allows nothing, so its first option is played."
                )
            elif mask.fixed_on is not None and mask.fixed_on[start:stop].any():
                self._note(
                    "bits",
                    f"The mask of '{key}' fixes every bit: in integers, 1 means on and 2 means "
                    "free. Give booleans if 1 means allowed.",
                )

    def _digest(self, observations: dict, rewards: dict) -> bytes:
        values = [
            agent.observation.value(observations[key], leaf)
            for key, agent in self.agents.items()
            if key in observations
            for leaf in agent.observation.leaves
        ]
        digest = hashlib.sha256()
        for value in (*values, *(np.asarray(reward, float) for reward in rewards.values())):
            digest.update(value.tobytes())
        return digest.digest()

    def _note(self, kind: str, message: str, fatal: bool = False) -> None:
        self.found.setdefault(kind, Finding(message, fatal))

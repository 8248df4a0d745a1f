"""The batched protocol: all that training and evaluation see of an environment.

Shapes use E for parallel environments and N for agents. A joint row holds every agent's
value, flattened as by `gymnasium.spaces.flatten` (so a Discrete is one-hot), side by side in the
order of `agents`.

A simulator that is written in torch may give tensors, on any device, in place of NumPy's arrays.
If its features are tensors, so are the actions that it gets.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

Array = Any  # a NumPy array, or a tensor
CONSECUTIVE = 2**31  # seeds that are asked for in order lie above this, and all others below


@dataclass
class Observation:
    """What the agents see. The columns of an agent that is not in the world are zero.

    An agent that is present but not acting *waits*, for its turn or for a pause. It keeps its value
    and collects its rewards until it next acts. An episode is over when nobody is present.
    """

    features: Array  # (E, F) float32: joint observations, without their images
    acting: np.ndarray  # (E, N) bool: who must act now
    pixels: Array | None = None  # (E, P) uint8: joint images, each channels first
    masks: Array | None = None  # (E, A) bool: which joint action columns are allowed
    state: Array | None = None  # (E, S) float32: global state, for critics only
    present: np.ndarray | None = None  # (E, N) bool: who is in the world, besides those who act
    unmasked: np.ndarray | None = None  # (E, N) bool: whose `masks` only stand in for no mask
    paused: np.ndarray | None = None  # (E, 1) bool: nobody is present, but some will come back
    neighbours: Array | None = None  # (E, N, N) bool: [e, i, j] says that i hears j's message

    @property
    def in_world(self) -> np.ndarray:
        return self.acting if self.present is None else self.present | self.acting

    @property
    def over(self) -> np.ndarray:
        """(E,) bool: whose episode has ended."""
        empty = np.asarray(~self.in_world.any(1))
        return empty if self.paused is None else empty & ~self.paused[:, 0]


class Severity(IntEnum):
    """`check_env` alone names what is harmless. Training stops at what is fatal."""

    HARMLESS, WARNING, FATAL = range(3)


class Finding(NamedTuple):
    message: str
    severity: Severity = Severity.WARNING


@dataclass
class Step:
    """The outcome of one joint action in every environment."""

    observation: Observation  # for an episode that just ended, its true last observation
    rewards: Array  # (E, N) float
    terminated: np.ndarray  # (E, N) bool: the agent left for good; its value is zero
    truncated: np.ndarray  # (E, N) bool: the agent was cut off; its value is bootstrapped
    # (E,) each: task metrics of the episode so far. They are read when it ends.
    metrics: dict[str, np.ndarray] = field(default_factory=dict)
    findings: dict[str, Finding] = field(default_factory=dict)  # broken promises so far, by kind
    costs: dict[str, Array] = field(default_factory=dict)  # (E, N) each, of this step alone

    @property
    def done(self) -> np.ndarray:
        """(E, N) bool: who left at this step, either way."""
        return self.terminated | self.truncated


class BatchedEnv(ABC):
    """Parallel environments that step together. It never resets one by itself."""

    num_envs: int
    agents: Sequence[str]
    observation_spaces: Mapping[str, Space]
    action_spaces: Mapping[str, Space]
    state_space: Space | None = None
    render_fps: float = 15
    # Training's seeds count up by one, so that it can prepare many episodes at once.
    consecutive_seeds = False
    has_slots = False  # under env.max_agents: each of `agents` is held by one after another

    @abstractmethod
    def reset(self, indices: np.ndarray, seeds: np.ndarray) -> Observation:
        """Start an episode in the environments `indices` and return their rows alone.

        An episode should depend only on its seed and its actions, so that a run resumes exactly.
        """

    @abstractmethod
    def step(self, actions: Array) -> Step:
        """Play `actions`, (E, A) float32 joint rows in the action spaces' own units."""

    def lengthen(self, steps: int) -> None:  # noqa: B027 (optional for subclasses)
        """Raise a default time limit to `env.max_steps`, if that is longer."""

    def give_neighbours(self) -> None:  # noqa: B027 (optional for subclasses)
        """Agents will exchange messages, so from now on `Observation.neighbours` is read."""

    def render(self) -> np.ndarray | None:
        """An (H, W, 3) uint8 picture of the first environment, or None if it has no renderer."""
        return None

    def close(self) -> None:  # noqa: B027 (optional for subclasses)
        """Release processes, windows and the like."""

"""What every particle task shares: options, spaces, seeding, actions and the episode's clock."""

from abc import abstractmethod
from collections import defaultdict
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from maddpg.core.checks import Count, Fraction, Natural
from maddpg.core.errors import MaddpgError, suggest
from maddpg.envs.protocol import BatchedEnv, Observation, Step
from maddpg.envs.tasks import check_option
from maddpg.envs.tasks.particles.physics import Body, Particles

Metrics = dict[str, np.ndarray]

SUMMED = frozenset({"collisions", "touches", "adversary_on_goal", "agent_on_goal"})
MOVES = 5  # stay, left, right, down, up
COMMON_OPTIONS = {"max_cycles": 25, "continuous_actions": False}
KINDS = {"continuous_actions": bool, "local_ratio": Fraction, "num_obstacles": Natural}


class ParticleTask(BatchedEnv):
    """A batched version of an mpe2 task: the same seed and actions give the same episode."""

    defaults: ClassVar[dict[str, Any]] = COMMON_OPTIONS
    sampled: ClassVar[tuple[str, ...]] = ()  # the `Particles` fields that are a landmark's index
    symbols = 0  # the length of an utterance
    landmark_extent = 1.0  # landmarks start within this of the centre on each axis

    @abstractmethod
    def bodies(self) -> tuple[list[Body], list[Body]]:
        """The agents and the landmarks."""

    @abstractmethod
    def observe(self, world: Particles) -> list[list[np.ndarray]]:
        """For each run of n alike agents, the (E, n, ...) parts of their observations.

        A complex number stands for its x and y.
        """

    @abstractmethod
    def reward(self, world: Particles) -> np.ndarray:
        """(E, N)."""

    @staticmethod
    @abstractmethod
    def score(world: Particles) -> Metrics:
        """Of one moment. An episode reports the sum of those in `SUMMED`, and the others' last."""

    def __init__(self, num_envs: int, **options: Any) -> None:
        for name, value in options.items():
            if name not in self.defaults:
                raise MaddpgError(
                    f"{type(self).__name__} has no option '{name}'. {suggest(name, self.defaults)}"
                )
            check_option(name, value, KINDS.get(name, Count))
        self.num_envs, self.options = num_envs, self.defaults | options
        agents, landmarks = self.bodies()
        self.agents = [agent.name for agent in agents]
        self.world = Particles(num_envs, agents, landmarks, self.symbols)
        self.world.measure()
        self._extents = np.repeat([1, self.landmark_extent], [2 * len(agents), 2 * len(landmarks)])
        self._steps = np.zeros(num_envs, int)
        self._totals: Metrics = defaultdict(lambda: np.zeros(num_envs))

        # No agent of these tasks both moves and speaks.
        widths = [MOVES if agent.moves else self.symbols for agent in agents]
        starts = np.cumsum([0, *widths[:-1]])
        self._movers = np.flatnonzero([agent.moves for agent in agents])
        self._speakers = np.flatnonzero([not agent.moves for agent in agents])
        self._move_columns = starts[self._movers, None] + np.arange(MOVES)
        self._speech_columns = starts[self._speakers, None] + np.arange(self.symbols)
        continuous = self.options["continuous_actions"]
        self.action_spaces = {
            name: spaces.Box(0, 1, (width,)) if continuous else spaces.Discrete(width)
            for name, width in zip(self.agents, widths, strict=True)
        }
        sizes = [row.size for block in self._blocks() for row in block[0]]
        self.observation_spaces = {
            name: spaces.Box(-np.inf, np.inf, (size,))
            for name, size in zip(self.agents, sizes, strict=True)
        }

    def reset(self, indices: np.ndarray, seeds: np.ndarray) -> Observation:
        world = self.world
        num_landmarks = world.positions.shape[1] - world.num_agents
        for index, seed in zip(indices, seeds, strict=True):
            rng = np.random.default_rng(int(seed))  # drawn from in mpe2's order
            for field in self.sampled:
                getattr(world, field)[index] = rng.integers(num_landmarks)
            coordinates = rng.random(len(self._extents)) * 2 * self._extents - self._extents
            world.positions[index] = coordinates.view(complex)
        for array in (world.velocities, world.utterances, self._steps, *self._totals.values()):
            array[indices] = 0
        world.measure()
        return Observation(
            self._features()[indices], np.ones((len(indices), world.num_agents), bool)
        )

    def step(self, actions: np.ndarray) -> Step:
        world = self.world
        # mpe2 clips too. A one-hot row needs no decoding: it acts as the same continuous row does.
        actions = actions.clip(0, 1)
        moves = actions[:, self._move_columns]
        controls = np.zeros(world.velocities.shape, complex)
        controls.real[:, self._movers] = moves[..., 2] - moves[..., 1]
        controls.imag[:, self._movers] = moves[..., 4] - moves[..., 3]
        if self.symbols:
            world.utterances[:, self._speakers] = actions[:, self._speech_columns]
        world.advance(controls)

        self._steps += 1
        over = self._steps >= self.options["max_cycles"]
        truncated = over[:, None].repeat(world.num_agents, 1)
        metrics = self.score(world)
        for name in SUMMED.intersection(metrics):
            self._totals[name] += metrics[name]
            metrics[name] = self._totals[name]
        return Step(
            Observation(self._features(), ~truncated),
            self.reward(world),
            np.zeros_like(truncated),
            truncated,
            {name: values.astype(float) for name, values in metrics.items()},
        )

    def _blocks(self) -> list[np.ndarray]:
        return [
            np.concatenate([_columns(part) for part in parts], 2, dtype=np.float32)
            for parts in self.observe(self.world)
        ]

    def _features(self) -> np.ndarray:
        rows = [block.reshape(self.num_envs, -1) for block in self._blocks()]
        return rows[0] if len(rows) == 1 else np.concatenate(rows, 1)


def _columns(part: np.ndarray) -> np.ndarray:
    """(E, n, width) real numbers."""
    if part.dtype.kind == "c":
        part = part.astype(np.complex64, order="C").view(np.float32)
        return part if part.ndim == 3 else part.reshape(len(part), -1, 2)
    return part

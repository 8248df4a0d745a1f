"""The six tasks of the MADDPG paper (Lowe et al. 2017) as mpe2 1.2 has them, and its metrics."""

from functools import cache
from typing import Any

import numpy as np

from maddpg.envs.tasks.particles.physics import Body, Particles
from maddpg.envs.tasks.particles.task import COMMON_OPTIONS, Metrics, ParticleTask

Parts = list[list[np.ndarray]]
TARGET_RADIUS, GOAL_RADIUS = 0.15, 0.16


class Spread(ParticleTask):
    """Cooperative navigation: cover every landmark without colliding."""

    defaults = COMMON_OPTIONS | {"N": 3, "local_ratio": 0.5}

    def bodies(self) -> tuple[list[Body], list[Body]]:
        count = self.options["N"]
        return [Body(f"agent_{i}", 0.15, solid=True) for i in range(count)], [Body()] * count

    def observe(self, world: Particles) -> Parts:
        count = world.num_agents
        silence = np.zeros((self.num_envs, count, 2 * (count - 1)), np.float32)  # an unused channel
        return [[world.velocities, world.positions[:, :count], _surroundings(world), silence]]

    def reward(self, world: Particles) -> np.ndarray:
        local = self.options["local_ratio"]
        uncovered = world.landmark_gaps().sum(1, keepdims=True)
        return -(1 - local) * uncovered - local * world.touching().sum(2)

    @staticmethod
    def score(world: Particles) -> Metrics:
        """`distance`: the mean over landmarks of the nearest agent's distance at the end.

        `collisions`: overlapping pairs of agents, each pair once a step, summed over the episode.
        """
        return {
            "distance": world.landmark_gaps().mean(1),
            "collisions": world.touching().sum((1, 2)) / 2,
        }


class SpeakerListener(ParticleTask):
    """Cooperative communication: the speaker knows the target, and only the listener moves."""

    sampled = ("goal",)
    symbols = 3
    colours = 0.15 + 0.5 * np.eye(3)

    def bodies(self) -> tuple[list[Body], list[Body]]:
        return [Body("speaker_0", moves=False), Body("listener_0")], [Body()] * 3

    def observe(self, world: Particles) -> Parts:
        return [
            [self.colours[world.goal, None]],
            [world.velocities[:, 1:], world.offsets[:, 1:, 2:], world.utterances[:, :1]],
        ]

    def reward(self, world: Particles) -> np.ndarray:
        return -(world.goal_distances()[:, [1, 1]] ** 2)

    @staticmethod
    def score(world: Particles) -> Metrics:
        """`distance`: from the listener to its target at the end.

        `target_reached`: 1 if that is under 0.15, else 0.
        """
        distance = world.goal_distances()[:, 1]
        return {"target_reached": distance < TARGET_RADIUS, "distance": distance}


class Adversary(ParticleTask):
    """Physical deception: reach the goal without showing the adversary which landmark it is."""

    defaults = COMMON_OPTIONS | {"N": 2}
    sampled = ("goal",)

    def bodies(self) -> tuple[list[Body], list[Body]]:
        count = self.options["N"]
        return [Body("adversary_0"), *(Body(f"agent_{i}") for i in range(count))], [Body()] * count

    def observe(self, world: Particles) -> Parts:
        around = _surroundings(world)
        return [[around[:, :1]], [world.goal_offsets()[:, 1:], around[:, 1:]]]

    def reward(self, world: Particles) -> np.ndarray:
        distances = world.goal_distances()
        rewards = -distances
        rewards[:, 1:] = distances[:, :1] - distances[:, 1:].min(1, keepdims=True)
        return rewards

    @staticmethod
    def score(world: Particles) -> Metrics:
        """`agent_success`: 1 if any good agent ends within 0.16 of the goal, else 0.

        `adversary_success`: the same for the adversary.
        """
        on_goal = world.goal_distances() < GOAL_RADIUS
        return {"agent_success": on_goal[:, 1:].max(1), "adversary_success": on_goal[:, 0]}


class Deception(Adversary):
    """With the paper's physics, which mpe2 does not have: a push moves an agent at once."""

    def __init__(self, num_envs: int, **options: Any) -> None:
        super().__init__(num_envs, **options)
        self.world.pushes_act_late = False


class Tag(ParticleTask):
    """Predator-prey: slow adversaries chase fast agents around obstacles."""

    defaults = COMMON_OPTIONS | {"num_good": 1, "num_adversaries": 3, "num_obstacles": 2}
    landmark_extent = 0.9

    def bodies(self) -> tuple[list[Body], list[Body]]:
        predators = [
            Body(f"adversary_{i}", 0.075, solid=True, thrust=3.0, max_speed=1.0)
            for i in range(self.options["num_adversaries"])
        ]
        prey = [
            Body(f"agent_{i}", 0.05, solid=True, thrust=4.0, max_speed=1.3)
            for i in range(self.options["num_good"])
        ]
        return predators + prey, [Body(radius=0.2, solid=True)] * self.options["num_obstacles"]

    def observe(self, world: Particles) -> Parts:
        split, count = world.num_adversaries, world.num_agents
        common = [world.velocities, world.positions[:, :count], _surroundings(world)]
        prey = world.velocities[:, split:]
        return [
            [*(part[:, :split] for part in common), prey[:, None].repeat(split, 1)],
            [*(part[:, split:] for part in common), prey[:, _others(count - split)]],
        ]

    def reward(self, world: Particles) -> np.ndarray:
        split, count = world.num_adversaries, world.num_agents
        caught = 10.0 * world.touching()[:, :split, split:].sum(1)
        # Prey pay for leaving the arena: along each axis a ramp from 0.9, then an exponential.
        reach = np.abs(_xy(world.positions[:, split:count]))
        outside = np.exp(np.minimum(2 * reach - 2, np.log(10)))
        penalty = np.where(reach < 1, 10 * np.maximum(reach - 0.9, 0), outside).sum(2)
        shared = caught.sum(1, keepdims=True).repeat(split, 1)
        return np.concatenate([shared, -caught - penalty], 1)

    @staticmethod
    def score(world: Particles) -> Metrics:
        """`touches`: overlapping pairs of a predator and a prey, summed over the episode."""
        predators = world.num_adversaries
        return {"touches": world.touching()[:, :predators, predators:].sum((1, 2))}


class Push(ParticleTask):
    """Keep-away: the adversary, who is not told the goal, shoves the agent off it."""

    sampled = ("goal",)
    # By goal: the agent's own colour, which names it. Then the two landmarks' colours.
    agent_colours = np.array([[0.25, 0.75, 0.25], [0.25, 0.25, 0.75]])
    landmark_colours = np.array([[[0.1, 0.9, 0.1, 0.1, 0.1, 0.9]]])

    def bodies(self) -> tuple[list[Body], list[Body]]:
        return [Body("adversary_0", solid=True), Body("agent_0", solid=True)], [Body()] * 2

    def observe(self, world: Particles) -> Parts:
        agent = [
            world.velocities[:, 1:],
            world.goal_offsets()[:, 1:],
            self.agent_colours[world.goal, None],
            world.offsets[:, 1:, 2:],
            self.landmark_colours.repeat(self.num_envs, 0),
            world.offsets[:, 1:, :1],
        ]
        return [[world.velocities[:, :1], _surroundings(world)[:, :1]], agent]

    def reward(self, world: Particles) -> np.ndarray:
        adversary, agent = world.goal_distances().T
        return np.stack([agent - adversary, -agent], 1)

    @staticmethod
    def score(world: Particles) -> Metrics:
        """`adversary_on_goal`, `agent_on_goal`: the steps each ends within 0.16 of the goal."""
        on_goal = world.goal_distances() < GOAL_RADIUS
        return {"adversary_on_goal": on_goal[:, 0], "agent_on_goal": on_goal[:, 1]}


class Crypto(ParticleTask):
    """Covert communication: Alice tells Bob a message under a shared key while Eve listens."""

    sampled = ("goal", "key")
    symbols = 4
    one_hot = np.eye(4)

    def bodies(self) -> tuple[list[Body], list[Body]]:
        return [Body(name, moves=False) for name in ("eve_0", "bob_0", "alice_0")], [Body()] * 2

    def observe(self, world: Particles) -> Parts:
        message, key = self.one_hot[world.goal, None], self.one_hot[world.key, None]
        heard = world.utterances[:, 2:]
        return [[heard], [key, heard], [message, key]]

    def reward(self, world: Particles) -> np.ndarray:
        guesses = world.utterances[:, :2]
        errors = ((guesses - self.one_hot[world.goal, None]) ** 2).sum(2)
        eve, bob = (errors * guesses.any(2)).T  # in mpe2 an all-zero guess costs nothing
        return np.stack([-eve, eve - bob, eve - bob], 1)

    @staticmethod
    def score(world: Particles) -> Metrics:
        """`bob_success`, `eve_success`: 1 if the argmax of their last utterance is the message.

        There are two messages, so a guess scores 0.5.
        """
        correct = world.utterances.argmax(2) == world.goal[:, None]
        return {"bob_success": correct[:, 1], "eve_success": correct[:, 0]}


def _xy(points: np.ndarray) -> np.ndarray:
    return points[..., None].view(float)


@cache
def _others(count: int) -> np.ndarray:
    """(count, count - 1): in row i, every index but i."""
    return np.nonzero(~np.eye(count, dtype=bool))[1].reshape(count, count - 1)


@cache
def _surrounding_pairs(agents: int, entities: int) -> np.ndarray:
    landmarks = np.tile(np.arange(agents, entities), (agents, 1))
    return np.hstack([landmarks, _others(agents)]) + entities * np.arange(agents)[:, None]


def _surroundings(world: Particles) -> np.ndarray:
    """(E, N, M - 1): from each agent to the landmarks, then to the other agents."""
    size, agents, entities = world.offsets.shape
    return world.offsets.reshape(size, -1).take(_surrounding_pairs(agents, entities), 1)

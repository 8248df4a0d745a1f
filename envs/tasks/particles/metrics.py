"""The task metrics of the MADDPG paper (Lowe et al. 2017), read off a `Particles`.

Each function scores one moment of every world. An episode reports the sum over its steps for the
names in `SUMMED`, and the value after its last step for the others.
"""

import numpy as np

from maddpg.envs.tasks.particles.physics import Particles

Metrics = dict[str, np.ndarray]

SUMMED = frozenset({"collisions", "touches", "adversary_on_goal", "agent_on_goal"})
TARGET_RADIUS = 0.15
GOAL_RADIUS = 0.16


def spread(world: Particles) -> Metrics:
    """`distance`: the mean over landmarks of the nearest agent's distance at the end.

    `collisions`: overlapping pairs of agents, each pair once a step, summed over the episode.
    """
    return {
        "distance": world.landmark_gaps().mean(1),
        "collisions": world.touching().sum((1, 2)) / 2,
    }


def speaker_listener(world: Particles) -> Metrics:
    """`distance`: from the listener to its target at the end.

    `target_reached`: 1 if that is under 0.15, else 0.
    """
    distance = world.goal_distances()[:, 1]
    return {"target_reached": distance < TARGET_RADIUS, "distance": distance}


def adversary(world: Particles) -> Metrics:
    """`agent_success`: 1 if any good agent ends within 0.16 of the goal, else 0.

    `adversary_success`: the same for the adversary.
    """
    on_goal = world.goal_distances() < GOAL_RADIUS
    return {"agent_success": on_goal[:, 1:].max(1), "adversary_success": on_goal[:, 0]}


def tag(world: Particles) -> Metrics:
    """`touches`: overlapping pairs of a predator and a prey, summed over the episode's steps."""
    predators = world.num_adversaries
    return {"touches": world.touching()[:, :predators, predators:].sum((1, 2))}


def push(world: Particles) -> Metrics:
    """`adversary_on_goal`, `agent_on_goal`: how many steps each ends within 0.16 of the goal."""
    on_goal = world.goal_distances() < GOAL_RADIUS
    return {"adversary_on_goal": on_goal[:, 0], "agent_on_goal": on_goal[:, 1]}


def crypto(world: Particles) -> Metrics:
    """`bob_success`, `eve_success`: 1 if the argmax of their last utterance is the message.

    There are two messages, so a guess scores 0.5.
    """
    correct = world.utterances.argmax(2) == world.goal[:, None]
    return {"bob_success": correct[:, 1], "eve_success": correct[:, 0]}

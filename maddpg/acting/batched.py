"""Observations and actions whose arrays have a leading axis of parallel environments."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from maddpg.core.spaces.layout import Agent
from maddpg.core.spaces.tree import assemble, leaves, pick
from maddpg.networks.actor import Actor


def copies_in(actor: Actor, observation: Any) -> int | None:
    """The length of a leading axis that the observation's space lacks."""
    leaf = actor.agents[0].observation.leaves[0]
    try:
        shape = np.shape(pick(observation, leaf.path))
    except (LookupError, TypeError, ValueError):  # encoding it will say what is wrong
        return None
    if actor.entities is not None:  # its rows may be of any number
        return shape[0] if len(shape) == len(leaf.shape) + 1 else None
    return shape[0] if shape and shape[1:] == leaf.shape else None


def has_copies(value: Any, count: int) -> bool:
    return isinstance(value, np.ndarray) and value.shape[:1] == (count,)


def one_copy(value: Any, copy: int) -> Any:
    if isinstance(value, Mapping):
        return {key: one_copy(part, copy) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(one_copy(part, copy) for part in value)
    return None if value is None else value[copy]


def stacked(agent: Agent, actions: list[Any]) -> Any:
    space = agent.action.space
    parts = (np.stack([pick(action, path) for action in actions]) for path, _ in leaves(space))
    return assemble(space, parts)

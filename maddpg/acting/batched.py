"""The forms that `Policy.act` takes: a dict, a list of dicts, or a dict of batched arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from maddpg.acting.lookup import ActorLookup, ByAgent
from maddpg.core.errors import MaddpgError
from maddpg.core.spaces.layout import Agent
from maddpg.core.spaces.masks import ALL_KEYS, share_out
from maddpg.core.spaces.tree import assemble, leaves, none_as_nan, pick
from maddpg.envs.messages import SPELLINGS
from maddpg.networks.actor import Actor


def in_same_form(
    lookup: ActorLookup,
    observations: Any,
    infos: Any,
    ask: Callable[[list[ByAgent], list[Any]], list[Any]],
    stack: Callable[[Agent, list[Any]], Any] = lambda _, values: np.stack(values),
) -> Any:
    """`ask` takes and gives lists by environment. The answer has the form of `observations`."""

    def read(seen: ByAgent) -> ByAgent:
        return {k: none_as_nan(lookup.agent(str(k)).observation.space, x) for k, x in seen.items()}

    if isinstance(observations, list) and all(isinstance(o, Mapping) for o in observations):
        return ask([*map(read, observations)], infos or [None] * len(observations))
    if not isinstance(observations, Mapping):
        raise MaddpgError(
            "act needs a dict by agent. Unpack reset()'s observations and infos, and build an "
            "environment that gives no dicts with maddpg.envs.make."
        )
    sizes = {_batch_size(lookup.find(str(key))[0], x) for key, x in observations.items()}
    if len(sizes) != 1 or not (num_envs := sizes.pop()):
        return ask([read(observations)], [infos])[0]
    batched = {
        key: {k: x for k, x in info.items() if k in ALL_KEYS or _is_batched(x, num_envs)}
        | {k: _for_each_env(info[k], num_envs) for k in SPELLINGS if k in info}
        for key, info in share_out(infos or {}, list(observations)).items()
    }
    answers = ask(
        [read(_of_env(observations, env)) for env in range(num_envs)],
        [None if infos is None else _of_env(batched, env) for env in range(num_envs)],
    )
    return {k: stack(lookup.agent(str(k)), [each[k] for each in answers]) for k in observations}


def stack_actions(agent: Agent, actions: list[Any]) -> Any:
    space = agent.action.space
    parts = (np.stack([pick(action, path) for action in actions]) for path, _ in leaves(space))
    return assemble(space, parts)


def _batch_size(actor: Actor, observation: Any) -> int | None:
    """The length of a leading axis that the observation's space lacks."""
    leaf = actor.agents[0].observation.leaves[0]
    try:
        shape = np.shape(pick(observation, leaf.path))
    except (LookupError, TypeError, ValueError):  # encoding it will say what is wrong
        return None
    if actor.entities is not None:  # its rows may be of any number
        return shape[0] if len(shape) == len(leaf.shape) + 1 else None
    return shape[0] if shape and shape[1:] == leaf.shape else None


def _is_batched(value: Any, num_envs: int) -> bool:
    return isinstance(value, np.ndarray) and value.shape[:1] == (num_envs,)


def _for_each_env(neighbours: Any, num_envs: int) -> list:
    """Anything else stays whole, since only a policy that reads it may refuse it."""
    listed = isinstance(neighbours, list | tuple) and len(neighbours) == num_envs
    return [*neighbours] if listed or _is_batched(neighbours, num_envs) else [neighbours] * num_envs


def _of_env(value: Any, env: int) -> Any:
    if isinstance(value, Mapping):
        return {key: _of_env(part, env) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(_of_env(part, env) for part in value)
    return None if value is None else value[env]

"""Whether raw observations are like those that an actor saw. export/model.py restates it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from maddpg.acting.lookup import ActorLookup, ByAgent
from maddpg.core.errors import MaddpgError
from maddpg.core.spaces.entities import divide
from maddpg.core.spaces.layout import Agent, Layout
from maddpg.core.spaces.observations import Leaf, ObservationCodec
from maddpg.core.spaces.tree import pick
from maddpg.envs.protocol import Observation
from maddpg.networks.actor import Actor
from maddpg.networks.input_range import LARGEST, MARGIN, InputRange

DEVIATIONS, LEAST_REACH = 4.0, 0.5  # of a guessed range. The second keeps a rare flag familiar


class Familiarity:
    """Under a team policy, each agent's action rests on every teammate's observation.

    So its agents' steps are familiar only together, unless they can do without a message.
    """

    def __init__(self, lookup: ActorLookup) -> None:
        self._lookup = lookup
        self._readers: dict[Agent, tuple[Actor, int, Any] | None] = {}

    @cached_property
    def _ranges(self) -> dict[Actor, InputRange]:
        return {actor: range_of(actor) for actor in self._lookup.actors}

    def of_observations(self, envs: list[ByAgent]) -> list[dict[Any, bool]]:
        flags, lookup = [dict.fromkeys(seen, True) for seen in envs], self._lookup
        for trained, rows in lookup.by_actor(key for seen in envs for key in seen).items():
            for key, row in rows.items():
                row = row if row < len(trained.names) else 0
                for actor, shown in lookup.by_size(trained, [key], envs).items():
                    own = {env: seen[key] for env, seen in enumerate(shown) if seen}
                    found = _are_familiar(actor, self._ranges[trained], row, [*own.values()])
                    for env in (env for env, flag in zip(own, found, strict=True) if not flag):
                        team = rows.keys() & envs[env].keys()
                        flags[env] |= dict.fromkeys([key] if actor.decentralised else team, False)
        return flags

    def of_rows(self, seen: Observation, layout: Layout) -> np.ndarray:
        """(E, N) bool. It is true for agents that do not act, and for those it cannot play."""
        flags, teams = np.ones(seen.acting.shape, bool), dict[Actor, list[int]]()
        for index, agent in enumerate(layout.agents):
            if agent not in self._readers:
                self._readers[agent] = self._reader(agent)
            if reader := self._readers[agent]:
                actor, row, parts = reader
                features = torch.as_tensor(seen.features[:, layout.span("features", agent.name)])
                flags[:, index] = self._ranges[actor].familiar(features, row, parts).numpy()
                if not actor.decentralised:
                    teams.setdefault(actor, []).append(index)
        for team in teams.values():
            flags[:, team] = (flags | ~seen.acting)[:, team].all(1, keepdims=True)
        return flags | ~seen.acting

    def _reader(self, agent: Agent) -> tuple[Actor, int, Any] | None:
        """The actor and the row that play for `agent`, and how its entities are divided."""
        try:
            actor, row = self._lookup.find(agent.name)
        except MaddpgError:
            return None
        if not actor.fits(agent):
            return None
        parts = divide(agent.observation, actor.architecture.entities) if actor.entities else None
        return actor, row or 0, parts


def range_of(actor: Actor) -> InputRange:
    """Its own, or else a guess from its input statistics or its space, which ignores no input."""
    if actor.range is not None:
        return actor.range
    guess, count = InputRange(actor.parts, len(actor.agents)), len(actor.agents)
    slots, codec = guess.slots(), actor.agents[0].observation
    for row in range(count):
        if actor.architecture.normalize:
            usual, scale = (x.cpu().numpy() for x in actor.statistics(row))
            reach = np.maximum(DEVIATIONS / scale, LEAST_REACH)
            low, high = usual - reach, usual + reach
        else:
            low, high = np.zeros(codec.features), np.ones(codec.features)
            for leaf in codec.leaves:
                if isinstance(space := leaf.space, spaces.Box) and not leaf.image:
                    low[leaf.columns], high[leaf.columns] = space.low.ravel(), space.high.ravel()
            low, high = np.clip([low, high], -LARGEST, LARGEST)
            usual = np.clip(0, low, high)
        values = np.array([low, high, usual, np.full_like(low, LARGEST)])
        guess.values[row].numpy()[:, slots[slots >= 0]] = values[:, slots >= 0]
    return guess


def bounds_of(leaf: Leaf) -> tuple[Any, Any] | None:
    """Of the familiar values of an image or a choice, which its encoding would hide."""
    space = leaf.space
    if leaf.image:
        top = 255 / leaf.image.scale
        return -MARGIN * top, (1 + MARGIN) * top
    if leaf.one_hot:
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return np.ravel(space.start), np.ravel(space.start + count - 1)
    return None


def _are_familiar(actor: Actor, seen: InputRange, row: int, observations: Sequence[Any]) -> Any:
    """(B,) bool, for observations of the agent number `row`."""
    codec = actor.agents[row].observation
    features = np.zeros((len(observations), codec.features), np.float32)
    pixels, readable = np.zeros(codec.pixels, np.uint8), np.zeros(len(observations), bool)
    for index, observation in enumerate(observations):
        readable[index] = all(_is_within(codec, leaf, observation) for leaf in codec.leaves)
        if readable[index]:
            with np.errstate(over="ignore"):  # what float32 cannot hold becomes infinite
                codec.encode(observation, features[index], pixels)
    return readable & seen.familiar(torch.from_numpy(features), row, actor.parts).numpy()


def _is_within(codec: ObservationCodec, leaf: Leaf, observation: Any) -> bool:
    if bounds := bounds_of(leaf):
        with suppress(LookupError, TypeError, ValueError):  # encoding it will say what is wrong
            value = np.ravel(pick(codec.without_extras(observation), leaf.path))
            return bool(((bounds[0] <= value) & (value <= bounds[1])).all())
    return True

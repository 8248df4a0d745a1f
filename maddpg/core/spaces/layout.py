"""Where each agent's columns lie in the joint rows."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from gymnasium import Space

from maddpg.core.spaces.actions import ActionCodec
from maddpg.core.spaces.masks import MaskReader
from maddpg.core.spaces.observations import ObservationCodec


class Agent:
    """An agent's name and the codecs of its spaces."""

    def __init__(self, name: str, observation_space: Space, action_space: Space) -> None:
        self.name = name
        self.observation = ObservationCodec(observation_space, name)
        self.action = ActionCodec(action_space, name)
        self.mask = MaskReader(observation_space, action_space, name)
        self.widths = {
            "features": self.observation.features,
            "pixels": self.observation.pixels,
            "actions": self.action.width,
            "agents": 1,
        }

    def random_action(self, rng: np.random.Generator, observation: Any, info: Any) -> Any:
        unmasked = np.ones(self.action.width, bool), None
        allowed, fixed_on = self.mask(observation, info) or unmasked
        return self.action.decode(self.action.random(rng, allowed), fixed_on)

    def same_actions(self, other: "Agent") -> bool:
        own, theirs = self.action, other.action
        return own.space == theirs.space and own.segments == theirs.segments

    def same_spaces(self, other: "Agent") -> bool:
        return (
            self.observation.space == other.observation.space
            and self.same_actions(other)
            and [leaf.path for leaf in self.observation.leaves]
            == [leaf.path for leaf in other.observation.leaves]
        )


class Layout:
    """A kind of joint row is one of "features", "pixels", "actions" and "agents"."""

    def __init__(self, agents: Sequence[Agent], has_slots: bool = False) -> None:
        self.agents, self.has_slots = list(agents), has_slots  # as a `BatchedEnv` says
        self.names = [agent.name for agent in agents]
        self.index = {name: index for index, name in enumerate(self.names)}
        self._spans = {
            kind: [
                slice(start, stop)
                for start, stop in pairwise(accumulate((a.widths[kind] for a in agents), initial=0))
            ]
            for kind in agents[0].widths
        }
        self.has_discrete = not all(agent.action.continuous.all() for agent in agents)
        self.scale = np.concatenate([agent.action.scale for agent in agents])
        self.offset = np.concatenate([agent.action.offset for agent in agents])

    @staticmethod
    def of(env: Any) -> "Layout":
        """The layout of a `BatchedEnv`."""
        agents = [Agent(n, env.observation_spaces[n], env.action_spaces[n]) for n in env.agents]
        return Layout(agents, env.has_slots)

    def __getitem__(self, name: str) -> Agent:
        return self.agents[self.index[name]]

    def width(self, kind: str) -> int:
        return self._spans[kind][-1].stop

    def span(self, kind: str, name: str) -> slice:
        return self._spans[kind][self.index[name]]

    def columns(self, kind: str, names: Iterable[str]) -> np.ndarray:
        every = np.arange(self.width(kind))
        return np.concatenate([every[self.span(kind, name)] for name in names])

    def owners(self, kind: str) -> np.ndarray:
        """The index of the agent that each column belongs to."""
        return np.repeat(np.arange(len(self.agents)), [a.widths[kind] for a in self.agents])

    def groups(self, names: Iterable[str]) -> list[list[str]]:
        """Split `names` into groups of agents with the same spaces."""
        groups: list[list[str]] = []
        for name in names:
            group = next((g for g in groups if self[g[0]].same_spaces(self[name])), None)
            if group is None:
                groups.append([name])
            else:
                group.append(name)
        return groups

    def to_env_units(self, actions: np.ndarray) -> np.ndarray:
        return actions * self.scale + self.offset

    def from_env_units(self, actions: np.ndarray) -> np.ndarray:
        return ((actions - self.offset) / np.where(self.scale, self.scale, 1)).clip(-1, 1)

"""What an algorithm is given: the run that it is part of, and the agents that it learns for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from maddpg.acting.behaviour import Behaviour
from maddpg.core.schedules import Progress
from maddpg.core.spaces.entities import Blocks
from maddpg.core.spaces.layout import Layout
from maddpg.data.moments import Moments
from maddpg.data.replay import Replay
from maddpg.networks.observations import Place


@dataclass
class Context:
    """What all of a run's algorithms have in common."""

    layout: Layout
    teams: dict[str, list[str]]
    device: torch.device
    progress: Progress
    moments: Moments
    replay: Replay
    initializer: torch.Generator  # on the CPU, so that parameters start the same on any device
    generator: torch.Generator
    rng: np.random.Generator
    train: Any  # the `train.*` settings
    learning_groups: int = 1
    warm_start: bool = False  # the actors begin as a trained policy
    imitates: bool = False  # they begin as a clone of a rule or a log, and are kept near it
    pretraining_updates: int = 0  # on demonstrations, before any on the learners' own steps
    limits: dict[str, float] = field(default_factory=dict)  # that the first team to learn must keep
    limited: Sequence[str] = ()  # its agents
    entities: Blocks = field(default_factory=dict)
    behaviours: list[Behaviour] = field(default_factory=list)  # of every team
    announce: Callable[[str], None] = lambda message: None  # one line for the user
    before_updates: Callable[[], None] = lambda: None  # it may read the weights
    plays_meanwhile: bool = False  # updates may run on while the simulator steps


class AgentGroups(NamedTuple):
    """The learners as a batch holds them. Their (N, B) numbers come group by group."""

    layout: Layout  # of a batch
    groups: Sequence[Place]  # teammates with the same spaces
    team: Sequence[str]  # with any who do not learn

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group.names]

    def take(self, joint: torch.Tensor) -> torch.Tensor:
        """A batch's (B, agents) -> the learners' (N, B)."""
        return join([joint[:, group.agents.index].T for group in self.groups])

    def split(self, numbers: torch.Tensor) -> Sequence[torch.Tensor]:
        """(N, ...) -> (G, ...) for each group."""
        sizes = [len(group.names) for group in self.groups]
        return numbers.split(sizes) if len(sizes) > 1 else [numbers]


def join(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """The reverse of `AgentGroups.split`."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))

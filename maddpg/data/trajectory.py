"""What the collector yields: E parallel environments, over time."""

from typing import NamedTuple

import numpy as np

from maddpg.envs.protocol import Array, Observation, Step


class Transition(NamedTuple):
    """One moment of every environment. Features and actions are tensors if the simulator's are."""

    observation: Observation
    age: np.ndarray  # (E,): the steps of the episode before this one
    member_draws: np.ndarray | None  # (E, N): for ensembles, the same all through an episode
    actions: Array  # (E, A) as networks give them; zero for who did not act, or is scripted
    step: Step  # the rewards, who is done, and the next observation
    costs: np.ndarray | None = None  # (E, limits): what the team spent of each
    expert_actions: np.ndarray | None = None  # (E, A): a rule's; NaN where it did not say


Trajectory = list[Transition]  # indexed by time, then by environment


class Log(NamedTuple):
    """Logged episodes, one after another, in M joint rows as the replay holds them."""

    observation: Observation
    status: np.ndarray  # (M, N), as in returns.py
    actions: np.ndarray  # (M, A) as networks give them; zero for who did not act
    expert_actions: np.ndarray  # the same, with NaN for who did not act
    rewards: np.ndarray  # (M, N)
    costs: np.ndarray  # (M, limits); NaN for one that the log lacks
    last: np.ndarray  # (M,) bool: the row ends an episode or comes before a hole: no step follows
    time_limit: int = 0  # these two are as in `Progress`, of whole episodes
    lengths_vary: bool = False
    dropped: str = ""  # what blank cells and holes have cost, in words for the user

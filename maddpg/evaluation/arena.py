"""Line-ups that all play the same episodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from maddpg.acting.policy import Policy, seat
from maddpg.acting.seating import Player, Seats
from maddpg.core.spaces.layout import Layout
from maddpg.envs.config import EnvConfig
from maddpg.envs.episodes import Stream, episode_seeds
from maddpg.envs.protocol import BatchedEnv
from maddpg.envs.teams import Score, find_teams
from maddpg.evaluation.rollout import Episodes, play, step_limit


class Arena:
    def __init__(
        self, env: BatchedEnv, task: EnvConfig, seed: int, episodes: int, max_steps: int | None
    ) -> None:
        self.layout = Layout.of(env)
        self.teams = find_teams(task, self.layout.names)
        self.scores = {team: Score(task, self.layout.names, team) for team in self.teams}
        self.cut_off = 0  # episodes so far that reached `max_steps`
        self._env, self._max_steps = env, step_limit(task, max_steps)
        self.seeds = episode_seeds(seed, Stream.EVALUATION, range(episodes))

    def sides(self, player: Player, names: Sequence[str]) -> tuple[Seats, Seats]:
        """`player` in the seats of `names`, and in all the others. It must fit them all."""
        others = [name for name in self.layout.names if name not in names]
        if isinstance(player, Policy):
            seat(player, self.layout.names, self.layout)
        return dict.fromkeys(names, player), dict.fromkeys(others, player)

    def episodes(self, seats: Seats, seeds: Any = None, **options: Any) -> Episodes:
        """`options` are those of `play`."""
        seeds = self.seeds if seeds is None else np.array(seeds)
        played = play(self._env, seats, seeds, self._max_steps, **options)
        self.cut_off += played.cut_off
        return played

    def play(self, seats: Seats, team: str) -> np.ndarray:
        """(2, episodes): the score of `team`, and the mean of the other teams' scores.

        A team with no opponents has its own score in both rows.
        """
        returns = self.episodes(seats).returns
        scores = {name: score(returns) for name, score in self.scores.items()}
        own = scores.pop(team)
        return np.stack([own, np.mean([*scores.values()] or [own], 0)])

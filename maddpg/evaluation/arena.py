"""The one place that decides which episodes are played. Every score and verdict comes from here."""

import math
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np

from maddpg.acting.policy import Policy, seat
from maddpg.acting.policy_mapping import Player, Seats
from maddpg.core.spaces.layout import Layout
from maddpg.envs.config import EnvConfig
from maddpg.envs.episodes import seed_globals
from maddpg.envs.factory import is_isolated, make_batched, probed, why_not_vectorized
from maddpg.envs.protocol import BatchedEnv, Observation, Step
from maddpg.envs.registry import Builder
from maddpg.envs.scenarios import Split, episode_ids, scenario_of, whole_laps
from maddpg.envs.teams import Score, find_teams
from maddpg.evaluation.config import LONGEST_EPISODE, MAX_STEPS
from maddpg.evaluation.rollout import Enough, Episodes, play
from maddpg.evaluation.statistics import FEWEST

VECTORIZED_ENVS, OTHER_ENVS, ISOLATED_ENVS = 256, 32, 2
TURNS = 12  # that two sides take, where they cannot be given the same episodes


def copies_for(config: EnvConfig, episodes: int) -> int:
    """Enough to play `episodes` quickly."""
    fast = config.vectorized and why_not_vectorized(config) is None
    most = max(ISOLATED_ENVS if config.isolated else OTHER_ENVS, config.workers)
    waves = math.ceil(episodes / (VECTORIZED_ENVS if fast else most))
    return math.ceil(episodes / waves)


class Arena:
    """Gives all players the same episodes, as far as the environment allows."""

    def __init__(
        self,
        task: EnvConfig,
        episodes: int,
        seed: int = 0,
        *,
        split: Split | None = None,
        builder: Builder | None = None,
        max_steps: int | None = None,
        copies: int | None = None,
        decided_by: str | None = None,  # if the environment has been probed already
        longest: int = LONGEST_EPISODE,  # the steps after which an episode is taken to be endless
    ) -> None:
        self.task = task = replace(task, isolated=is_isolated(task, builder))
        self.seed, self.split, self._builder = seed, split, builder
        self.count = whole_laps(task.scenarios, split, episodes)
        self.decided_by = decided_by or probed(task, builder).decided_by
        if self.decided_by == "global" and task.isolated:  # its generators are out of reach
            self.decided_by = "chance"
        self.cut_off = 0  # episodes so far that reached `max_steps`
        self.warnings: dict[str, str] = {}  # the environment's faults so far, by kind
        self.max_steps = max_steps or max(MAX_STEPS, task.max_steps or 0)
        self._may_play_on, self._copies, self._longest = max_steps is None, copies, longest
        self._envs: dict[int, BatchedEnv] = {}  # by their `num_envs`
        self._has_played, self._layout = False, list[Layout]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._envs:
            with suppress(Exception):  # an environment that has failed may fail to close too
                self._envs.popitem()[1].close()

    @property
    def layout(self) -> Layout:
        if not self._layout:
            self._env(self.count)
        return self._layout[0]

    @property
    def teams(self) -> dict[str, list[str]]:
        return find_teams(self.task, self.layout.names)

    @property
    def scores(self) -> dict[str, Score]:
        return {team: Score(self.task, self.layout.names, team) for team in self.teams}

    def ids(self, split: Split | None = None, count: int = 0, first: int = 0) -> np.ndarray:
        """By default, those of the split and the count that it was made with."""
        numbers = range(first, first + (count or self.count))
        return episode_ids(self.task.scenarios, self.seed, split or self.split, numbers)

    def copies(self, episodes: int) -> int:
        if self.decided_by in ("order", "global"):  # several would repeat or disturb each other
            return 1
        return min(self._copies or copies_for(self.task, min(episodes, self.count)), episodes)

    def sides(self, player: Player, names: Sequence[str]) -> tuple[Seats, Seats]:
        """`player` in the seats of `names`, and in all the others. It must fit them all."""
        others = [name for name in self.layout.names if name not in names]
        if isinstance(player, Policy):
            seat(player, self.layout.names, self.layout)
        return dict.fromkeys(names, player), dict.fromkeys(others, player)

    def episodes(self, seats: Seats, ids: Any = None, **options: Any) -> Episodes:
        """`options` are those of `play`. An episode that ends by itself is played to its end."""
        ids = self.ids() if ids is None else np.array(ids)
        played = self._play(seats, ids, self.max_steps, options)
        while played.cut_off and self._ends_later(seats, ids[played.cut][:1], options):
            if recorder := options.get("recorder"):
                recorder.clear()
            played = self._play(seats, ids, self.max_steps, options)
        self.cut_off += played.cut_off
        self.warnings |= played.warnings
        scenarios = scenario_of(ids)
        if FEWEST <= len(np.unique(scenarios)) < played.distinct:  # a day is one piece of evidence
            played.units = scenarios
        elif self.decided_by != "chance" and len(np.unique(ids)) < played.distinct:
            played.units = ids
        return played

    def both(self, ids: np.ndarray, *sides: dict[str, Any]) -> list[Episodes]:
        """For a comparison. Each side is the arguments of `episodes`."""
        if self.decided_by != "chance" or len(sides) == 1:
            return [self.episodes(ids=ids, **side) for side in sides]
        # Taking turns, so that neither gets the better season of a calendar that keeps running.
        blocks, parts = np.array_split(ids, min(TURNS, len(ids))), [[] for _ in sides]  # type: ignore[var-annotated]
        for turn, block in enumerate(blocks):
            for side, own in [*zip(sides, parts, strict=True)][:: -1 if turn % 2 else 1]:
                if recorder := side.get("recorder"):
                    recorder.first = sum(map(len, blocks[:turn]))
                own.append(self.episodes(ids=block, **side))
        return [Episodes.joined(own) for own in parts]

    def are_paired(self, own: Episodes, theirs: Episodes) -> bool:
        """Whether both sides are shown to have had the same episodes."""
        return self.decided_by != "chance" and np.array_equal(own.starts, theirs.starts)

    def play(self, seats: Seats, team: str, ids: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """(2, episodes): the score of `team`, and the other teams' mean; and the episodes' units.

        A team with no opponents has its own score in both rows.
        """
        played = self.episodes(seats, ids)
        scores = {name: score(played.returns) for name, score in self.scores.items()}
        own = scores.pop(team)
        return np.stack([own, np.mean([*scores.values()] or [own], 0)]), played.units

    def _play(self, seats: Seats, ids: np.ndarray, max_steps: int, options: dict) -> Episodes:
        if self.decided_by == "order" and self._has_played:  # only a new one starts over
            self.__exit__()
        env, self._has_played = self._env(len(ids)), True
        return play(env, seats, ids, max_steps, **options)

    def _env(self, episodes: int) -> BatchedEnv:
        if (copies := self.copies(episodes)) not in self._envs:
            workers = 0 if self.decided_by == "global" else self.task.workers
            task = replace(self.task, num_envs=copies, workers=workers)
            env: Any = make_batched(task, self._builder)
            self._layout = self._layout or [Layout.of(env)]
            if self.decided_by == "global":
                env = _SeededGlobals(env)
            self._envs[copies] = env
        return self._envs[copies]

    def _ends_later(self, seats: Seats, ids: np.ndarray, options: dict) -> bool:
        """Play one cut episode on alone. If it ends, allow all episodes twice its length."""
        if not self._may_play_on or self.max_steps >= self._longest:
            return False
        print(
            f"An episode has passed {self.max_steps:,} steps. Playing it on, for up to "
            f"{self._longest:,}. If episodes never end, set env.max_steps.",
            file=sys.stderr,
        )
        self._may_play_on = False
        with suppress(Enough):
            alone = self._play(seats, ids, self._longest, options | {"recorder": None})
            if not alone.cut_off:
                longer = 2 * max(int(alone.lengths[0]), self.max_steps)
                self.max_steps, self._may_play_on = min(longer, self._longest), True
        return self._may_play_on


class _SeededGlobals:
    """One environment, for which `random` and `np.random` follow the seed and serve nobody else."""

    def __init__(self, env: BatchedEnv) -> None:
        self._env = env
        self._states: tuple[Any, Any] = random.getstate(), np.random.get_state()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, indices: np.ndarray, seeds: np.ndarray) -> Observation:
        with self._own_generators():
            seed_globals(seeds[0])
            return self._env.reset(indices, seeds)

    def step(self, actions: np.ndarray) -> Step:
        with self._own_generators():
            return self._env.step(actions)

    @contextmanager
    def _own_generators(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        (own, numpy), self._states = self._states, (random.getstate(), np.random.get_state())
        random.setstate(own)
        np.random.set_state(numpy)

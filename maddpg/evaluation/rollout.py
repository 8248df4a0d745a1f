"""Playing seeded episodes without exploration."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from maddpg.acting.behaviour import LineUp
from maddpg.acting.script import Rule
from maddpg.acting.seating import Seats, behaviours_of
from maddpg.core.spaces.layout import Layout
from maddpg.envs.config import EnvConfig
from maddpg.envs.episodes import check_finite, copy_of, member_draws, splice
from maddpg.envs.factory import blame_env, is_isolated, make_batched, why_not_vectorized
from maddpg.envs.protocol import BatchedEnv
from maddpg.envs.registry import Builder
from maddpg.evaluation.config import MAX_STEPS
from maddpg.evaluation.record import Recorder
from maddpg.networks.network import CPU

VECTORIZED_COPIES, OTHER_COPIES, ISOLATED_COPIES = 256, 32, 2


class Enough(Exception):
    """What an `on_step` raises to get out of `play`."""


@dataclass
class Episodes:
    returns: np.ndarray  # (episodes, agents), undiscounted
    lengths: np.ndarray  # (episodes,)
    metrics: dict[str, np.ndarray]  # (episodes,) each; NaN where an episode gave none
    cut_off: int  # how many had not ended by `max_steps`
    costs: dict[str, np.ndarray] = field(default_factory=dict)  # (episodes, agents) each

    def spent(self, members: Sequence[int], limits: Iterable[str]) -> dict[str, np.ndarray]:
        """(episodes,) for each of a team's costs, and for each metric among the `limits`."""
        limited = {name: self.metrics[name] for name in limits if name in self.metrics}
        spent = {name: np.nan_to_num(x) for name, x in limited.items() if not np.isnan(x).all()}
        return spent | {name: costs[:, members].sum(1) for name, costs in self.costs.items()}


def copies_for(config: EnvConfig, episodes: int) -> int:
    """Enough to play `episodes` quickly."""
    fast = config.vectorized and why_not_vectorized(config) is None
    most = max(ISOLATED_COPIES if config.isolated else OTHER_COPIES, config.workers)
    waves = math.ceil(episodes / (VECTORIZED_COPIES if fast else most))
    return math.ceil(episodes / waves)


def make_env(config: EnvConfig, episodes: int, builder: Builder | None = None) -> BatchedEnv:
    config = replace(config, isolated=is_isolated(config, builder))
    return make_batched(replace(config, num_envs=copies_for(config, episodes)), builder)


def step_limit(config: EnvConfig, given: int | None = None) -> int:
    return given or max(MAX_STEPS, config.max_steps or 0)


def play(
    env: BatchedEnv,
    seats: Seats,
    seeds: np.ndarray,
    max_steps: int = MAX_STEPS,
    on_step: Callable[[], None] = lambda: None,
    overrule: tuple[Rule, np.ndarray] | None = None,
    recorder: Recorder | None = None,
) -> Episodes:
    """One episode for each seed, every one to its end, so that short ones are not favoured.

    `overrule` is a rule, and the action columns in which it replaces the seats wherever it answers.
    """
    layout, count = Layout.of(env), len(seeds)
    line_up = LineUp(behaviours_of(seats, layout), layout, env.num_envs, CPU)
    draws = member_draws(seeds, len(layout.names))
    # Copies with nothing left to play write to a spare last entry.
    returns, lengths = np.zeros((count + 1, len(layout.names))), np.zeros(count + 1, int)
    cut_off = np.zeros(count + 1, bool)
    metrics: dict[str, np.ndarray] = {}
    costs: dict[str, np.ndarray] = {}
    playing, started = np.arange(env.num_envs).clip(max=count), env.num_envs
    with blame_env("in reset()"):
        current = copy_of(env.reset(np.arange(env.num_envs), seeds[playing % count]))
    ended: np.ndarray = np.arange(env.num_envs)
    while True:
        on_step()
        check_finite(layout, current, None, "in evaluation")  # it may come from a reset
        actions = line_up.act(current, draws[playing % count])
        if overrule:
            overrule[0].start_episodes(ended)
            advice = overrule[0].advise(current)
            actions = np.where(overrule[1] & ~np.isnan(advice), advice, actions)
        with blame_env("in step()"):
            step = env.step(layout.to_env_units(actions))
        check_finite(layout, step.observation, step.rewards, "in evaluation")
        if recorder:
            stops = lengths[playing] + 1 >= max_steps
            recorder.add(playing, lengths[playing], current, actions, step, stops)
        for name, values in step.costs.items():
            if name not in costs:
                costs[name] = np.zeros_like(returns)
            costs[name][playing] += values
        current = copy_of(step.observation)
        returns[playing] += step.rewards
        lengths[playing] += 1
        lengths[count] = 0
        ended = np.flatnonzero(current.over | (lengths[playing] >= max_steps))
        if not len(ended):
            continue
        cut_off[playing[ended]] = ~current.over[ended]
        for name, values in step.metrics.items():
            metrics.setdefault(name, np.full(count + 1, np.nan))[playing[ended]] = values[ended]
        playing[ended] = np.arange(started, started + len(ended)).clip(max=count)
        started += len(ended)
        if (playing == count).all():
            metrics = {name: values[:-1] for name, values in metrics.items()}
            costs = {name: values[:-1] for name, values in costs.items()}
            return Episodes(returns[:-1], lengths[:-1], metrics, int(cut_off[:-1].sum()), costs)
        line_up.start_episodes(ended)
        with blame_env("in reset()"):
            splice(current, ended, env.reset(ended, seeds[playing[ended] % count]))

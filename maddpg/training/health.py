"""Telling the user, in one line, that a run is not learning and what to try.

docs/troubleshooting.md gives the rules in words.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from maddpg.core.errors import EnvError
from maddpg.envs.teams import is_zero_sum, opposition
from maddpg.evaluation.verdict import is_over
from maddpg.learning.algorithm import Algorithm
from maddpg.settings.config import Config
from maddpg.training.assembly import Assembly
from maddpg.training.run import Run

PATIENCE = 3  # records or validations in a row, so that a passing dip stays quiet
SATURATED = 0.85  # of Box actions, at a bound
STUCK_OUTPUT = 4  # before tanh, whose slope there is 0.001. Full throttle by choice needs under 3
IMPOSSIBLE = 3  # times the largest value that the rewards allow
FEWEST_EPISODES = 5  # that can tell a policy from random play


class Health:
    def __init__(self, run: Run) -> None:
        self.run, self.state, self.warn, self.env = run, run.state, run.warn, run.config.env
        self.algorithms = list(run.parts.algorithms.values())

    def check_record(self, record: Mapping[str, Any]) -> None:
        for algorithm in self.algorithms:
            team, limit = algorithm.names[0], algorithm.largest_value()
            name, share = _largest(record, "saturation", algorithm.names)
            stuck = share >= SATURATED and record[f"output_size/{name}"] > STUCK_OUTPUT
            if self._persists(f"saturated/{team}", stuck):
                self.warn(
                    "saturated",
                    f"The actions of '{name}' are saturated: {share:.0%} are stuck at a bound. "
                    f"Try {_scaled(algorithm) or _times(algorithm, 'logit_penalty', 10, 0.01)}.",
                )
            name, value = _largest(record, "predicted_return", algorithm.names)
            if self._persists(f"diverged/{team}", value > IMPOSSIBLE * limit > 0):
                self.warn(
                    "diverged",
                    f"The critic of '{name}' diverges: its values reach {value:.3g}, and the "
                    f"rewards allow {limit:.3g}. Try {_times(algorithm, 'critic_lr', 0.3)}.",
                )

    def check_episodes(self, ended: range, recent: np.ndarray) -> None:
        """`ended` numbers the episodes whose returns have just been added to `recent`."""
        self._check_teams(ended, recent)
        if ended[-1] >= 2 * self.env.num_envs:
            self._check_reported()

    def _check_teams(self, ended: range, recent: np.ndarray) -> None:
        """Stop if rivals are scored as one team, and warn if they may be."""
        context, env = self.algorithms[0].context, self.env
        # The first episodes to end are the shortest, and skilled teammates may share a fixed prize.
        typical = max(50, 2 * env.num_envs) in ended and not context.warm_start
        if not (typical or any(n in (12, 25, 50) or n % 100 == 0 for n in ended)):
            return
        certain = not env.teams and is_zero_sum(recent)
        if not (certain or typical) or "opposed" in self.state.warnings:
            return
        if found := opposition(context.teams, context.layout.names, recent):
            if not certain:
                return self.warn("opposed", found)
            self.state.warnings["opposed"] = found
            raise EnvError(f'{found} If one team is meant, say so: "env.teams.all=[*]"')

    def _check_reported(self) -> None:
        if not (unreported := self.run.parts.collector.meter.unreported):
            self.run.withdraw("unreported")  # it was rare
            return
        self.warn(
            "unreported",
            f"env.limits.{unreported[0]} limits nothing: the environment has reported no such cost "
            f"or metric. Give it at each step as infos[agent]['cost'] = {{'{unreported[0]}': x}}.",
        )

    def check_end(self) -> None:
        self._check_reported()
        if not self.run.parts.can_play:
            self.warn("no_simulator", "The policy has no score: the environment has spaces alone.")
        self.run.withdraw("no_update")
        idle = [each.names[0] for each in self.algorithms if not each.updates[0]]
        if idle and not self.run.parts.pretraining:
            self.warn(
                "no_update",
                f"The run ended before the first update of '{idle[0]}', so its team has learned "
                "nothing. Raise train.steps.",
            )

    def check_validation(self, score: float) -> None:
        """Has it lost over half of a clear lead over random play?"""
        random, peak = np.array(self.state.random_scores or []), self.state.best_score
        if not (len(random) and self._is_alone()) or peak is None:
            return
        lead = peak - random.mean()
        if self._persists("collapsed", lead > 2 * random.std() and peak - score > lead / 2):
            self.warn(
                "collapsed",
                f"The score has collapsed to {score:.4g} from a peak of {peak:.4g}, which "
                f"policies/best keeps. Try {_times(self.algorithms[0], 'critic_lr', 0.3)}.",
            )

    def check_result(
        self, scores: np.ndarray, random: np.ndarray | None, costs: Mapping[str, Any]
    ) -> None:
        """`random` play had the same episodes, so luck cancels in pairs."""
        self.run.withdraw("limits")
        if over := [f"env.limits.{name}" for name, cost in costs.items() if is_over(cost)]:
            self.warn("limits", f"The mean cost of the test episodes is over {', '.join(over)}.")
        if random is None or not self._is_alone() or len(scores) < FEWEST_EPISODES:
            return
        gains, algorithm = scores - random, self.algorithms[0]
        if gains.mean() > 2 * gains.std(ddof=1) / len(gains) ** 0.5:
            self.run.withdraw("random")
        else:
            self.warn(
                "random",
                f"The policy is no better than random play, within the noise: {scores.mean():.4g} "
                f"against {random.mean():.4g}. Try {_scaled(algorithm) or 'more train.steps'}, "
                "and see docs/troubleshooting.md.",
            )

    def _is_alone(self) -> bool:
        """Against an opponent that learns too, or under limits, a low score is no fault."""
        return len(self.algorithms) == 1 and not self.env.limits

    def _persists(self, kind: str, holds: bool) -> bool:
        streaks = self.state.streaks
        streaks[kind] = streaks.get(kind, 0) + 1 if holds else 0
        return streaks[kind] >= PATIENCE


def too_short(config: Config, parts: Assembly) -> str | None:
    """A warning, if it is plain at the start that the run will end before it learns."""
    for algorithm in () if parts.pretraining else parts.algorithms.values():
        key, steps = algorithm.first_update()
        if steps > config.train.steps:
            return (
                f"This run will end before its first update, at step {steps:,}. Raise train.steps, "
                f"or lower {key}."
            )
    return None


def _largest(record: Mapping[str, Any], metric: str, names: Sequence[str]) -> tuple[str, float]:
    sizes = {name: abs(record.get(f"{metric}/{name}", 0)) for name in names}
    return max(sizes.items(), key=lambda item: item[1])


def _scaled(algorithm: Algorithm) -> str | None:
    fixed = getattr(algorithm.settings, "reward_scale", "auto") != "auto"
    return "agent.reward_scale=auto" if fixed else None


def _times(algorithm: Algorithm, key: str, factor: float, least: float = 0) -> str:
    now: Any = getattr(algorithm.settings, key, "auto")
    return f"agent.{key}={least if now == 'auto' else max(factor * now, least):.2g}"

"""The tasks by which defaults are chosen. All but Tennis are given by their `env.id` alone."""

from typing import Any, NamedTuple

import numpy as np

from maddpg.acting.script import Script
from maddpg.benchmark.bands import Cooling, Towers
from maddpg.benchmark.everyday import Batteries, Inventory, Traffic

GAIN_SHARE, COST_MARGIN = 0.95, 0.03  # of a rule's gain over doing nothing, and of its cost
WORST_COST = 0.5  # a cost so far above the rule's counts as no gain, whatever idling costs


class Task(NamedTuple):
    env: str
    steps: int
    target: float | Script  # a score, or a player to match on the same episodes
    settings: dict[str, Any] = {}
    idle: Script | None = None  # makes `target` a rule, and takes the place of random play
    enough: float = np.inf  # a validation score that leaves nothing to learn
    solved_by: float | None = None  # an episode

    def scale(self, floor: float, target: float) -> tuple[float, float]:
        """The scores that count as 0 and 1, from those of random or idle play and of `target`."""
        if self.idle is None:
            return floor, target
        bar = max(floor + GAIN_SHARE * (target - floor), target - COST_MARGIN * abs(target))
        return max(floor, target - WORST_COST * abs(target)), bar


def _everyday(task: Any) -> Task:
    return Task(f"{task.__module__}:{task.__name__}", 100_000, task.heuristic, idle=task.idle)


def _puzzle(name: str, steps: int, best: float = 1, **settings: Any) -> Task:
    often = {"train.eval_every": 2000, "train.eval_episodes": 50}
    return Task(f"maddpg.benchmark.{name}", steps, 0.9 * best, often | settings, enough=0.97 * best)


def _probe(**units: float) -> Task:
    return _puzzle("probe:Probe", 30_000, units.get("reward_unit", 1), env={"kwargs": units})


def _tennis(key: str, solved_by: float) -> Task:
    return Task(
        "tennis", 60_000, 0.5, {key: False, "train.stop_when_solved": True}, solved_by=solved_by
    )


TASKS = {
    "probe": _probe(),
    "probe_tiny_rewards": _probe(reward_unit=1e-3),
    "probe_huge_rewards": _probe(reward_unit=1e6),
    "probe_far_observations": _probe(view_unit=1e3, view_offset=1e4),
    "signal": _puzzle("games:Signal", 30_000),
    "cues": _puzzle(
        "games:Recall", 100_000, env={"kwargs": {"delay": 7, "cues": 3}}, agent={"memory": "gru"}
    ),
    "tennis": Task("tennis", 60_000, 2.6, solved_by=400),
    "tennis_no_velocity": _tennis("env.kwargs.ball_velocity", 520),
    "tennis_unshared": _tennis("agent.share_parameters", np.inf),
    "lunar_lander": Task("LunarLanderContinuous-v3", 150_000, 200),
    "acrobot": Task("Acrobot-v1", 100_000, -100),
    "half_cheetah": Task("mamujoco/HalfCheetah", 150_000, 5000, {"env.kwargs.agent_conf": "2x3"}),
    "hopper": Task("mamujoco/Hopper", 150_000, 2500, {"env.kwargs.agent_conf": "3x1"}),
    "batteries": _everyday(Batteries),
    "inventory": _everyday(Inventory),
    "traffic": _everyday(Traffic),
    "cooling": _everyday(Cooling),
    "towers": _everyday(Towers),
}

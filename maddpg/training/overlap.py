"""Saying so, where an environment leaves a run no test episodes that are new to it."""

import numpy as np

from maddpg.core.errors import hide
from maddpg.evaluation.arena import Arena
from maddpg.evaluation.repeats import shared
from maddpg.evaluation.rollout import Episodes
from maddpg.settings.config import Config
from maddpg.training.collector import Collector

REMEDY = "To hold some out, list them in env.scenarios."


def describe(
    config: Config, arena: Arena, test: Episodes, collector: Collector, validation: np.ndarray
) -> str | None:
    """`validation` has the first observations of its episodes, as `Starts` holds them."""
    count, scenarios = len(test.lengths), config.env.scenarios
    elsewhere = bool(config.train.eval_kwargs)  # where a like start may lead to another episode
    flatters = "so the score may flatter."
    if met := shared(test.starts, collector.logged_starts.sums):
        log = hide(str(config.init))
        return f"{met} of {count} test episodes begin as one in {log} does, {flatters} {REMEDY}"
    if arena.decided_by == "order" and not scenarios.has_options:
        return (
            "The environment ignores reset's seed, and every instance plays the same episodes in "
            f"order. Training, validation and the test share them, {flatters} {REMEDY}"
        )
    if not scenarios.test and scenarios.played("test"):
        return f"env.scenarios.test is empty, so the test repeats scenarios, {flatters}"
    if scenarios.test and not scenarios.validation and scenarios.played("validation"):
        return "env.scenarios.validation is empty, so training's scenarios picked policies/best."
    training = np.zeros(0) if elsewhere else collector.starts.sums
    for source, starts in ("training", training), ("validation", validation):
        if met := shared(test.starts, starts):
            return (
                f"{met} of {count} test episodes begin as one of {source} did, {flatters} {REMEDY}"
            )
    if 1 < test.distinct < count and not scenarios.test and not elsewhere:
        return (
            f"Only {test.distinct} of {count} test episodes differ, so training has probably met "
            f"them too. {REMEDY}"
        )
    return None

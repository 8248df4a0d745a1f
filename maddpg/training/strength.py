"""Whether opposed teams are getting stronger, which their score against each other cannot show."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.special import stdtrit

from maddpg.acting.policy import Policy
from maddpg.evaluation.exploitability import MOST_HISTORIES, GameTree, NotExact
from maddpg.settings.config import scored_env
from maddpg.settings.teams import actor_networks
from maddpg.training.evaluator import Evaluator

CHANCE = 1e-4  # of one false warning. A run makes this test many times
FEWEST_EPISODES = 5
HISTORIES_A_SECOND = 1000  # of the budget, so that a walk takes a thirtieth of it


class Strength:
    def __init__(self, evaluator: Evaluator, warn: Callable[[str, str], None]) -> None:
        self.evaluator, self.warn = evaluator, warn

    def measure(self, policy: Policy, folder: Path, since: int, last: bool) -> dict[str, float]:
        """For the record of a validation. The one before it was at step `since`."""
        parts = self.evaluator.parts
        if not parts.rivals:
            return {}
        steps, record = parts.context.progress.steps, {}
        names = (path.name.removeprefix("step_") for path in folder.glob("step_*"))
        if earlier := sorted(n for n in map(int, filter(str.isdecimal, names)) if n < steps):
            halfway = min(earlier, key=lambda step: abs(step - steps / 2))
            leads = {step: self._lead(policy, folder, step) for step in {halfway, earlier[-1]}}
            for label, step in ("halfway", halfway), ("latest", earlier[-1]):
                if (lead := leads[step]) is not None:
                    record[f"lead_over_snapshot/{label}"] = lead
        # A history costs about a fifth of a step, so a large game is measured less often.
        if (tree := self._tree) and (last or steps // tree.size > since // tree.size):
            with suppress(NotExact):
                record["exploitability"] = tree.exploitability(policy).mean
        return record

    def _lead(self, policy: Policy, folder: Path, step: int) -> float | None:
        """Half of: our team against their old one, less our old team against theirs."""
        evaluator, rivals = self.evaluator, self.evaluator.parts.rivals
        past = Policy.load(folder / f"step_{step}", actor_networks(evaluator.config))
        if (ours := evaluator.duel(policy, dict.fromkeys(rivals, past))) is None:
            return None
        if (theirs := evaluator.duel(past, dict.fromkeys(rivals, policy))) is None:
            return None
        leads, steps = (ours - theirs) / 2, evaluator.parts.context.progress.steps
        if len(leads) >= FEWEST_EPISODES:
            error = leads.std(ddof=1) / np.sqrt(len(leads))
            if leads.mean() < stdtrit(len(leads) - 1, CHANCE) * error:
                self.warn(
                    "circling",
                    f"At step {steps:,} the policy loses to its own "
                    f"snapshot of step {step:,}, by {-leads.mean():.3g} an episode, so the teams "
                    "may be going in circles. See docs/troubleshooting.md.",
                )
        return float(leads.mean())

    @cached_property
    def _tree(self) -> GameTree | None:
        config = self.evaluator.config
        seconds = min(config.train.max_seconds or np.inf, max(config.train.steps / 100, 30))
        affordable = HISTORIES_A_SECOND * seconds
        with suppress(NotExact):
            return GameTree(scored_env(config), int(min(affordable, MOST_HISTORIES)))
        return None

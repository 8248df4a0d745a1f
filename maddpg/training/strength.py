"""Whether opposed teams are getting stronger, which their score against each other cannot show."""

from contextlib import suppress
from functools import cached_property

import numpy as np
from scipy.special import stdtrit

from maddpg.acting.policy import Policy
from maddpg.evaluation.exploitability import MOST_HISTORIES, GameTree, NotExact
from maddpg.settings.config import scored_env
from maddpg.settings.teams import actor_networks
from maddpg.training.evaluator import Evaluator
from maddpg.training.run import Run

CHANCE = 1e-4  # of one false warning. A run makes this test many times
FEWEST_EPISODES = 5
HISTORIES_A_SECOND = 1000  # of the budget, so that a walk takes a thirtieth of it


class Strength:
    def __init__(self, run: Run, evaluator: Evaluator) -> None:
        self.run, self.evaluator = run, evaluator

    def measure(self, policy: Policy, last: bool) -> dict[str, float]:
        """For the record of a validation."""
        run, record = self.run, dict[str, float]()
        if not run.parts.rivals:
            return record
        steps, since, folder = run.progress.steps, run.state.evaluated, run.folder.policies
        names = (path.name.removeprefix("step_") for path in folder.glob("step_*"))
        if earlier := sorted(n for n in map(int, filter(str.isdecimal, names)) if n < steps):
            halfway = min(earlier, key=lambda step: abs(step - steps / 2))
            leads = {step: self._lead(policy, step) for step in {halfway, earlier[-1]}}
            for label, step in ("halfway", halfway), ("latest", earlier[-1]):
                if (lead := leads[step]) is not None:
                    record[f"lead_over_snapshot/{label}"] = lead
        # A history costs about a fifth of a step, so a large game is measured less often.
        if (tree := self._tree) and (last or steps // tree.size > since // tree.size):
            with suppress(NotExact):
                record["exploitability"] = tree.exploitability(policy).mean
        return record

    def _lead(self, policy: Policy, step: int) -> float | None:
        """Half of: our team against their old one, less our old team against theirs."""
        evaluator, rivals = self.evaluator, self.run.parts.rivals
        past = Policy.load(
            self.run.folder.policies / f"step_{step}", actor_networks(self.run.config)
        )
        if (ours := evaluator.duel(policy, dict.fromkeys(rivals, past))) is None:
            return None
        if (theirs := evaluator.duel(past, dict.fromkeys(rivals, policy))) is None:
            return None
        leads, steps = (ours - theirs) / 2, self.run.progress.steps
        if len(leads) >= FEWEST_EPISODES:
            error = leads.std(ddof=1) / np.sqrt(len(leads))
            if leads.mean() < stdtrit(len(leads) - 1, CHANCE) * error:
                self.run.warn(
                    "circling",
                    f"At step {steps:,} the policy loses to its own "
                    f"snapshot of step {step:,}, by {-leads.mean():.3g} an episode, so the teams "
                    "may be going in circles. See docs/troubleshooting.md.",
                )
        return float(leads.mean())

    @cached_property
    def _tree(self) -> GameTree | None:
        config = self.run.config
        seconds = min(config.train.max_seconds or np.inf, max(config.train.steps / 100, 30))
        affordable = HISTORIES_A_SECOND * seconds
        with suppress(NotExact):
            return GameTree(scored_env(config), int(min(affordable, MOST_HISTORIES)))
        return None

"""Validating a run as it goes, and keeping the best of its policies."""

import shutil

import numpy as np

from maddpg.acting.policy import Policy
from maddpg.core.errors import EnvError
from maddpg.runs.folder import read_summary
from maddpg.settings.config import plain
from maddpg.settings.stored import may_have_changed, read_config
from maddpg.training.evaluator import Evaluator, standard_error
from maddpg.training.health import Health
from maddpg.training.run import Run
from maddpg.training.start import needs_no_simulator
from maddpg.training.strength import Strength

ENDED_IN_ORDER = ("finished", "interrupted")  # otherwise policies/best may be past the checkpoint
SHORTFALL = 1e-3  # of a score: the least by which it is said to be below the baseline's


class Selection:
    def __init__(self, run: Run, evaluator: Evaluator, health: Health) -> None:
        self.run, self.state, self.evaluator, self.health = run, run.state, evaluator, health
        self.strength, self._was_killed = Strength(run, evaluator), False

    def resume(self, same_code: bool, only_score: bool, has_callbacks: bool) -> None:
        """Find which of a restored run's scores still hold."""
        run, state = self.run, self.state
        if "distinct" not in (state.final or {}):  # up to format 6, verdicts could be false
            state.scored = -1
        before = read_summary(run.folder.path)
        had, now = plain(read_config(run.folder.path)["train"]), plain(run.config)["train"]
        self._was_killed = before.get("status") not in ENDED_IN_ORDER
        run.scored_since = before.get("scored_since", 0)
        if any(had[key] != now[key] for key in ("eval_opponent", "eval_kwargs")):
            run.scored_since = state.logged + 1
        if not same_code and may_have_changed(run.config):
            state.judged_by, same_goal = None, had == now and not has_callbacks
            if before.get("status") == "finished" and (only_score or same_goal):
                run.only_scores = True
                self.evaluator.allowance.seconds = np.inf  # the first scoring may have used it up

    def prepare(self) -> None:
        """Scores that were measured on other terms are measured again."""
        run, state, evaluator = self.run, self.state, self.evaluator
        changed, pretraining = state.judged_by != evaluator.terms, run.parts.pretraining
        if not (changed or self._was_killed):
            return
        state.scored, state.judged_by = -1, None  # in case this is interrupted
        if pretraining:
            pretraining.set_terms(evaluator.terms)
        if changed:
            self._play_references()
        if best := run.load_best():
            if result := evaluator.validate(best, False):
                state.best_score, state.best_excess = float(result.scores.mean()), result.excess
            evaluator.as_scored(best, result.samples if result else None).save(run.best)
        if (
            changed
            and (run.progress.steps or pretraining)
            and state.evaluated == run.progress.steps
        ):
            self.validate(False)
        state.judged_by = evaluator.terms

    def is_due(self, last: bool) -> bool:
        run, evaluated = self.run, self.state.evaluated
        return run.is_due(evaluated, self.evaluator.every) or (
            last and evaluated < run.progress.steps
        )

    def validate(self, last: bool) -> dict[str, float]:
        """Returns what the run's record is to say of it."""
        run, state, evaluator, steps = self.run, self.state, self.evaluator, self.run.progress.steps
        if not evaluator.count:
            return {}
        if not (result := evaluator.validate(policy := evaluator.policy(), last)):
            if last:
                self.retire_best()
            state.evaluated = steps
            return {}
        state.draws, score = result.samples, float(result.scores.mean())
        policy = evaluator.as_scored(policy, result.samples)
        record = {"eval_score": score, "eval_length": float(result.played.lengths.mean())}
        record |= self._beside_baseline(policy, result.scores)
        policy.save(run.folder.policies / "last")
        best = state.best_score
        if best is None or (-result.excess, score) >= (-state.best_excess, best):
            policy.save(run.best)
            state.best_score, state.best_excess = score, result.excess
        if state.evaluated < steps:  # scoring again is no further symptom
            self.health.check_validation(score)
        # Not one that a stop has brought, or a resumed run would differ from an unbroken one.
        if self.is_due(False):
            run.parts.after_validation(result.scores, result.costs)
        record |= self.strength.measure(policy, last)
        state.last_score, state.evaluated = score, steps
        known = {name: x[np.isfinite(x)] for name, x in result.played.metrics.items()}
        record |= {f"eval/{name}": float(x.mean()) for name, x in known.items() if len(x)}
        return record | {f"eval_cost/{name}": cost for name, cost in result.costs.items()}

    def retire_best(self) -> None:
        """Training has gone on without validation, so the run now stands for its last policy."""
        if (best := self.run.best).exists():
            kept = best.with_name(f"best_until_{self.state.evaluated}")
            shutil.rmtree(kept, ignore_errors=True)
            best.rename(kept)
        self.state.best_score = self.state.last_score = None

    def _play_references(self) -> None:
        """Random play, and the baseline, so that a fault in it shows at once."""
        config, evaluator = self.run.config, self.evaluator
        try:
            if config.train.eval_share:
                self.state.random_scores = None  # it plays only the test
                if config.train.baseline and evaluator.count:
                    evaluator.try_baseline(evaluator.policy())
            elif evaluator.count:
                self.state.random_scores = evaluator.random_scores()
                if config.train.baseline:
                    evaluator.baseline_scores(evaluator.policy())
        except EnvError as error:
            if not needs_no_simulator(config, error):
                raise
            self.run.parts.can_play, evaluator.count = False, 0

    def _beside_baseline(self, policy: Policy, scores: np.ndarray) -> dict[str, float]:
        self.state.last_shortfall = 0.0
        if (theirs := self.evaluator.baseline_scores(policy)) is None:
            return {}
        losses = theirs - scores
        if losses.mean() > max(standard_error(losses), SHORTFALL * abs(scores.mean())):
            self.state.last_shortfall = float(losses.mean())
        return {"baseline_score": float(theirs.mean())}

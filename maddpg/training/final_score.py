"""The final score, on test episodes that had no part in training or in choosing the policy."""

from typing import Any

import numpy as np

from maddpg.acting.policy import Policy
from maddpg.core.errors import hide
from maddpg.envs.scenarios import whole_laps
from maddpg.evaluation import trace
from maddpg.evaluation.comparison import by_scenario, costs_of
from maddpg.evaluation.record import Recorder
from maddpg.evaluation.repeats import shared
from maddpg.evaluation.rollout import Episodes
from maddpg.evaluation.statistics import estimate
from maddpg.training.evaluator import Evaluator
from maddpg.training.health import Health
from maddpg.training.run import Run

FEWEST = 2  # episodes that still give an interval
TESTING = 0.55  # of `train.eval_share`
LAST_SECONDS = 1  # for the test, even if a long round of updates has used up its time
REMEDY = "To hold some out, list them in env.scenarios."


def score_run(run: Run, evaluator: Evaluator, health: Health) -> None:
    """Score the policy that the run stands for, unless that has been done."""
    state = run.state
    run.withdraw("unchecked")
    if run.config.env.limits and not evaluator.count:
        run.warn("unchecked", "With train.eval_episodes=0, nothing has checked env.limits.")
    if not evaluator.count or state.scored == run.progress.steps:
        return
    policy = evaluator.policy()
    if len(run.parts.context.teams) == 1 and (best := run.load_best()):
        policy = evaluator.as_scored(best)
        policy.save(run.best)  # with all that masks have shown since
        _say_which_is_kept(run)
    result, scores, random_scores = _test(run, evaluator, policy) or (None, None, None)
    state.final, state.scored = result, run.progress.steps
    run.withdraw("unscored", "shared", "below_baseline")
    if result is None or scores is None:
        run.warn("unscored", "train.max_seconds left no time to finish an evaluation episode.")
        return
    if result["shared"]:
        run.warn("shared", result["shared"])
    if state.last_shortfall and state.last_score is not None:
        run.warn(
            "below_baseline",
            f"policies/last scores {state.last_score:.4g} in validation, which is below the "
            f"baseline's {state.last_score + state.last_shortfall:.4g}.",
        )
    health.check_result(scores, random_scores, result["costs"])


def _test(
    run: Run, evaluator: Evaluator, policy: Policy
) -> tuple[dict[str, Any], np.ndarray, np.ndarray | None] | None:
    """What a summary says of it, its scores, and random play's. None, if there is no time."""
    score, arena, baseline = run.parts.score, evaluator.arena, evaluator.baseline
    recorder, sides = Recorder(arena.layout, 1, observations=False), [evaluator.side(policy)]
    if baseline:
        sides.append(evaluator.side(policy, baseline) | {"recorder": recorder})
    count = _affordable(evaluator, len(sides) + 1)
    (run.folder.path / trace.KEPT).unlink(missing_ok=True)
    if not (played := evaluator.play(sides, "test", count)):
        return None
    own, ids = played[0], arena.ids("test", count)
    theirs = played[1] if evaluator.baseline_has_played() else None
    evaluator.check_ends(own)
    for name in run.parts.collector.meter.costs:  # some report a cost only when it is not 0
        own.costs.setdefault(name, np.zeros_like(own.returns))
    result: dict[str, Any] = estimate(score(own.returns), own.units) | {"episodes": count}
    result |= {"distinct": own.distinct, "cut_off": own.cut_off}
    listed = bool(arena.task.scenarios.played("test"))
    result["costs"] = costs_of(own, ids, score, run.config.env.limits, listed)
    result["shared"] = _overlap(run, evaluator, own)
    if arena.task.scenarios.test:
        result["scenarios"] = by_scenario(arena.task.scenarios, ids, score, own, theirs)
    if baseline and theirs:
        result["baseline"] = baseline.beside(own, theirs, score, arena.are_paired(own, theirs))
        course = trace.trace_of(recorder, arena.teams[run.parts.scored_team])
        kept = trace.Kept(baseline.name, int(ids[0]), trace.task_of(arena.task), course)
        kept.save(run.folder.path)
    random = evaluator.play([evaluator.side(None)], "test", count)
    random_scores = score(random[0].returns) if random else None
    result["random"] = None if random_scores is None else float(random_scores.mean())
    return result, score(own.returns), random_scores


def _affordable(evaluator: Evaluator, sides: int) -> int:
    """The test episodes for each side. A list that the user gave is played whole."""
    allowance, scenarios = evaluator.allowance, evaluator.arena.task.scenarios
    count, wave = evaluator.test_episodes(), evaluator.count
    if scenarios.test:
        return count
    wanted = min(sides * count, allowance.by_steps(TESTING))
    count = allowance.in_time(wanted, max(allowance.left, LAST_SECONDS)) // sides
    count -= count % wave if count > wave else 0  # parallel environments play in whole waves
    return whole_laps(scenarios, "test", max(count, FEWEST))


def _say_which_is_kept(run: Run) -> None:
    best, last = run.state.best_score, run.state.last_score
    if best is None or last is None or best == last:
        return
    steps = [x["env_steps"] for x in run.folder.read_metrics() if x.get("eval_score") == best]
    when = f", of step {steps[-1]:,}" if steps else ""
    why = "scored lower" if last < best else "was over a limit"
    run.note(f"The run stands for policies/best{when}: its last policy {why} in validation.")


def _overlap(run: Run, evaluator: Evaluator, test: Episodes) -> str | None:
    """A warning, if the environment leaves the run no test episodes that are new to it."""
    config, collector = run.config, run.parts.collector
    count, scenarios = len(test.lengths), config.env.scenarios
    elsewhere = bool(config.train.eval_kwargs)  # where a like start may lead to another episode
    flatters = "so the score may flatter."
    if met := shared(test.starts, collector.logged_starts.sums):
        log = hide(str(config.init))
        return f"{met} of {count} test episodes begin as one in {log} does, {flatters} {REMEDY}"
    if evaluator.arena.decided_by == "order" and not scenarios.has_options:
        return (
            "The environment ignores reset's seed, and every instance plays the same episodes in "
            f"order. Training, validation and the test share them, {flatters} {REMEDY}"
        )
    if not scenarios.test and scenarios.played("test"):
        return f"env.scenarios.test is empty, so the test repeats scenarios, {flatters}"
    if scenarios.test and not scenarios.validation and scenarios.played("validation"):
        return "env.scenarios.validation is empty, so training's scenarios picked policies/best."
    training = np.zeros(0) if elsewhere else collector.starts.sums
    for source, starts in ("training", training), ("validation", evaluator.validation_starts):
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

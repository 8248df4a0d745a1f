"""The training loop."""

import shutil
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np

from maddpg.acting.policy import Policy
from maddpg.acting.policy_files import DESCRIPTION
from maddpg.core.errors import EnvError, MaddpgError, NotFiniteError
from maddpg.core.user_code import UserCodeError, blame
from maddpg.evaluation.arena import Arena
from maddpg.evaluation.baseline import Baseline
from maddpg.runs.checkpoint import Checkpoint
from maddpg.runs.folder import RunFolder, read_summary, versions
from maddpg.runs.observers import Observer
from maddpg.settings.config import Config, plain
from maddpg.settings.stored import may_have_changed, read_config
from maddpg.settings.teams import actor_networks
from maddpg.training.allowance import Allowance
from maddpg.training.assembly import Assembly, needs_no_simulator
from maddpg.training.callbacks import Callbacks
from maddpg.training.evaluator import Evaluator, Validation
from maddpg.training.health import Health
from maddpg.training.run_state import RunState
from maddpg.training.stopping import Interrupted, StopSignals
from maddpg.training.streams import set_aside
from maddpg.training.strength import Strength
from maddpg.training.terms import score_meaning, scored_with

WINDOW = 100  # training episodes in the score
ENDED_IN_ORDER = ("finished", "interrupted")  # otherwise policies/best may be past the checkpoint
CLOCK_STEP = 0.02  # of a time limit, by which schedules follow it
REWIND_SHARE = 0.2  # of the steps so far, in which a schedule could go back to its start
SNAPSHOTS = 10
SHORTFALL = 1e-3  # of a score: the least by which it is said to be below the baseline's
MIN_SAVE_SECONDS = 60
SAVE_RATIO = 40  # by default a save waits for this many times as long as the last one took


class Trainer:
    def __init__(
        self,
        config: Config,
        parts: Assembly,
        folder: RunFolder,
        arena: Arena,
        observers: Sequence[Observer],
        callbacks: Callbacks,
        baseline: Baseline | None,
    ) -> None:
        self.config, self.parts, self.folder = config, parts, folder
        self.observers, self.callbacks = observers, callbacks
        self.progress, self.run_state = parts.context.progress, RunState()
        self.recent = np.zeros((WINDOW, len(parts.context.layout.names)))  # a ring of returns
        self.checkpoint = Checkpoint(lambda: folder.checkpoint)
        self.signals = StopSignals()
        parts.context.announce = cache(self.note)  # once, though each team's algorithm says it
        allowance = Allowance(config.train, parts.collector, self._clock, self.signals.check)
        self.evaluator = Evaluator(config, parts, baseline, arena, allowance, self.warn)
        self.strength = Strength(self.evaluator, self.warn)
        self.health = Health(list(parts.algorithms.values()), config.env, self.run_state, self.warn)
        self._next_save, self._meaning = MIN_SAVE_SECONDS, score_meaning(config, parts)
        self.run_state.draws, self._was_killed = self.evaluator.first_guess, False
        self._only_scores = False  # the run had finished, and is not to train on
        self._scored_since = 0  # validations before this step had another opponent or task
        if parts.pretraining:  # it has something to show at step 0
            self.run_state.logged = self.run_state.evaluated = -1

    def run(self) -> None:
        self._start = time.perf_counter() - self.run_state.seconds
        self._next_save += int(self.run_state.seconds)
        with self.signals:
            try:
                with self._aside():
                    self._prepare_evaluation()
                self._apprentice()
                self._loop()
            except (Interrupted, EnvError, UserCodeError):
                self.save()
                raise

    def _apprentice(self) -> None:
        while (own := self.parts.pretraining) and not own.is_over:
            counted, timed = self._spent()
            if own.wants_lesson(counted, timed):
                self._count(self.parts.step())
            else:
                if not own.stage.copied:
                    self.note(f"Learning from {own.stage.rows:,} steps of init")
                with blame("Learning from init", MaddpgError):
                    own.practise(timed // CLOCK_STEP * CLOCK_STEP)
            if self.run_state.seconds >= self._next_save:
                self.save()
            self.signals.check()

    def _loop(self) -> None:
        """Each stage catches up with the step count, so the loop can resume from any stage."""
        train, progress, run_state = self.config.train, self.progress, self.run_state
        while True:
            counted, timed = self._spent()
            # In coarse steps, so that a generous time limit leaves a seed's result as it is.
            progress.spent = max(progress.spent, counted, timed // CLOCK_STEP * CLOCK_STEP)
            self.parts.learn()
            for kind, message in self.parts.collector.findings.items():
                self.warn(kind, message)
            solved = train.stop_when_solved and run_state.solved_episode is not None
            done = self._report(max(counted, timed) >= 1 or solved or self._only_scores)
            if self._snapshot_is_due():
                self.policy().save(self.folder.policies / f"step_{progress.steps}")
                run_state.snapshot, run_state.snapshot_share = progress.steps, progress.share
            if done:
                self.health.check_end(self.parts.can_play, self.parts.collector.meter.unreported)
                with self._aside():
                    self._score()
            if done or self._save_is_due():
                self.save()
            if done:
                return
            self.signals.check()
            self._count(self.parts.step())
            # This shows only after a budget was raised: rates that had fallen come back gently.
            progress.spent -= self.parts.collector.env.num_envs / (REWIND_SHARE * progress.steps)

    def policy(self) -> Policy:
        with self._aside():  # copying a user's network builds one
            policy = self.parts.policy(plain(self.config.env))
        return self.evaluator.as_scored(policy, self.run_state.draws)

    def summary(self, status: str, error: str | None = None) -> dict[str, Any]:
        run_state = self.run_state
        current = (
            run_state.scored == self.progress.steps and run_state.judged_by == self.evaluator.terms
        )
        final = (run_state.final if current else None) or {}
        baseline = final.get("baseline")
        return {
            "status": status,
            "error": error,
            **self._counters(),
            **({"random_score": final["random"]} if final else {}),
            "eval_score": final.get("mean"),
            "eval_interval": [final["low"], final["high"]] if final else None,
            "eval_episodes": final.get("episodes", 0),
            "eval_distinct_episodes": final.get("distinct", 0),
            "eval_cut_off": final.get("cut_off", 0),
            "scenarios": final.get("scenarios", []),
            "baseline_score": baseline and baseline["baseline"],
            "baseline": baseline,
            "costs": final.get("costs", {}),
            "can_play": self.parts.can_play,
            "best_eval_score": run_state.best_score,
            "best_eval_excess": run_state.best_excess,
            "last_eval_score": run_state.last_score,
            "score_meaning": self._meaning,
            "scored_with": scored_with(
                self.config, self.parts, self.evaluator.arena, final.get("episodes", 0)
            ),
            "scored_since": self._scored_since,
            "warnings": list(run_state.warnings.values()),
            "checkpoint_steps": self.checkpoint.values.get("ledger", {}).get("saved"),
            "solved_episode": run_state.solved_episode,
            "solved_seconds": run_state.solved_seconds,
            "device": str(self.parts.context.device),
            "versions": versions(),
        }

    def save(self) -> None:
        began, parts, policy = self._clock(), self.parts, self.policy()
        for algorithm in parts.algorithms.values():
            if not algorithm.is_finite():
                step, names = self.progress.steps, ", ".join(algorithm.names)
                raise NotFiniteError(f"The weights of {names} are not finite at step {step}.")
        self.run_state.saved = self.progress.steps
        self.folder.sync_metrics()
        history = {"history": np.array(parts.collector.history)}
        packed = {"packed": parts.context.replay.packed_state()}
        self.checkpoint.save(self._state() | self._replay_state() | history | packed)
        policy.save(self.folder.policies / "last")
        if not self.evaluator.count and self.progress.steps > self.run_state.evaluated:
            self._retire_best()
        self.folder.write_summary(self.summary("running"))
        self._next_save = int(
            self._clock() + max(MIN_SAVE_SECONDS, SAVE_RATIO * (self._clock() - began))
        )

    def restore(self, same_code: bool = False, only_score: bool = False) -> None:
        """Go on from the checkpoint, if there is one. `same_code`: this process left it."""
        if self.checkpoint.exists():
            self.checkpoint.restore(self._state())
            self.checkpoint.restore(self._replay_state())
            self.parts.context.replay.restore_packed(
                self.checkpoint.tensor, self.checkpoint.version > 5
            )
            history = list(self.checkpoint.tensor("history").numpy().copy())
            if lost := self.parts.collector.restore_episodes(history):
                self.note(
                    f"The environment is not deterministic: {lost} unfinished episodes did not "
                    "replay from their seeds and actions, so they start afresh."
                )
        elif self.folder.has_work():
            raise MaddpgError(
                f"{self.checkpoint.state_file} is missing, so the run cannot go on. To start a new "
                f"run from its policy, pass init={self.folder.path}"
            )
        if "distinct" not in (
            self.run_state.final or {}
        ):  # up to format 6, verdicts could be false
            self.run_state.scored = -1
        before, had = read_summary(self.folder.path), read_config(self.folder.path)["train"]
        self._was_killed = before.get("status") not in ENDED_IN_ORDER
        self._scored_since = before.get("scored_since", 0)
        had, now = plain(had), plain(self.config)["train"]
        if any(had[key] != now[key] for key in ("eval_opponent", "eval_kwargs")):
            self._scored_since = self.run_state.logged + 1
        if not same_code and may_have_changed(self.config):
            self.run_state.judged_by = None
            same_goal = had == now and not self.callbacks
            if before.get("status") == "finished" and (only_score or same_goal):
                self._only_scores = True
                self.evaluator.allowance.seconds = np.inf  # the first scoring may have used it up
        if not self.folder.rewind_metrics(self.run_state.logged):
            self.note(f"{self.folder.metrics} was cut or damaged. Its whole lines are kept.")

    def note(self, message: str) -> None:
        for observer in self.observers:
            observer.note(message)

    def warn(self, kind: str, message: str) -> None:
        if kind not in self.run_state.warnings:
            self.run_state.warnings[kind] = message
            self.note(f"Warning: {message}")

    def _aside(self) -> AbstractContextManager[None]:
        return set_aside(self.parts, self.config.seed)

    def _prepare_evaluation(self) -> None:
        """Scores that were measured on other terms are measured again."""
        run_state, evaluator, best = self.run_state, self.evaluator, self.folder.policies / "best"
        changed = run_state.judged_by != evaluator.terms
        if not (changed or self._was_killed):
            return
        run_state.scored, run_state.judged_by = -1, None  # in case this is interrupted
        if own := self.parts.pretraining:
            own.judge_by(evaluator.terms)
        try:
            if changed and self.config.train.eval_share:
                run_state.random_scores = None  # it plays only the test
                if self.config.train.baseline and evaluator.count:
                    evaluator.try_baseline(self.policy())
            elif changed and evaluator.count:
                run_state.random_scores = evaluator.random_scores()
                if self.config.train.baseline:  # a fault in it should show at once
                    evaluator.baseline_scores(self.policy())
        except EnvError as error:
            if not needs_no_simulator(self.config, error):
                raise
            self.parts.can_play, evaluator.count = False, 0
        if (best / DESCRIPTION).exists():
            policy = Policy.load(best, actor_networks(self.config))
            if verdict := evaluator.validate(policy, False):
                run_state.best_score, run_state.best_excess = (
                    float(verdict.scores.mean()),
                    verdict.excess,
                )
            evaluator.as_scored(policy, verdict.draws if verdict else None).save(best)
        has_learned = self.progress.steps or self.parts.pretraining
        if changed and has_learned and run_state.evaluated == self.progress.steps:
            self._validate(False)
        run_state.judged_by = evaluator.terms

    def _count(self, finished: np.ndarray) -> None:
        threshold, run_state = self.config.env.solved_score, self.run_state
        first = self.progress.episodes - len(finished) + 1
        for episode, returns in enumerate(finished, first):
            self.recent[(episode - 1) % WINDOW] = returns
            watching = (
                threshold is not None and run_state.solved_episode is None and episode >= WINDOW
            )
            if watching and self.parts.score(self.recent).mean() >= threshold:
                run_state.solved_episode, run_state.solved_seconds = (
                    episode,
                    round(self._clock(), 2),
                )
                self.note(f"Solved at episode {episode}, after {run_state.solved_seconds:.1f} s")
        if len(finished):
            last = self.progress.episodes
            self.health.check_returns(range(first, last + 1), self.recent[:last])
            if last >= 2 * self.config.env.num_envs:
                self.health.check_reported(self.parts.collector.meter.unreported)

    def _report(self, done: bool) -> bool:
        """Validate and log, if either is due. Returns whether the run is to end here."""
        train, run_state, steps = self.config.train, self.run_state, self.progress.steps
        due = self._due(run_state.evaluated, self.evaluator.every) or (
            done and run_state.evaluated < steps
        )
        wants_record = done or self._due(run_state.logged, train.log_every)
        if not (due or wants_record):
            return done
        with self._aside():
            evaluation = self._validate(done) if due else {}
            if run_state.logged == steps or not (evaluation or wants_record):
                return done
            return self._log(evaluation, due, done)

    def _log(self, evaluation: dict[str, float], validated: bool, done: bool) -> bool:
        record = self._counters() | evaluation
        if self.progress.episodes:
            means = self.recent[: self.progress.episodes].mean(0).tolist()
            record |= {f"return/{n}": means[i] for n, i in self.parts.context.layout.index.items()}
        teams = [algorithm.metrics() for algorithm in self.parts.algorithms.values()]
        for name in dict.fromkeys(name for metrics in teams for name in metrics):
            if name in record or name == "eval_score":
                raise UserCodeError(f"A run logs '{name}' itself. Log yours by another name.")
            record[name] = fmean(metrics[name] for metrics in teams if name in metrics)
        self.health.check_record(record)
        if self.callbacks and self.callbacks(record, self.policy(), self.warn) and not done:
            self.note("A callback has ended the run.")
            done, record = True, record | ({} if validated else self._validate(True))
        self.folder.append_metrics(record)
        self.run_state.logged = self.progress.steps
        for observer in self.observers:
            observer.log(record)
        return done

    def _validate(self, last: bool) -> dict[str, float]:
        run_state = self.run_state
        if not self.evaluator.count:
            return {}
        if not (verdict := self.evaluator.validate(policy := self.policy(), last)):
            if last:
                self._retire_best()
            run_state.evaluated = self.progress.steps
            return {}
        run_state.draws, played, score = verdict.draws, verdict.played, float(verdict.scores.mean())
        policy = self.evaluator.as_scored(policy, run_state.draws)
        theirs, best = self.evaluator.baseline_scores(policy), run_state.best_score
        baseline = None if theirs is None else float(theirs.mean())
        losses = np.zeros(1) if theirs is None else theirs - verdict.scores
        clear = losses.mean() > max(losses.std() / len(losses) ** 0.5, SHORTFALL * abs(score))
        run_state.last_shortfall = float(losses.mean() * clear)
        policy.save(self.folder.policies / "last")
        if best is None or (-verdict.excess, score) >= (-run_state.best_excess, best):
            policy.save(self.folder.policies / "best")
            run_state.best_score, run_state.best_excess = score, verdict.excess
        if run_state.evaluated < self.progress.steps:  # scoring again is no further symptom
            self.health.check_validation(score)
        # Not one that a stop has brought, or a resumed run would differ from an unbroken one.
        if self._due(run_state.evaluated, self.evaluator.every):
            self._steer(verdict)
        strength = self.strength.measure(policy, self.folder.policies, run_state.evaluated, last)
        run_state.last_score, run_state.evaluated = score, self.progress.steps
        known = {name: values[np.isfinite(values)] for name, values in played.metrics.items()}
        record = {"eval_score": score} | ({} if baseline is None else {"baseline_score": baseline})
        record |= strength | {
            f"eval/{name}": float(x.mean()) for name, x in known.items() if len(x)
        }
        return record | {f"eval_cost/{name}": cost for name, cost in verdict.costs.items()}

    def _steer(self, verdict: Validation) -> None:
        """The two ways in which validation has a part in training."""
        if self.parts.pretraining:
            self.parts.pretraining.watch(verdict.scores)
        for add_on in self.parts.algorithms[self.parts.scored_team].each_add_on:
            add_on.after_validation(verdict.costs)

    def _retire_best(self) -> None:
        """Training has gone on without validation, so the run now stands for its last policy."""
        run_state, best = self.run_state, self.folder.policies / "best"
        if best.exists():
            kept = best.with_name(f"best_until_{run_state.evaluated}")
            shutil.rmtree(kept, ignore_errors=True)
            best.rename(kept)
        run_state.best_score = run_state.last_score = None

    def _score(self) -> None:
        """Score the policy that the run stands for on fresh episodes."""
        run_state = self.run_state
        run_state.warnings.pop("unchecked", None)  # from before a resume
        if self.config.env.limits and not self.evaluator.count:
            self.warn("unchecked", "With train.eval_episodes=0, nothing has checked env.limits.")
        if not self.evaluator.count or run_state.scored == self.progress.steps:
            return
        policy, best = self.policy(), self.folder.policies / "best"
        if len(self.parts.context.teams) == 1 and (best / DESCRIPTION).exists():
            policy = self.evaluator.as_scored(Policy.load(best, actor_networks(self.config)))
            policy.save(best)  # with all that masks have shown since
            self._say_which_is_kept()
        test = self.evaluator.test(policy, self.folder.path)
        run_state.final, run_state.scored = test and test.result, self.progress.steps
        for kind in ("unscored", "shared", "below_baseline"):  # from before a resume
            run_state.warnings.pop(kind, None)
        if not test:
            self.warn("unscored", "train.max_seconds left no time to finish an evaluation episode.")
            return
        if test.result["shared"]:
            self.warn("shared", test.result["shared"])
        if run_state.last_shortfall and run_state.last_score is not None:
            self.warn(
                "below_baseline",
                f"policies/last scores {run_state.last_score:.4g} in validation, which is below "
                f"the baseline's {run_state.last_score + run_state.last_shortfall:.4g}.",
            )
        self.health.check_result(test.scores, test.random_scores, test.result["costs"])

    def _say_which_is_kept(self) -> None:
        best, last = self.run_state.best_score, self.run_state.last_score
        if best is None or last is None or best == last:
            return
        steps = [x["env_steps"] for x in self.folder.read_metrics() if x.get("eval_score") == best]
        when = f", of step {steps[-1]:,}" if steps else ""
        why = "scored lower" if last < best else "was over a limit"
        self.parts.context.announce(
            f"The run stands for policies/best{when}: its last policy {why} in validation."
        )

    def _counters(self) -> dict[str, Any]:
        episodes, random = self.progress.episodes, self.run_state.random_scores
        return {
            "env_steps": self.progress.steps,
            "episodes": episodes,
            "updates": sum(int(each.updates[0]) for each in self.parts.algorithms.values()),
            "seconds": round(self.run_state.seconds, 3),
            "score": float(self.parts.score(self.recent[:episodes]).mean()) if episodes else None,
            "random_score": float(np.mean(random)) if random else None,
        }

    def _state(self) -> dict[str, Any]:
        return {"ledger": self.run_state, "recent": self.recent} | self.parts.state()

    def _replay_state(self) -> dict[str, Any]:
        return {"replay": self.parts.context.replay.state()}

    def _clock(self) -> float:
        if not self._only_scores:
            self.run_state.seconds = time.perf_counter() - self._start
        return self.run_state.seconds

    def _spent(self) -> tuple[float, float]:
        """The shares that are gone of the run's steps or episodes, and of its seconds."""
        train, progress = self.config.train, self.progress
        seconds = (train.max_seconds or np.inf) - self.evaluator.reserve()
        episodes = progress.episodes / (train.episodes or np.inf)
        steps = progress.steps / train.steps if train.steps else 1
        return float(max(steps, episodes)), self._clock() / seconds

    def _due(self, last: int, every: int) -> bool:
        return self.progress.steps // every > last // every

    def _snapshot_is_due(self) -> bool:
        """By default at each tenth of the run, whichever budget is to end it."""
        train, run_state = self.config.train, self.run_state
        if self._due(run_state.snapshot, train.snapshot_every or max(train.steps // SNAPSHOTS, 1)):
            return True
        other = not train.snapshot_every and self.progress.spent > self.progress.steps / (
            train.steps or 1
        )
        tenths = [
            int(SNAPSHOTS * share + 1e-9)
            for share in (run_state.snapshot_share, self.progress.share)
        ]
        return other and tenths[1] > tenths[0] and self.progress.steps > run_state.snapshot

    def _save_is_due(self) -> bool:
        every = self.config.train.checkpoint_every
        return (
            self._due(self.run_state.saved, every)
            if every
            else self.run_state.seconds >= self._next_save
        )

"""The training loop."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from maddpg.acting.policy import Policy
from maddpg.core.errors import EnvError, MaddpgError, NotFiniteError
from maddpg.envs.episodes import Stream, episode_seeds
from maddpg.envs.protocol import BatchedEnv
from maddpg.evaluation.rollout import play
from maddpg.networks.actor import Actor
from maddpg.runs.checkpoint import STATE, Checkpoint
from maddpg.runs.config import Config
from maddpg.runs.folder import RunFolder, versions
from maddpg.runs.observers import Observer
from maddpg.training.assembly import Assembly
from maddpg.training.stopping import Interrupted, StopSignals

WINDOW = 100  # training episodes in the score
MIN_SAVE_SECONDS = 60
SAVE_RATIO = 40  # by default a save waits for this many times as long as the last one took


@dataclass
class Ledger:
    """What has been done so far. `logged` and the like are the step at which it last was."""

    logged: int = 0
    evaluated: int = 0
    snapshot: int = 0
    saved: int = 0
    metrics_bytes: int = 0
    seconds: float = 0.0
    best_score: float | None = None
    last_score: float | None = None
    solved_episode: int | None = None
    solved_seconds: float | None = None


class Trainer:
    def __init__(
        self,
        config: Config,
        parts: Assembly,
        folder: RunFolder,
        eval_env: Callable[[], BatchedEnv],
        observers: Sequence[Observer],
    ) -> None:
        self.config, self.parts, self.folder = config, parts, folder
        self.eval_env, self.observers = eval_env, observers
        self.progress, self.ledger = parts.collector.progress, Ledger()
        self.recent = np.zeros((WINDOW, len(parts.world.layout.names)))  # a ring of returns
        self.checkpoint = Checkpoint(folder.checkpoint)
        self.signals = StopSignals()
        self._next_save = MIN_SAVE_SECONDS

    def run(self) -> None:
        """Each stage catches up with the step count, so the loop can resume from any stage."""
        train, progress, ledger = self.config.train, self.progress, self.ledger
        self._start = time.perf_counter() - ledger.seconds
        self._next_save += int(ledger.seconds)
        try:
            with self.signals:
                while True:
                    for player in self.parts.world.players:
                        player.learn(progress)
                    done = self._is_done()
                    self._report(done)
                    if self._due(
                        ledger.snapshot, train.snapshot_every or max(train.steps // 10, 1)
                    ):
                        self.policy().save(self.folder.policies / f"step_{progress.steps}")
                        ledger.snapshot = progress.steps
                    if done or self._save_is_due():
                        self.save()
                    if done:
                        return
                    self.signals.check()
                    self._count(self.parts.collector.step())
        except (Interrupted, EnvError):
            self.save()
            raise

    def policy(self) -> Policy:
        return Policy(self._actors(), self.parts.teams, asdict(self.config.env))

    def summary(self, status: str, error: str | None = None) -> dict[str, Any]:
        ledger = self.ledger
        return {
            "status": status,
            "error": error,
            **self._counters(),
            "eval_score": ledger.best_score if len(self.parts.teams) == 1 else ledger.last_score,
            "last_eval_score": ledger.last_score,
            "score_meaning": self.parts.score.meaning,
            "checkpoint_steps": self.checkpoint.values.get("ledger", {}).get("saved"),
            "solved_episode": ledger.solved_episode,
            "solved_seconds": ledger.solved_seconds,
            "versions": versions(),
        }

    def save(self) -> None:
        began, parts = self._clock(), self.parts
        for learner in parts.learners:
            if not all(o.weights.flat.isfinite().all() for o in learner.optimizers):
                step, names = self.progress.steps, ", ".join(learner.names)
                raise NotFiniteError(f"The weights of {names} are not finite at step {step}.")
        self.ledger.saved = self.progress.steps
        self.folder.sync_metrics()
        extras = {
            "replay": parts.world.replay.state(),
            "history": np.array(parts.collector.history),
        }
        self.checkpoint.save(self._state() | extras)
        self.policy().save(self.folder.policies / "last")
        self.folder.write_summary(self.summary("running"))
        self._next_save = int(
            self._clock() + max(MIN_SAVE_SECONDS, SAVE_RATIO * (self._clock() - began))
        )

    def restore(self) -> None:
        """Go on from the checkpoint, if there is one."""
        if self.checkpoint.exists():
            self.checkpoint.restore(self._state())
            self.checkpoint.restore({"replay": self.parts.world.replay.state()})
            history = list(self.checkpoint.tensor("history").numpy().copy())
            if lost := self.parts.collector.restore_episodes(history):
                self.note(
                    f"The environment is not deterministic: {lost} unfinished episodes did not "
                    "replay from their seeds and actions, so they start afresh."
                )
        elif self.folder.has_saved():
            raise MaddpgError(
                f"{self.checkpoint.folder / STATE} is missing, so the run cannot go on."
            )
        self.folder.rewind_metrics(self.ledger.metrics_bytes)

    def note(self, message: str) -> None:
        for observer in self.observers:
            observer.note(message)

    def _count(self, finished: np.ndarray) -> None:
        threshold, ledger = self.config.env.solved_score, self.ledger
        for episode, returns in enumerate(finished, self.progress.episodes - len(finished) + 1):
            self.recent[(episode - 1) % WINDOW] = returns
            watching = threshold is not None and ledger.solved_episode is None and episode >= WINDOW
            if watching and self.parts.score(self.recent).mean() >= threshold:
                ledger.solved_episode, ledger.solved_seconds = episode, round(self._clock(), 2)
                self.note(f"Solved at episode {episode}, after {ledger.solved_seconds:.1f} s")

    def _report(self, done: bool) -> None:
        train, ledger, steps = self.config.train, self.ledger, self.progress.steps
        due = self._due(ledger.evaluated, train.eval_every) or (done and ledger.evaluated < steps)
        evaluation = self._evaluate() if due and train.eval_episodes else {}
        if ledger.logged < steps and (
            evaluation or done or self._due(ledger.logged, train.log_every)
        ):
            record = self._counters() | evaluation
            if self.progress.episodes:
                means = self.recent[: self.progress.episodes].mean(0).tolist()
                record |= {
                    f"return/{n}": m
                    for n, m in zip(self.parts.world.layout.names, means, strict=True)
                }
            for learner in self.parts.learners:
                record |= learner.metrics()
            ledger.metrics_bytes, ledger.logged = self.folder.append_metrics(record), steps
            for observer in self.observers:
                observer.log(record)

    def _evaluate(self) -> dict[str, float]:
        """Always on the same episodes, so that two evaluations differ only by the policy."""
        ledger, count = self.ledger, self.config.train.eval_episodes
        seeds = episode_seeds(self.config.seed, Stream.VALIDATION, range(count))
        played = play(self.eval_env(), self._actors(), seeds, on_step=self.signals.check)
        score, policy = float(self.parts.score(played.returns).mean()), self.policy()
        policy.save(self.folder.policies / "last")
        if ledger.best_score is None or score >= ledger.best_score:
            policy.save(self.folder.policies / "best")
            ledger.best_score = score
        ledger.last_score, ledger.evaluated = score, self.progress.steps
        known = {name: values[np.isfinite(values)] for name, values in played.metrics.items()}
        return {"eval_score": score} | {
            f"eval/{k}": float(v.mean()) for k, v in known.items() if len(v)
        }

    def _counters(self) -> dict[str, Any]:
        episodes = self.progress.episodes
        return {
            "env_steps": self.progress.steps,
            "episodes": episodes,
            "updates": sum(int(learner.updates[0]) for learner in self.parts.learners),
            "seconds": round(self.ledger.seconds, 3),
            "score": float(self.parts.score(self.recent[:episodes]).mean()) if episodes else None,
        }

    def _actors(self) -> list[Actor]:
        players = self.parts.world.players
        return [actor.subset(actor.names) for p in players for actor in p.policy_actors()]

    def _state(self) -> dict[str, Any]:
        world = self.parts.world
        return {
            "ledger": self.ledger,
            "recent": self.recent,
            "collector": self.parts.collector.state(),
            "players": [player.state() for player in world.players],
            "moments": world.moments.sums,
            "generator": world.generator,
            "rng": world.rng,
            "written": world.replay.written,
        }

    def _clock(self) -> float:
        self.ledger.seconds = time.perf_counter() - self._start
        return self.ledger.seconds

    def _is_done(self) -> bool:
        train, progress = self.config.train, self.progress
        return (
            self._clock() >= (train.max_seconds or np.inf)
            or progress.steps >= train.steps
            or progress.episodes >= (train.episodes or np.inf)
            or (train.stop_when_solved and self.ledger.solved_episode is not None)
        )

    def _due(self, last: int, every: int) -> bool:
        return self.progress.steps // every > last // every

    def _save_is_due(self) -> bool:
        every = self.config.train.checkpoint_every
        return (
            self._due(self.ledger.saved, every) if every else self.ledger.seconds >= self._next_save
        )

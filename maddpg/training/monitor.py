"""A run's records: the returns of its latest episodes, its counters and its algorithms' metrics."""

from statistics import fmean
from typing import Any

import numpy as np

from maddpg.core.user_code import UserCodeError
from maddpg.training.health import Health
from maddpg.training.run import Run

WINDOW = 100  # training episodes in the score


class Monitor:
    def __init__(self, run: Run, health: Health) -> None:
        self.run, self.health = run, health
        self.recent = np.zeros((WINDOW, len(run.parts.context.layout.names)))  # a ring of returns

    @property
    def is_solved(self) -> bool:
        return self.run.config.train.stop_when_solved and self.run.state.solved_episode is not None

    def count(self, finished: np.ndarray) -> None:
        """Take in the (episodes, agents) returns of those that have just ended."""
        if not len(finished):
            return
        run, state, threshold = self.run, self.run.state, self.run.config.env.solved_score
        ended = range(run.progress.episodes - len(finished) + 1, run.progress.episodes + 1)
        if threshold is None or state.solved_episode is not None:
            self.recent[(np.array(ended[-WINDOW:]) - 1) % WINDOW] = finished[-WINDOW:]
        else:
            self._count_until_solved(ended, finished, threshold)
        self.health.check_episodes(ended, self.recent[: ended[-1]])

    def _count_until_solved(self, ended: range, finished: np.ndarray, threshold: float) -> None:
        run, state = self.run, self.run.state
        for episode, returns in zip(ended, finished, strict=True):
            self.recent[(episode - 1) % WINDOW] = returns
            if state.solved_episode is not None or episode < WINDOW:
                continue
            if run.parts.score(self.recent).mean() >= threshold:
                state.solved_episode, state.solved_seconds = episode, round(run.clock(), 2)
                run.note(f"Solved at episode {episode}, after {state.solved_seconds:.1f} s")

    def counters(self) -> dict[str, Any]:
        parts, state, episodes = self.run.parts, self.run.state, self.run.progress.episodes
        return {
            "env_steps": self.run.progress.steps,
            "episodes": episodes,
            "updates": sum(int(each.updates[0]) for each in parts.algorithms.values()),
            "seconds": round(state.seconds, 3),
            "score": float(parts.score(self.recent[:episodes]).mean()) if episodes else None,
            "random_score": float(np.mean(state.random_scores)) if state.random_scores else None,
        }

    def record(self, evaluation: dict[str, float]) -> dict[str, Any]:
        parts, record = self.run.parts, self.counters() | evaluation
        if episodes := self.run.progress.episodes:
            means = self.recent[:episodes].mean(0).tolist()
            record |= {f"return/{name}": means[i] for name, i in parts.context.layout.index.items()}
        teams = parts.ask("metrics").values()
        for name in dict.fromkeys(name for metrics in teams for name in metrics):
            if name in record or name == "eval_score":
                raise UserCodeError(f"A run logs '{name}' itself. Log yours by another name.")
            record[name] = fmean(metrics[name] for metrics in teams if name in metrics)
        self.health.check_record(record)
        return record

    def log(self, record: dict[str, Any]) -> None:
        self.run.folder.append_metrics(record)
        self.run.state.logged = self.run.progress.steps
        for observer in self.run.observers:
            observer.log(record)

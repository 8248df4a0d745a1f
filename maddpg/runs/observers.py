"""Those who watch a run: the interface, and the terminal."""

import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from maddpg.core.text import printable

LINE_SECONDS = 2  # between plain lines


class Observer:
    def start(self, folder: Path, env_steps: int) -> None:
        """Training begins, or resumes at `env_steps`."""

    def note(self, message: str) -> None:
        """Something that the user should know."""

    def log(self, record: dict[str, Any]) -> None:
        """A line of metrics.jsonl. If it has `eval_score`, policies/last has just been saved."""

    def moved(self, folder: Path) -> None:
        """The run's folder was renamed while it trained."""

    def finish(self, summary: dict[str, Any]) -> None:
        """The run is over, for whatever reason: `summary` is the content of summary.json."""


class Terminal(Observer):
    """A live bar on a terminal, and plain lines anywhere else."""

    def __init__(self, total_steps: int) -> None:
        self._total, self._printed = total_steps, time.monotonic()
        self._bar: tqdm | None = None
        self._eval = ""

    def start(self, folder: Path, env_steps: int) -> None:
        self.note(
            f"Resuming {folder} at step {env_steps:,}" if env_steps else f"Training in {folder}"
        )
        if sys.stderr.isatty():
            self._bar = tqdm(
                total=self._total,
                initial=env_steps,
                unit="step",
                unit_scale=True,
                dynamic_ncols=True,
            )

    def note(self, message: str) -> None:
        with suppress(OSError):  # a terminal closes a moment before its SIGHUP arrives
            tqdm.write(printable(message))
            sys.stdout.flush()

    def log(self, record: dict[str, Any]) -> None:
        if "eval_score" in record:
            self._eval = f"  eval {record['eval_score']:.3f}"
            if "baseline_score" in record:
                self._eval += f"  baseline {record['baseline_score']:.3f}"
            if "exploitability" in record:
                self._eval += f"  exploitability {record['exploitability']:.3f}"
            for key in (key for key in record if key.startswith("eval_cost/")):
                self._eval += f"  {printable(key.partition('/')[2])} {record[key]:.4g}"
            if record["random_score"] is not None:
                self._eval += f"  random {record['random_score']:.3f}"
        score = "-" if record["score"] is None else f"{record['score']:.3f}"
        status = f"episodes {record['episodes']:,}  score {score}{self._eval}"
        if self._bar is not None:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(min(record["env_steps"], self._total) - self._bar.n)
        elif "eval_score" in record or time.monotonic() - self._printed > LINE_SECONDS:
            self._printed = time.monotonic()
            self.note(
                f"step {record['env_steps']:,}/{self._total:,}  {record['seconds']:.1f} s  {status}"
            )

    def finish(self, summary: dict[str, Any]) -> None:
        if self._bar is not None:
            self._bar.close()

"""The end of a run's output: its result, and the command to type next."""

from pathlib import Path
from typing import Any

from maddpg.commands.main import command_line
from maddpg.envs.registry import is_code
from maddpg.runs.checkpoint import Checkpoint
from maddpg.runs.config import Config
from maddpg.runs.observers import Observer


class ClosingMessage(Observer):
    def __init__(self, config: Config) -> None:
        self.confirmation = [f"env.id={config.env.id}"] if is_code(config.env.id) else []
        self.folder = Path(config.run_dir or "")  # in case the run is stopped before `start`

    def start(self, folder: Path, env_steps: int) -> None:
        self.folder = folder

    def finish(self, summary: dict[str, Any]) -> None:
        print(
            f"{summary['status'].capitalize()} after {summary['env_steps']:,} steps, "
            f"{summary['episodes']:,} episodes and {summary['seconds']:.1f} s."
        )
        if summary["status"] == "finished":
            if not summary["updates"]:
                print(
                    "It ended before its first update, so nothing was learned. Raise train.steps."
                )
            if summary["eval_score"] is not None:
                print(f"Evaluation score: {summary['eval_score']:.3f} ({summary['score_meaning']})")
            print("Evaluate it with:")
            print(
                "  " + command_line("evaluate", f"run={self.folder}", *self.confirmation),
                flush=True,
            )
        elif Checkpoint(self.folder / "checkpoint").exists():
            print("Resume it with:")
            print(
                "  " + command_line("train", f"resume={self.folder}", *self.confirmation),
                flush=True,
            )

"""The end of a run's output: its result, and the command to type next."""

from pathlib import Path
from typing import Any

from maddpg.commands.main import command_line
from maddpg.commands.overrides import written
from maddpg.core.checks import flatten
from maddpg.core.code import is_code
from maddpg.runs.observers import Observer
from maddpg.settings.config import Config, plain
from maddpg.settings.resolve import actor_networks, stand_ins
from maddpg.settings.stored import CALLBACKS, code_keys


class ClosingMessage(Observer):
    def __init__(self, config: Config) -> None:
        settings, callbacks = dict(flatten(plain(config))), config.train.callbacks
        self.resume_keys = [f"{key}={settings[key]}" for key in code_keys(plain(config))]
        self.resume_keys += [f"{CALLBACKS}=[{','.join(callbacks)}]"] if callbacks else []
        self.evaluate_keys = [f"env.id={config.env.id}"] if is_code(config.env.id) else []
        if networks := actor_networks(config):
            listed = networks[0] if len(networks) == 1 else f"[{','.join(networks)}]"
            self.evaluate_keys.append(f"agent.actor_network={listed}")
        self.evaluate_keys += [f"seats.{team}={who}" for team, who in stand_ins(config).items()]
        self.folder = Path(config.run_dir or "")  # in case the run is stopped before `start`

    def start(self, folder: Path, env_steps: int) -> None:
        self.folder = folder

    def moved(self, folder: Path) -> None:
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
                print(_score_line(summary))
            print("Evaluate it with:")
            scored = [f"{k}={written(v)}" for k, v in flatten(summary.get("scored_with", {}))]
            keys = dict.fromkeys([f"run={self.folder}", *self.evaluate_keys, *scored])
            print("  " + command_line("evaluate", *keys), flush=True)
        elif summary["checkpoint_steps"] is not None:
            print("Resume it with:")
            print(
                "  " + command_line("train", f"resume={self.folder}", *self.resume_keys),
                flush=True,
            )


def _score_line(summary: dict[str, Any]) -> str:
    (low, high), random = summary["eval_interval"], summary["random_score"]
    return (
        f"Evaluation score: {summary['eval_score']:.3f} ({summary['score_meaning']})\n"
        f"  95% interval {low:.3f} to {high:.3f} over {summary['eval_episodes']} fresh episodes"
        + ("" if random is None else f"; random play scores {random:.3f}")
    )

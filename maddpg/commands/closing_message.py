"""The end of a run's output: its result, and the command to type next."""

from pathlib import Path
from typing import Any

from maddpg.commands.main import command_line
from maddpg.commands.overrides import written
from maddpg.core.checks import flatten
from maddpg.core.text import printable
from maddpg.evaluation.verdict import verdict
from maddpg.runs.observers import Observer
from maddpg.settings.config import Config, shown
from maddpg.settings.stored import keys_to_repeat
from maddpg.settings.teams import actor_networks


class ClosingMessage(Observer):
    def __init__(self, config: Config) -> None:
        settings = dict(flatten(shown(config)))
        self.resume_keys = {key: settings[key] for key in keys_to_repeat(shown(config))}
        self.evaluate_keys: dict[str, Any] = {
            key: value
            for key, value in self.resume_keys.items()
            if key.path[0] == "env" and key != "env.workers_on"
        }
        if networks := actor_networks(config):
            self.evaluate_keys["agent.actor_network"] = networks if networks[1:] else networks[0]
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
            if summary["eval_score"] is not None:
                print(_score_line(summary), *verdict(summary), sep="\n")
            if not summary["can_play"]:
                print("The policy has NO SCORE: nothing has shown that it works.")
                return
            keys = {"run": str(self.folder)} | summary["scored_with"] | self.evaluate_keys
            _print("Evaluate", "evaluate", keys)
        elif summary["checkpoint_steps"] is not None:
            _print("Resume", "train", {"resume": str(self.folder)} | self.resume_keys)


def _print(verb: str, command: str, keys: dict[Any, Any]) -> None:
    line = command_line(command, *(written(*pair) for pair in flatten(keys)))
    print(f"{verb} it with:\n  {line}", flush=True)


def _score_line(summary: dict[str, Any]) -> str:
    (low, high), random = summary["eval_interval"], summary["random_score"]
    count, distinct = summary["eval_episodes"], summary["eval_distinct_episodes"]
    played = f"{count} test episodes" + f", which count as {distinct}" * (distinct < count)
    interval = f"No interval, since all {count} test episodes were one"
    interval += ", which training shares" * (not summary["scenarios"])
    if low is not None:
        interval = f"95% interval {low:.3f} to {high:.3f} over {played}"
    return (
        f"Evaluation score: {summary['eval_score']:.3f} ({printable(summary['score_meaning'])})\n"
        f"  {interval}" + ("" if random is None else f"; random play scores {random:.3f}")
    )

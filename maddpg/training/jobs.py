"""Training that can be asked for twice: the second time it goes on from where it was."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from maddpg.core.checks import check, flatten
from maddpg.core.errors import MaddpgError
from maddpg.runs.folder import read_summary
from maddpg.runs.observers import Observer
from maddpg.settings.config import Config, plain
from maddpg.settings.stored import CONFIG, read_config
from maddpg.training import session

# Where and how a job runs, rather than what it learns.
MAY_DIFFER = ("run_dir", "device", "logger.", "env.workers", "train.threads", "train.checkpoint_")


def run_or_continue(
    config: Config, quiet: bool = False, observers: Sequence[Observer] = ()
) -> dict[str, Any]:
    """The summary of the run in `config.run_dir`, trained as far as it still has to be."""
    folder = Path(str(config.run_dir))
    if started := (folder / CONFIG).exists():
        _check_same(config, folder)
        if (summary := read_summary(folder)).get("status") == "finished":
            return summary
    return session.run(config, resume=started, quiet=quiet, observers=observers)[1]


class Evaluations(Observer):
    """A line for each evaluation, under the run's name, for runs that share a terminal."""

    def start(self, folder: Path, env_steps: int) -> None:
        self._name = folder.name

    def log(self, record: dict[str, Any]) -> None:
        if "eval_score" in record:
            step, score = record["env_steps"], record["eval_score"]
            print(f"{self._name}  step {step:,}  eval {score:.3f}", flush=True)


def _check_same(config: Config, folder: Path) -> None:
    kept, asked = (dict(flatten(plain(c))) for c in (check(Config, read_config(folder)), config))
    for key in {**kept, **asked}:
        if kept.get(key) != asked.get(key) and not key.startswith(MAY_DIFFER):
            raise MaddpgError(
                f"{folder} holds a run with {key}={kept.get(key)}, not {asked.get(key)}. "
                "Choose another run_dir."
            )

"""Training that can be asked for twice: the second time it goes on from where it was."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from maddpg.core.checks import Key, flatten
from maddpg.core.errors import MaddpgError
from maddpg.core.text import printable
from maddpg.runs.folder import read_summary
from maddpg.runs.observers import Observer
from maddpg.settings.config import Config, plain
from maddpg.settings.stored import CONFIG, may_have_changed, read_config
from maddpg.settings.teams import SEAT_KEYS
from maddpg.training import auto_config, session

# Where and how a job runs, rather than what it learns.
MAY_DIFFER: tuple[str, ...] = ("run_dir", "device", "logger.", "env.workers", "env.isolated")
MAY_DIFFER += ("train.threads", "train.checkpoint_", "train.compile")
# What runs of formats 1 and 2 stored where the user set nothing, and null now stands.
ONCE_UNSET = {"train.eval_sample": False, "agent.initial_std": 0.6}


def run_or_continue(
    config: Config, quiet: bool = False, observers: Sequence[Observer] = (), same_code: bool = False
) -> dict[str, Any]:
    """The summary of the run in `config.run_dir`, trained as far as it still has to be.

    `same_code` says that this process has trained or scored it already.
    """
    folder, finished = Path(str(config.run_dir)), False
    if started := (folder / CONFIG).exists():
        config = auto_config.as_before(config, folder)
        _check_same(config, stored := read_config(folder), folder)
        if stored["train"]["eval_sample"] is False:
            config = replace(config, train=replace(config.train, eval_sample=False))
        finished = (summary := read_summary(folder)).get("status") == "finished"
        if finished and not may_have_changed(config):
            return summary
    how: dict[str, Any] = {"same_code": same_code, "only_score": finished}
    quiet = quiet or finished
    return session.run(config, resume=started, quiet=quiet, observers=observers, **how)[1]


class Evaluations(Observer):
    """A line for each evaluation, under the run's name, for runs that share a terminal."""

    def start(self, folder: Path, env_steps: int) -> None:
        self._name = printable(folder.name)

    def log(self, record: dict[str, Any]) -> None:
        if "eval_score" in record:
            step, score = record["env_steps"], record["eval_score"]
            print(f"{self._name}  step {step:,}  eval {score:.3f}", flush=True)


def _check_same(config: Config, stored: dict[str, Any], folder: Path) -> None:
    kept, asked = (dict(flatten(plain(each))) for each in (stored, config))
    for key in {**kept, **asked}:
        # A team has the run's settings unless it has its own, and an unused one counts for nothing.
        source = Key(("agent", *key.path[2:])) if key.path[0] == "teams" else key
        was, now = (each.get(key, each.get(source)) for each in (kept, asked))
        unused = source.path[0] == "agent" and key not in asked and source not in asked
        seat = key.path[0] == "teams" and key.path[-1] in SEAT_KEYS
        same = was == now or (now is None and was == ONCE_UNSET.get(source))
        if not same and (seat or not unused) and not key.startswith(MAY_DIFFER):
            raise MaddpgError(
                f"{folder} holds a run with {key}={was}, not {now}. Choose another run_dir."
            )

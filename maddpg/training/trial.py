"""One setting trained on several seeds, and scored by their mean.

The seeds take turns, from one evaluation to the next. So the mean is known all along, and a sweep
can stop a poor trial early on more than one seed's evidence.
"""

import json
import signal
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from maddpg.core.errors import MaddpgError, refuse_if
from maddpg.core.files import expanded
from maddpg.core.text import printable, quoted
from maddpg.evaluation.filming import Film
from maddpg.runs.folder import new_path, read_summary
from maddpg.runs.observers import Observer
from maddpg.runs.wandb_logger import WandbLogger
from maddpg.settings.config import Config, LoggerConfig
from maddpg.settings.stored import CONFIG
from maddpg.training.jobs import Evaluations, run_or_continue
from maddpg.training.stopping import Interrupted, StopSignals


def run_trial(config: Config, seeds: Sequence[int], observers: Sequence[Observer] = ()) -> float:
    """Each seed gets a run folder under `config.run_dir`. Asked again, the trial goes on."""
    if not seeds or len(set(seeds)) < len(seeds):
        raise MaddpgError(f"seeds={list(seeds)} must list different seeds, as in seeds=[0,1,2].")
    if not config.train.eval_episodes:
        raise MaddpgError("seeds= scores by evaluation, so train.eval_episodes cannot be 0.")
    root = expanded(config.run_dir) if config.run_dir else new_path(config)
    if (root / CONFIG).exists():
        raise MaddpgError(f"{root} already holds a run. Choose another run_dir.")
    own = LoggerConfig("local" if config.logger.name == "wandb" else config.logger.name)
    configs = {root / f"seed-{seed}": replace(config, seed=seed, logger=own) for seed in seeds}
    folders, logger = list(configs), None
    if config.logger.name == "wandb":
        whole = replace(config, seed=seeds[0], run_dir=str(root))
        logger = WandbLogger(whole, partial(Film, whole, None), seeds=folders)
        root.mkdir(parents=True, exist_ok=True)
        logger.start(root, 0)
    print(f"Training {len(seeds)} seeds in {printable(str(root))}", flush=True)
    result: dict[str, Any] = {"status": "failed", "seeds": list(seeds)}
    try:
        with StopSignals() as signals:  # they may come between turns
            scores = _take_turns(configs, logger, observers, signals)
        result |= {"status": "finished", "eval_score": fmean(scores)}
    except BaseException as error:
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        result |= {"status": status, "error": str(error)}
        if folders[0].exists():
            key = quoted(f"run_dir={root}")
            print(f"{status.capitalize()}. To go on, repeat the command with {key}")
        elif not config.run_dir:
            with suppress(OSError):  # bad settings leave no empty folder behind
                root.rmdir()
        raise
    finally:
        if logger is not None:
            logger.finish(result)
    print(f"Mean evaluation score of {len(seeds)} seeds: {result['eval_score']:.3f}", flush=True)
    return result["eval_score"]


def _take_turns(
    configs: dict[Path, Config],
    logger: WandbLogger | None,
    observers: Sequence[Observer],
    signals: StopSignals,
) -> list[float]:
    reached, scores = dict.fromkeys(configs, 0), []  # the steps of each unfinished seed
    while reached:
        signals.check()
        folder = min(reached, key=reached.__getitem__)
        config = replace(configs[folder], run_dir=str(folder))
        watchers = [Evaluations(), *observers, _Turn(config.train.steps, signals)]
        with suppress(_TurnOver):
            run_or_continue(config, quiet=True, observers=watchers, same_code=reached[folder] > 0)
        summary = read_summary(folder)
        reached[folder] = summary["env_steps"]
        if summary["status"] == "finished":
            del reached[folder]
            refuse_if(summary["eval_score"] is None, f"seeds= needs scores, and {folder} has none.")
            scores.append(summary["eval_score"])
        if logger is not None and all(reached.values()):
            rows = _mean_history(list(configs), min(reached.values(), default=float("inf")))
            logger.send(rows, commit=bool(reached))
    return scores


class _TurnOver(Interrupted):
    """The trainer saves a checkpoint for it, as for any interruption."""


class _Turn(Observer):
    def __init__(self, total_steps: int, signals: StopSignals) -> None:
        self._total_steps, self._signals = total_steps, signals

    def log(self, record: dict[str, Any]) -> None:
        self._signals.check()
        if "eval_score" in record and record["env_steps"] < self._total_steps:
            raise _TurnOver(signal.SIGINT)


def _mean_history(folders: Sequence[Path], until: float) -> list[dict[str, Any]]:
    """Each metric's mean over the seeds."""
    by_step: dict[int, dict[str, dict[str, Any]]] = defaultdict(dict)
    for folder in folders:
        for line in (folder / "metrics.jsonl").read_bytes().splitlines():
            record = json.loads(line)
            by_step[record["env_steps"]][folder.name] = record
    rows = []
    for step in sorted(step for step in by_step if step <= until):
        columns = defaultdict(list)
        for name, record in by_step[step].items():
            for key, value in record.items():
                if isinstance(value, int | float):  # a callback may have logged anything
                    columns[key].append(value)
            if "eval_score" in record:
                columns[f"eval_score/{name}"].append(record["eval_score"])
        rows.append({key: fmean(values) for key, values in columns.items()} | {"env_steps": step})
    return rows

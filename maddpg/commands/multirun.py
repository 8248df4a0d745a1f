"""The jobs of a Hydra multirun: their folders, their cores and their results."""

import hashlib
import json
import math
import re
import secrets
import shutil
import traceback
from collections.abc import Callable, Sequence
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from threadpoolctl import threadpool_limits

from maddpg.commands.hydra_app import CommandLine, parse, quote
from maddpg.commands.preemption import outlast
from maddpg.core import files
from maddpg.core.errors import MaddpgError, describe, refuse_if, within_memory
from maddpg.core.text import printable, quoted
from maddpg.runs.observers import Observer
from maddpg.runs.wandb_logger import stop_pressed
from maddpg.settings.config import Config
from maddpg.training.jobs import Evaluations, run_or_continue
from maddpg.training.trial import run_trial

ALWAYS_NAMED = ("experiment", "env", "agent", "seed")  # so that two multiruns can share a folder
MAX_NAME = 100
CUT_OFF = "It was stopped before its end."


class Multirun:
    """Launchers carry it to other processes and machines, so results come back as files."""

    def __init__(self, line: CommandLine) -> None:
        given = filter(None, map(parse, line.for_hydra))
        self._fixed = {o.key_or_group: o.value() for o in given if not o.is_sweep_override()}
        root = self._fixed.get("run_dir") or self._fixed.get("hydra.sweep.dir") or "runs"
        self._root = files.expanded("runs" if "${" in str(root) else str(root)).absolute()
        self._line, self._results = line, self._root / f".results-{secrets.token_hex(4)}"
        if "run_dir" in self._fixed and "hydra.sweep.dir" not in self._fixed:  # for Hydra's files
            line.for_hydra.append(f"hydra.sweep.dir={quote(str(self._root))}")

    def job(self, composed: DictConfig) -> float | None:
        """The score, for Hydra's sweepers. A failure ends only its own job."""
        hydra = HydraConfig.get()
        root = files.expanded(str(composed.run_dir or hydra.sweep.dir))
        folder = root / self._name(hydra.overrides.task)
        if folder.is_relative_to(hydra.runtime.cwd):
            folder = folder.relative_to(hydra.runtime.cwd)
        file = self._results / f"{hydra.job.num}.json"
        result: dict[str, Any] = {"folder": str(folder), "score": None, "error": CUT_OFF}
        result["tuned"] = "direction" in hydra.sweeper
        files.write_json(file, result)
        try:
            with chdir(hydra.runtime.cwd), within_memory():  # a Ray worker starts elsewhere
                config, seeds = self._line.resolve(composed)
                refuse_if(
                    result["tuned"] and not config.train.eval_episodes,
                    "A sweeper needs a score, and with train.eval_episodes=0 there is none.",
                )
                score = _train(replace(config, run_dir=str(folder)), seeds, hydra.launcher._target_)
            result |= {"score": score, "error": None}
        except KeyboardInterrupt:
            if not stop_pressed.is_set():  # Ctrl-C is for all the jobs, and W&B's Stop for one
                raise
            stop_pressed.clear()
        except (MaddpgError, OSError) as error:
            result["error"] = str(error)
        except Exception as error:
            traceback.print_exc()
            result["error"] = describe(error)
        files.write_json(file, result)
        return _no_score(hydra.sweeper) if result["error"] else result["score"]

    def conclude(self) -> None:
        """Print each job's result, and raise if any failed."""
        found = sorted(self._results.glob("[0-9]*.json"), key=lambda file: int(file.stem))
        results = [json.loads(file.read_bytes()) for file in found]
        shutil.rmtree(self._results, ignore_errors=True)
        width = max((len(result["folder"]) for result in results), default=0)
        for result in results:
            score = "not evaluated" if result["score"] is None else f"{result['score']:.3f}"
            outcome = f"failed: {result['error']}" if result["error"] else score
            print(printable(f"{result['folder']:<{width}}  {outcome}"), flush=True)
        if stopped := [result["folder"] for result in results if result["error"] == CUT_OFF]:
            setting = quoted(f"run_dir={Path(stopped[0]).parent}")
            print(f"To go on, repeat the command with {setting}", flush=True)
        if failed := [result["error"] for result in results if result["error"]]:
            if results[0]["tuned"] and len(failed) == len(results):  # Optuna names a winner even so
                (Path(results[0]["folder"]).parent / "optimization_results.yaml").unlink(True)
            raise MaddpgError(f"{len(failed)} of {len(results)} jobs failed. First: {failed[0]}")

    def _name(self, settings: Sequence[str]) -> str:
        """From the job's own settings and not its number, so that a retry finds its folder."""
        given = filter(None, map(parse, settings))
        own = {o.key_or_group: o.get_value_element_as_str() for o in given}
        if "env.id" in {*self._line.fixed, *own} and "experiment" not in own:
            own.setdefault("env", "custom")
        keys = own.keys() - {"run_dir", *self._fixed}.difference(ALWAYS_NAMED)
        text = "_".join(f"{key}-{own[key]}" for key in sorted(keys)).replace("/", ".")
        name = re.sub(r"[^\w.-]+", "_", text, flags=re.ASCII)[:MAX_NAME]
        if name != text:  # two jobs could now share it
            name = f"{name.rstrip('_')}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"
        return name or "run"


def _no_score(sweeper: DictConfig) -> float:
    """NaN would end a sweep of Optuna's, so a sweeper with a direction gets the worst score."""
    if "direction" not in sweeper:
        return math.nan
    # Only the user gives this as text. A worker sees the plugin's own default, an enum, again.
    return math.inf if sweeper.direction == "minimize" else -math.inf


def _train(config: Config, seeds: list[int] | None, launcher: str) -> float | None:
    if launcher.endswith(".BasicLauncher"):  # one job at a time
        return _continue(config, seeds, False, ())
    threads = config.train.threads or 1
    config = replace(config, train=replace(config.train, threads=threads))
    train: Callable[[Sequence[Observer]], float | None] = partial(_continue, config, seeds, True)
    with threadpool_limits(threads):
        return outlast(train) if "submitit" in launcher else train(())


def _continue(
    config: Config, seeds: list[int] | None, parallel: bool, observers: Sequence[Observer]
) -> float | None:
    if seeds is not None:
        return run_trial(config, seeds, observers)
    watchers = [Evaluations(), *observers] if parallel else observers
    return run_or_continue(config, parallel, watchers)["eval_score"]

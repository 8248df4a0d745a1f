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

from maddpg.commands.hydra_app import CommandLine, quote
from maddpg.commands.overrides import parse
from maddpg.commands.preemption import outlast
from maddpg.core import files
from maddpg.core.errors import MaddpgError, describe, refuse_if, within_memory
from maddpg.core.presets import load_yaml
from maddpg.core.text import printable, quoted
from maddpg.runs.folder import read_summary
from maddpg.runs.observers import Observer
from maddpg.runs.standing import Standing, standing
from maddpg.runs.wandb_logger import stop_pressed
from maddpg.settings.config import Config
from maddpg.training.jobs import Evaluations, run_or_continue
from maddpg.training.trial import run_trial

ALWAYS_NAMED = ("experiment", "env", "agent", "seed")  # so that two multiruns can share a folder
MAX_NAME = 100
WINNER = "optimization_results.yaml"
CUT_OFF = "It was stopped before its end."
NEEDS_SCORE = "A sweeper needs a score, and with train.eval_episodes=0 there is none."
# A sweeper takes one number. A job that breaks a limit gets one beyond every score.
PENALTY = 1e30


class Multirun:
    """Launchers carry it to other processes and machines, so results come back as files."""

    def __init__(self, line: CommandLine) -> None:
        given = filter(None, map(parse, line.for_hydra))
        self._fixed = {o.key_or_group: o.value() for o in given if not o.is_sweep_override()}
        unscored = line.fixed.get("train.eval_episodes") == 0
        refuse_if(unscored and self._fixed.get("hydra/sweeper") == "optuna", NEEDS_SCORE)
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
        if tuned := "direction" in hydra.sweeper:
            result["winner"] = str(Path(hydra.runtime.cwd, hydra.sweep.dir, WINNER))
        files.write_json(file, result)
        rank = Standing(None, 0, "")
        try:
            with chdir(hydra.runtime.cwd), within_memory():  # a Ray worker starts elsewhere
                config, seeds = self._line.resolve(composed)
                refuse_if(tuned and not config.train.eval_episodes, NEEDS_SCORE)
                score = _train(replace(config, run_dir=str(folder)), seeds, hydra.launcher._target_)
                runs = [folder / f"seed-{seed}" for seed in seeds] if seeds else [folder]
                rank = standing([read_summary(run) for run in runs])
            result |= {"score": rank.score if tuned else score, "error": None}
            result["note"] = rank.note if tuned or score is not None else ""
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
        if tuned:
            return _objective(rank, hydra.sweeper)
        return math.nan if result["error"] else rank.score

    def conclude(self) -> None:
        """Print each job's result, and raise if any failed."""
        found = sorted(self._results.glob("[0-9]*.json"), key=lambda file: int(file.stem))
        results = [json.loads(file.read_bytes()) for file in found]
        shutil.rmtree(self._results, ignore_errors=True)
        width = max((len(result["folder"]) for result in results), default=0)
        for result in results:
            score = "not evaluated" if result["score"] is None else f"{result['score']:.3f}"
            score += f"  ({result['note']})" if result.get("note") else ""
            outcome = f"failed: {result['error']}" if result["error"] else score
            print(printable(f"{result['folder']:<{width}}  {outcome}"), flush=True)
        if stopped := [result["folder"] for result in results if result["error"] == CUT_OFF]:
            setting = quoted(f"run_dir={Path(stopped[0]).parent}")
            print(f"To go on, repeat the command with {setting}", flush=True)
        errors = [_withdraw_false_winner(Path(x["winner"])) for x in results[:1] if "winner" in x]
        if failed := [result["error"] for result in results if result["error"]]:
            errors.append(f"{len(failed)} of {len(results)} jobs failed. First: {failed[0]}")
        refuse_if(any(errors), " ".join(filter(None, errors)))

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


def _objective(rank: Standing, sweeper: DictConfig) -> float:
    """NaN would end a sweep of Optuna's, so a job with no score gets the worst."""
    # Only the user gives this as text. A worker sees the plugin's own default, an enum, again.
    worse = 1 if sweeper.direction == "minimize" else -1
    if rank.score is None:
        return worse * math.inf
    return worse * PENALTY * (1 + math.log1p(rank.excess)) if rank.excess else rank.score


def _withdraw_false_winner(file: Path) -> str | None:
    """Optuna names the best trial of its study, however bad. Returns why that is no winner."""
    best = abs(load_yaml(file.read_bytes()).get("best_value", 0)) if file.exists() else 0
    if best < PENALTY:
        return None
    file.unlink()
    return f"No trial {'has a score' if math.isinf(best) else 'kept the limits'}, so none wins."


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

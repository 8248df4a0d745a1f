"""One call of training, new or resumed: set up, run, and leave the folder in order."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from maddpg.acting.policy_files import DESCRIPTION
from maddpg.core.errors import MaddpgError, describe, refuse_if
from maddpg.core.files import expanded
from maddpg.envs.episodes import Stream, derive
from maddpg.envs.factory import why_not_vectorized
from maddpg.envs.registry import Builder
from maddpg.evaluation.arena import Arena
from maddpg.evaluation.filming import Film
from maddpg.runs.checkpoint import STATE, Checkpoint
from maddpg.runs.folder import RunFolder, check_unused, new_path
from maddpg.runs.observers import Observer, Terminal
from maddpg.runs.tensorboard_logger import TensorBoardLogger
from maddpg.runs.wandb_logger import WandbLogger
from maddpg.settings import effects
from maddpg.settings.config import Config, scored_env
from maddpg.settings.stored import config_text
from maddpg.training import auto_config
from maddpg.training.assembly import Assembly, assemble, global_generators
from maddpg.training.callbacks import Callbacks
from maddpg.training.evaluator import find_baseline
from maddpg.training.health import too_short
from maddpg.training.trainer import Trainer

LONGEST_IN_A_RUN = 120_000  # steps of an episode, as a year has in steps of five minutes


def run(
    config: Config,
    builder: Builder | None = None,
    *,
    resume: bool = False,
    quiet: bool = False,
    observers: Sequence[Observer] = (),
    **resuming: bool,  # for `Trainer.restore`
) -> tuple[Path, dict[str, Any]]:
    """Train, and return the run's folder and summary. Bad settings leave no folder behind."""
    callbacks = Callbacks(config.train.callbacks)
    boards = [TensorBoardLogger()] if config.logger.name == "tensorboard" else []
    config_text(config)
    path = expanded(config.run_dir) if config.run_dir else None
    with ExitStack() as stack:
        folder = None
        if path is not None and resume:
            folder = stack.enter_context(closing(RunFolder(path)))
        elif path is not None:
            check_unused(path)
        config, env, found = stack.enter_context(auto_config.configured(config, builder, resume))
        saved = None
        if folder is not None and (folder.has_work() or (folder.checkpoint / STATE).exists()):
            saved = Checkpoint(partial(Path, folder.checkpoint)).values
        parts = assemble(config, env, partial(_kept_copy, folder), saved)
        _refuse_unused(config, parts)
        for generator in global_generators(parts.context.device):
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(derive(config.seed, Stream.GLOBAL))

        arena = Arena(
            scored_env(config),
            config.train.eval_episodes,
            config.seed,
            split="validation",
            builder=builder,
            decided_by=found.decided_by,
            longest=max(LONGEST_IN_A_RUN, 2 * config.train.steps),
        )
        stack.enter_context(arena)
        _check_eval_kwargs(config, parts, arena)
        baseline = find_baseline(config, parts)
        if folder is None:
            folder = stack.enter_context(closing(RunFolder(path or new_path(config))))
            folder.claim()
        config = replace(config, run_dir=str(folder.path))

        watchers: list[Observer] = [] if quiet else [Terminal(config.train.steps)]
        if config.logger.name == "wandb":
            watchers.append(WandbLogger(config, partial(Film, config, builder)))
        watchers += boards
        trainer = Trainer(
            config, parts, folder, arena, [*watchers, *observers], callbacks, baseline
        )
        trainer.note(f"Device: {parts.device_choice}")
        for line in auto_config.notes(config, found):
            trainer.note(line)
        if not resume and (warning := too_short(config, parts)):
            trainer.note(f"Warning: {warning}")
        if config.env.vectorized and (reason := why_not_vectorized(config.env)):
            trainer.note(f"Training on real mpe2, which is slower: {reason}.")
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(config.train.threads or parts.threads)
        if resume:
            trainer.restore(**resuming)
        else:
            auto_config.save_choices(config, folder.path)
        folder.write_config(config)
        for team, policy in parts.frozen.items():
            policy.save(_frozen_path(folder, team))
        summary = _train(trainer)
        return folder.path, summary


def _refuse_unused(config: Config, parts: Assembly) -> None:
    """Only now is it known what each team observes and does."""
    layout = parts.context.layout
    learners = {team: [layout[name] for name in a.names] for team, a in parts.algorithms.items()}
    frozen = (actor for policy in parts.frozen.values() for actor in policy._actors)
    effects.refuse_unused(config, learners, any(actor.architecture.memory for actor in frozen))
    effects.refuse_empty_blocks(config, layout.names)


def _check_eval_kwargs(config: Config, parts: Assembly, arena: Arena) -> None:
    if not (config.train.eval_kwargs and config.train.eval_episodes):
        return
    try:
        own, other = parts.context.layout, arena.layout
    except MaddpgError as error:
        raise MaddpgError(f"With train.eval_kwargs: {error}") from error
    refuse_if(
        own.names != other.names or not all(a.same_spaces(other[a.name]) for a in own.agents),
        "train.eval_kwargs must leave the agents and their spaces as they are.",
    )


def _train(trainer: Trainer) -> dict[str, Any]:
    folder, summary = trainer.folder, trainer.summary("running")
    folder.write_summary(summary)
    began_at = folder.path
    try:
        for observer in trainer.observers:
            observer.start(folder.path, trainer.progress.steps)
        trainer.run()
        summary = trainer.summary("finished")
        _conclude(trainer, summary)
    except BaseException as error:
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        expected = isinstance(error, MaddpgError | KeyboardInterrupt)
        summary = trainer.summary(status, str(error) if expected else describe(error))
        with suppress(MaddpgError):  # on a full disk, the first error is the one to show
            _conclude(trainer, summary)
        raise
    finally:
        for observer in trainer.observers:
            if folder.path != began_at:
                observer.moved(folder.path)
            observer.finish(summary)
    return summary


def _conclude(trainer: Trainer, summary: dict[str, Any]) -> None:
    folder = trainer.folder
    folder.write_summary(summary)
    if summary["status"] != "interrupted":  # a scheduler's grace period is short
        from maddpg.runs.curves import plot_curves  # matplotlib is slow to import

        plot_curves(
            folder.read_metrics(), summary, trainer.config.env.limits, folder.path / "curves.png"
        )


def _kept_copy(folder: RunFolder | None, team: str) -> Path | None:
    """A run keeps copies of its frozen teams, so that resuming needs no other folder."""
    if folder is not None and (_frozen_path(folder, team) / DESCRIPTION).exists():
        return _frozen_path(folder, team)
    return None


def _frozen_path(folder: RunFolder, team: str) -> Path:
    return folder.checkpoint / f"frozen-{quote(team, safe='')}"

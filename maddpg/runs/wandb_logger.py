"""Logging a run to Weights & Biases. Whatever goes wrong there, training goes on."""

import json
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from maddpg.acting.policy_files import DESCRIPTION, WEIGHTS, policy_folder
from maddpg.core.errors import MaddpgError
from maddpg.core.text import printable, quoted
from maddpg.runs import wandb_identity
from maddpg.runs.folder import read_summary
from maddpg.runs.observers import Observer
from maddpg.runs.standing import standing
from maddpg.settings.config import Config, plain

TIMEOUTS = {"init_timeout": 15, "finish_timeout": 30}  # seconds; W&B's variables overrule them
FIRST_FILM_SECONDS = 60
FILM_RATIO = 20  # the next film waits for this many times as long as the last one took
EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}  # W&B shows 255 as killed

stop_pressed = threading.Event()  # tells W&B's Stop button from Ctrl-C: both come as SIGINT


class Film(Protocol):
    """A video that is being made."""

    file: Path

    def is_over(self) -> bool: ...

    def wait(self) -> float: ...

    def close(self) -> None: ...


class WandbLogger(Observer):
    """W&B's step is `env_steps`, so the server's last step tells a resume what it still lacks.

    `make_film` takes a policy's folder and the video's path, without a suffix.
    With `seeds`, the folders of a trial, the caller sends their joint history to `send`.
    """

    ever_started = False  # in this process

    def __init__(
        self, config: Config, make_film: Callable[[Path, Path], Film], seeds: Sequence[Path] = ()
    ) -> None:
        self._config, self._make_film = config, make_film
        self._folder = Path(str(config.run_dir))
        self._runs = list(seeds) or [self._folder]
        if (self._folder / "wandb").is_symlink():
            raise MaddpgError(f"{self._folder / 'wandb'} is a link. Remove it.")
        self._id = wandb_identity.run_id(self._folder)
        self._run: Any = None
        self._stoppable = True
        self._next_step = 0
        self._open_step: int | None = None  # of a row that may still get a video
        self._films_wanted = config.logger.video
        self._film: Film | None = None
        self._next_film = time.monotonic() + FIRST_FILM_SECONDS

    def start(self, folder: Path, env_steps: int) -> None:
        WandbLogger.ever_started = True
        stop_pressed.clear()
        with _or_note("W&B logging is off"):
            run = self._connect()
            wandb_identity.remember(folder, self._id, self._config.logger)
            run.define_metric("env_steps")
            run.define_metric("*", step_metric="env_steps")
            self._run, self._next_step = run, run.step
            if run.offline:
                _note(f"W&B is offline. To upload: {self._sync_command()}")
            elif not run.disabled:
                _note(f"Logging to {run.url}")
            self._films_wanted &= not run.disabled
            if env_steps:
                lines = (folder / "metrics.jsonl").read_bytes().splitlines()
                self.send(json.loads(line) for line in lines)

    def moved(self, folder: Path) -> None:
        self._folder, self._runs = folder, [folder]

    def log(self, record: dict[str, Any]) -> None:
        self.send([record])

    def send(self, rows: Iterable[dict[str, Any]], commit: bool = False) -> None:
        """Log the rows that W&B lacks. Without `commit`, the last goes out with the next."""
        if self._run is None:
            return
        with _or_note("W&B missed some metrics"):
            evaluated = False
            for row in rows:
                if (step := row["env_steps"]) >= self._next_step:
                    self._run.log({k: v for k, v in row.items() if v is not None}, step=step)
                    self._open_step, self._next_step = step, step + 1
                    evaluated = "eval_score" in row
            if self._film is not None and self._film.is_over():
                self._send_film()
            if evaluated and self._film is None and time.monotonic() > self._next_film:
                self._start_film(self._runs[0] / "policies" / "last", f"step_{self._open_step}")
            if commit and self._open_step is not None:
                self._run.log({}, step=self._open_step, commit=True)
                self._open_step = None

    def finish(self, summary: dict[str, Any]) -> None:
        self._stoppable = False  # a late signal would hit the next job
        if self._film is not None:
            with _or_note("W&B missed a video"):
                self._film.close()
            self._film = None
        if self._run is None:
            return
        try:
            with _or_note("W&B missed the result"):
                self._run.summary.update({"result": summary})
                if summary["status"] == "finished":
                    self._send_score(summary)
                    self._start_film(policy_folder(self._runs[0]), "final")
                    with _or_note("W&B missed the policy"):
                        self._send_policies()
                    self._send_film()
        finally:
            with _or_note(f"To upload the rest, run {self._sync_command()}"):
                self._run.finish(EXIT_CODES[summary["status"]])

    def _connect(self) -> Any:
        import wandb

        config, logger, usual = self._config, self._config.logger, wandb.setup().settings
        options: dict[str, Any] = {
            "id": self._id,
            "project": logger.project,
            "entity": logger.entity,
            "group": logger.group or config.name or f"{config.env.name}-{config.agent['name']}",
            "name": self._folder.resolve().name,
            "config": {"resolved": plain(config)},  # a swept `env` would replace a top-level one
            "dir": self._folder,
            "settings": _settings() | {"stop_fn": self._stop},
        }
        if wandb_identity.in_sweep():
            del options["id"], options["project"], options["entity"]
            self._id = usual.run_id or self._id
        mode = logger.mode or usual.mode
        if mode != "online":
            return wandb.init(mode=mode, **options)  # type: ignore[arg-type]
        with _or_note("Cannot log to W&B online"):
            with _session(mode="online", silent=True):  # its greeting would wait for the server
                if not (wandb.run or wandb.login(prompt=False, verify=False)):
                    raise MaddpgError("you are not logged in. Run `wandb login`")
            return wandb.init(mode="online", resume="allow", **options)
        # W&B keeps the id of a failed start in use. In a sweep, only the session can give another.
        with _session(run_id=secrets.token_hex(6)):
            return wandb.init(mode="offline", **options | {"id": None})

    def _stop(self) -> None:
        if self._stoppable:
            stop_pressed.set()
            signal.raise_signal(signal.SIGINT)

    def _sync_command(self) -> str:
        renamed = "" if self._run.id == self._id else f" --id {quoted(self._id)}"
        return f"wandb sync {quoted(str(Path(self._run.dir).parent))}{renamed}"

    def _send_score(self, summary: dict[str, Any]) -> None:
        """Only once: a Bayesian search takes the best value that a metric ever had."""
        trial = self._runs != [self._folder]
        score, excess, note = standing([*map(read_summary, self._runs)] if trial else [summary])
        if score is None or excess:
            if wandb_identity.in_sweep():
                _note(f"This trial gets no sweep_score, and cannot win: {note}.")
        else:
            if self._open_step is not None:
                self._run.log({"sweep_score": score}, step=self._open_step)
            self._run.summary.update({"sweep_score": score})

    def _send_policies(self) -> None:
        import wandb

        artifact = wandb.Artifact(f"policy-{self._id}", type="model")
        for run in self._runs:
            for name in (DESCRIPTION, WEIGHTS):
                place = run.relative_to(self._folder) / name
                artifact.add_file(str(policy_folder(run) / name), place.as_posix())
        self._run.log_artifact(artifact)

    def _start_film(self, policy: Path, name: str) -> None:
        if self._films_wanted and self._open_step is not None:
            self._films_wanted = False  # until this one has worked
            with _or_note("W&B gets no videos"):
                file = self._folder / "videos" / name
                self._film = self._make_film(policy, file)
                self._films_wanted = True

    def _send_film(self) -> None:
        import wandb

        if self._film is None or self._open_step is None:
            return
        film, self._film, self._films_wanted = self._film, None, False
        with _or_note("W&B gets no videos"):
            self._next_film = time.monotonic() + FILM_RATIO * film.wait()
            video = wandb.Video(str(film.file), caption=film.file.stem)
            self._run.log({"video": video}, step=self._open_step)
            self._films_wanted = True


def fail_unstarted_trial(reason: str) -> None:
    """A sweep's trial that is refused before it trains would otherwise never be heard of."""
    if not WandbLogger.ever_started:
        import wandb

        with suppress(Exception):
            run = wandb.init(settings=_settings())
            run.summary.update({"result": {"status": "failed", "error": reason}})
            run.finish(EXIT_CODES["failed"])


def _settings() -> dict[str, Any]:
    return {
        **{k: float(os.environ.get(f"WANDB_{k.upper()}", v)) for k, v in TIMEOUTS.items()},
        "finish_timeout_raises": True,
        "reinit": "create_new",  # leaves alone a run that the caller has open
        "silent": True,
        "console": "off",
        "symlink": False,
    }


@contextmanager
def _session(**changes: Any) -> Iterator[None]:
    """Change, for a moment, the settings that W&B holds for the whole process."""
    import wandb

    settings = wandb.setup().settings
    before = {name: getattr(settings, name) for name in changes}
    settings.update_from_dict(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(settings, name, value)


@contextmanager
def _or_note(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _note(f"{consequence}: {' '.join(str(error).split()) or type(error).__name__}")


def _note(message: str) -> None:
    """Even in a quiet run, since it says where the data goes."""
    tqdm.write(printable(message), file=sys.stderr)

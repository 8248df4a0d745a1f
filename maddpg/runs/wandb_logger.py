"""Logging a run to Weights & Biases. Whatever goes wrong there, training goes on."""

import json
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from maddpg.acting.policy import DESCRIPTION, WEIGHTS, Policy, policy_folder
from maddpg.core.errors import MaddpgError
from maddpg.envs.registry import Builder
from maddpg.evaluation.filming import Film
from maddpg.runs import wandb_identity
from maddpg.runs.config import Config
from maddpg.runs.observers import Observer

TIMEOUTS = {"init_timeout": 15, "finish_timeout": 30}  # seconds; W&B's variables overrule them
FIRST_FILM_SECONDS = 60
FILM_RATIO = 20  # the next film waits for this many times as long as the last one took
EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}  # W&B shows 255 as killed


class WandbLogger(Observer):
    """W&B's step is `env_steps`, so the server's last step tells a resume what it still lacks.

    With `seeds`, the folders of a trial, the caller sends their joint history to `send`.
    """

    ever_started = False  # in this process

    def __init__(
        self, config: Config, builder: Builder | None = None, seeds: Sequence[Path] = ()
    ) -> None:
        self._config, self._builder = config, builder
        self._folder = Path(str(config.run_dir))
        self._runs = list(seeds) or [self._folder]
        if (self._folder / "wandb").is_symlink():
            raise MaddpgError(f"{self._folder / 'wandb'} is a link. Remove it.")
        self._id = wandb_identity.run_id(self._folder)
        self._run: Any = None
        self._score = SweepScore(self._runs[0])
        self._next_step = 0
        self._open_step: int | None = None  # of a row that may still get a video
        self._films_wanted = config.logger.video
        self._film: Film | None = None
        self._next_film = time.monotonic() + FIRST_FILM_SECONDS

    def start(self, folder: Path, env_steps: int) -> None:
        WandbLogger.ever_started = True
        with _or_note("W&B logging is off"):
            run = self._connect()
            wandb_identity.remember(folder, run.id, self._config.logger)
            run.define_metric("env_steps")
            run.define_metric("*", step_metric="env_steps")
            self._run, self._next_step = run, run.step
            if run.offline:
                _note(f"W&B is offline. To upload: wandb sync {Path(run.dir).parent}")
            elif not run.disabled:
                _note(f"Logging to {run.url}")
            self._films_wanted &= not run.disabled
            if env_steps:
                lines = (folder / "metrics.jsonl").read_bytes().splitlines()
                self.send(self._score.add(json.loads(line)) for line in lines)

    def log(self, record: dict[str, Any]) -> None:
        self.send([self._score.add(record)])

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
        if self._film is not None:
            self._film.close()
            self._film = None
        if self._run is None:
            return
        try:
            with _or_note("W&B missed the result"):
                self._run.summary.update({"result": summary})
                if summary["status"] == "finished":
                    self._start_film(policy_folder(self._runs[0]), "final")
                    with _or_note("W&B missed the policy"):
                        self._send_policies()
                    self._send_film()
        finally:
            with _or_note(f"To upload the rest, run wandb sync {Path(self._run.dir).parent}"):
                self._run.finish(EXIT_CODES[summary["status"]])

    def _connect(self) -> Any:
        import wandb
        from wandb.sdk.lib import wbauth  # wandb.login() would wait for the server

        config, logger, usual = self._config, self._config.logger, wandb.setup().settings
        options: dict[str, Any] = {
            "id": self._id,
            "project": logger.project,
            "entity": logger.entity,
            "group": logger.group or config.name or f"{config.env.name}-{config.agent.name}",
            "name": self._folder.resolve().name,
            "config": {"resolved": asdict(config)},  # a swept `env` would replace a top-level one
            "dir": self._folder,
            "settings": _settings(),
        }
        if wandb_identity.in_sweep():
            del options["id"], options["project"], options["entity"]
        mode = logger.mode or usual.mode
        if mode != "online":
            return wandb.init(mode=mode, **options)  # type: ignore[arg-type]
        with _or_note("Cannot log to W&B online"):
            if not wbauth.authenticate_session(host=usual.base_url, source="maddpg", prompt=False):
                raise MaddpgError("you are not logged in. Run `wandb login`")
            try:
                return wandb.init(mode="online", resume="allow", **options)
            except Exception:  # W&B would keep the id in use
                wandb.setup().ensure_service().inform_finish(str(options.get("id", usual.run_id)))
                raise
        return wandb.init(mode="offline", **options)

    def _send_policies(self) -> None:
        import wandb

        artifact = wandb.Artifact(f"policy-{self._run.id}", type="model")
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
                self._film = Film(self._config, self._builder, policy, file)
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


class SweepScore:
    """Adds `sweep_score` to evaluations: the `eval_score` of the run, were it to end there."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._best = folder, float("-inf")
        self._opposed: bool | None = None

    def add(self, record: dict[str, Any]) -> dict[str, Any]:
        if "eval_score" not in record:
            return record
        if self._opposed is None:
            self._opposed = len(Policy.load(self._folder).teams) > 1
        self._best = max(self._best, record["eval_score"])
        return record | {"sweep_score": record["eval_score"] if self._opposed else self._best}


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
def _or_note(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _note(f"{consequence}: {' '.join(str(error).split()) or type(error).__name__}")


def _note(message: str) -> None:
    """Even in a quiet run, since it says where the data goes."""
    tqdm.write(message, file=sys.stderr)

"""Filming a policy during training, in a process of its own.

Renderers share global state with the environments that train (pygame, OpenGL, NumPy's generator),
and some abort when there is no display.
"""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from maddpg.acting.policy import Policy
from maddpg.acting.policy_mapping import assign, load_player
from maddpg.core.errors import MaddpgError
from maddpg.envs import pickling
from maddpg.envs.registry import Builder
from maddpg.evaluation.arena import Arena
from maddpg.evaluation.video import Scene, record
from maddpg.settings.config import Config
from maddpg.settings.teams import actor_networks, stand_ins

FRAMES = 200
LIMIT_SECONDS = 60


class Film:
    """The first evaluation episode of the policy in `policy`, which may change meanwhile."""

    def __init__(self, config: Config, builder: Builder | None, policy: Path, file: Path) -> None:
        self.file = file.with_suffix(".mp4" if find_spec("imageio_ffmpeg") else ".gif")
        self._scratch = tempfile.TemporaryDirectory()
        scratch, self._began = Path(self._scratch.name), time.time()
        shutil.copytree(policy, scratch / "policy")
        job = config.env, config.seed, builder, actor_networks(config), stand_ins(config), self.file
        (scratch / "job").write_bytes(pickling.dumps(job))
        code = f"from {__name__} import shoot; shoot({str(scratch)!r})"
        with (scratch / "errors").open("wb") as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],  # -P keeps the working folder off its path
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the trainer
            )

    def is_over(self) -> bool:
        return self._process.poll() is not None or time.time() > self._began + LIMIT_SECONDS

    def wait(self) -> float:
        """Returns the seconds that filming took, once `file` is written."""
        try:
            if code := self._process.wait(max(0, self._began + LIMIT_SECONDS - time.time())):
                errors = Path(self._scratch.name, "errors").read_text(errors="replace").strip()
                raise MaddpgError(errors.rpartition("\n")[2] or f"exit code {code}")
        except subprocess.TimeoutExpired:
            raise MaddpgError(f"one took over {LIMIT_SECONDS} s") from None
        finally:
            self.close()
        return self.file.stat().st_mtime - self._began

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._scratch.cleanup()


def shoot(scratch: str) -> None:
    task, seed, builder, networks, others, file = pickle.loads(Path(scratch, "job").read_bytes())
    try:
        policy, task = Policy.load(Path(scratch, "policy"), networks), replace(task, workers=0)
        players = {team: load_player(source, f"teams.{team}") for team, source in others.items()}
        with Arena(task, 1, seed, split="validation", builder=builder, decided_by="seed") as arena:
            seats = assign(policy, players, arena.teams)
        record(Scene(task, seats, arena.ids(), builder), file, FRAMES)
    except MaddpgError as error:
        sys.exit(" ".join(str(error).split()))

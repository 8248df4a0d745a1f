import os
import tempfile

# Before anything imports them: one thread a test process, no windows, nothing off this machine.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["SDL_VIDEODRIVER"] = "dummy"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(tempfile.gettempdir(), "maddpg-tests")

import pytest


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """Drawing takes longer than a short run does. Runs in a process of their own still draw."""
    monkeypatch.setattr("maddpg.runs.curves.plot_curves", lambda *_: None)

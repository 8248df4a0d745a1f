import gc
import os
import tempfile

# Before anything imports them: one thread a test process, no windows, nothing off this machine.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["SDL_VIDEODRIVER"] = "dummy"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["XDG_CACHE_HOME"] = os.path.join(tempfile.gettempdir(), "maddpg-tests")

import pytest
import torch

from maddpg.envs.episodes import seed_globals
from maddpg.envs.survey import Probe

# The files that are about environments. In the others a probe only costs time.
PROBED = "probe simulators self_play conventions contract faults envs presets combinations cli"
PROBED += " manual ablation"


def pytest_collection_finish():
    """Looking for cycles among the libraries' objects took a twelfth of the time."""
    gc.freeze()
    gc.set_threshold(50_000, 10, 20)


@pytest.fixture(autouse=True)
def no_probe(request, monkeypatch):
    if request.path.stem.removeprefix("test_") not in PROBED.split():
        monkeypatch.setattr("maddpg.envs.factory.probe", lambda *_: Probe())
        monkeypatch.setattr("maddpg.envs.factory._probes", {})


@pytest.fixture(autouse=True)
def same_draws_in_any_order():
    seed_globals(0)
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_wait_for_the_disk(monkeypatch):
    """Only a power cut would tell the difference."""
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """Drawing takes longer than a short run does. Runs in a process of their own still draw."""
    monkeypatch.setattr("maddpg.runs.curves.plot_curves", lambda *_: None)

"""Runs stored by earlier releases. expected.json holds what the release itself did with each."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import maddpg
from maddpg.core.checks import check
from maddpg.envs.config import EnvConfig
from maddpg.envs.factory import make_parallel
from maddpg.learning import off_policy
from maddpg.runs.checkpoint import RENAMED, Checkpoint
from maddpg.settings.stored import read_config
from tests.helpers import ROOT, metrics

STORED = sorted(file.parent for file in (ROOT / "tests/fixtures").glob("format_*/*/expected.json"))
every_stored_run = pytest.mark.parametrize(
    "stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name}"
)
# Their updates have changed since: one draw gives MASAC's target its action and its entropy, and a
# move that awaits its reply keeps its priority.
MENDED = ("masac_entities", "turns")


def env_of(stored):
    return read_config(stored / "run")["env"]


def code_of(stored):
    """What must be passed again, since a stored run imports nothing."""
    keys = ("agent.actor_network", "agent.critic_network")
    return dict.fromkeys(keys, torch.nn.Linear) if stored.name == "own_network" else {}


def resume(stored, steps):
    run, env_id = Path(shutil.copytree(stored / "run", "run")), env_of(stored)["id"]
    maddpg.train(env_id if ":" in env_id else None, steps, resume=run, overrides=code_of(stored))
    return run


@every_stored_run
def test_it_acts_the_same(stored):
    policy = maddpg.Policy.load(stored / "run", network=[*code_of(stored).values()])
    env = make_parallel(check(EnvConfig, env_of(stored)))
    for seed, expected in enumerate(json.loads((stored / "expected.json").read_text())["actions"]):
        policy.reset(seed if int(stored.parent.name.removeprefix("format_")) >= 3 else None)
        actions = policy.act(*env.reset(seed=seed))
        assert actions.keys() == expected.keys()
        for name, action in expected.items():
            np.testing.assert_allclose(actions[name], action, atol=1e-5)


@every_stored_run
def test_it_resumes_to_the_same_losses(stored, capsys, monkeypatch):
    monkeypatch.setattr(off_policy, "SAMPLED_BYTES", 0)  # one batch a draw, as the releases drew
    run, before = resume(stored, 96), metrics(stored / "run")
    assert "not deterministic" not in capsys.readouterr().out
    assert metrics(run)[: len(before)] == before
    expected = json.loads((stored / "expected.json").read_text())["metrics_at_96_steps"]
    if stored.name in MENDED and stored.parent.name == "format_2":
        expected = {"updates": expected["updates"]}
    close = 1e-2 if stored.name == "mappo_memory" else 1e-3  # its input statistics now move later
    assert {key: metrics(run)[-1][key] for key in expected} == pytest.approx(
        expected, rel=close, abs=1e-5
    )


@pytest.mark.parametrize(
    "stored", [s for s in STORED if s.parent.name != "format_1"], ids=lambda path: path.name
)
def test_every_stored_tensor_is_restored(stored, monkeypatch):
    saved = load_file(next(stored.glob("run/checkpoint/*.safetensors")))
    restore, restored = Checkpoint.restore, {}

    def restore_and_save(checkpoint, tree):
        restore(checkpoint, tree)
        Checkpoint(lambda: Path("copy")).save(tree)
        restored.update(load_file(next(Path("copy").glob("*.safetensors"))))

    Path("copy").mkdir()
    monkeypatch.setattr(Checkpoint, "restore", restore_and_save)
    resume(stored, 72)
    for name in (name for name in saved if not name.startswith("history")):  # of the episodes
        own = name if name in restored else name.replace("/target/", "/live/")  # input statistics
        own = RENAMED.get(own, own)
        if copy := re.search(r"copies\.(\d+)", name):  # format 2 did not stack a user's network
            found = restored[name.replace(copy[0], "module")][int(copy[1])]
        elif name == "moments":  # some rows came later
            restored[name] = restored[name][: len(saved[name])]
        np.testing.assert_array_equal(found if copy else restored[own], saved[name], name)

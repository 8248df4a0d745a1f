"""Run folders and policies: old ones, damaged ones and strangers' ones."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import maddpg
from maddpg import MaddpgError
from tests import probes
from tests.helpers import ROOT, command, metrics, quick_train, summary, weights

FIXTURE = ROOT / "tests" / "fixtures" / "format_1"


@pytest.fixture
def run():
    return Path(shutil.copytree(FIXTURE / "run", "run"))


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def test_format_1_acts_resumes_evaluates_and_reports(run, capsys):
    recorded = json.loads((FIXTURE / "actions.json").read_text())
    actions = maddpg.Policy.load(run).act(
        {k: np.array(v) for k, v in recorded["observations"].items()}
    )
    for name, expected in recorded["actions"].items():
        np.testing.assert_allclose(actions[name], expected, atol=1e-5)
    before = summary(run)
    command("train", "resume=run", f"train.steps={before['env_steps'] + 64}")
    assert summary(run)["updates"] == before["updates"] + 16
    command("evaluate", "run=run", "episodes=2")
    command("report", "runs=run", "out=report")
    assert "not deterministic" not in capsys.readouterr().out


def test_a_policy_loads_without_hydra_wandb_or_a_learner():
    code = (
        f"import sys, maddpg; maddpg.Policy.load({str(FIXTURE / 'run')!r});"
        "print(list({'hydra', 'omegaconf', 'wandb', 'maddpg.algorithms'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_policy_acts_for_any_subset_and_refuses_strangers():
    policy, env = (
        quick_train(probes.Unlike, overrides={"agent.share_parameters": True}).policy,
        probes.Unlike(),
    )
    observations = env.reset(seed=0)[0]
    everyone = policy.act(observations)
    for name, observation in observations.items():
        assert policy.act({name: observation}) == {name: everyone[name]}
    with pytest.raises(MaddpgError, match="no agent 'nobody'"):
        policy.act({"nobody": 0})


def test_a_run_stands_for_best_unless_its_teams_are_opposed():
    for env, kept, removed in (("tennis", "best", "last"), ("tennis_versus", "last", "best")):
        folder = quick_train(env).run_dir
        (folder / "policies" / removed / "weights.safetensors").unlink()
        assert (
            maddpg.Policy.load(folder).agents
            == maddpg.Policy.load(folder / "policies" / kept).agents
        )


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("policies/best/policy.json", ("evaluate", "run=run")),
        ("policies/best/weights.safetensors", ("evaluate", "run=run")),
        ("checkpoint/state.json", ("train", "resume=run")),
        ("checkpoint/tensors-1.safetensors", ("train", "resume=run")),
        ("config.yaml", ("train", "resume=run")),
    ],
)
def test_a_cut_off_file_is_named(run, name, arguments):
    content = (run / name).read_bytes()
    (run / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(SystemExit, match=f"{name} is cut off or damaged"):
        command(*arguments)


def test_missing_and_newer_files_are_refused(run):
    for file, arguments in (
        ("policies/best/policy.json", "evaluate run=run"),
        ("checkpoint/state.json", "train resume=run"),
    ):
        edit(run / file, '"format_version": 1', '"format_version": 99')
        with pytest.raises(SystemExit, match=f"{file} has format version 99.*Upgrade"):
            command(*arguments.split())
    for arguments in ("evaluate run=nowhere", "train resume=nowhere"):
        with pytest.raises(SystemExit, match=r"nowhere.* is missing"):
            command(*arguments.split())


def test_a_checkpoint_without_its_state_file_is_not_silently_started_over(run):
    (run / "checkpoint" / "state.json").unlink()
    with pytest.raises(SystemExit, match=r"state\.json is missing"):
        command("train", "resume=run")
    assert (run / "metrics.jsonl").stat().st_size


def test_a_policy_that_does_not_fit_is_refused(run):
    with pytest.raises(SystemExit, match=r"does not fit.*'player_0' observes .*\(24,\).*\(96,\)"):
        command("evaluate", "run=run", "env.wrappers=[FrameStackV3]")
    with pytest.raises(SystemExit, match=r"has no agent 'player_0'"):
        command("evaluate", "run=run", f"seats.player_0={quick_train(probes.Probe).run_dir}")


@pytest.mark.parametrize(
    "arguments", [("evaluate", "run=run", "episodes=1"), ("train", "resume=run")]
)
def test_a_strangers_code_runs_only_once_it_is_confirmed(run, arguments):
    Path("theirs.py").write_text(
        "open('ran', 'w').close()\nfrom maddpg.envs.tasks.tennis import Tennis"
    )
    edit(run / "config.yaml", "id: tennis", "id: theirs.py:Tennis")
    with pytest.raises(SystemExit, match=r"running 'theirs\.py:Tennis'.*env\.id="):
        command(*arguments)
    assert not Path("ran").exists()
    command(*arguments, "env.id=theirs.py:Tennis")
    assert Path("ran").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "seed: 0",
            "seed: !!python/object/apply:os.mkdir [ran]",
            "config.yaml is cut off or damaged",
        ),
        ("seed: 0", "seed: ${oc.env:HOME}", "Pass it again as seed="),
        ("wrappers: []", "wrappers: [{os.mkdir: {path: ran}}]", "Unknown wrapper 'os.mkdir'"),
    ],
)
def test_nothing_in_a_config_is_instantiated_or_interpolated(run, old, new, message):
    edit(run / "config.yaml", old, new)
    with pytest.raises(SystemExit, match=message):
        command("train", "resume=run")
    assert not Path("ran").exists()


def test_a_link_cannot_redirect_a_runs_writes(run):
    Path("precious").write_text("x" * 9999)
    (run / "metrics.jsonl").unlink()
    (run / "metrics.jsonl").symlink_to("../precious")
    with pytest.raises(SystemExit, match="is a link"):
        command("train", "resume=run")
    assert Path("precious").read_text() == "x" * 9999


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("policies/best/weights.safetensors", "evaluate run=run"),
        ("checkpoint/tensors-1.safetensors", "train resume=run"),
    ],
)
def test_a_file_whose_second_half_is_zeroed_is_named(version, name, arguments):
    if version == 1:
        shutil.copytree(FIXTURE / "run", "run")
    else:
        quick_train("tennis", 128, run_dir="run")
    content = Path("run", name).read_bytes()
    half = len(content) // 2
    Path("run", name).write_bytes(content[:half].ljust(len(content), b"\0"))
    with pytest.raises(SystemExit, match=f"{name} is cut off or damaged"):
        command(*arguments.split())


def test_policies_alone_are_never_trained_over(run):
    shutil.rmtree(run / "checkpoint")
    (run / "summary.json").unlink()
    before = weights(run)
    with pytest.raises(SystemExit, match=r"state\.json is missing.*init=run"):
        command("train", "resume=run")
    assert weights(run) == before


@pytest.mark.parametrize(
    ("spoil", "steps"),
    [
        (lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"), [64, 128, 192]),
        (lambda text: text[:-20], [64, 192]),
    ],
)
def test_metrics_that_were_cut_or_saved_with_crlf_resume(spoil, steps, capsys):
    run = quick_train("tennis", 128, {"train.log_every": 64}).run_dir
    (run / "metrics.jsonl").write_bytes(spoil((run / "metrics.jsonl").read_bytes()))
    maddpg.train(resume=run, steps=192)
    assert [record["env_steps"] for record in metrics(run)] == steps
    assert ("was cut or damaged" in capsys.readouterr().out) == (len(steps) == 2)


def test_a_run_follows_its_folder_when_that_is_renamed():
    def rename(record, policy):
        if record["env_steps"] == 64:
            Path("run").rename("kept")

    often = {"train.log_every": 64}
    whole = quick_train("tennis", 192, often).run_dir
    result = quick_train("tennis", 192, often, run_dir="run", callbacks=[rename])
    assert result.run_dir.name == "kept" and not Path("run").exists()
    assert weights("kept") == weights(whole) and len(metrics("kept")) == 3

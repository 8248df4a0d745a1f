"""Never losing a run. KILL_POINTS=13 tries that many random kills for each of the four cases."""

import json
import os
import random
import resource
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import maddpg
from maddpg import MaddpgError
from maddpg.runs.folder import RunFolder
from tests.fragile import Fragile
from tests.helpers import (
    ROOT,
    command,
    ending_at,
    metrics,
    quick_train,
    slow,
    summary,
    weights,
    whole_and_part,
)

FRAGILE = "tests.fragile:Fragile"
OFTEN = {"train.checkpoint_every": 96, "train.log_every": 40, "train.eval_every": 150}
CASES = {
    "tennis": ("tennis", None, {"agent.noise.kind": "ou", "agent.updates": 2}),
    "workers": (FRAGILE, None, {"env.workers": 2, "env.num_envs": 4}),
    "prioritised": (FRAGILE, "matd3", {"agent.priority.enabled": True, "agent.buffer_size": 200}),
    "dqn": (FRAGILE, "dqn", {"agent.priority.enabled": True, "agent.optimizer": "rmsprop"}),
}
# Dies by SIGKILL at the n-th of these: an update, a file written but not yet in place, a file put
# in place, and an old checkpoint removed.
VICTIM = """
import json, os, pathlib, sys
from maddpg.learning.off_policy import OffPolicy
from tests.helpers import quick_train

env, agent, overrides, place, left = json.loads(sys.argv[1])
places = (OffPolicy, "step"), (os, "fsync"), (pathlib.Path, "replace"), (pathlib.Path, "unlink")
owner, name = places[place]
original = getattr(owner, name)

def doomed(*arguments, **named):
    global left
    result = original(*arguments, **named)
    left -= 1
    if not left:
        os.kill(os.getpid(), 9)
    return result

setattr(owner, name, doomed)
quick_train(env, 600, overrides, agent=agent, run_dir=sys.argv[2])
"""


def resume(run, env=None, steps=None, **arguments):
    return maddpg.train(env, steps, resume=run, quiet=True, **arguments)


def timeless(run):
    return [
        {key: value for key, value in line.items() if key != "seconds"} for line in metrics(run)
    ]


def saved_files(run):
    files = (file for folder in ("checkpoint", "policies") for file in Path(run, folder).rglob("*"))
    # Scoring again saves the policies again, and safetensors orders a file's header by chance.
    return {
        file: {name: tensor.tobytes() for name, tensor in load_file(file).items()}
        if file.name == "weights.safetensors"
        else file.read_bytes()
        for file in files
        if file.is_file()
    }


@pytest.mark.parametrize("case", ["tennis", slow("workers"), slow("prioritised"), slow("dqn")])
def test_a_killed_run_resumes_to_the_same_weights_and_metrics(case):
    env, agent, overrides = CASES[case]
    whole = quick_train(env, 600, OFTEN | overrides, agent=agent).run_dir
    rng = random.Random(case)
    for trial in range(int(os.environ.get("KILL_POINTS", 1))):
        place, run = (trial + list(CASES).index(case)) % 4, f"killed-{trial}"
        when = rng.randint(2, 70 if place else summary(whole)["updates"] // 4)
        plan = json.dumps([env, agent, OFTEN | overrides, place, when])
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        victim = subprocess.run([sys.executable, "-c", VICTIM, plan, run], env=environment)
        assert victim.returncode == -signal.SIGKILL
        resume(run, env)
        assert weights(run) == weights(whole) and weights(run, "best") == weights(whole, "best")
        assert timeless(run) == timeless(whole)
        assert len(list(Path(run, "checkpoint").iterdir())) == 2


@pytest.mark.parametrize(
    ("env", "overrides"),
    [
        ("tennis_versus", {"env.num_envs": 8, "teams.right.pool_every": 32}),
        slow("mpe/tag", {"env.num_envs": 8, "agent.ensemble": 2, "agent.infer_policies": True}),
        slow(
            "tests.probes:Pixels",
            {"env.frame_stack": 2, "agent.actor_norm": "batch", "agent.dropout": 0.1},
        ),
        ("Pendulum-v1", {"agent.lr_scale.end": 0.1, "train.eval_episodes": 0}),
    ],
)
def test_a_run_that_was_ended_early_goes_on_as_if_unbroken(env, overrides):
    whole, part = whole_and_part(lambda: quick_train(env, 400, overrides), 200)
    assert resume(part, env, 400).summary["env_steps"] == 400
    assert weights(part) == weights(whole)


def test_with_no_schedule_over_the_run_raising_the_steps_equals_one_longer_run():
    keys = {"agent.lr_scale.duration": 300, "agent.noise.duration": 300}
    keys |= {"agent.forget": 0, "agent.logit_penalty": 0.01, "train.eval_episodes": 0}
    whole, part = (quick_train("pendulum", steps, keys).run_dir for steps in (200, 120))
    resume(part, steps=200)
    assert weights(part) == weights(whole)


def test_a_frozen_team_is_kept_with_the_run():
    small = {"env.num_envs": 8}
    source = quick_train("mpe/push", overrides=small).run_dir
    frozen = small | {"teams.adversary.run": str(source)}
    whole, part = whole_and_part(lambda: quick_train("mpe/push", 400, frozen), 200)
    source.rename("gone")
    resume(part, steps=400)
    assert weights(part) == weights(whole)


def train_fragile(*arguments):
    quick = (
        "agent.warmup_steps=64",
        "agent.batch_size=16",
        "train.steps=400",
        "train.eval_episodes=0",
    )
    command("train", "env=custom", f"env.id={FRAGILE}", *quick, *arguments)


@pytest.mark.parametrize(
    ("fault", "status", "exit_code"),
    [
        slow("SIGINT", "interrupted", 130),
        ("SIGTERM", "interrupted", 143),
        ("raise", "failed", None),
    ],
)
def test_signals_and_exceptions_save_and_print_the_resume_command(
    fault, status, exit_code, monkeypatch, capsys
):
    train_fragile("run_dir=whole")
    monkeypatch.setenv("FAULT", f"{fault}:21")
    with pytest.raises(SystemExit) as stop:
        train_fragile("run_dir=my rün")
    assert stop.value.code == exit_code or "the simulator broke" in stop.value.code
    assert summary("my rün")["status"] == status and summary("my rün")["env_steps"] in (160, 168)
    assert f"train 'resume=my rün' env.id={FRAGILE}" in capsys.readouterr().out
    monkeypatch.delenv("FAULT", raising=False)
    command("train", "resume=my rün", f"env.id={FRAGILE}")
    assert summary("my rün")["status"] == "finished"
    assert weights("my rün") == weights("whole")


def test_an_environment_that_is_not_deterministic_starts_its_episodes_afresh(monkeypatch, capsys):
    monkeypatch.setenv("FAULT", "random:0")
    train_fragile("run_dir=run")
    command("train", "resume=run", f"env.id={FRAGILE}", "train.steps=600")
    assert "not deterministic" in capsys.readouterr().out
    assert summary("run")["env_steps"] == 600


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("observation", "observation of 'b' is nan at step 4"),
        ("reward", "reward of 'b' is inf at step 4"),
        ("loss", "critic loss of 'b' is not finite at step 4"),
    ],
)
def test_a_number_that_is_not_finite_stops_the_run_and_spoils_nothing(fault, message, monkeypatch):
    # With no evaluation, training meets it. Only a squared error can overflow.
    keys = {"train.eval_episodes": 0} | ({"agent.atoms": None} if fault == "loss" else {})
    with ending_at(400):
        run = quick_train(Fragile, 520, keys).run_dir
    before = saved_files(run)
    monkeypatch.setenv("FAULT", f"{fault}:12")  # past the steps that restoring replays
    with pytest.raises(MaddpgError, match=message):
        resume(run, Fragile, 100_000 if fault == "loss" else 520)
    assert summary(run)["status"] == "failed"
    if fault == "loss":
        assert saved_files(run) == before
    else:  # the environment's fault, so the steps before it are saved
        steps = summary(run)["checkpoint_steps"]
        monkeypatch.delenv("FAULT")
        resume(run, Fragile, 520)
        assert steps > 400 and weights(run) == weights(quick_train(Fragile, 520).run_dir)


def test_a_full_disk_loses_nothing():
    whole, run = whole_and_part(lambda: quick_train(Fragile, 400), 200)
    before, limits = saved_files(run), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (200_000, limits[1])
    )  # a policy fits; a checkpoint does not
    try:
        with pytest.raises(MaddpgError, match=r"Could not write .*tensors-2"):
            resume(
                run,
                Fragile,
                240,
                overrides={"train.checkpoint_every": 8, "train.snapshot_every": 999},
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_files(run) == before
    resume(run, Fragile, 400)
    assert weights(run) == weights(whole)


def test_a_folder_is_never_overwritten_or_shared():
    run = quick_train(Fragile).run_dir
    before = saved_files(run)
    with pytest.raises(MaddpgError, match="already holds a run"):
        quick_train(Fragile, run_dir=run)
    with pytest.raises(MaddpgError, match="not an empty folder"):
        quick_train(Fragile, run_dir="runs")
    with closing(RunFolder(run)), pytest.raises(MaddpgError, match="Another process is writing"):
        resume(run, Fragile, 999)
    with pytest.raises(MaddpgError, match=r"agent\.gamma cannot change on resume"):
        resume(run, Fragile, overrides={"agent.gamma": 0.1})
    assert saved_files(run) == before and quick_train(Fragile).run_dir != run


@pytest.mark.slow
def test_a_run_whose_worker_died_resumes_to_the_same_weights(monkeypatch):
    train_fragile("run_dir=whole")
    monkeypatch.setenv("FAULT", "SIGKILL:21")
    with pytest.raises(SystemExit, match="worker"):
        train_fragile("run_dir=run", "env.workers=1")
    monkeypatch.delenv("FAULT")
    command("train", "resume=run", f"env.id={FRAGILE}", "env.workers=0")
    assert weights("run") == weights("whole")

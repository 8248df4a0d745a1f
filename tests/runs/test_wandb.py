import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import pytest
import wandb
import yaml

from maddpg import MaddpgError
from maddpg.core.checks import flatten
from maddpg.runs import wandb_logger
from maddpg.settings import resolve
from maddpg.settings.stored import read_config
from tests import probes
from tests.helpers import QUICK, ROOT, command, metrics, quick_train, script, summary, weights
from tests.wandb_server import Server

EVERY = {"train.log_every": 32, "train.eval_every": 64, "train.eval_episodes": 1}
LOGGED = EVERY | {"logger.name": "wandb", "logger.video": False}
SMALL = QUICK | EVERY | {"train.steps": 128, "device": "cpu"}
ARGUMENTS = [f"{key}={value}" for key, value in SMALL.items()]
# The `wandb` command, with an agent that does not sleep for 5 s between looks at its trial.
EAGER_WANDB = """
from wandb import wandb_agent
from wandb.cli.cli import cli
wandb_agent.Agent.POLL_INTERVAL = 0.3
cli()
"""


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Nothing of the user's own W&B set-up is read or written."""
    wandb.teardown()  # a test of another file may have set it up offline
    server = Server()
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    folders = ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "XDG_STATE_HOME", "NETRC")
    for name, value in {
        **{name: tmp_path / ".home" / name for name in folders},
        "WANDB_BASE_URL": server.url,
        "WANDB_API_KEY": "k" * 40,
        "WANDB_ERROR_REPORTING": "false",
        "WANDB__DISABLE_STATS": "true",
        "WANDB__DISABLE_MACHINE_INFO": "true",
        "WANDB_INIT_TIMEOUT": 60,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }.items():
        monkeypatch.setenv(name, str(value))
    yield server
    wandb.teardown()
    server.close()


def train(steps=128, overrides=None, env="mpe/speaker_listener", **arguments):
    settings = {"env.num_envs": 4} | LOGGED | (overrides or {})
    return quick_train(env, steps, settings, run_dir="run", **arguments)


def pendulum_that(act, after):
    class Acting(gymnasium.Wrapper):
        steps = 0

        def step(self, action):
            Acting.steps += 1
            if Acting.steps == after:
                act()
            return super().step(action)

    return lambda: Acting(gymnasium.make("Pendulum-v1", max_episode_steps=10))


def write_env(file, on_step):
    Path(file).write_text(
        "import gymnasium, signal, sys\n"
        "class Acting(gymnasium.Wrapper):\n"
        "    def step(self, action):\n"
        f"        {on_step}\n"
        "        return super().step(action)\n"
        "def make(): return Acting(gymnasium.make('Pendulum-v1'))\n"
    )


@pytest.mark.slow
def test_a_run_sends_its_config_metrics_video_and_policy_and_learns_the_same(server, monkeypatch):
    monkeypatch.setattr(wandb_logger, "FIRST_FILM_SECONDS", 0)
    train(overrides={"logger.video": True})
    (run,) = server.runs.values()
    kept = {key: value for key, value in flatten(read_config(Path("run"))) if value != {}}
    assert dict(flatten(run.config["resolved"])) == kept  # W&B drops empty mappings
    assert (run.fields["groupName"], run.exit_code) == ("mpe/speaker_listener-maddpg", 0)
    assert {"return/speaker_0", "critic_loss/listener_0"} < set(run.history[-1])
    for row, record in zip(run.history, metrics("run"), strict=True):
        assert {k: v for k, v in record.items() if v is not None}.items() <= row.items()
        assert row["_step"] == record["env_steps"]
    assert run.column("sweep_score") == [summary("run")["eval_score"]]
    assert server.uploads[run.history[-1]["video"]["path"]][4:8] == b"ftyp"
    best = Path("run/policies/best/weights.safetensors").read_bytes()
    assert server.uploads["artifact/weights.safetensors"] == best
    plain = quick_train("mpe/speaker_listener", 128, {"env.num_envs": 4} | EVERY)
    assert weights("run") == weights(plain.run_dir)


@pytest.mark.slow
def test_an_environment_that_cannot_render_gets_a_note(server, capsys):
    train(env=pendulum_that(print, after=0), overrides={"logger.video": True})
    assert "W&B gets no videos: " in capsys.readouterr().err
    assert [run.exit_code for run in server.runs.values()] == [0]


def test_a_resume_continues_the_run_without_duplicates_or_gaps(server):
    train(64)
    shutil.copytree("run", "at_64")
    (run,) = server.runs.values()
    command("train", "resume=run", "train.steps=128")
    shutil.rmtree("run")
    shutil.copytree("at_64", "run")  # as if killed: W&B is ahead of the checkpoint
    command("train", "resume=run", "train.steps=160")
    assert run.column("env_steps") == [32, 64, 96, 128, 160]
    del run.lines[2:]  # as after an outage: W&B is behind
    command("train", "resume=run", "train.steps=192")
    assert run.column("env_steps") == [32, 64, 96, 128, 160, 192]
    assert len(server.runs) == 1


def test_a_strangers_folder_does_not_choose_where_a_resume_uploads(server, capsys):
    train(64, {"logger.entity": "stranger"})
    server.runs.clear()
    shutil.copytree("run", "first")
    shutil.copytree("run", "second")
    command("train", "resume=first", "train.steps=96")
    assert "add: logger=wandb logger.entity=stranger" in capsys.readouterr().err
    assert not server.runs
    command("train", "resume=second", "train.steps=96", "logger=wandb")
    (run,) = server.runs.values()
    assert run.fields.get("entity") != "stranger"
    Path("second/wandb.json").write_text('{"id": "../../elsewhere"}')
    with pytest.raises(MaddpgError, match=r"wandb\.json .* not a W&B run id"):
        quick_train(None, resume="second", overrides={"logger.name": "wandb"})


@pytest.mark.parametrize(
    ("act", "raised", "code"),
    [
        (lambda: 1 / 0, MaddpgError, 1),
        (lambda: signal.raise_signal(signal.SIGTERM), KeyboardInterrupt, 255),
    ],
)
def test_a_run_that_stops_early_says_why(server, act, raised, code):
    with pytest.raises(raised):
        train(env=pendulum_that(act, after=50))
    assert [run.exit_code for run in server.runs.values()] == [code]


@pytest.mark.parametrize("obstacle", ["asked", "no login", "outage"])
def test_a_run_goes_offline(server, monkeypatch, capsys, obstacle):
    if obstacle == "no login":
        monkeypatch.delenv("WANDB_API_KEY")
    server.silent = obstacle == "outage"
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "2" if server.silent else "60")
    train(64, {"logger.mode": "offline"} if obstacle == "asked" else {})
    (log,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    notes = capsys.readouterr().err
    assert f"wandb sync {log.parent}" in notes
    assert ("wandb login" in notes) == (obstacle == "no login")
    assert b"sweep_score" in log.read_bytes()
    assert not server.runs
    kept = json.loads(Path("run/wandb.json").read_text())["id"]
    assert log.stem == f"run-{kept}" or f"{log.parent} --id {kept}\n" in notes


def test_the_loggers_mode_overrules_the_variable(server, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    train(64, {"logger.mode": "online"})
    assert [run.exit_code for run in server.runs.values()] == [0]
    assert wandb.setup().settings.mode == "offline"


def test_an_outage_in_mid_run_delays_the_end_only_briefly(server, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "1")
    monkeypatch.setattr(wandb.Api, "_HTTP_TIMEOUT", 1)
    began = time.monotonic()
    result = train(env=pendulum_that(lambda: setattr(server, "silent", True), after=50))
    wandb.teardown()
    assert time.monotonic() - began < 40
    assert result.summary["status"] == "finished"
    assert "To upload the rest, run wandb sync" in capsys.readouterr().err


def test_each_job_of_a_multirun_has_its_own_run(server):
    command("train", "-m", "seed=0,1", "logger=wandb", "logger.video=false", *ARGUMENTS)
    seen = {r.fields["displayName"]: r.config["resolved"]["seed"] for r in server.runs.values()}
    assert seen == {"seed-0": 0, "seed-1": 1}


def test_a_trial_gives_a_sweep_one_score_the_mean_of_its_summaries(server):
    """A Bayesian search reads the best value of a metric, so an earlier one could flatter."""
    command("train", "seeds=[0,1]", "logger=wandb", "logger.video=false", "run_dir=t", *ARGUMENTS)
    (run,) = server.runs.values()
    scores = [summary(f"t/seed-{seed}")["eval_score"] for seed in (0, 1)]
    assert run.column("sweep_score") == pytest.approx([sum(scores) / 2])
    assert len(run.column("eval_score")) == 2


def test_a_trial_that_breaks_a_limit_gives_a_sweep_no_score(server):
    class Costly(probes.Probe):
        def info(self, agent):
            return {"cost": 1.0}

    train(64, {"env.limits.cost": 0.5}, Costly)
    (run,) = server.runs.values()
    assert run.exit_code == 0 and run.column("eval_score") and not run.column("sweep_score")


def stop_the_first_of_two_jobs(server, on_step, steps):
    write_env("stopped.py", on_step)
    jobs = ["-m", "seed=0,1", "env.id=stopped.py:make", "run_dir=jobs", "logger.video=false"]
    with pytest.raises(SystemExit, match=r"1 of 2 jobs failed\. First: It was stopped"):
        command("train", *jobs, "logger=wandb", *ARGUMENTS, f"train.steps={steps}")
    statuses = [summary(f"jobs/env-custom_seed-{seed}")["status"] for seed in (0, 1)]
    assert statuses == ["interrupted", "finished"]
    assert [run.exit_code for run in server.runs.values()] == [255, 0]


def test_a_stop_ends_one_job_of_a_multirun(server, monkeypatch):
    runs, init = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **given: runs.append(given) or init(**given))
    monkeypatch.setattr(wandb, "runs", runs, raising=False)
    press = "runs[0]['settings'].pop('stop_fn', int)()"  # as W&B does: once
    stop_the_first_of_two_jobs(server, f"from wandb import runs; runs and {press}", 128)


@pytest.mark.slow
def test_the_stop_button_reaches_a_job_from_the_server(server):
    """W&B asks every 15 s."""
    server.stopped.add("env-custom_seed-0")
    first = "not os.path.exists('jobs/env-custom_seed-1')"
    stop_the_first_of_two_jobs(server, f"import os, time; time.sleep(0.1 * ({first}))", 600)


@pytest.mark.slow
def test_the_shipped_sweep_runs_under_the_real_agent(server):
    swept = {
        "env": "mpe/speaker_listener",
        "env.num_envs": 4,
        "agent": "matd3",
        "agent.hidden": [8, 12],
        "agent.grad_clip": None,
        "agent.actor_lr": 3e-05,
        "experiment": None,
    }
    trials = {
        "good": swept | SMALL | {"run_dir": "good"},
        "crashed": {"env": "custom", "env.id": "broken.py:make", "run_dir": "crashed"},
        "refused": {"agent.gamma": 2},
    }
    write_env("broken.py", "1 / 0")
    server.trials = [(n, {k: {"value": v} for k, v in t.items()}) for n, t in trials.items()]
    Path("scripts").symlink_to(ROOT / "scripts")
    subprocess.run(["wandb", "sweep", ROOT / "conf/sweep/tennis.yaml"], check=True, timeout=240)
    agent = [sys.executable, "-c", EAGER_WANDB, "agent", "--count", "3", "me/maddpg/sweep1"]
    subprocess.run(agent, check=True, timeout=240)

    good = server.runs["good"]
    assert [server.runs[name].exit_code for name in trials] == [0, 1, 1]
    assert "ZeroDivisionError" in summary("crashed/seed-0")["error"]
    assert good.config["env"] == good.config["resolved"]["env"]["name"] == swept["env"]
    agent = read_config(Path("good/seed-2"))["agent"]
    assert (agent["twin_critics"], agent["grad_clip"], agent["actor_lr"]) == (True, None, 3e-5)
    policy = json.loads(Path("good/seed-2/policies/last/policy.json").read_text())
    assert policy["actors"][0]["architecture"]["hidden"] == [8, 12]
    scores = [summary(f"good/seed-{seed}")["eval_score"] for seed in range(3)]
    first = [metrics(f"good/seed-{seed}")[1]["eval_score"] for seed in range(3)]
    metric = yaml.safe_load(server.sweep)["metric"]["name"]
    assert good.column(metric) == pytest.approx([sum(scores) / 3])
    assert good.column("eval_score")[0] == pytest.approx(sum(first) / 3)
    assert good.column("env_steps") == [32, 64, 96, 128]
    assert "artifact/seed-2/policy.json" in server.uploads


@pytest.mark.parametrize("name", ["tennis", "spread"])
def test_every_value_of_a_shipped_sweep_is_accepted(name):
    sweep = yaml.safe_load((ROOT / f"conf/sweep/{name}.yaml").read_text())
    (env,) = (word.removeprefix("env=") for word in sweep["command"] if word.startswith("env="))
    for key, choice in sweep["parameters"].items():
        for value in choice.get("values") or (choice["min"], choice["max"]):
            assert key == "agent" or not isinstance(value, str)
            resolve.compose(env, *([value] if key == "agent" else [None, None, {key: value}]))


@pytest.mark.slow
def test_a_trial_stopped_by_the_sweep_dies_by_the_signal(monkeypatch):
    """The agent counts positive exit codes as failures. Also: the default logger skips wandb."""
    report = "print('wandb imported:', 'wandb' in sys.modules)"
    write_env("stopped.py", f"{report}; signal.raise_signal(signal.SIGTERM)")
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    done = script("train", "env=custom", "env.id=stopped.py:make", "run_dir=run")
    assert done.returncode == -signal.SIGTERM
    assert "wandb imported: False" in done.stdout
    assert summary("run")["status"] == "interrupted"

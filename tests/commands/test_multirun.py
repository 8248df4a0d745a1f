import math
import re
import shlex
import sys
from functools import cache
from pathlib import Path

import pytest

from maddpg.commands.multirun import Multirun
from maddpg.core.presets import load_yaml
from maddpg.runs.standing import standing
from maddpg.settings.stored import read_config
from tests.helpers import ROOT, command, metrics, script, summary, weights
from tests.local_ray import on_local_ray

# It counts its steps in a file, and once, three quarters through, sends itself a signal.
ENV = """
import os, signal, time, traceback
from pathlib import Path
import gymnasium

steps = 0

def is_probe():
    return any(each.filename.endswith("survey.py") for each in traceback.extract_stack())

class Troubled(gymnasium.Wrapper):
    def step(self, action):
        global steps
        if is_probe():
            return super().step(action)
        steps += 1
        with open(f"steps-{self.trouble}", "a") as file:
            file.write(".")
        if self.trouble and steps == 300 and not Path(f"sent-{self.trouble}").exists():
            Path(f"sent-{self.trouble}").touch()
            signal.raise_signal(getattr(signal, self.trouble))
        return super().step(action)

def make(trouble=None):
    if node := os.environ.get("RAY_RAYLET_PID"):
        Path(f"node-{node}").touch()
        deadline = time.monotonic() + 100  # hold this node until a job is on the other
        while len(list(Path().glob("node-*"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
    env = Troubled(gymnasium.make("Pendulum-v1", max_episode_steps=10))
    env.trouble = trouble
    return env
"""
TASK = [
    *("env=custom", "env.id=troubled.py:make", "env.num_envs=2", "device=cpu"),
    *("agent.warmup_steps=64", "agent.batch_size=16", "agent.update_every=16"),
    *("train.steps=400", "train.eval_every=200", "train.eval_episodes=1"),
]
RESUMED_STEPS = range(420, 540)  # with evaluation and replayed episodes; starting over takes 720


@pytest.fixture(autouse=True)
def troubled_env(in_scratch_folder):
    Path("troubled.py").write_text(ENV)


@cache
def alone(seed):
    """The weights of a seed in a plain run."""
    command("train", *TASK, f"seed={seed}", f"run_dir=alone-{seed}")
    return weights(f"alone-{seed}")


def steps_taken(trouble=None):
    return Path(f"steps-{trouble}").stat().st_size


def refusal(*arguments):
    with pytest.raises(SystemExit) as stop:
        command("train", *arguments)
    return str(stop.value)


@pytest.fixture
def swept(monkeypatch):
    """What the jobs return to the sweeper."""
    scores, job = [], Multirun.job
    monkeypatch.setattr(Multirun, "job", lambda *given: scores.append(job(*given)) or scores[-1])
    return scores


def test_jobs_get_folders_and_scores_and_a_failure_hides_nothing(capsys, swept):
    message = refusal("-m", *TASK, "agent.hidden=[0],[8,8]", "name='../a b','../a?b'")
    assert message.startswith("Error: 2 of 4 jobs failed. First: agent.hidden.0=0 is not valid")
    (root,) = Path("runs").iterdir()
    runs = {read_config(file.parent)["name"]: file.parent for file in root.glob("*/config.yaml")}
    scores = [summary(runs[name])["eval_score"] for name in ("../a b", "../a?b")]
    assert math.isnan(swept[0])
    assert swept[2:] == scores
    assert f"{runs['../a b']}  {scores[0]:.3f}" in capsys.readouterr().out


def test_a_range_is_swept(swept):
    command("train", "-m", *TASK, "train.steps=8", "seed=range(3,5)", "run_dir=jobs")
    assert sorted(read_config(run)["seed"] for run in Path("jobs").glob("env-*")) == [3, 4]


@pytest.mark.slow
def test_the_manuals_optuna_sweep_keeps_the_highest_score(swept):
    page = (ROOT / "docs/sweeps.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"maddpg (train -m hydra/sweeper=optuna.*?)```", page, re.DOTALL)
    words = [word for word in shlex.split(example) if word.strip() and not word.startswith("env=")]
    command(*words, *TASK, "train.steps=96", "hydra.sweeper.n_trials=3")
    found = load_yaml(Path("runs/optuna/optimization_results.yaml").read_bytes())
    assert found["best_value"] == max(swept) > min(swept)
    assert 1e-4 <= found["best_params"]["agent.actor_lr"] <= 1e-2


@pytest.mark.parametrize(("direction", "worst"), [("maximize", -math.inf), ("minimize", math.inf)])
def test_under_optuna_a_failed_job_gets_the_worst_score(swept, direction, worst):
    keys = (f"hydra.sweeper.{key}" for key in (f"direction={direction}", "n_trials=1"))
    assert "1 of 1 jobs failed" in refusal("-m", "hydra/sweeper=optuna", *keys, "agent.gamma=2,3")
    assert swept == [worst]
    assert not [*Path().rglob("optimization_results.yaml")]


POWER = """
from tests import probes
class Task(probes.Probe):
    def __init__(self, power): self.power = power
    def pay(self, agent, actions): return self.power
    def info(self, agent): return {"cost": self.power}
"""


@pytest.mark.slow
def test_optunas_winner_keeps_the_limits_in_a_study_that_is_stored(capsys):
    Path("power.py").write_text(POWER)
    study = "storage=sqlite:///study.db", "study_name=mine", "n_trials=1", "n_jobs=1"
    keys = ["-m", "hydra/sweeper=optuna", *(f"hydra.sweeper.{key}" for key in study)]
    keys += ["env.id=power.py:Task", "env.limits.cost=3", "train.steps=8", "run_dir=jobs"]
    keys += ["train.eval_episodes=2", "env.num_envs=2", "hydra.sweep.dir=elsewhere"]
    winner = Path("elsewhere/optimization_results.yaml")
    assert "No trial kept the limits" in refusal(*keys, "env.kwargs.power=interval(8,9)")
    assert "over their limits)" in capsys.readouterr().out
    assert not winner.exists()
    for powers in ("0.5,1", "4,5"):
        command("train", *keys, f"env.kwargs.power=interval({powers})")
        assert load_yaml(winner.read_bytes())["best_params"]["env.kwargs.power"] <= 1


def test_a_sweep_ranks_on_validation_scenarios_and_never_on_cut_episodes():
    run = {"eval_score": 5, "best_eval_score": 2, "best_eval_excess": 0.25}
    run["costs"] = {"heat": {"mean": 3, "bound": 2, "kept": False}}
    assert standing([run])[:2] == (5, 0.5)
    assert standing([run | {"scenarios": True}])[:2] == (2, 0.25)
    assert standing([run, run | {"eval_score": 7, "costs": {}}])[:2] == (6, 0.25)
    for flaw in ({"eval_cut_off": 1}, {"eval_score": None}):
        assert standing([run, run | flaw]).score is None
    unsure = run | {"costs": {"heat": {"mean": 1.9, "bound": 2, "kept": None}}}
    assert standing([unsure]) == (5, 0, "not shown to keep its limits")


def test_a_failed_multirun_leaves_an_earlier_sweeps_winner():
    Path("jobs").mkdir()
    (winner := Path("jobs/optimization_results.yaml")).write_text("best_value: 1")
    assert "2 of 2 jobs failed" in refusal("-m", "agent.gamma=2,3", "run_dir=jobs")
    assert winner.exists()


def test_a_sweeper_refuses_runs_with_no_score(swept):
    keys = "hydra.sweeper.n_trials=1", "train.eval_episodes=0", "agent.gamma=0.5,0.6"
    assert "needs a score" in refusal("-m", "hydra/sweeper=optuna", *keys)
    assert not swept and not Path("runs").exists()


def test_a_repeated_multirun_resumes_scores_or_refuses(capsys):
    arguments = ["-m", *TASK, "seed=1", "+env.kwargs.trouble=SIGTERM", "run_dir=jobs"]
    assert refusal(*arguments) == "143"
    assert "repeat the command with run_dir=jobs\n" in capsys.readouterr().out
    command("train", *arguments)
    taken, folder = steps_taken("SIGTERM"), "jobs/env-custom_seed-1"
    assert taken in RESUMED_STEPS
    capsys.readouterr()
    command("train", *arguments)
    assert capsys.readouterr().out == f"{folder}  {summary(folder)['eval_score']:.3f}\n"
    # Random play, `best` and `last` in validation, and 3 test episodes each for `best` and random.
    assert steps_taken("SIGTERM") == taken + 90
    assert "with agent.gamma=auto, not 0.5" in refusal(*arguments, "agent.gamma=0.5")
    assert weights(folder) == alone(1)
    assert not Path("runs").exists()


def test_seeds_that_take_turns_learn_as_they_do_alone(capsys):
    command("train", *TASK, "seeds=[4,1]", "run_dir=trial")
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if " eval " in line] == ["seed-4", "seed-1"] * 2
    mean = (summary("trial/seed-4")["eval_score"] + summary("trial/seed-1")["eval_score"]) / 2
    assert lines[-1].endswith(f"{mean:.3f}")
    assert weights("trial/seed-1") == alone(1)
    assert [record["env_steps"] for record in metrics("trial/seed-1")] == [200, 400]


@pytest.mark.slow
def test_joblib_gives_each_job_one_thread_and_the_same_weights():
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    done = script("train", "-m", *TASK, "seed=0,1", "run_dir=jobs", *launcher)
    assert done.returncode == 0, done.stderr
    assert read_config(Path("jobs/env-custom_seed-1"))["train"]["threads"] == 1
    assert weights("jobs/env-custom_seed-1") == alone(1)


@pytest.mark.slow
def test_submitit_jobs_save_and_go_on_when_they_are_signalled():
    troubles = "+env.kwargs.trouble=SIGUSR2,SIGTERM"
    command("train", "-m", *TASK, troubles, "run_dir=jobs", "hydra/launcher=slurm_local")
    expected = alone(0)
    for trouble in ("SIGUSR2", "SIGTERM"):
        assert Path(f"sent-{trouble}").exists()
        assert steps_taken(trouble) in RESUMED_STEPS
        assert weights(f"jobs/env-custom_env.kwargs.trouble-{trouble}") == expected
    logs = "".join(file.read_text() for file in Path("jobs/.submitit").glob("*/*.out"))
    assert logs.count("Requeued job") == 1


@pytest.mark.slow
def test_ray_workers_give_the_same_weights_though_an_actor_is_killed():
    workers = ["env.workers=1", "env.workers_on=ray", "+env.kwargs.trouble=SIGKILL", "run_dir=ray"]
    for node in "ab":  # or the environment would wait for a job on a second node
        Path(f"node-{node}").touch()
    on_local_ray([sys.executable, "-m", "maddpg", "train", *TASK, *workers])
    assert Path("sent-SIGKILL").exists()
    assert weights("ray") == alone(0)


def test_ray_workers_need_a_number():
    with pytest.raises(SystemExit, match=r"needs env\.workers"):
        command("train", *TASK, "env.workers_on=ray")


@pytest.mark.slow
def test_two_ray_nodes_give_the_same_weights_though_a_worker_is_killed():
    troubles = ["+env.kwargs.trouble=null,SIGKILL", "train.checkpoint_every=50"]
    train = [sys.executable, "-m", "maddpg", "train", "-m", *TASK, *troubles, "run_dir=jobs"]
    on_local_ray([*train, "hydra/launcher=ray_cluster"])
    assert len(list(Path().glob("node-*"))) == 2
    assert Path("sent-SIGKILL").exists()
    assert steps_taken("SIGKILL") in RESUMED_STEPS
    assert [weights(run) for run in Path("jobs").glob("env-*")] == [alone(0)] * 2


@pytest.mark.parametrize(("device", "gpus"), [("cuda", 1), ("cuda:0", 1), ("auto", 0), ("cpu", 0)])
def test_a_ray_job_asks_for_the_gpu_that_it_needs(capsys, device, gpus):
    shown = ["--cfg", "all", "-p", "hydra.launcher.ray.remote", "--resolve"]
    command("train", "hydra/launcher=ray_cluster", f"device={device}", *shown)
    assert f"num_gpus: {gpus}\n" in capsys.readouterr().out


def test_the_slurm_preset_requeues(capsys):
    command("train", "hydra/launcher=slurm", "--cfg", "hydra", "-p", "hydra.launcher")
    shown = capsys.readouterr().out
    assert "SlurmLauncher" in shown
    assert "max_num_timeout: 20" in shown


def test_a_missing_launcher_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "hydra_plugins.hydra_submitit_launcher", None)
    assert 'pip install ".[slurm]"' in refusal("-m", "hydra/launcher=slurm")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["agent.gamma=2"], "agent.gamma=2 is not valid"),
        (["seeds=3"], "must be a list"),
        (["seeds=[1,1]"], "different seeds"),
        (["seeds=[-1]"], "seeds.0=-1 is not valid"),
        (["-m", "hydra/launcher=slurn"], "Did you mean 'slurm'?"),
        (["-m", "resume=run"], "repeat its command"),
        (["--config-dir", "absent"], "absent' not found"),
    ],
)
def test_a_refusal_is_one_line(arguments, words, capsys):
    message = refusal(*arguments)
    assert words in message
    assert "\n" not in message
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("content", [b"agent: [1,", b"\xff\xfe", b"3", b"a: 1\na: 2", b"- 1"])
def test_a_broken_preset_is_named(content):
    Path("own/env").mkdir(parents=True)
    Path("own/env/broken.yaml").write_bytes(b"# @package _global_\n" + content)
    assert "env/broken" in refusal("--config-dir", "own", "env=broken")

"""What goes wrong around a run: strangers' files, signals, odd environments and odd machines."""

import dataclasses
import errno
import fcntl
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import maddpg
from maddpg import MaddpgError
from maddpg.core import memory
from maddpg.envs.config import EnvConfig
from maddpg.envs.factory import make_batched
from maddpg.training.stopping import StopSignals
from tests import probes
from tests.fragile import Fragile
from tests.helpers import ROOT, command, metrics, quick_train, summary

BRIEF = {"env.num_envs": 2, "train.eval_episodes": 0}
GAME = """
import colorsys
def make():
    import {neighbour}
    exec("try: import winreg\\nexcept ImportError: pass", {{"__name__": "library"}})
    return {neighbour}.Probe()
"""


def plant(*modules):
    for name in modules:
        Path(f"{name}.py").write_text("open('ran', 'a').write(__name__)")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("suffix", ["", ".py"])
def test_named_code_finds_its_neighbours_and_libraries_do_not(suffix, workers):
    name = f"game{len(suffix)}{workers}"
    Path(f"{name}.py").write_text(GAME.format(neighbour=f"{name}_rules"))
    Path(f"{name}_rules.py").write_text("from tests.probes import Probe")
    plant("winreg", "cloudpickle", "colorsys")
    quick_train(f"{name}{suffix}:make", 8, BRIEF | {"env.workers": workers})
    assert not Path("ran").exists()


def test_a_gymnasium_entry_point_may_name_a_neighbour():
    Path("catalogue.py").write_text("import gymnasium; gymnasium.register('Own-v0', 'own:Env')")
    Path("own.py").write_text("from gymnasium.envs.classic_control import CartPoleEnv as Env")
    assert maddpg.envs.make("catalogue:Own-v0").action_space("agent_0") == spaces.Discrete(2)


def test_python_m_leaves_the_working_folder_alone():
    plant("shlex")
    done = subprocess.run([sys.executable, "-m", "maddpg"], capture_output=True, text=True)
    assert "Usage" in done.stdout and not Path("ran").exists()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ValueError('two\\nlines')", r"ValueError: two lines \(.*broken.py, line 1\)"),
        ("raise SystemExit(0)", "SystemExit"),
        ("def (", r"SyntaxError: .*\(broken.py, line 1\)$"),
    ],
)
def test_a_failed_import_is_one_line(source, cause):
    Path("broken.py").write_text(source)
    with pytest.raises(MaddpgError, match=f"env.id: importing broken.py failed: {cause}"):
        maddpg.envs.make("broken.py:make")


def test_a_metric_is_the_mean_over_agents_even_those_that_left():
    class Reporter(probes.ComeAndGo):
        def info(self, agent):
            odd = {"array": np.array(2.0), "nan": np.nan, "text": "x", "many": np.ones(2), 3: True}
            return {"metrics": {"success": float(agent == "a")} | odd}

    record = metrics(quick_train(Reporter, 8).run_dir)[-1]
    found = {key: value for key, value in record.items() if key.startswith("eval/")}
    assert found == {"eval/success": 0.5, "eval/array": 2, "eval/3": 1}


@pytest.mark.parametrize("frames", [1, 2])
def test_a_nan_pixel_stops_the_run(frames):
    class Blank(probes.Probe):
        seen = spaces.Box(0, 1, (16, 16))

        def observe(self, agent):
            return np.full((16, 16), np.nan if agent == "b" and not self.time else 0, np.float32)

    with pytest.raises(MaddpgError, match="pixel in the observation of 'b' is nan"):
        quick_train(Blank, 8, BRIEF | {"env.frame_stack": frames})


@pytest.fixture
def probed_while_healthy():
    """A probe is remembered, so a fault that is set later strikes only in training."""
    quick_train(Fragile, 64, BRIEF)


@pytest.mark.usefixtures("probed_while_healthy")
def test_an_environment_that_exits_fails_the_run_after_a_save(monkeypatch):
    monkeypatch.setenv("FAULT", "exit:5")
    with pytest.raises(MaddpgError, match=r"in step\(\).*SystemExit"):
        quick_train(Fragile, 64, BRIEF, run_dir="run")
    assert (summary("run")["status"], summary("run")["checkpoint_steps"]) == ("failed", 8)


@pytest.mark.usefixtures("probed_while_healthy")
@pytest.mark.parametrize("workers", [0, 1])
def test_sigterm_saves_though_the_environment_is_stuck(workers, monkeypatch):
    monkeypatch.setenv("FAULT", "hang:5")
    monkeypatch.setenv("TRAINER", str(os.getpid()))
    monkeypatch.setattr("maddpg.training.stopping.GRACE_SECONDS", 0.05)
    monkeypatch.setattr("maddpg.envs.workers.CLOSE_SECONDS", 0.05)
    with pytest.raises(KeyboardInterrupt, match="SIGTERM"):
        quick_train(Fragile, 64, BRIEF | {"env.workers": workers}, run_dir="run")
    assert (summary("run")["status"], summary("run")["checkpoint_steps"]) == ("interrupted", 8)


def test_ctrl_c_in_a_long_update_is_answered_once_and_stops_when_that_ends(monkeypatch, capfd):
    monkeypatch.setattr("maddpg.training.stopping.GRACE_SECONDS", 0.01)
    with StopSignals() as signals:
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.1)
        with pytest.raises(KeyboardInterrupt, match="SIGINT"):
            signals.check()
    assert capfd.readouterr().err.count("Stopping once the run is saved") == 1


@pytest.mark.slow
def test_closing_the_terminal_saves():
    ours, theirs = pty.openpty()
    code = (
        "import fcntl, signal, termios; fcntl.ioctl(0, termios.TIOCSCTTY); "
        "signal.signal(signal.SIGHUP, signal.SIG_DFL); import maddpg.__main__"
    )
    line = [sys.executable, "-c", code, "train", "run_dir=run", "train.log_every=8"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(line, start_new_session=True, **streams) as process:
        log = Path("run/metrics.jsonl")
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.05)
        os.close(ours)
    os.close(theirs)
    assert process.returncode == 128 + signal.SIGHUP
    assert summary("run")["checkpoint_steps"] == summary("run")["env_steps"] > 0


def test_workers_outlast_a_schedulers_signals():
    with closing(make_batched(EnvConfig(num_envs=1, workers=1), probes.Probe)) as env:
        for name in ("SIGUSR1", "SIGUSR2", "SIGHUP", "SIGINT", "SIGTERM"):
            env.workers[0].process.send_signal(signal.Signals[name])
        assert env.reset(np.array([0]), np.array([0])).acting.all()


def test_a_scripts_dataclass_keeps_its_fields_in_a_worker():
    @dataclasses.dataclass
    class Settings:
        names: tuple = ("x", "y")

    def make():
        env = probes.Probe()
        env.possible_agents = dataclasses.asdict(Settings())["names"]
        return env

    with closing(make_batched(EnvConfig(num_envs=1, workers=1), make)) as env:
        assert env.agents == ["x", "y"]


def test_numpy_keywords_are_made_plain_and_saved():
    given = []

    def make(size, goals):
        given.append((size, goals))
        return probes.Probe()

    kwargs = {"size": np.int64(3), "goals": {"a": np.eye(2), "b": [np.float32(0.5)]}}
    run = quick_train(make, 8, BRIEF | {"env.kwargs": kwargs}).run_dir
    assert repr(given[0]) == "(3, {'a': [[1.0, 0.0], [0.0, 1.0]], 'b': [0.5]})"
    assert "size: 3" in (run / "config.yaml").read_text()


class Fickle(probes.ComeAndGo):
    """Like Knights Archers Zombies, it can lose an agent in play that it keeps in the replay."""

    resets = 0

    def reset(self, seed=None, options=None):
        self.resets += 1
        return super().reset(seed)

    def playing(self):
        return [] if self.time == 3 else ["a"] if self.time and self.resets % 2 else ["a", "b"]


@pytest.mark.slow
def test_check_env_blames_the_seed_when_a_replay_keeps_more_agents(capsys):
    command("check_env", "env=custom", "env.id=tests.training.test_faults:Fickle")
    assert "gave a different episode" in capsys.readouterr().out


class Sluggish(probes.Probe):
    length = 10**6

    def draw(self):
        time.sleep(0.02)
        super().draw()


@pytest.mark.slow
def test_check_env_shows_progress_and_keeps_to_its_time(capsys, monkeypatch):
    for limit in ("TIMED_SECONDS", "INSPECTED_SECONDS"):
        monkeypatch.setattr(f"maddpg.training.env_report.{limit}", 0.1)
    command(
        "check_env", "env=custom", "env.id=tests.training.test_faults:Sluggish", "env.num_envs=1"
    )
    output = capsys.readouterr().out
    assert "Checking its contract" in output and "Ready to train" in output
    assert 0 < int(output.split("Checked ")[1].split()[0]) < 10


def test_a_mistyped_preset_is_suggested():
    with pytest.raises(MaddpgError, match="Did you mean the preset 'mpe/spread'"):
        maddpg.train("mpe/spraed")


def test_a_wrappers_shape_may_be_a_list():
    run = quick_train(probes.Probe, 8, {"env.wrappers": [{"reshape_v0": {"shape": [3, 1]}}]})
    assert run.policy.act({"a": np.zeros((3, 1))})["a"] in range(3)


def test_atari_can_show_its_ram():
    env = maddpg.envs.make("ALE/Pong-v5", obs_type="ram")
    assert env.reset(seed=0)[0]["agent_0"].shape == (128,)


def test_saved_files_follow_the_umask():
    before = os.umask(0o027)
    try:
        run = quick_train(probes.Probe, 8, BRIEF).run_dir
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in run.rglob("*.safetensors")} == {0o640}


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_killed_jobs_lock_does_not_block_its_requeue(number, monkeypatch):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    run = quick_train(probes.Probe, 8, BRIEF).run_dir
    (run / ".lock").write_text("4242\nanother-node\n")
    assert maddpg.train(probes.Probe, 16, resume=run, quiet=True).summary["env_steps"] == 16


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/step/memory.current": "300",
                "job/memory.max": "1000",
                "job/memory.current": "400",
                "job/memory.stat": "anon 350\ninactive_file 30\nactive_file 20",
            },
        ),
        (
            "5:cpu:/other\n4:memory:/docker/hidden",
            {
                "memory/memory.limit_in_bytes": "1000",
                "memory/memory.usage_in_bytes": "400",
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50",
            },
        ),
    ],
)
def test_free_memory_obeys_a_cgroup(membership, files, monkeypatch, tmp_path):
    for name, text in (files | {"membership": membership}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "membership")
    assert memory.available() == 650


def test_free_memory_obeys_slurm(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")  # less than this process already holds
    assert memory.available() == 0


def make(*arguments):
    line = ["make", "--file", ROOT / "Makefile", *arguments]
    Path("setup.cfg").touch()
    Path("constraints.txt").touch()
    return subprocess.run(line, capture_output=True, text=True, env={"PATH": os.environ["PATH"]})


def test_make_train_installs_the_core_alone_and_not_silently():
    commands = make("--dry-run", "train").stdout
    assert "--editable .\n" in commands and "[test]" not in commands and "--quiet" not in commands


def test_make_names_a_wrong_python_before_it_makes_anything():
    Path("old.py").write_text("import sys; sys.version_info = (3, 9); exec(sys.argv[2])")
    done = make("train", f"PYTHON={sys.executable} old.py")
    assert "needs Python 3.11 to 3.13" in done.stderr and "is 3.9" in done.stderr
    assert not Path(".venv").exists()


@pytest.mark.slow
def test_filming_leaves_the_working_folder_alone():
    plant("shutil")
    settings = {"logger.name": "wandb", "env.max_steps": 5, "env.num_envs": 1}
    run = quick_train("tennis", 8, settings).run_dir
    assert list(run.rglob("*.mp4")) and not Path("ran").exists()

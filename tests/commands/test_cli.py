import json
import os
import pty
import shlex
import shutil
import subprocess
import sys
import termios
import zipfile
from contextlib import suppress
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import yaml
from PIL import Image

from maddpg.commands.main import COMMANDS
from maddpg.evaluation.statistics import estimate
from tests.helpers import ROOT, command, metrics, quick_train, script, summary

SHORT = ("train.steps=2e2", "agent.warmup_steps=64", "agent.batch_size=16", "train.eval_episodes=2")


@pytest.mark.slow
def test_train_writes_its_folder_and_prints_a_command_that_works():
    done = script("train", "agent=maddpg", "env=tennis", "run_dir=mes runs/été, 1", *SHORT)
    run = Path("mes runs/été, 1")
    assert "\r" not in done.stdout + done.stderr and "score" in done.stdout
    assert Image.open(run / "curves.png").width > 500
    assert summary(run).keys() >= {
        "status",
        "episodes",
        "updates",
        "seconds",
        "eval_score",
        "solved_episode",
        "solved_seconds",
    }
    assert summary(run)["versions"]["torch"]
    assert metrics(run)[-1].keys() >= {
        "env_steps",
        "return/player_0",
        "critic_loss/player_1",
        "q/player_0",
    }
    printed = shlex.split(done.stdout.splitlines()[-1])
    assert "The score is the max over agents" in subprocess.check_output(
        [*printed, "episodes=2"], text=True
    )


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar():
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, 120))
    line = [sys.executable, "-m", "maddpg", "train", *SHORT]
    with subprocess.Popen(line, stdout=writer, stderr=writer):
        os.close(writer)
        output = b""
        with suppress(OSError):
            while chunk := os.read(reader, 4096):
                output += chunk
    assert b"100%|" in output and b"score" in output.split(b"100%|")[-1]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_and_imports_nothing_heavy(name):
    done = script(name, "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert f"maddpg {name} " in done.stdout
    assert "maddpg" in done.stderr and "torch" not in done.stderr and "numpy" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train agent.gama=0.9", "Unknown key 'agent.gama'. Did you mean 'agent.gamma'"),
        ("train env=tenis", "Did you mean 'tennis'"),
        ("train agent=madpg", "Did you mean 'maddpg'"),
        ("train experiment=reacher", "Did you mean 'reacher_ddpg'"),
        ("train agent.gamma=1.5", "agent.gamma=1.5 is not valid.*less than or equal to 1"),
        ("train agent.actor_lr=nan", "agent.actor_lr=nan is not valid"),
        ("train train.steps=1.5", "train.steps=1.5 is not valid"),
        ("train agent.hidden=[64,", "Cannot read 'agent.hidden"),
        ("train agent.buffer_size=1e12", "agent.buffer_size=1000000000000 needs .* GB"),
        (
            "train agent.hidden=[16000,16000,16000,16000] agent.ensemble=64",
            "agent.hidden.* needs .* GB",
        ),
        ("train env=pendulum agent.update_every=null", "agent.update_every"),
        (
            "train agent.critic=invariant agent.share_parameters=false",
            "needs agent.share_parameters",
        ),
        ("train device=cuda:99", "device=cuda:99, but torch sees"),
        ("train env=custom", "env.id is missing"),
        ("train env=mpe/tag teams.prey.gama=1", "Unknown key 'teams.prey.gama'.*prey.gamma'"),
        ("train tennis", "not of the form key=value"),
        ("evaluate", "run is missing"),
        ("evaluate run=pretrained/tennis episode=3", "Did you mean 'episodes'"),
        ("evaluate run=pretrained/tennis video=a.avi", "must end in .gif or .mp4"),
        ("benchmark what=[update,sweet]", "no measure .sweet.*suite"),
        ("evaluate run=pretrained/tennis seats.left=random", "neither a team nor an agent"),
        ("evaluate run=pretrained/tennis out=.", "is a folder"),
        ("best_response run=none team=a out=.", "is a folder"),
        ("evaluate run=~nouser/x", "~nouser/x is missing"),
        ("train env.twin=false", "Unknown key 'env.twin'"),
        ("train env=my_env.py:make", "pass env.id=my_env.py:make"),
        ("crossplay runs=a,b", "needs brackets"),
        ("trian", "Did you mean 'train'"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_nothing_behind(arguments, message):
    with pytest.raises(SystemExit, match=message) as refusal:
        command(*arguments.split())
    assert "\n" not in refusal.value.code and not os.listdir()


def test_a_run_that_ends_in_its_warm_up_says_so(capsys):
    command("train", *SHORT)
    assert "learned nothing" not in capsys.readouterr().out
    command("train", "train.steps=32", "train.eval_episodes=0")
    assert "learned nothing" in capsys.readouterr().out


@pytest.mark.parametrize("group", ["experiment", "agent"])
def test_a_preset_without_its_header_is_told_so(group):
    Path("own", group).mkdir(parents=True)
    Path("own", group, "mine.yaml").write_text("agent:\n  gamma: 0.5\n")
    with pytest.raises(SystemExit, match=f"{group} preset with the line: # @package _global_"):
        command("train", "--config-dir", "own", f"{group}=mine")


def test_yaml_as_people_save_it():
    clean = "# @package _global_\nagent:\n  actor_lr: 0.001\n  tau: 0.5\n  buffer_size: 1000000\n"
    typed = "\ufeff---\r\n" + clean.replace("0.001", "1e-3").replace("1000000", "1e6").replace(
        "\n", "\r\n"
    )
    configs = []
    for name, text in (("clean", clean), ("typed", typed)):
        Path("mes réglages/experiment").mkdir(parents=True, exist_ok=True)
        Path(f"mes réglages/experiment/{name}.yaml").write_bytes(text.encode())
        keys = f"experiment={name}", f"run_dir={name}", "env.num_envs=2", *SHORT
        command("train", "--config-dir", "mes réglages", *keys)
        configs.append(yaml.safe_load(Path(name, "config.yaml").read_text())["agent"])
    assert configs[0] == configs[1] and configs[0]["tau"] == 0.5
    stored = Path("typed/config.yaml")
    stored.write_bytes(
        (
            "\ufeff"
            + stored.read_text().replace("steps: 200\n", "steps: 4e2\n").replace("\n", "\r\n")
        ).encode()
    )
    command("train", "resume=typed")
    assert summary("typed")["env_steps"] == 400


def test_the_interval_is_students():
    # The mean is 3, the standard error 0.7071, and t(0.975, 4) is 2.7764.
    assert estimate(np.arange(1.0, 6)) == pytest.approx(
        {"mean": 3, "low": 1.0368, "high": 4.9632}, abs=1e-3
    )
    assert estimate(np.ones(1)) == {"mean": 1, "low": None, "high": None}


def evaluated(*arguments):
    command("evaluate", *arguments, "out=out/result.json")
    return json.loads(Path("out/result.json").read_text())


def test_evaluate_seats_agents_from_several_sources_on_the_same_episodes():
    shipped = ("run=pretrained/tennis", "episodes=6", "max_steps=100")
    alone = evaluated(*shipped)
    assert alone["cut_off"] == 6 and alone["score"]["low"] > 0.2
    assert evaluated(*shipped, "seats.player_1=pretrained/tennis")["returns"] == alone["returns"]
    snapshot = next(
        quick_train("tennis", 256, {"train.snapshot_every": None}).run_dir.glob("policies/step_*")
    )
    for seats in ("seats.player_1=random", f"seats.all={snapshot}"):
        assert evaluated(*shipped, seats)["score"]["mean"] < 0.2


def test_evaluate_uses_real_mpe2_and_reports_the_papers_metrics(monkeypatch):
    run = quick_train("mpe/speaker_listener").run_dir
    twin = evaluated(f"run={run}", "episodes=20", "env.vectorized=true")
    monkeypatch.setattr(
        "maddpg.envs.tasks.particles.TASKS", dict.fromkeys(["mpe/simple_speaker_listener"])
    )
    monkeypatch.setattr("maddpg.envs.tasks.particles.with_metrics", lambda *given: given[1])
    real = evaluated(f"run={run}", "episodes=20")
    assert twin["metrics"].keys() == {"target_reached", "distance"} and not real["metrics"]
    assert real["scores"] == pytest.approx(twin["scores"], abs=1e-3)


def test_videos_and_the_window(monkeypatch):
    import pygame

    for file in ("a rally.gif", "a rally.mp4"):
        command(
            "evaluate",
            "run=pretrained/tennis",
            "episodes=3",
            "max_steps=5",
            f"video={file}",
            "video_frames=12",
        )
    assert Image.open("a rally.gif").n_frames == 12
    assert imageio_ffmpeg.count_frames_and_secs("a rally.mp4")[0] == 12
    shown = []
    monkeypatch.setattr(
        pygame.display, "flip", lambda: shown.append(pygame.display.get_surface().get_size())
    )
    monkeypatch.setattr(
        pygame.event, "get", lambda: [pygame.event.Event(pygame.QUIT)] * (len(shown) == 3)
    )
    command("evaluate", "run=pretrained/tennis", "episodes=1", "max_steps=5", "window=true")
    assert shown == [(640, 320)] * 3


@pytest.mark.slow
def test_the_benchmark_compares_with_a_peer(capsys):
    Path("peer.py").write_text('print(\'{"ms_per_update": 5000, "steps_per_s": 1}\')')
    small = "batch=64 seconds=0.01 rounds=1 steps=[2000] env=tennis episodes=2 target=-1 at=[999]"
    command(
        "benchmark",
        "what=[update,loop,collect,priority,learning]",
        *small.split(),
        "overrides.train.steps=100",
        "overrides.train.compile=false",
        f"peers.slow={sys.executable} peer.py",
        "out=figures.json",
    )
    figures = json.loads(Path("figures.json").read_text())
    ours, *_, plain, slow = figures["update"]
    assert plain["update by"] == "plain" and slow["x ours"] == pytest.approx(5000 / ours["ms"])
    assert figures["loop"][1]["ours is x"] == figures["loop"][0]["steps/s"]
    assert figures["learning"][0]["at 999 s"] == figures["learning"][0]["saved policy"]


@pytest.mark.slow
def test_the_wheel_holds_everything_and_trains_outside_the_checkout():
    sources = ("maddpg", "envs", "conf", "setup.cfg", "pyproject.toml", "README.md", "LICENSE")
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(
        ROOT,
        "clone",
        symlinks=True,
        ignore=lambda folder, names: (
            set(names) - set(sources) if Path(folder) == ROOT else ignored(folder, names)
        ),
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "clone"],
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(Path("clone/dist").glob("*.whl"))) as wheel:
        wheel.extractall("site")
    expected = {
        file.relative_to("clone").as_posix().removeprefix("maddpg/")
        for package in sources[:3]
        for file in Path("clone", package).rglob("*.*")
    }
    assert {
        f.relative_to("site/maddpg").as_posix() for f in Path("site/maddpg").rglob("*.*")
    } == expected
    assert [path.name for path in Path("site").iterdir() if "dist-info" not in path.name] == [
        "maddpg"
    ]
    code = "import maddpg.__main__, maddpg.conf as c; print(c.__file__)"
    environment = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    output = subprocess.check_output(
        [sys.executable, "-c", code, "train", *SHORT], env=environment, text=True
    )
    assert "Finished" in output and "site/maddpg/conf" in output

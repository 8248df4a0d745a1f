"""TensorBoard's files and the curves, which must cost a run and its user nothing."""

from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import maddpg
from maddpg.runs.curves import plot_curves
from tests import probes
from tests.helpers import metrics, quick_train, summary

EVERY = {"train.log_every": 8, "train.eval_episodes": 0, "env.num_envs": 2}


def stamps():
    (file,) = Path("run/tensorboard").glob("events.out.tfevents.*[0-9]")
    return {x.step: x.wall_time for x in LegacyEventFileLoader(str(file)).Load() if x.step}


def test_a_resume_keeps_tensorboards_times_and_the_users_files():
    quick_train(probes.Probe, 16, EVERY | {"logger.name": "tensorboard"}, run_dir="run")
    before = stamps()
    (own := Path("run/tensorboard/events.out.tfevents.1.laptop")).write_text("mine")
    with next(own.parent.glob("*[0-9]")).open("ab") as file:
        file.write(b"half of an event, as a kill leaves it")
    maddpg.train(probes.Probe, 32, resume="run", quiet=True)
    assert before and stamps().items() > before.items()
    assert list(stamps()) == [record["env_steps"] for record in metrics("run")]
    assert own.read_text() == "mine"


def test_a_plot_that_fails_leaves_the_run_finished(monkeypatch, capsys):
    monkeypatch.setattr("maddpg.runs.curves.plot_curves", plot_curves)
    monkeypatch.setattr("matplotlib.figure.Figure.subplots", lambda *_, **__: 1 / 0)
    quick_train(probes.Probe, 8, EVERY, run_dir="run")
    assert summary("run")["status"] == "finished"
    assert "curves.png was not drawn. ZeroDivisionError" in capsys.readouterr().err

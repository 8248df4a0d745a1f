"""Runs that start in Python and go on through the commands."""

import json
from functools import partial
from pathlib import Path

import pytest

import maddpg
from tests import probes
from tests.helpers import command, quick_train, summary


def paying(amount=0.0):
    return type("Paying", (probes.Probe,), {"pay": lambda *_: amount})()


def test_a_partials_keywords_reach_evaluation():
    quick_train(partial(paying, amount=7.0), 100, run_dir="run")
    command(
        "evaluate", "run=run", "env.id=tests.training.test_api:paying", "episodes=2", "out=out.json"
    )
    assert json.loads(Path("out.json").read_text())["score"]["mean"] == 7.0


def renamed(amount=0.0):
    return paying(amount)


def fixed():
    return paying(2.0)


@pytest.mark.parametrize(("other", "score"), [("renamed", 7.0), ("fixed", 2.0)])
def test_other_code_gets_the_keywords_that_it_takes_from_python_and_the_command(other, score):
    quick_train(partial(paying, amount=7.0), 8, run_dir="run")
    command("evaluate", "run=run", f"env.id={__name__}:{other}", "episodes=2", "out=out.json")
    assert json.loads(Path("out.json").read_text())["score"]["mean"] == score
    assert maddpg.evaluate("run", globals()[other], episodes=2).score == score


def shouting():
    return type("Shouting", (probes.Probe,), {"possible_agents": ["a\x1b[2J", "b\nscore"]})()


def test_evaluate_prints_names_as_text(capsys):
    command("evaluate", "run=random", f"env.id={__name__}:shouting", "episodes=2")
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 6 and all(line.isprintable() for line in lines)


@pytest.mark.parametrize("builder", [lambda: paying(7.0), partial(paying, 7.0)])
def test_a_callable_that_cannot_be_imported_resumes_only_from_python(builder):
    quick_train(builder, 64, run_dir="run")
    with pytest.raises(SystemExit, match="cannot be imported"):
        command("evaluate", "run=run")
    assert maddpg.train(builder, 128, resume="run", quiet=True).summary["env_steps"] == 128


def test_resume_takes_another_spelling_of_the_same_code_and_no_other_code():
    quick_train(probes.Probe, 64, run_dir="run")
    with pytest.raises(SystemExit, match=r"env\.id cannot change"):
        command("train", "resume=run", f"env.id={probes.__file__}:BoxBounds")
    command("train", "resume=run", f"env.id={probes.__file__}:Probe", "train.steps=128")
    assert summary("run")["env_steps"] == 128


def test_importing_an_unguarded_script_does_not_train_again():
    Path("all_in_one.py").write_text(
        "import maddpg\nfrom tests.probes import Probe\nmaddpg.train(Probe, 64)\n"
    )
    with pytest.raises(SystemExit, match="train when it is imported"):
        command("check_env", "env.id=all_in_one.py:Probe")
    assert not Path("runs").exists()


@pytest.mark.parametrize("arguments", ["evaluate run=many", "train resume=many"])
def test_a_folder_of_runs_points_to_one(arguments):
    quick_train("tennis", 64, run_dir="many/seed-0")
    with pytest.raises(SystemExit, match="such as many/seed-0"):
        command(*arguments.split())

import sys

import pytest

import maddpg
from maddpg.envs.tasks.citylearn import rule
from tests.helpers import command, summary


def test_a_missing_package_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "citylearn.citylearn", None)
    with pytest.raises(SystemExit, match=r"\.\[citylearn\].*--no-deps citylearn==2\.1\.2"):
        command("train", "env=citylearn")


@pytest.mark.slow
def test_the_rules_bill_on_the_test_weeks():
    report = maddpg.evaluate(rule, "citylearn", overrides={"env.limits.battery_kwh": 300})
    assert len(report.scores) == 13
    assert report.score == pytest.approx(-141.0, abs=0.05)
    assert report.costs["battery_kwh"] == pytest.approx(399, abs=0.5)


@pytest.mark.slow
def test_it_trains_evaluates_and_resumes_beside_its_rule(capsys):
    weeks = ["env.scenarios.validation=[{week:2}]", "env.scenarios.test=[{week:3},{week:7}]"]
    small = ["env.kwargs.homes=1", "train.steps=16", "train.eval_episodes=1"]
    command("train", "env=citylearn", *weeks, *small, "run_dir=run")
    command("train", "resume=run", "train.steps=32")
    result = summary("run")
    assert result["env_steps"] == 32 and result["baseline_score"] < 0
    capsys.readouterr()
    command("evaluate", "run=run", "baseline=maddpg.envs.tasks.citylearn:rule")
    assert "the baseline citylearn:rule" in capsys.readouterr().out

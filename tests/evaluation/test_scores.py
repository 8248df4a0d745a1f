"""The score that a run reports, and the policy that it stands for."""

import copy
import json
import re
import shlex
import shutil
import time
from pathlib import Path

import pytest

import maddpg
from maddpg.evaluation import arena
from maddpg.report.runs import read_run
from maddpg.settings.stored import read_config, write_config
from tests import probes
from tests.helpers import command, metrics, quick_train, summary, weights

OFTEN = {"train.eval_every": 64, "train.eval_episodes": 4}
TEST = {"split": "test"}
TEAMS = {"env.teams": {"us": ["a"], "them": ["b"]}}


class HigherWins(probes.Probe):
    def pay(self, agent, actions):
        return float(2 * actions[agent] - sum(actions.values()))


class Endless(probes.Probe):
    length = 10**9


def test_the_score_is_of_fresh_episodes_and_has_an_interval():
    result = quick_train(probes.HiddenLuck, 640, OFTEN, seed=3)
    fresh = maddpg.evaluate(result.run_dir, probes.HiddenLuck, episodes=12, seed=3, overrides=TEST)
    assert result.eval_score == pytest.approx(fresh.score)
    assert result.summary["eval_interval"] == pytest.approx(list(fresh.interval))
    validations = [record["eval_score"] for record in metrics(result.run_dir)]
    assert result.summary["best_eval_score"] == max(validations) != result.eval_score


def test_scoring_counts_within_max_seconds(monkeypatch):
    now = [0.0]

    class Slow(probes.Probe):
        length = 20

        def step(self, actions):
            now[0] += 0.05
            return super().step(actions)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    limits = {"train.max_seconds": 60, "train.eval_episodes": 10}
    result = quick_train(Slow, 10**6, limits)
    assert 42 < now[0] <= 61 and result.summary["eval_episodes"] >= 2


def test_self_play_is_scored_against_an_opponent_that_does_not_change():
    pool = TEAMS | {"teams.them.pool": "us", "train.eval_sample": False}
    result = quick_train(HigherWins, 800, pool | {"train.eval_episodes": 100})
    assert maddpg.evaluate(result.run_dir, HigherWins).score == 0  # against its mirror
    assert result.eval_score == pytest.approx(1, abs=0.15)  # 2, less the mean of 0, 1 and 2
    assert "against random play" in result.summary["score_meaning"]


def test_training_on_without_evaluation_retires_the_best_policy():
    run = quick_train(probes.BoxBounds).run_dir
    early = weights(run, "best")
    off = {"train.eval_episodes": 0}
    result = maddpg.train(probes.BoxBounds, 512, resume=run, overrides=off, quiet=True)
    result.policy.save(run / "policies/returned")
    assert weights(run, "returned") == weights(run) != early == weights(run, "best_until_256")
    assert result.eval_score is None


def test_a_best_policy_from_after_the_checkpoint_is_scored_again():
    """As after a SIGKILL between a validation and the next checkpoint."""
    poor = quick_train(probes.Probe, 64, OFTEN).run_dir
    good = quick_train(probes.Probe, 1500, {"agent.update_every": 4}).run_dir
    shutil.copytree(good / "policies/best", poor / "policies/best", dirs_exist_ok=True)
    (poor / "summary.json").write_text(json.dumps(summary(poor) | {"status": "running"}))
    result = maddpg.train(probes.Probe, 72, resume=poor, quiet=True)
    assert result.eval_score == result.summary["best_eval_score"] == 1
    assert weights(poor, "best") == weights(good, "best")


def test_an_evaluation_episode_that_is_cut_off_is_reported(monkeypatch):
    monkeypatch.setattr(arena, "MAX_STEPS", 30)
    monkeypatch.setattr("maddpg.training.session.LONGEST_IN_A_RUN", 100)
    warnings = quick_train(Endless, 64).summary["warnings"]
    assert any("cut off at 30 steps" in warning for warning in warnings)
    longer = quick_train(Endless, 8, {"env.max_steps": 40, "train.eval_episodes": 0}).run_dir
    command(
        "evaluate", f"run={longer}", "env.id=tests.evaluation.test_scores:Endless", "out=out.json"
    )
    assert json.loads(Path("out.json").read_text())["length"]["mean"] == 40


def second(observations):
    return dict.fromkeys(observations, 1)


@pytest.mark.parametrize(
    ("keys", "meaning"),
    [
        (["teams.us.run=rival"], "team them .* against the frozen policy .* .drawing."),
        (["teams.us.script=${oc.env:PLAYER}", "seed=${oc.env:SEED}"], "script ..oc.env:PLAYER"),
        (["train.eval_opponent=random", "seed=4"], "team us .* against random play"),
        (
            ["teams.a.script=tests.evaluation.test_scores:second"],
            "team them .* the script test_scores:second",
        ),
    ],
)
def test_the_printed_command_gives_the_printed_score(keys, meaning, capsys, monkeypatch):
    monkeypatch.setenv("PLAYER", "tests.evaluation.test_scores:second")
    monkeypatch.setenv("SEED", "8675309")
    quick_train(HigherWins, 8, TEAMS, run_dir="rival")
    task = (
        "env.id=tests.evaluation.test_scores:HigherWins",
        "env.teams.us=[a]",
        "env.teams.them=[b]",
    )
    command("train", *task, "train.steps=8", "run_dir=run", "device=cpu", *keys)
    typed = shlex.split(capsys.readouterr().out.splitlines()[-1])
    command(*typed[typed.index("evaluate") :], "out=out.json")
    score, own = json.loads(Path("out.json").read_text())["score"], summary("run")
    assert list(score.values()) == [own["eval_score"], *own["eval_interval"]]
    assert score["low"] < score["high"] and re.search(meaning, own["score_meaning"])
    assert maddpg.evaluate("run", HigherWins, overrides=own["scored_with"]).score == score["mean"]
    if "oc.env" in keys[0]:
        assert not re.search("8675309|:second", json.dumps(own))


def test_an_agents_seat_wins_over_its_teams():
    seats = {"a": second, "all": lambda seen: dict.fromkeys(seen, 0)}
    assert maddpg.evaluate("random", HigherWins, episodes=1, seats=seats).returns["a"] == 1
    with pytest.raises(maddpg.MaddpgError, match="cannot set out"):
        maddpg.evaluate("random", HigherWins, overrides={"out": "result.json"})
    with pytest.raises(maddpg.MaddpgError, match="copy:copy gave 'a'"):
        maddpg.evaluate(copy.copy, HigherWins)


class Paid(probes.Probe):
    def __init__(self, wage):
        self.wage = float(next(iter(wage.values())))

    def pay(self, agent, actions):
        return self.wage


PAID = [
    "env.id=tests.evaluation.test_scores:Paid",
    "env.kwargs.wage={a.b:${oc.env:PAY},1:${oc.env:PAY}}",
]
SHORT = ["train.steps=8", "train.eval_episodes=2", "device=cpu", "run_dir=run"]


def test_a_resume_that_is_given_a_secret_again_scores_again(monkeypatch, capsys):
    for pay, keys in ((1, [*SHORT, "train.max_seconds=50"]), (2, ["resume=run"])):
        monkeypatch.setenv("PAY", str(pay))
        command("train", *PAID, *keys)
        scores = ("eval_score", "best_eval_score", "random_score")
        assert [summary("run")[key] for key in scores] == [pay] * 3
    typed = shlex.split(capsys.readouterr().out.splitlines()[-1])
    command(*typed[typed.index("evaluate") :], "out=out.json")
    assert json.loads(Path("out.json").read_text())["score"]["mean"] == 2


def stop(record, policy):
    return True


def test_a_repeated_job_of_an_earlier_release_is_scored_again_and_not_trained(monkeypatch, capsys):
    keys = [
        "train.steps=800",
        "train.log_every=8",
        "train.callbacks=[tests.evaluation.test_scores:stop]",
    ]
    job, folder = ["-m", "agent=mappo", *PAID, *SHORT, *keys], Path("run/agent-mappo_env-custom")
    monkeypatch.setenv("PAY", "1")
    command("train", *job)
    config = read_config(folder)
    config["train"]["eval_sample"], config["agent"]["initial_std"] = False, 0.6
    write_config(folder, config)
    monkeypatch.setenv("PAY", "2")
    command("train", *job)
    assert capsys.readouterr().out.endswith(f"{folder}  2.000\n")
    assert summary(folder)["env_steps"] == 8 and not maddpg.Policy.load(folder).draws


def test_no_control_character_is_printed(capsys):
    odd, task = "x\x1bc", ["env.id=tests.evaluation.test_scores:HigherWins", *SHORT]
    command("train", *task, f"env.teams.{odd}=[a]", "env.teams.them=[b]")
    command("train", "-m", *task, "env.teams.all=[*]", f"run_dir={odd}")
    with pytest.raises(SystemExit) as refusal:
        command("evaluate", f"run={odd}/none")
    assert "\x1b" not in "".join(capsys.readouterr()) + str(refusal.value)


def test_a_resume_that_changes_the_terms_scores_again():
    def resumed(**keys):
        keys = {f"train.eval_{key}": value for key, value in keys.items()}
        return maddpg.train(HigherWins, resume="run", overrides=keys, quiet=True).summary

    uneven = {"agent.hidden": [128, 128], "agent.actor_norm": "none"}  # it wins only some episodes
    quick_train(HigherWins, 8, TEAMS | uneven | {"train.eval_sample": False}, run_dir="run")
    for keys in ({"episodes": 9}, {"opponent": "random"}, {"sample": True}):
        before, now = summary("run"), resumed(**keys)
        seats = {} if "episodes" in keys else {"them": "random"}
        again = maddpg.evaluate("run", HigherWins, episodes=27, seats=seats, overrides=TEST)
        assert now["eval_interval"] == list(again.interval) != before["eval_interval"]
        curve, _ = read_run(Path("run")).curve("env_steps", "eval_score")
        assert len(curve) == ("episodes" in keys)  # its one point had the other opponent


def test_a_refused_run_leaves_its_folder_to_the_corrected_command():
    with pytest.raises(maddpg.MaddpgError, match="who is no agent"):
        quick_train(HigherWins, 8, TEAMS | {"train.baseline": lambda _: {"z": 0}}, run_dir="run")
    assert quick_train(HigherWins, 8, TEAMS, run_dir="run").summary["status"] == "finished"
    assert [summary(folder)["status"] for folder in Path("run").glob(".earlier-*")] == ["failed"]
    with pytest.raises(maddpg.MaddpgError, match="already holds a run"):
        quick_train(HigherWins, 8, TEAMS, run_dir="run")

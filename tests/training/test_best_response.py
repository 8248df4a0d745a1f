import json
from pathlib import Path

import pytest

from maddpg.runs.folder import read_summary
from maddpg.settings.stored import read_config, write_config
from tests.evaluation.test_crossplay import GAME, scripted
from tests.evaluation.test_scores import HigherWins, second
from tests.helpers import command, quick_train

ROCK, PAPER = 0, 1
SHORT = [
    "train.steps=1200",
    "agent.warmup_steps=200",
    "agent.update_every=4",
    "agent.hidden=[16]",
    "agent.actor_lr=0.01",
]


def respond(run, team, *settings):
    command("best_response", f"run={run}", f"team={team}", "run_dir=new", "device=cpu", *settings)
    return json.loads(Path("new/best_response.json").read_text())


def play_rock_paper_scissors(first, second, team, *settings):
    run = scripted("run", "rock_paper_scissors", first, second)
    return respond(run, team, f"env.id={GAME}", "episodes=600", *(settings or SHORT))


def test_a_fixed_player_gives_up_the_full_gain_to_a_response_that_is_still_unsure():
    brief = "agent=mappo", "train.steps=512", "agent.rollout_steps=256"
    result = play_rock_paper_scissors(ROCK, "uniform", "first", *brief)
    assert read_summary(Path("new"))["eval_score"] < 0.8  # as it draws
    assert result["best_response"]["score"]["mean"] > 0.98
    assert result["best_response"]["frozen_score"]["mean"] < -0.98
    assert result["gain"]["low"] < 1 < result["gain"]["high"]
    assert 0.85 < result["exploitability_at_least"] < 1


def test_a_uniform_player_gives_up_nothing():
    result = play_rock_paper_scissors(PAPER, "uniform", "second")
    assert abs(result["gain"]["mean"]) < 0.15
    assert result["exploitability_at_least"] == 0


def test_the_gain_is_measured_from_the_runs_own_opponent():
    result = play_rock_paper_scissors(ROCK, PAPER, "second")
    assert result["own_opponent"]["score"]["mean"] == -1
    assert result["gain"]["mean"] > 1.95


@pytest.mark.parametrize("team", ["left", "right"])
def test_a_run_with_a_pool_lends_its_settings_but_not_its_logger(team):
    quick_train("tennis_versus", 128, {"agent.hidden": [12], "env.num_envs": 4}, run_dir="run")
    stored = read_config(Path("run"))
    stored["logger"] |= {"name": "wandb", "entity": "stranger"}
    write_config(Path("run"), stored | {"device": "cuda:7"})
    result = respond("run/policies/last", team, "episodes=4", "agent=matd3", "agent.policy_delay=5")
    config = read_config(Path("new"))
    assert (result["env_steps"], config["agent"]["hidden"]) == (128, [12])
    assert (config["logger"]["name"], config["logger"]["entity"]) == ("local", None)
    assert config["teams"] == {team: {"run": "run/policies/last"}}
    assert (config["agent"]["twin_critics"], config["agent"]["policy_delay"]) == (True, 5)


@pytest.mark.parametrize(
    ("rules", "team", "settings", "message"),
    [
        ("meet", "all", [f"env.id={GAME}"], "needs opposed teams"),
        ("lopsided", "frist", [f"env.id={GAME}"], "Did you mean 'first'"),
        ("lopsided", "first", [], "If you trust that code"),
        ("lopsided", "first", [f"env.id={GAME}", "train.step=5"], "Did you mean 'train.steps'"),
        ("lopsided", "first", [f"env.id={GAME}", "teams.first.gamma=0"], "that team is frozen"),
    ],
)
def test_refusals_come_before_training(rules, team, settings, message):
    with pytest.raises(SystemExit, match=message):
        respond(scripted("run", rules, ROCK), team, *settings)
    assert not Path("new").exists()


def test_a_run_with_a_script_is_refused_before_training():
    keys = {"env.teams": {"us": ["a"], "them": ["b"]}, "teams.them.script": second}
    quick_train(HigherWins, 8, keys, run_dir="run")
    with pytest.raises(SystemExit, match="a script plays 'b'"):
        respond("run", "us", "env.id=tests.evaluation.test_scores:HigherWins")
    assert not Path("new").exists()

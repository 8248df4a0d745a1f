"""Presets and arguments as people type them."""

from pathlib import Path

import pytest
import yaml

from maddpg.commands.overrides import values, written
from maddpg.core.checks import Key, flatten, nest
from maddpg.core.exact import from_json
from maddpg.settings.stored import read_config
from tests.helpers import command

INF = float("inf")
HEADER = "# @package _global_\n"
OWN_ID = HEADER + "env:\n  id: Pendulum-v1\n"
SPREAD = HEADER + "defaults:\n  - override /env: mpe/spread\n"
SHORT = ("train.steps=16", "train.eval_episodes=0", "device=cpu")


def save(name, text):
    file = Path("own", name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text.encode())


@pytest.fixture
def shown(capsys):
    Path("own").mkdir()

    def settings(*arguments):
        command("train", *arguments, "--config-dir", "own", "-c", "job")
        return yaml.safe_load(capsys.readouterr().out)

    return settings


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (OWN_ID, ["experiment=mine"]),
        (OWN_ID, ["agent=mine"]),
        (HEADER + "env.id: Pendulum-v1\n", ["experiment=mine"]),
        (HEADER + "defaults: [base, _self_]\n", ["experiment=mine"]),
        (HEADER + "seed: 0\n", ["experiment=mine", "env.id=Pendulum-v1"]),
    ],
)
def test_an_env_id_of_ones_own_inherits_nothing_from_tennis(shown, text, arguments):
    save("experiment/base.yaml", OWN_ID)
    save(f"{arguments[0].replace('=', '/')}.yaml", text)
    assert shown(*arguments) == shown("env=custom", "env.id=Pendulum-v1")


def test_a_chosen_env_keeps_its_tuning_under_another_id(shown):
    save("experiment/id.yaml", OWN_ID)
    save("experiment/spread.yaml", SPREAD)
    save("experiment/both.yaml", HEADER + "defaults: [spread, id]\n")
    expected = shown("env=mpe/spread", "env.id=Pendulum-v1")
    assert shown("experiment=both") == expected
    assert shown("experiment=id", "env=mpe/spread") == expected
    assert shown("experiment=spread", "env.id=Pendulum-v1") == expected


def test_each_job_of_a_multirun_gets_its_own_default_env():
    save("experiment/own.yaml", OWN_ID)
    save("experiment/plain.yaml", HEADER + "seed: 3\n")
    command("train", "-cd", "own", "-m", "experiment=glob([own,plain])", "run_dir=jobs", *SHORT)
    own, plain = (read_config(Path(f"jobs/experiment-{name}"))["env"] for name in ("own", "plain"))
    assert (own["kwargs"], own["score"], own["solved_score"]) == ({}, "mean", None)
    assert (plain["id"], plain["score"]) == ("tennis", "max")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", SPREAD + "agent.noise.end: 0.5\nagent:\n  tau: 0.25\n"),
        ("a.yaml", SPREAD + "agent:\n  noise.end: 0.5\n  tau: 0.25\n"),
        ("a.yaml", "# notes\n" * 99 + "\n" + SPREAD + "agent: {noise: {end: 0.5}, tau: 0.25}"),
        ("a.yaml", "\ufeff# notes\r\n---\r\n" + SPREAD + "agent: {noise: {end: 0.5}, tau: 0.25}"),
        ("a.yml", SPREAD + "agent: {noise: {end: 0.5}, tau: 0.25}"),
    ],
    ids=["dotted", "dotted inside", "comments", "bom", "yml"],
)
def test_a_typed_preset_gives_the_clean_result(shown, name, text):
    save(f"experiment/{name}", text)
    assert shown("experiment=a") == shown("env=mpe/spread", "agent.noise.end=0.5", "agent.tau=0.25")


def test_hydras_own_search_path_reads_presets_alike(capsys):
    save("experiment/a.yml", "\ufeff---\n" + HEADER + "agent.tau: 0.25")
    command("train", "hydra.searchpath=[file://own]", "experiment=a", "--cfg", "job")
    assert yaml.safe_load(capsys.readouterr().out)["agent"]["tau"] == 0.25


def test_a_dot_in_the_name_of_an_environments_argument_stays(shown):
    save("experiment/a.yaml", HEADER + "env.kwargs:\n  files: {a.txt: 1}\n")
    assert shown("experiment=a")["env"]["kwargs"]["files"] == {"a.txt": 1}


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("[北区,süd]", ["北区", "süd"]),
        ("[[é, 2], ['a,ü', null], Zürich (CH) ]", [["é", 2], ["a,ü", None], "Zürich (CH)"]),
        ("{a: süd, b: [1.5, l'été]}", {"a": "süd", "b": [1.5, "l'été"]}),
        (
            "[no, off, Yes, 'no', 1e-3, .inf, ~, '1']",
            [False, False, True, "no", 1e-3, INF, None, "1"],
        ),
        ("{größe:3,1:a.py:f,'0.5':[*_0,#1]}", {"größe": 3, 1: "a.py:f", "0.5": ["*_0", "#1"]}),
        (r"\\server\maps", r"\\server\maps"),
        (r"['C:\temp\', a: b]", ["C:\\temp\\", "a: b"]),
        (
            "[{'pad': None}, {'to': [8], 'on': True}]",
            [{"pad": None}, {"to": [8], "on": True}],
        ),  # W&B
    ],
)
def test_a_typed_value_means_what_it_would_in_yaml(shown, typed, value):
    assert from_json(shown(f"env.kwargs.labels={typed}"))["env"]["kwargs"]["labels"] == value


@pytest.mark.parametrize("in_sweep", ["", "sweep1"])
def test_a_sweeps_nested_parameters_set_their_keys_and_leave_the_others(
    shown, monkeypatch, in_sweep
):
    monkeypatch.setenv("WANDB_SWEEP_ID", in_sweep)
    nested = {
        "agent": {"actor_lr": 5e-05, "noise": {"start": 0.5}, "grad_clip": None, "hidden": [8, 4]},
        "env": {"num_envs": 2, "kwargs": {"max_cycles": 7, "note": "it's, {no}"}},
        "train": {"eval_sample": True},
        "teams": {"prey": {"agent": "ddpg", "tau": 0.5}},
        "logger": {"project": "no", "video": False},
    }
    mappings = [f"{key}={value}" for key, value in nested.items()]
    dotted = [written(key, value) for key, value in flatten(nested)]
    presets = "env=mpe/tag", "agent=matd3", "logger=wandb"
    expected = shown(*presets, *dotted)
    assert shown(*presets, *mappings) == shown(*mappings, *presets) == expected
    assert expected["agent"]["actor_lr"] == 5e-05 and expected["agent"]["twin_critics"]


def test_a_sweeps_text_has_pythons_escapes(monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    given = {"kwargs": {"folder": "C:\\maps", "note": "'a'\n\"b\""}}
    assert nest(values([f"env={given}"])) == {"env": given}


def test_mappings_can_be_swept_and_given_to_a_resume():
    swept = "agent={tau:0.5},{tau:0.25}", "env={'id': 'Pendulum-v1'}"
    command("train", "-m", *swept, "run_dir=jobs", *SHORT)
    runs = {read_config(f.parent)["agent"]["tau"]: f.parent for f in Path().glob("*/*/config.yaml")}
    assert runs.keys() == {0.5, 0.25}
    again = "agent={'tau': 0.5}", "train={'steps': 24}", "train={'log_every': 8}"
    command("train", f"resume={runs[0.5]}", *again)
    assert read_config(runs[0.5])["train"].items() >= {"steps": 24, "log_every": 8}.items()


@pytest.mark.parametrize(
    "name", ["Team B", "équipe", "robot.1", "a=b", "it's\\", "a\n\x1b[0m", "1"]
)
def test_a_printed_argument_reads_back(name):
    for path in (("seats", name), ("env", "kwargs", name), ("teams", name, "run")):
        for value in (name, "null", "no", "a,b", " [x", "${oc.env:A}"):
            assert nest(values([written(Key(path), value)])) == nest({Key(path): value})


def test_swept_values_mean_what_typed_ones_do():
    save("experiment/a.yaml", HEADER + "hydra.sweeper.params: {agent.noise.end: 'range(1,2)'}")
    swept = "name=süd,北区", "env.kwargs.ball_velocity=choice(no)", "experiment=a"
    command("train", "-m", "-cd", "own", *swept, "run_dir=jobs", *SHORT)
    runs = [read_config(file.parent) for file in Path("jobs").glob("*/config.yaml")]
    assert {run["name"] for run in runs} == {"süd", "北区"}
    assert runs[0]["env"]["kwargs"]["ball_velocity"] is False
    assert runs[0]["agent"]["noise"]["end"] == 1


def test_the_shown_settings_are_those_of_the_run_and_can_be_given_back(shown, capsys):
    keys = "env=mpe/tag", "teams.prey.agent=mappo", "agent.critic_lr=${agent.actor_lr}", *SHORT
    command("train", *keys, "run_dir=run", "env.num_envs=2")
    capsys.readouterr()
    stored = Path("run/config.yaml").read_text()
    assert shown(*keys, "run_dir=run", "env.num_envs=2") == yaml.safe_load(stored)
    save("experiment/again.yaml", HEADER + stored)
    assert shown("experiment=again") == yaml.safe_load(stored)
    assert shown(*keys, "-p", "agent.critic_lr") == 3e-3
    assert shown("~env.kwargs.ball_velocity")["env"]["kwargs"] == {}


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("env=mpe/spraed", "Unknown env preset 'mpe/spraed'. Did you mean 'mpe/spread'?"),
        ("experiment=typo", "Unknown env preset 'mpe/spraed'. Did you mean 'mpe/spread'?"),
        ("env=spread", "Did you mean 'mpe/spread'?"),
        ("env.kwargs.sizes=1,2", "Ambiguous value"),
        ("~env.kwargs.ball_speed", "Did you mean 'env.kwargs.ball_velocity'"),
        ("choices=1", "Unknown key"),
        ("env.kwargs.x=" + "[" * 999 + "]" * 999, "Cannot read"),
    ],
)
def test_a_refusal_names_the_real_cause(argument, words):
    save("experiment/typo.yaml", SPREAD.replace("spread", "spraed"))
    with pytest.raises(SystemExit) as refusal:
        command("train", "--config-dir", "own", argument)
    assert words in str(refusal.value)

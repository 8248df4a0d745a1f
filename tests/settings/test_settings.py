"""Which layer wins, which keys are refused, and what a run folder keeps of them."""

import shlex
import sys
from pathlib import Path

import gymnasium
import pytest
import yaml

import maddpg
from maddpg import MaddpgError
from maddpg.core.checks import check
from maddpg.core.errors import SECRETS
from maddpg.settings.config import Config, plain
from maddpg.settings.migrations import upgrade_settings
from maddpg.settings.resolve import compose
from maddpg.settings.stored import read_config, resumed_config, write_config
from maddpg.settings.teams import team_settings
from tests.helpers import command, quick_train

SECRET = "made-up-s3cret"
ID = "env.id=tests.settings.test_settings:make"
received = []


def make(fails=False, **kwargs):
    received.append(kwargs)
    if fails:
        raise ConnectionError(f"refused {kwargs}")
    return gymnasium.make("Pendulum-v1", max_episode_steps=4)


def prey(agent, overrides):
    return team_settings(compose("mpe/tag", agent, None, overrides), "prey").settings


@pytest.mark.parametrize(("run", "team"), [("masac", "maddpg"), ("vdn", "ddpg"), ("ddpg", "mappo")])
def test_a_team_with_a_preset_is_resolved_afresh(run, team):
    alone = prey(team, {"agent.critic_lr": 0.05, "agent.gamma": 0.5})
    keys = {"agent.critic_lr": 0.05, "agent.gamma": 0.9, "teams.prey.gamma": 0.5}
    assert prey(run, keys | {"teams.prey.agent": team}) == alone
    assert (alone.name, alone.critic_lr, alone.gamma) == (team, 0.05, 0.5)


def test_tuning_is_for_its_family_and_only_used_keys_are_kept():
    masac, mappo = (compose("mpe/spread", agent).agent for agent in ("masac", "mappo"))
    assert (masac["gamma"], masac["actor_lr"], masac["mixer"]) == (0.8, 5e-3, "sum")
    assert (mappo["gamma"], mappo["actor_lr"], mappo["mixer"]) == ("auto", 2e-3, "none")
    assert mappo["encoder"] == "entities"
    assert not {"tau", "batch_size", "memory_size"} & mappo.keys()
    assert not {"noise", "epochs", "double_dqn"} & masac.keys()


@pytest.mark.parametrize(
    ("agent", "keys", "reason"),
    [
        ("mappo", {"agent.batch_size": 64}, "mappo has no such key"),
        ("maddpg", {"agent.priority.alpha": 0.1}, "priority.enabled=true"),
        ("maddpg", {"agent.epsilon.start": 0.9}, "no action is discrete"),
        ("maddpg", {"agent.encoder": "nature"}, "nobody observes an image"),
        ("maddpg", {"env.entities.x.width": 3}, "agent.encoder=entities"),
        ("maddpg", {"teams.all.pool_random": 0.5}, "teams.all.pool"),
        ("maddpg", {"logger.project": "mine"}, "logger=wandb"),
        ("maddpg", {"train.stop_when_solved": True}, "env.solved_score"),
    ],
)
def test_a_key_without_effect_is_refused_with_the_reason(agent, keys, reason):
    with pytest.raises(MaddpgError, match=f"{next(iter(keys))} would have no effect: .*{reason}"):
        maddpg.train(make, 8, agent=agent, overrides=keys)
    assert not Path("runs").exists()


def test_a_default_is_harmless_and_one_team_is_enough():
    assert compose("custom", "mappo", None, {"agent.batch_size": 128}) == compose("custom", "mappo")
    assert prey("mappo", {"teams.prey.agent": "ddpg", "agent.tau": 0.3}).tau == 0.3
    assert prey(None, {"teams.predators.memory": "gru", "teams.prey.burn_in": 1}).burn_in == 1
    with pytest.raises(MaddpgError, match=r"agent\.tau would have no effect"):
        prey("mappo", {"teams.prey.agent": "random", "agent.tau": 0.3})


def test_a_run_follows_the_entities_of_its_starting_policy():
    keys = {"agent.encoder": "entities", "env.entities.all": {"rows": 3, "width": 1}}
    first = quick_train(make, 8, keys).run_dir
    assert compose("custom", overrides={"init": str(first)}).env.entities["all"].rows == 3


def test_arguments_arrive_as_given_and_cannot_change_on_resume():
    given = {"prices": {1: 2.0, "0.5": (3, [float("inf")])}, "a.b": {}, "data": "easy/a.h5:train"}
    run = quick_train(make, 8, {"env.kwargs": given}).run_dir
    maddpg.train(make, 16, resume=run, quiet=True)
    maddpg.evaluate(maddpg.Policy.load(run), make, episodes=1)
    assert all(kwargs == given for kwargs in received[-20:])
    with pytest.raises(MaddpgError, match=r"env\.kwargs\.data cannot change"):
        maddpg.train(make, resume=run, overrides={"env.kwargs.data": "hard/a.h5:train"})


def test_a_resume_asks_for_its_callbacks():
    run = quick_train(
        "pendulum", 8, {"train.eval_episodes": 0}, callbacks=[lambda *_: None]
    ).run_dir
    with pytest.raises(MaddpgError, match="Pass them again"):
        maddpg.train(resume=run)
    assert resumed_config(run, {"train.callbacks": []}).train.callbacks == []


def test_a_variable_reaches_the_environment_and_no_file(monkeypatch, capsys, request):
    request.addfinalizer(SECRETS.clear)
    monkeypatch.setenv("SIM_TOKEN", SECRET)
    token = "env.kwargs.token=${oc.env:SIM_TOKEN}"
    keys = ID, token, "env.kwargs.url=x/${env.kwargs.token}", "train.eval_episodes=2"
    command("train", *keys, "name=${oc.env:SIM_TOKEN}", "train.steps=8")
    (run,), printed = Path("runs").iterdir(), shlex.split(capsys.readouterr().out.splitlines()[-1])
    again = printed[printed.index("evaluate") :]
    command(*again, "out=score.json")
    command(
        "train",
        f"resume={run}",
        *(key for key in again if key.startswith(("env.id", "env.kwargs"))),
        "train.steps=16",
    )
    command("train", "-m", *keys[:3], "env.kwargs.b=${oc.env:SIM_TOKEN},", "train.steps=8")
    assert {(each["token"], each["url"]) for each in received[-20:]} == {(SECRET, f"x/{SECRET}")}
    for arguments in (("train", f"resume={run}"), ("evaluate", f"run={run}/policies/last")):
        with pytest.raises(SystemExit, match=r"Pass it again as env\.kwargs\.token="):
            command(*arguments, ID)
    with pytest.raises(SystemExit, match=r"refused .*oc\.env:SIM_TOKEN") as failure:
        command("train", *keys, "env.kwargs.fails=true")
    assert SECRET not in str(failure.value) + capsys.readouterr().out
    for path in Path().rglob("*"):
        assert SECRET not in path.name and (
            path.is_dir() or SECRET.encode() not in path.read_bytes()
        )


def test_a_stored_run_joins_no_cluster_and_expands_no_aliases():
    write_config(Path(), plain(compose(overrides={"env.workers": 2, "env.workers_on": "ray"})))
    assert resumed_config(Path(), {}).env.workers_on == "processes"
    assert resumed_config(Path(), {"env.workers_on": "ray"}).env.workers_on == "ray"
    bomb = "z0: &z0 1\n" + "".join(f"z{n + 1}: &z{n + 1} [*z{n}, *z{n}]\n" for n in range(40))
    Path("config.yaml").write_text(bomb)
    with pytest.raises(MaddpgError, match="aliases repeat"):
        read_config(Path())
    with pytest.raises(SystemExit, match="aliases repeat"):
        command("train", "--config-dir=.", "--config-name=config")


def test_a_team_of_an_earlier_release_keeps_its_settings():
    text = """
    env: {twin: true}
    agent: {algorithm: masac, twin_critics: true, target_actor: false, actor_lr: 0.05}
    teams: {a: {agent: maddpg}, b: {agent: mappo, gamma: 0.5}}
    """
    config = check(Config, upgrade_settings(yaml.safe_load(text)))
    a, b = (team_settings(config, team).settings for team in "ab")
    assert (a.algorithm, a.twin_critics, a.target_actor, a.actor_lr) == (
        "maddpg",
        False,
        False,
        0.05,
    )
    assert (b.algorithm, b.actor_lr, b.gamma) == ("mappo", 1e-3, 0.5)
    assert config.env.vectorized


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_running_out_of_memory_is_one_line():
    import resource

    import psutil

    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**8, before[1]))
    try:
        with pytest.raises(SystemExit, match=r"^Error: .*(memory|GB)"):
            command("train", "agent.hidden=[4096,4096,4096]")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)

import pytest

import maddpg
from maddpg.commands.hydra_app import CommandLine
from maddpg.core.presets import names
from maddpg.settings import resolve
from tests.helpers import command, quick_train, slow, summary

COSTLY = {"atari/pong", "atari/tennis", "citylearn", "multiwalker", "sumo/cologne8"}
COSTLY |= {"mpe/collect_treasure", "mpe/formation", "mpe/line", "mpe/world_comm"}
COSTLY |= {"mpe/adversary", "mpe/crypto", "reacher", "rware", "magent/battle"}
SHORT = {
    "env.num_envs": 2,
    "agent.warmup_steps": 16,
    "agent.update_every": 8,
    "agent.updates": 1,
    "agent.batch_size": 4,
    "agent.buffer_size": 100,
    "train.eval_episodes": 0,
}


def with_hydra(*arguments):
    configs = []
    CommandLine(arguments).launch(lambda config, seeds: configs.append(config))
    return configs[0]


@pytest.mark.parametrize(
    "env", [slow(x) if x in COSTLY else x for x in names("env") if x != "custom"]
)
def test_every_env_preset_trains_saves_loads_and_evaluates(env, capsys):
    if env == "sumo/cologne8":
        pytest.importorskip("sumo")
    kwargs = {"magent/battle": {"map_size": 12}, "citylearn": {"homes": 1}}.get(env, {})
    keys = SHORT | {f"env.kwargs.{key}": x for key, x in kwargs.items()}
    result = quick_train(env, 48, keys, agent="dqn" if env == "atari/pong" else None)
    assert result.summary["updates"] >= 4
    game = maddpg.envs.make(env, **kwargs)
    actions = maddpg.Policy.load(result.run_dir).act(*game.reset(seed=0))
    assert list(actions) == game.agents
    assert all(game.action_space(name).contains(action) for name, action in actions.items())
    command("evaluate", f"run={result.run_dir}", "episodes=2", "max_steps=30")
    assert f"return of {game.agents[0]}" in capsys.readouterr().out


def test_there_is_a_preset_for_each_of_the_twelve_mpe2_tasks():
    ids = {resolve.compose(name).env.id for name in names("env") if "mpe/" in name}
    assert len(ids) == 12


@pytest.mark.parametrize("env", ["mpe/spread", "mpe/speaker_listener", "mpe/reference"])
@pytest.mark.parametrize("continuous", [True, False])
def test_both_kinds_of_mpe_action_train(env, continuous):
    result = quick_train(env, 48, SHORT | {"env.kwargs.continuous_actions": continuous})
    actions = result.policy.act(*maddpg.envs.make(env, continuous_actions=continuous).reset())
    assert all(isinstance(action, int) != continuous for action in actions.values())


@pytest.mark.parametrize(
    "experiment", [slow(x) if "atari" in x else x for x in names("experiment")]
)
def test_every_experiment_runs_and_composes_alike_without_hydra(experiment):
    assert with_hydra(f"experiment={experiment}") == resolve.compose(experiment=experiment)
    run = quick_train(None, 48, SHORT, experiment=experiment).run_dir
    assert summary(run)["updates"] >= 4


def test_presets_compose_alike_without_hydra():
    for env, agent in (
        ("deception", "qmix"),
        ("tennis_versus", "maddpg_paper"),
        ("custom", "ippo"),
    ):
        assert with_hydra(f"env={env}", f"agent={agent}") == resolve.compose(env, agent)


def test_tuning_never_alters_a_recipe():
    paper = resolve.compose("custom", "maddpg_paper")
    for env in names("env"):
        tuned = resolve.compose(env, "maddpg_paper")
        assert (tuned.agent, tuned.train) == (paper.agent, paper.train)
    for name in names("experiment"):
        assert (
            resolve.compose("tennis", None, name).agent
            == resolve.compose("custom", None, name).agent
        )


def test_the_command_line_wins_over_tuning_and_recipes():
    assert with_hydra("env=tennis").agent["share_parameters"]
    assert not with_hydra("env=tennis", "agent.share_parameters=false").agent["share_parameters"]
    assert with_hydra("agent=maddpg_paper", "agent.batch_size=128").agent["batch_size"] == 128


@pytest.mark.parametrize(
    ("env", "agent", "keys", "norm"),
    [
        ("mpe/spread", "maddpg", {}, "none"),
        ("mpe/spread", "facmac", {}, "layers"),
        ("mpe/spread", "maddpg", {"agent.mixer": "monotonic"}, "none"),
        ("tennis_versus", "facmac", {}, "layer"),
    ],
)
def test_tuning_may_be_for_one_agent_preset(env, agent, keys, norm):
    settings = resolve.compose(env, agent, None, keys).agent
    assert settings["actor_norm"] == settings["critic_norm"] == norm

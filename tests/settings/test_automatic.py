"""The automatic choices: a typed key changes only itself, and no clock or name decides any."""

import itertools
import json
import runpy
import time
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path

import pytest
import yaml

import maddpg
from maddpg.core import automatic
from maddpg.core.automatic import RULES, Rule, Stage
from maddpg.core.checks import flatten
from maddpg.core.schedules import Progress
from maddpg.core.spaces.layout import Layout
from maddpg.envs import factory, survey
from maddpg.envs.config import EnvConfig
from maddpg.envs.survey import Probe
from maddpg.settings.choosing import by_origin
from maddpg.settings.config import Config, plain
from maddpg.settings.resolve import built_in_defaults, compose, configure
from maddpg.settings.stored import read_config, resumed_config, write_config
from tests.helpers import ROOT, command, ending_at, quick_train, slow, weights
from tests.settings.test_keys import OTHER
from tests.simulators import Signs

SIGNS = "env.id=tests.simulators:Signs"
OPPOSED = {"env.teams": {"a": ["bot_?"], "b": ["bot_??"]}}
# The presets, the typed keys, and what a probe finds. Between them, they meet most rules.
CASES = {
    "game": ("custom", None, OPPOSED | {"train.steps": 15_000}, Probe(168, 12, own_state=True)),
    "rule": ("custom", None, {"init": "rule.py:act"}, Probe(5, 2, shared=True)),
    "mappo": ("custom", "mappo", OPPOSED | {"train.steps": 4000}, Probe(9, 12)),
    "batched": ("custom", None, {}, Probe(100, 3, tensors=True)),
    "preset": ("mpe/spread", None, {}, Probe(25, 2)),
}
OTHER_VALUES = {f"agent.{key}": value for key, value in OTHER.items()} | {
    **{"name": "x", "seed": 5, "run_dir": "x", "device": "cpu", "init": "log.csv"},
    **{"env.name": "x", "env.max_steps": 9, "env.action_range": 2, "env.tuple_of": "parts"},
    **{"env.workers": 3, "env.workers_on": "ray", "env.isolated": True, "env.score": "sum"},
    **{"env.solved_score": 1, "env.limits.heat": 2, "env.options.level": 1, "env.kwargs.size": 1},
    **{"env.scenarios.test": [1], "train.episodes": 9, "train.max_seconds": 2},
    **{"train.eval_share": 0.7, "train.eval_opponent": "random", "train.eval_sample": True},
    **{"train.baseline": "rule.py:act", "train.snapshot_every": 9, "train.checkpoint_every": 9},
    **{"train.threads": 2, "train.compile": True, "logger.name": "wandb", "agent.name": "x"},
    **{"teams.a.actor_lr": 0.5},
}
# As in docs/configuration.md: a key, and those that it defines.
DEFINED = [
    *(("agent.hidden", "agent.critic_hidden"), ("agent.*.start", "agent.*.end")),
    *((f"agent.*.{a}", f"agent.*.{b}") for a in ("duration", "decay") for b in ("unit", "decay")),
    *(("init", "agent.*"), ("init", "env.entities"), ("env.id", "env.name")),
]


@cache
def layout_of(agents):
    config = EnvConfig(num_envs=1, isolated=False)
    return Layout.of(factory.make_batched(config, partial(Signs, agents)))


def final(env, agent, keys, probe, more=None):
    config = compose(env, agent, None, keys | (more or {}))
    return configure(config, probe, layout_of(probe.agents))


def values(config):
    return dict(flatten(plain(config)))


def changes(before, after):
    """A key that only one of them has is one that the other does not use."""
    return {key for key in before.keys() & after.keys() if before[key] != after[key]}


def matches(key, patterns):
    return any(fnmatchcase(key, pattern) for pattern in patterns)


@pytest.mark.parametrize("case", [x if x in ("rule", "batched") else slow(x) for x in CASES])
def test_typing_a_keys_final_value_changes_nothing(case):
    usual = values(final(*CASES[case]))
    for key, value in usual.items():
        typed = values(final(*CASES[case], {key: value}))
        if key == "agent.hidden":  # by definition
            typed["agent.critic_hidden"] = usual["agent.critic_hidden"]
        assert typed == usual, key
    assert values(final(*CASES[case], usual)) == usual


@pytest.mark.slow
@pytest.mark.parametrize("case", ["game", "rule", "mappo"])
def test_another_value_changes_only_its_key_and_those_that_the_manual_says_follow_it(case):
    usual, tried = values(final(*CASES[case])), 0
    for key in {**usual, **OTHER_VALUES}:
        value = OTHER_VALUES.get(key, now := usual.get(key))
        if key not in OTHER_VALUES and isinstance(now, int | float):
            value = not now if type(now) is bool else now + 1 if type(now) is int else now * 0.98
        if value == now:
            continue
        try:
            after, tried = values(final(*CASES[case], {key: value})), tried + 1
        except maddpg.MaddpgError as refusal:
            assert str(refusal).startswith(f"{key} would have no effect")
            continue
        allowed = [key, *(k for given, k in DEFINED if fnmatchcase(key, given))]
        allowed += [*(k for rule in RULES if matches(key, rule.follows) for k in rule.sets)]
        assert not [other for other in changes(usual, after) if not matches(other, allowed)], key
        assert not [k for k in after if k.startswith("teams.") and k != key], key
    assert tried > 60


def test_every_rule_names_real_keys_and_the_manual_has_it():
    known = {*values(Config()), "agent"}
    known |= {key for each in built_in_defaults() for key, _ in flatten(each, ("agent",))}
    for rule in RULES:
        for pattern in (*rule.sets, *(key for key in rule.follows if not key.startswith("teams"))):
            assert any(fnmatchcase(key, pattern) for key in known), pattern
    page = runpy.run_path(str(ROOT / "docs/list_keys.py"))["automatic_page"]()
    assert (ROOT / "docs/automatic.md").read_text(encoding="utf-8") == page, "run docs/list_keys.py"


@pytest.mark.parametrize("case", CASES)
def test_every_value_but_a_default_has_a_layer_or_a_rule_that_set_it(case):
    config = final(*CASES[case])
    usual = values(compose("custom", overrides={"agent.algorithm": config.agent["algorithm"]}))
    explained = {key for _, keys in by_origin(config) for key in keys}
    assert set() < changes(usual, values(config)) <= explained


@pytest.mark.parametrize(
    ("agent", "keys", "tensors", "expected"),
    [
        (None, {}, True, (384, 2 * 10**6, 115_200, 48, 128)),
        (None, {"env.num_envs": 600}, True, (600, 2 * 10**6, 180_000, 75, 128)),
        (None, {"train.steps": 100_000}, True, (50, 100_000, 15_000, 6, 128)),
        (None, {"env.isolated": True}, True, (2, 100_000, 10_000, 2, 128)),
        (None, {}, False, (8, 100_000, 10_000, 2, 128)),
        (None, {"train.steps": 10**6}, False, (8, 10**6, 25_000, 2, 128)),
        ("mappo", {}, True, (960, 2 * 10**6, 288_000, None, None)),
        ("mappo", {}, False, (32, 2 * 10**6, 50_000, None, None)),
    ],
)
def test_cheap_steps_get_many_environments(agent, keys, tensors, expected):
    found = values(final("custom", agent, keys, Probe(100, 3, tensors=tensors)))
    names = ("env.num_envs", "train.steps", "train.eval_every")
    assert (*map(found.get, (*names, "agent.update_every", "agent.batch_size")),) == expected


def test_a_tasks_name_decides_nothing():
    _, agent, keys, probe = CASES["game"]
    usual = values(final("custom", agent, keys, probe))
    for name in factory.registry.BUILT_IN:
        found = values(final("custom", agent, keys, probe, {"env.id": name, "env.name": name}))
        assert changes(usual, found) == {"env.id", "env.name"}


@pytest.fixture
def probing(monkeypatch):
    monkeypatch.setattr(factory, "probe", survey.probe)


def test_a_built_in_task_is_probed_as_any_other(probing):
    run = maddpg.train("pendulum", 16, overrides={"train.eval_episodes": 0}, quiet=True).run_dir
    assert read_config(run)["env"]["num_envs"] == 1


def test_the_clock_and_typed_final_values_leave_the_weights_as_they_are(probing, monkeypatch):
    def train(keys):
        keys = {"env.teams": {"a": ["bot_0"], "b": ["bot_1"]}, "train.eval_episodes": 0} | keys
        return maddpg.train(partial(Signs, length=100), 400, overrides=keys, quiet=True)

    first = train({})
    assert first.summary["updates"] and read_config(first.run_dir)["agent"]["actor_lr"] == 3e-3
    assert weights(train({"agent.actor_lr": 3e-3}).run_dir) == weights(first.run_dir)

    ticks = itertools.count()  # every look at the clock finds that much time has passed
    for real in (time.perf_counter, time.monotonic):
        monkeypatch.setattr(time, real.__name__, lambda real=real: real() + next(ticks) / 50)
    busy = train({}).run_dir
    assert weights(busy) == weights(first.run_dir)
    assert changes(*(dict(flatten(read_config(x))) for x in (busy, first.run_dir))) == {"run_dir"}


def test_the_shown_settings_are_final_and_check_env_says_who_set_them(probing, capsys):
    task = SIGNS, "env.kwargs.agents=10", "train.steps=8", "agent.tau=0.5", "run_dir=run"
    command("train", *task, "--cfg", "job")
    shown = yaml.safe_load(capsys.readouterr().out)
    command("train", *task, "train.eval_episodes=10")
    chosen = "Chosen for a large team: agent.share_parameters=true agent.batch_size=51 "
    assert chosen in capsys.readouterr().out
    assert shown == yaml.safe_load(Path("run/config.yaml").read_text())
    command("check_env", *task, "agent=matd3")
    out = capsys.readouterr().out
    assert chosen in out and "Set by agent/matd3: agent.name=matd3 " in out
    assert "agent.tau=0.5" in out.partition("Set by overrides: ")[2].splitlines()[0]
    assert "agent.gamma" in out.partition("Decided as it runs: ")[2]


@pytest.mark.parametrize(
    ("steps", "length", "expected"),
    [
        (100_000, 100, (8, 1000, 2, 10, None)),
        (100_000, 400, (8, 2000, 2, 10, None)),
        (90_000, 1000, (8, 3000, 2, 10, None)),
        (15_000, 168, (2, 1000, 1, 2, 0.2)),
        (2920, None, (1, 292, 1, 2, 1)),
        (30_000, 8760, (1, 1000, 2, 2, 0.1)),
        (1000, 25, (8, 500, 1, 10, None)),
    ],
)
def test_the_budget_and_the_episodes_length_choose_the_pace(steps, length, expected):
    config = final("custom", None, {"train.steps": steps}, Probe(length, 2))
    pace = config.env.num_envs, config.agent["warmup_steps"], config.agent["update_every"]
    assert (*pace, config.train.eval_episodes, config.train.eval_share) == expected


@pytest.mark.parametrize(
    ("agent", "keys", "expected"),
    [
        ("maddpg", {}, (True, "options", 1.0)),
        ("maddpg", {"agent.critic": "mlp", "agent.agent_id": False}, (True, "mlp", 1.0)),
        ("maddpg", {"agent.share_parameters": False}, (False, "heads", 1.0)),
        ("ddpg", {}, (True, "heads", 0.2)),
        ("mappo", {}, (True, "invariant", None)),
        ("maddpg_paper", {}, (False, "mlp", 0.0)),
    ],
)
def test_a_large_team(agent, keys, expected):
    found = values(final("custom", agent, keys, Probe(5, 12)))
    names = "share_parameters", "critic", "epsilon.start"
    assert tuple(found.get(f"agent.{name}") for name in names) == expected


def test_a_repeated_job_keeps_what_was_chosen_for_each_team(probing):
    task = ["-m", SIGNS, "env.kwargs.agents=12", "env.teams={a:[bot_?],b:[bot_??]}"]
    task += ["teams.b.share_parameters=false", "train.steps=80", "train.eval_episodes=0"]
    task += ["train.log_every=8", "run_dir=jobs"]
    with ending_at(40):
        command("train", *task)
    (run,) = Path("jobs").glob("env-*")
    first = read_config(run)
    command("train", *task)
    assert read_config(run) == first
    assert (first["agent"]["critic"], first["teams"]["b"]["critic"]) == ("options", "heads")
    assert json.loads((run / "summary.json").read_text())["env_steps"] == 80


def test_a_rule_may_pick_the_agent_preset_if_none_is_named(capsys):
    rule = Rule("a test", Stage.SPACES, "", {"agent": "masac"}, "", lambda run: run.imitates)
    script = "tests.settings.test_automatic:first_option"
    RULES.insert(0, rule)
    try:
        task = ["-m", SIGNS, f"init={script}", "train.steps=16", "train.eval_episodes=0"]
        for _ in range(2):
            command("train", *task, "agent.temperature=0.5", "run_dir=jobs")
        assert "Chosen for a test: agent=masac\n" in capsys.readouterr().out
        assert read_config(next(Path("jobs").glob("env-*")))["agent"]["twin_critics"]
        assert read_config(quick_train(Signs, 16, init=script).run_dir)["agent"]["name"] == "masac"
        for named in ("maddpg", {}), (None, {"agent.algorithm": "dqn"}):
            keys = named[1] | {"init": script}
            assert final("custom", named[0], keys, Probe(5, 2)).agent["name"] == "maddpg"
    finally:
        RULES.remove(rule)


def first_option(observations):
    return dict.fromkeys(observations, 0)


@pytest.mark.parametrize(
    ("lengths", "varies"),
    [
        ([9, *[50] * 9], False),
        ([50, 50, 9, *[50] * 9], False),
        ([*[50] * 99, 9] * 20, False),
        ([*[50] * 9, 9] * 3, True),
        ([9, 10, 11] * 2 + [50] * 999, True),
    ],
)
def test_one_odd_episode_switches_nothing(lengths, varies):
    progress = Progress()
    for length in lengths:
        progress.count_episode(length, truncated=True)
    assert progress.lengths_vary == varies
    assert automatic.discount(progress, False) == 0.95


def test_an_episode_that_is_cut_short_is_no_time_limit():
    progress = Progress()
    progress.count_episode(80, truncated=False)
    progress.count_episode(5, truncated=True)
    assert automatic.discount(progress, False) == 0.99


@pytest.mark.parametrize("graph", [True, False])
def test_a_run_that_stored_cuda_graph_opens(graph):
    stored = plain(compose())
    write_config(Path(), stored | {"train": stored["train"] | {"cuda_graph": graph}})
    assert resumed_config(Path(), {}).train.compile == (graph or "auto")

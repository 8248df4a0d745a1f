import json
from collections import Counter
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

import maddpg
from maddpg.envs.survey import probe
from tests.helpers import command, weights

PLAYED = []
ENV = f"env.id={__name__}:Weeks"


class Weeks(gymnasium.Env):
    """Week w pays w, and the action times 7 - w."""

    observation_space, action_space = Box(-99, 99, (2,)), Box(0, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.week, self.time = (options or {}).get("week", seed), 0
        self.seen = np.float32([self.week % 99, self.np_random.normal()])
        return self.seen, {}

    def step(self, action):
        PLAYED.extend([self.week] * (self.time == 0))
        self.time += 1
        return self.seen, (self.week + action[0] * (7 - self.week)) / 2, False, self.time == 2, {}


def full(observations):
    return {name: [1.0] for name in observations}


def idle(observations):
    return {name: [0.0] for name in observations}


def splits(form):
    lists = {"train": range(4), "validation": [4, 5], "test": range(6, 11)}
    keys = {f"env.scenarios.{name}": [form(w) for w in weeks] for name, weeks in lists.items()}
    return keys | {"agent.hidden": [8], "agent.warmup_steps": 32, "agent.batch_size": 8}


@pytest.mark.parametrize("form", [np.int64, lambda week: {"week": week}])
def test_each_split_plays_its_own_equally_often(form):
    PLAYED.clear()
    result = maddpg.train(Weeks, 80, overrides=splits(form), quiet=True)
    counts = Counter(PLAYED)
    assert [counts[week] for week in range(4)] == [10] * 4
    assert counts[4] == counts[5] > 0 and len({counts[week] for week in range(6, 11)}) == 1
    assert counts.keys() == {*range(11)}
    rows = result.summary["scenarios"]
    assert [row["scenario"] for row in rows] == [form(week) for week in range(6, 11)]
    assert result.eval_score == pytest.approx(np.mean([row["score"] for row in rows]))
    assert result.summary["eval_distinct_episodes"] == 5
    assert not any("scenario" in warning for warning in result.summary["warnings"])
    again = maddpg.evaluate(result.run_dir, Weeks, overrides=result.summary["scored_with"])
    assert again.score == result.eval_score


def test_a_resume_goes_on_with_the_same_scenarios():
    keys = splits(lambda week: {"week": week}) | {"env.num_envs": 3}
    whole = maddpg.train(Weeks, 90, overrides=keys, quiet=True)
    stop = [lambda record, _: record["env_steps"] >= 45]
    part = maddpg.train(
        Weeks, 90, overrides=keys | {"train.log_every": 3}, callbacks=stop, quiet=True
    )
    resumed = maddpg.train(Weeks, resume=part.run_dir, callbacks=[], quiet=True)
    assert weights(whole.run_dir) == weights(resumed.run_dir)


def test_evaluate_gives_a_row_for_each_and_names_the_worst(capsys):
    lists = "env.scenarios.train=[{week:1}]", "env.scenarios.test=[{week:6},{week:9},{week:8}]"
    players = f"run={__name__}:full", f"baseline={__name__}:idle"
    command("evaluate", ENV, *lists, *players, "split=test", "out=out.json")
    result = json.loads(Path("out.json").read_text())
    rows = [
        (x["scenario"]["week"], x["score"], x["baseline"], x["gain"]) for x in result["scenarios"]
    ]
    assert rows == [(6, 7, 6, 1), (9, 7, 9, -2), (8, 7, 8, -1)]
    assert result["worst_scenario"] == {"week": 9}
    assert "The worst scenario is week=9, with a gain of -2.000." in capsys.readouterr().out

    PLAYED.clear()
    command("evaluate", ENV, *lists, players[0], "record=log.csv")
    assert PLAYED == [1]


@pytest.mark.parametrize(
    ("lists", "words"),
    [
        ({"train": [1, 2], "test": [2]}, "2 in both train and test"),
        ({"validation": [{"a": 1, "b": 2}], "test": [{"b": 2.0, "a": 1}]}, "both validation and"),
        ({"test": [3, 3]}, "test twice"),
        ({"test": ["monday"]}, "neither a seed nor"),
        ({"test": 5}, "Give a list"),
    ],
)
def test_bad_lists_are_refused(lists, words):
    with pytest.raises(maddpg.MaddpgError, match=words):
        maddpg.train(Weeks, 8, overrides={"env": {"scenarios": lists}})


def test_a_run_with_no_test_list_says_that_it_repeats_scenarios():
    keys = {"env.scenarios.train": [{"week": 1}, {"week": 2}]}
    warnings = maddpg.train(Weeks, 8, overrides=keys, quiet=True).summary["warnings"]
    assert any("env.scenarios.test is empty" in warning for warning in warnings)


class Days(gymnasium.Env):
    """It cannot be reset without a day. Its Dict spaces make an adapter try a step."""

    observation_space = action_space = gymnasium.spaces.Dict({"x": Box(0, 999, (1,))})

    def reset(self, seed=None, options=None):
        PLAYED.append(options)
        self.seen = {"x": np.float32([options["day"]])}
        return self.seen, {}

    def step(self, action):
        reward = self.seen["x"][0] / 7 + action["x"][0]
        return self.seen, reward, False, True, {"cost": float(action["x"][0])}


def doing(amount):
    return lambda observations: {name: {"x": [amount]} for name in observations}


nothing, much, DAYS = doing(0), doing(83), f"env.id={__name__}:Days"


def days_to_test(count):
    return f"env.scenarios.test=[{','.join(f'{{day:{day}}}' for day in range(count))}]"


def test_check_env_resets_with_a_scenario_and_training_never_borrows_the_tests(capsys):
    PLAYED.clear()
    command("check_env", DAYS, "env.scenarios.train=[{day:9}]", days_to_test(1), "env.num_envs=1")
    assert "Ready to train" in capsys.readouterr().out
    assert all(options == {"day": 9} for options in PLAYED)
    with pytest.raises(maddpg.MaddpgError, match="train is empty"):
        maddpg.train(Days, 8, overrides={"env.scenarios.test": [{"day": 0}]}, quiet=True)


def test_a_verdict_names_its_split_and_a_broken_limit(capsys, monkeypatch):
    monkeypatch.setattr("maddpg.envs.factory.probe", probe)
    players = f"run={__name__}:much", f"baseline={__name__}:nothing"
    command("evaluate", *players, DAYS, days_to_test(6), "env.limits.cost=1", "episodes=3")
    out = capsys.readouterr().out
    (headline,) = (line for line in out.splitlines() if line.startswith("The policy is better"))
    assert headline.endswith("but the policy did NOT keep its limit on 'cost'.")
    assert "on the same episodes" in out and "split=test" in out and "episodes=3 became 6" in out


@pytest.mark.parametrize(
    ("count", "said"),
    [(1, "on this one scenario"), (20, "on these 20 scenarios"), (500, "limit of 1 was kept")],
)
def test_a_limit_is_shown_by_scenarios_and_not_by_their_repeats(count, said, capsys):
    keys = days_to_test(count), "env.limits.cost=1", "episodes=500"
    command("evaluate", f"run={__name__}:nothing", DAYS, *keys)
    assert said in capsys.readouterr().out

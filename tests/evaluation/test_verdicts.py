"""A verdict is true or it is not given."""

import csv
import json
import zlib
from functools import partial
from itertools import count, pairwise
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from scipy import stats

import maddpg
from maddpg.envs.survey import probe
from maddpg.evaluation import arena
from maddpg.evaluation.statistics import estimate, is_kept, sign_of
from tests.helpers import command

QUICK = {"train.compile": False, "agent.hidden": [8], "agent.warmup_steps": 10**4}
DAYS = np.random.default_rng(0).normal(size=365) + 3 * np.sin(np.arange(365) / 58)


@pytest.fixture
def probed(monkeypatch):
    monkeypatch.setattr("maddpg.envs.factory.probe", probe)


class Day(gymnasium.Env):
    """Each step pays the day's weather and the action."""

    observation_space, action_space, length = Box(-99, 1e6, (1,)), Box(0, 100, (1,)), 2

    def weather_of(self, seed):
        return self.np_random.normal()

    def info(self, action):
        return {}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.weather = 0, self.weather_of(seed)
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        reward, over = self.weather + int(action[0]), self.time >= self.length
        return np.float32([self.time]), reward, False, over, self.info(action[0])


class OwnGenerator(Day):
    def __init__(self):
        self.rng = np.random.default_rng(42)

    def weather_of(self, seed):
        return self.rng.normal()


class InOrder(Day):
    day = -1

    def weather_of(self, seed):
        self.day += 1
        return DAYS[self.day % 365]


class Global(Day):
    def weather_of(self, seed):
        return np.random.normal()


class Calendar(Day):
    """All instances turn the pages of one calendar."""

    days = count()

    def weather_of(self, seed):
        return DAYS[next(self.days) % 365]


class Pool(Day):
    def __init__(self, days=3):
        self.days = days

    def weather_of(self, seed):
        return DAYS[seed % self.days]


def constant(level, observations):
    return {name: [level] for name in observations}


off, one = partial(constant, 0), partial(constant, 1)


def against(env, rule, baseline, episodes=40, **keys):
    return maddpg.evaluate(rule, env, episodes=episodes, overrides={"baseline": baseline} | keys)


@pytest.mark.parametrize("env", [Day, OwnGenerator, InOrder, Global])
def test_both_sides_get_the_same_distinct_episodes(env, probed):
    report = against(env, one, off)
    assert len({*report.scores}) == report.baseline["distinct_episodes"] == 40
    assert report.baseline["paired"] and report.baseline["sign"] == 1
    assert report.baseline["gain"] == pytest.approx({"mean": 2, "low": 2, "high": 2})
    again = against(env, off, off)
    assert again.baseline["sign"] == 0 and again.scores == pytest.approx(
        np.subtract(report.scores, 2)
    )


def test_a_running_calendar_favours_neither_side(probed):
    results = [against(Calendar, off, off, 48).baseline for _ in range(20)]
    assert not any(each["paired"] for each in results)
    assert sum(each["sign"] != 0 for each in results) <= 1
    assert against(Calendar, partial(constant, 5), off, 48).baseline["sign"] == 1


def test_repeats_count_once():
    report = against(Pool, one, off, 90)
    assert report.baseline["distinct_episodes"] == 3 and report.baseline["sign"] == 0
    naive = stats.t.interval(0.95, 89, report.score, stats.sem(report.scores))
    assert np.ptp(report.interval) > 8 * np.ptp(naive)
    assert np.isnan(maddpg.evaluate(off, partial(Pool, days=1), episodes=9).interval).all()


def test_tosses_of_a_coin_are_no_repeats():
    class Coin(Day):
        def weather_of(self, seed):
            return float(self.np_random.integers(2))

    assert against(Coin, one, off).baseline["distinct_episodes"] == 40


def test_the_interval_of_equal_groups_is_students_for_their_means():
    means = np.array([1.0, 4, 2, 8, 5])
    low, high = stats.t.interval(0.95, 4, means.mean(), stats.sem(means))
    found = estimate(means.repeat(7), np.arange(5).repeat(7))
    assert found == pytest.approx({"mean": 4, "low": low, "high": high})


@pytest.mark.parametrize("episodes", [2, 10, 30, 100, 500])
@pytest.mark.parametrize(
    ("draw", "mean"),
    [
        (lambda rng, n: rng.random(n) < 0.01, 0.01),
        (lambda rng, n: rng.random(n) < 0.03, 0.03),
        (lambda rng, n: 50 * (rng.random(n) < 0.2), 10),
        (lambda rng, n: rng.normal(10, 1, n), 10),
        (lambda rng, n: rng.lognormal(0, 2, n), np.e**2),
        (lambda rng, n: 1 + rng.pareto(1.5, n), 3),
        (lambda rng, n: 1 + 20 * (rng.random(n) < 0.03), 1.6),
    ],
)
def test_at_most_one_verdict_in_twenty_is_wrong(draw, mean, episodes):
    rng, units = np.random.default_rng(0), np.arange(episodes)
    samples = [1.0 * draw(rng, episodes) for _ in range(400)]
    assert np.mean([is_kept(x, mean / 1.02, units) is True for x in samples]) <= 0.05
    assert np.mean([is_kept(x, mean * 1.02, units) is False for x in samples]) <= 0.05
    pairs = pairwise(samples)
    assert np.mean([sign_of(x - y, units) != 0 for x, y in pairs]) <= 0.05


def test_clear_cases_get_their_verdict():
    costs, units = np.random.default_rng(0).normal(10, 1, 100), np.arange(100)
    assert [is_kept(costs, bound, units) for bound in (9, 10.5, 20)] == [False, None, True]
    assert is_kept(np.zeros(500), 1, np.arange(500)) and is_kept(0 * costs, 1, units) is None


class Long(Day):
    length = 45

    def info(self, action):
        return {"cost": float(self.time > 20)}


def test_an_episode_that_ends_by_itself_is_played_to_its_end(monkeypatch):
    monkeypatch.setattr(arena, "MAX_STEPS", 20)
    report = against(Long, one, off, 6, **{"env.limits.cost": 1})
    assert report.costs == {"cost": 25} and report.kept == {"cost": False}
    assert report.baseline["gain"]["mean"] == pytest.approx(45)


@pytest.mark.parametrize("keys", [{}, {"max_steps": 20}])
def test_cut_episodes_bear_no_verdict(keys, monkeypatch):
    monkeypatch.setattr(arena, "MAX_STEPS", 20)
    monkeypatch.setitem(arena.Arena.__init__.__kwdefaults__, "longest", 100 if keys else 40)
    report = against(Long, one, off, 6, **{"env.limits.cost": 1} | keys)
    assert report.kept == {"cost": None}
    assert (report.baseline["sign"], report.baseline["cut_off"]) == (0, 6)


@pytest.mark.parametrize("unknown", [{"wait": np.inf}, {"wait": np.nan}, {}])
def test_an_unknown_metric_bears_no_verdict(unknown):
    class Wait(Day):
        def info(self, action):
            return {"metrics": unknown if self.weather > 1.5 else {"wait": 1 + action}}

    report = against(Wait, one, off, 100, **{"env.limits.wait": 50})
    assert report.kept == {"wait": None} and report.baseline["metrics"]["wait"]["sign"] == 0


class Stranded(Day):
    def __init__(self, wait):
        self.wait = float(wait)

    def info(self, action):
        return {"metrics": {"wait": self.wait if self.weather > 0 else 1 + action}}


@pytest.mark.parametrize("wait", ["inf", "-inf", "nan", str(np.finfo(float).max)])
def test_the_command_reports_a_limited_metric_that_is_not_finite(wait, capsys):
    task = [f"env.id={__name__}:Stranded", f"env.kwargs.wait='{wait}'", "env.limits.wait=50"]
    keys = [f"baseline={__name__}:idle", f"env.scenarios.test={[*range(12)]}", "out=out.json"]
    command("evaluate", "run=random", *task, *keys)
    cost = json.loads(Path("out.json").read_text())["costs"]["wait"]
    assert cost == {
        "mean": None,
        "low": None,
        "high": None,
        "bound": 50,
        "kept": None,
        "scenarios": 12,
    }
    assert "nothing shows that its limit was kept" in capsys.readouterr().out


def test_evaluate_warns_once_of_a_fault_of_the_environment(capsys):
    class Vague(Day):
        def info(self, action):
            return {"cost": "high"}

    against(Vague, one, off, 6)
    assert capsys.readouterr().err.count("Warning: The cost 'cost' of 'agent_0' came as") == 1
    against(Day, one, off, 6)
    assert "Warning" not in capsys.readouterr().err


def test_a_rule_is_played_with_its_own_actions():
    class Orders(Day):
        def weather_of(self, seed):
            return 0

    for level in range(15, 25):  # by way of [-1, 1] in float32, 20 was 19.999998
        report = against(Orders, partial(constant, level), partial(constant, level), 1)
        assert report.score == report.baseline["baseline"] == 2 * level


class Unlearnable(gymnasium.Env):
    observation_space, action_space = Box(-9, 9, (4,)), Discrete(2)

    def __init__(self, days=2**32):
        self.days = days

    def reset(self, seed=None, options=None):
        self.seen = np.random.default_rng(seed % self.days).normal(size=4).astype(np.float32)
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == answer({0: self.seen})[0]), True, False, {}


def answer(observations):
    return {k: zlib.crc32(np.float32(x).tobytes()) % 2 for k, x in observations.items()}


@pytest.mark.parametrize("split", [None, "test"])
def test_a_run_is_not_scored_on_its_log_without_saying_so(split):
    maddpg.evaluate(
        answer, Unlearnable, episodes=20, overrides={"record": "days.csv", "split": split}
    )
    result = maddpg.train(
        Unlearnable, 0, init="days.csv", overrides={"train.compile": False}, quiet=True
    )
    said = any(
        "20 of 30 test episodes begin as one in days.csv" in x for x in result.summary["warnings"]
    )
    assert said == bool(split)


def test_a_run_says_when_training_has_met_its_test():
    def warnings(days):
        result = maddpg.train(partial(Unlearnable, days=days), 400, overrides=QUICK, quiet=True)
        return " ".join(result.summary["warnings"])

    assert "begin as one of training did" in warnings(365)
    assert "env.scenarios" not in warnings(2**32)


def test_random_play_is_scored_on_the_policys_episodes():
    result = maddpg.train(Day, 16, overrides=QUICK, quiet=True)
    keys = result.summary["scored_with"]
    assert maddpg.evaluate("random", Day, overrides=keys).score == result.summary["random_score"]
    assert maddpg.evaluate(result.run_dir, Day, overrides=keys).score == result.eval_score


def test_a_last_policy_below_its_baseline_is_named():
    keys = QUICK | {"train.baseline": partial(constant, 100)}
    warnings = maddpg.train(Day, 16, overrides=keys, quiet=True).summary["warnings"]
    assert any(x.startswith("policies/last scores") and "below the baseline" in x for x in warnings)


def test_a_report_sets_each_method_beside_the_baseline_of_its_own_episodes(capsys):
    train = partial(maddpg.train, Day, 16, quiet=True, overrides=QUICK | {"train.baseline": idle})
    results = [train(agent=name, seed=n).summary for n, name in enumerate(("maddpg", "ddpg"))]
    command("report", "runs=runs", "formats=png")
    rows = csv.DictReader(Path("report/methods.csv").read_text().splitlines())
    levels = [float(row["iqm"]) for row in rows if row["settings"] == "baseline"]
    assert sorted(levels) == pytest.approx(sorted(each["baseline_score"] for each in results))
    gain = results[0]["eval_score"] - results[0]["baseline_score"]
    assert f"{gain:.4g}" in capsys.readouterr().out


def idle(observations):
    return off(observations)


def test_evaluate_hands_unfamiliar_steps_to_the_fallback():
    class Stuck(Day):
        def __init__(self, reading=0):
            self.reading = reading

        def reset(self, seed=None, options=None):
            return super().reset(seed)[0] + np.float32(self.reading), {}

    policy = maddpg.train(Stuck, 64, overrides=QUICK, quiet=True).policy
    usual = maddpg.evaluate(policy, Stuck, episodes=5, overrides={"fallback": off})
    assert usual.unfamiliar == 0
    for reading in (-9999, np.nan):
        keys = {"fallback": off, "env.kwargs.reading": reading}
        report = maddpg.evaluate(policy, Stuck, episodes=5, overrides=keys)
        first_action = int(policy.act({"agent_0": [0.0]})["agent_0"][0])
        assert report.unfamiliar == 0.5
        assert report.score == pytest.approx(usual.score - first_action)

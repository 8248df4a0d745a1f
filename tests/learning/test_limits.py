"""Costs, and the limits on them."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import Env, spaces

import maddpg
from maddpg.benchmark.probe import Budget
from maddpg.data.returns import Links, ReturnRule
from maddpg.data.trajectory import Transition
from maddpg.learning.limits import Lagrange
from maddpg.learning.value_scale import ValueScale
from tests import combination_game as game
from tests.helpers import (
    build,
    command,
    first_algorithm,
    metrics,
    quick_train,
    slow,
    summary,
    weights,
    whole_and_part,
)


class Wear(Budget):
    """Its efforts cost `heat` for one agent, and are a metric for the other."""

    def start(self):
        self.worn = 0

    def infos(self):
        self.worn += self.efforts[1]
        first = {"cost": {"heat": np.float32(self.efforts[0]), "note": "text"}}
        return [first, {"metrics": {"wear": self.worn}}]


class Shared(Env):
    """One info for two agents."""

    n_agents = 2
    observation_space = action_space = spaces.Tuple([spaces.Discrete(2)] * 2)

    def __init__(self, cost):
        self.cost = cost

    def reset(self, seed=None, options=None):
        return (0, 0), {}

    def step(self, actions):
        return (0, 0), [0, 0], True, False, {"cost": self.cost}


class CostlyTurns(game.InTurns):
    """A move's cost stays in the mover's info while the others play."""

    def __init__(self):
        super().__init__(game.Together("discrete", "none", False))

    def step(self, action):
        mover = self.agent_selection
        super().step(action)
        if action is not None:
            self.infos[mover]["cost"] = 1


def half(observations):
    return dict.fromkeys(observations, np.float32([0.5]))


@pytest.mark.parametrize(
    ("player", "env", "keys", "costs"),
    [
        (half, Budget, {}, {"cost": 5}),
        (half, Budget, {"env.teams": {"one": ["a"], "two": ["b"]}}, {"cost": 2.5}),
        (half, Wear, {"env.limits.wear": 1}, {"wear": 5, "heat": 5}),
        ("random", Shared, {"env.kwargs.cost": 3}, {"cost": 3}),
        ("random", Shared, {"env.kwargs.cost": [3, 4]}, {"cost": 7}),
        ("random", CostlyTurns, {}, {"cost": 4 * game.ROUNDS}),
    ],
)
def test_an_episodes_cost_counts_each_of_the_teams_once(player, env, keys, costs):
    assert maddpg.evaluate(player, env, episodes=2, overrides=keys).costs == costs


def test_a_costs_return_by_hand():
    links = Links(4, 2, limits=2)
    links.forward[:3], links.status[:4], links.costs[:3, 1] = [1, 2, 3], 1, [1, 2, 4]
    rule = ReturnRule(3, 0.5, np.arange(2), team=np.arange(2), clip=0.1, cost=1)
    assert links.look_ahead(np.array([0]), rule, None).returns.tolist() == [[3, 3]]


def test_prices_follow_the_excess_in_any_units():
    def price(unit, limit):
        keys = {"env.kwargs.cost_unit": unit, "env.limits.cost": limit * unit}
        parts = build(Budget, keys, steps=20)
        (algorithm := first_algorithm(parts)).measure()
        for _ in range(40):
            parts.step()
        return algorithm.active_add_ons["limits"].lagrange.weights()[0, 0]

    tight = price(1, 1)  # random play spends 20 / 3
    assert price(1, 100) < 0.06 and tight > 0.35
    assert price(1e-3, 1) == pytest.approx(tight, rel=1e-3) == price(1e3, 1)


def steered(length, right_price, lesson=0):
    """The cost of a step after 15,000, for actors that spend less the higher the multiplier is.

    At `right_price` they spend 1 a step, and the limit is 168. Two copies play, and one counts.
    """
    rewards, rng, rate = ValueScale(1, [np.arange(1)]), np.random.default_rng(0), 2.5
    limits = Lagrange({"cost": 168.0}, rewards, num_envs=2, patience=1000)
    limits.counted[0] = False
    for time in range(7500):
        if (age := time % length) == 0:
            luck = rng.normal(1, 0.05)
        if 2 * time >= lesson:
            rewards.std[:] = limits.scales[0].std[:] = 1
            rate += (2 / (1 + (limits.multipliers()[0] / right_price) ** 2) - rate) / 100
        step = SimpleNamespace(observation=SimpleNamespace(over=np.full(2, age == length - 1)))
        costs = np.full((2, 1), luck * rate)
        limits.observe([Transition(None, np.full(2, age), None, None, step, costs)])
    return rate


@pytest.mark.parametrize("right_price", [0.02, 2])
def test_a_binding_limit_ends_near_its_bound_after_few_long_episodes(right_price):
    assert steered(168, right_price, lesson=4000) == pytest.approx(1, abs=0.15)


def test_episodes_that_outlast_the_run_steer_the_multiplier():
    assert 7500 * steered(10**9, 0.15) < 1.2 * 168


@pytest.mark.parametrize(
    ("agent", "steps", "keys"),
    [
        ("maddpg", 4000, {"batch_size": 32, "warmup_steps": 200}),
        slow("mappo", 20_000, {"rollout_steps": 256, "hidden": [64, 64]}),
    ],
)
def test_two_limits_hold_and_the_best_policy_is_the_best_that_keeps_them(agent, steps, keys):
    limits = {"heat": 3, "wear": 7}  # with none, both would reach 10
    keys = {"agent": {"hidden": [16]} | keys, "env.limits": limits, "train.eval_every": steps // 8}
    result = maddpg.train(Wear, steps, agent=agent, overrides=keys, quiet=True)
    costs = result.summary["costs"]
    assert 1.5 < costs["heat"]["mean"] < 3.3 and 4 < costs["wear"]["mean"] < 7.7
    scored = [record for record in metrics(result.run_dir) if "eval_score" in record]
    kept = [r for r in scored if all(r[f"eval_cost/{n}"] <= b for n, b in limits.items())]
    assert result.summary["best_eval_score"] == max(record["eval_score"] for record in kept)


def test_a_broken_limit_and_a_cost_that_never_comes_are_said(capsys):
    task = ["env.id=tests.learning.test_limits:Wear", "env.limits.heat=-1", "env.limits.haet=1"]
    command("train", *task, "train.steps=160", "train.eval_episodes=2", "run_dir=run")
    trained = capsys.readouterr().out
    assert "env.limits.haet limits nothing" in trained and "is over env.limits.heat." in trained
    command("evaluate", "run=run", task[0], "episodes=2")
    for printed in (trained, capsys.readouterr().out):
        assert "The limit of -1 was NOT kept" in printed
        assert "'haet': an episode never reported it" in printed


@pytest.mark.parametrize(
    ("agent", "odd", "share"),
    [
        ("maddpg", np.inf, 0.3),
        ("mappo", np.nan, 0.3),
        slow("maddpg", np.nan, 1),
        slow("mappo", -np.inf, 1),
    ],
)
def test_a_limited_metric_that_is_not_finite_spoils_nothing(agent, odd, share):
    class Broken(Wear):
        def infos(self):
            first, second = super().infos()
            return [first, {"metrics": {"wear": odd}} if self.rng.random() < share else second]

    keys = {"env.limits.wear": 20, "train.eval_every": 64, "train.eval_kwargs.cost_unit": 2}
    keys |= {"agent.rollout_steps": 32} if agent == "mappo" else {}
    run = quick_train(Broken, 160, keys | {"train.baseline": half}, agent=agent).run_dir
    texts = [file.read_text() for file in run.rglob("*.json")]
    for text in texts + (run / "metrics.jsonl").read_text().splitlines():
        json.loads(text, parse_constant=pytest.fail)
    result = summary(run)
    assert result["costs"]["wear"]["kept"] is None and np.isfinite(result["eval_score"])
    assert any("'wear' is missing, NaN or infinite" in line for line in result["warnings"])


def test_value_learners_refuse_limits():
    with pytest.raises(maddpg.MaddpgError, match=r"agent=dqn cannot keep env\.limits"):
        quick_train("CartPole-v1", 8, {"env.limits.cost": 1}, agent="dqn")


def test_a_run_with_limits_resumes_exactly():
    keys = {"env.limits.cost": 2, "agent.update_every": 8}
    whole, part = whole_and_part(lambda: quick_train(Budget, 320, keys), 200)
    maddpg.train(Budget, resume=part, quiet=True)
    assert weights(part) == weights(whole) and metrics(whole)[-1]["price/cost"] > 0


@pytest.mark.slow
def test_training_aims_lower_if_validation_is_on_harder_terms():
    def price(unit):
        keys = {"env.limits.cost": 9, "train.eval_kwargs.cost_unit": unit, "train.eval_every": 160}
        return metrics(quick_train(Budget, 400, keys | {"agent.update_every": 16}).run_dir)[-1]

    assert price(3)["price/cost"] > 2 * price(0.5)["price/cost"]

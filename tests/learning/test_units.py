"""Learning does not depend on the units of rewards, observations or time."""

from functools import partial

import numpy as np
import pytest

from maddpg.benchmark.probe import Probe
from maddpg.data.returns import Outcomes
from maddpg.learning.value_scale import ValueScale
from tests import probes
from tests.helpers import build, first_algorithm, quick_train


def outcomes(returns, discounts):
    returns = np.array(returns, float).reshape(len(returns), -1)
    ones = np.ones_like(returns)
    return Outcomes(
        np.zeros(len(returns)), returns, ones * np.c_[discounts], ones, ones, ones, False
    )


def test_the_mean_and_spread_match_values_worked_out_by_hand():
    # m = (10 + 0.5 m + 20) / 2, so m = 20. The deviations are 10 + 10 - 20 and 20 - 20.
    scale = ValueScale(1, [np.array([0])])
    scale.measure(outcomes([10, 20], [0.5, 0]))
    assert (scale.mean[0], scale.std[0], scale.unit()[0]) == (20, 0, 20)
    # m = 3 / (1 - 0.5) = 6, with deviations of -2 and 2.
    scale = ValueScale(1, [np.array([0])])
    scale.measure(outcomes([1, 5], [0.5, 0.5]))
    assert (scale.mean[0], scale.std[0]) == (6, 2)


def test_agents_in_one_pool_get_one_scale_and_others_their_own():
    scale = ValueScale(3, [np.array([0, 1]), np.array([2])])
    scale.measure(outcomes([[0, 2, 100], [0, 2, 300]], [0, 0]))
    assert (scale.mean.tolist(), scale.std.tolist()) == ([1, 1, 200], [1, 1, 100])


@pytest.mark.parametrize("seed", range(5))
def test_a_scaled_target_is_the_true_target_in_other_units(seed):
    rng, scale = np.random.default_rng(seed), ValueScale(1, [np.array([0])])
    discounts, values = rng.choice([0, 0.9], 50), rng.normal(-4000, 300, (50, 1))
    sample = outcomes(rng.normal(-500, 30, 50), discounts)
    scale.measure(sample)
    scaled = scale.to_critic_units(sample) + sample.discounts * (values - scale.mean) / scale.unit()
    true = sample.returns + sample.discounts * values
    assert scale.mean + scale.unit() * scaled == pytest.approx(true)


@pytest.mark.slow
@pytest.mark.parametrize(
    "units",
    [{"reward_unit": 1e-3}, {"reward_unit": 1e6, "view_unit": 1e3, "view_offset": 1e4}],
)
def test_other_units_give_the_same_policy(units):
    keys = {"train.eval_episodes": 0, "agent.update_every": 2, "agent.policy_delay": 1}

    def dial(**kwargs):
        policy = quick_train(partial(Probe, **kwargs), 1200, keys).policy
        views = [Probe(**kwargs).reset(seed=seed)[0] for seed in range(20)]
        return np.ravel([actions["dial"] for actions in policy.act(views)])

    plain = dial()
    assert plain.std() > 0.2
    assert dial(**units) == pytest.approx(plain, abs=0.08)


@pytest.mark.parametrize(
    ("limit", "given", "gamma"),
    [
        (5, "auto", 0.9),
        (50, "auto", 0.95),
        (None, "auto", 0.99),  # it terminates, so its length says nothing of its horizon
        (50, 0.5, 0.5),
    ],
)
def test_the_discount_follows_the_time_limit(limit, given, gamma):
    task = type("Long", (probes.Probe,), {"length": 60})
    parts = build(task, {"env.max_steps": limit, "env.num_envs": 1, "agent.gamma": given}, steps=61)
    assert first_algorithm(parts).rule.gamma == pytest.approx(gamma)

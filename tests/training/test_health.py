"""A run's diagnostics are right, each warning fires, and healthy runs are quiet."""

import random

import numpy as np
import pytest
import torch

import maddpg
from maddpg.benchmark.probe import Probe as Units
from tests import probes
from tests.helpers import (
    QUICK,
    build,
    first_algorithm,
    metrics,
    quick_train,
    summary,
    weights,
)

TEAMS = {"env.teams": {"us": ["a"], "them": ["b"]}}
OFTEN = {"train.log_every": 200, "train.eval_every": 400, "agent.warmup_steps": 200}


def warnings_of(env, steps, overrides, **arguments):
    result = maddpg.train(
        env, steps, overrides=OFTEN | {"agent.update_every": 4} | overrides, quiet=True, **arguments
    )
    # These tasks have nine different episodes, so a run rightly warns that its test repeats them.
    return [line for line in result.summary["warnings"] if "list them in env.scenarios" not in line]


class Hopeless(probes.Probe):
    def pay(self, agent, actions):
        return self.rng.normal()


class Throttle(probes.Probe):
    """More is better, in large units."""

    done = probes.UNIT

    def pay(self, agent, actions):
        return 1e4 * float(actions[agent][0])


def test_a_policy_no_better_than_random_play_is_named(capsys):
    result = maddpg.train(Hopeless, 400, overrides=OFTEN)
    (warning,) = result.summary["warnings"]
    assert "no better than random play" in warning and "train.steps" in warning
    shown = "".join(capsys.readouterr())
    assert shown.count(warning) == 1
    assert f"against {result.summary['random_score']:.4g}" in warning  # on the test's episodes
    assert f"random {metrics(result.run_dir)[-1]['random_score']:.3f}" in shown  # on validation's


@pytest.mark.slow
def test_saturation_is_named_with_the_setting_that_cures_it():
    settings = {"agent.actor_lr": 0.01, "agent.update_every": 4, "agent.critic_norm": "none"}
    (warning,) = warnings_of(Throttle, 1600, settings | {"agent.reward_scale": 1})
    assert "saturated: 100%" in warning and "agent.reward_scale=auto" in warning
    assert not warnings_of(Throttle, 1600, settings)  # full throttle by choice is no fault


@pytest.mark.slow
def test_a_diverging_critic_is_named():
    settings = {"agent.critic_lr": 3, "agent.critic_norm": "none", "agent.grad_clip": None}
    settings |= {"agent.tau": 1, "agent.gamma": 0.5, "env.max_steps": 1, "agent.activation": "elu"}
    found = warnings_of(probes.ReusedArray, 1600, settings | {"train.log_every": 8})
    assert any("diverges" in warning and "agent.critic_lr=0.9" in warning for warning in found)


@pytest.mark.slow
def test_a_collapse_after_a_peak_is_named():
    turned = []

    class Fickle(probes.Probe):
        length = 4

        def pay(self, agent, actions):
            return super().pay(agent, actions) * (not turned)

    def turn(record, policy):
        if record.get("eval_score") == 1:
            turned.append(True)

    (collapsed, _) = warnings_of(Fickle, 3600, {}, callbacks=[turn])
    assert "collapsed to 0 from a peak of 1" in collapsed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "agent"),
    [(probes.BoxBounds, None), (probes.MaskInInfo, None), (probes.Probe, "dqn")],
)
def test_healthy_runs_are_quiet(env, agent):
    assert warnings_of(env, 2400, {}, agent=agent) == []


@pytest.mark.parametrize("scale", ["auto", 0.01])
def test_predicted_and_real_returns_are_in_the_environments_units(scale):
    class Wage(probes.Probe):
        """100 a step for goal 0, 200 for goal 1 and 300 for goal 2, whatever is done."""

        def pay(self, agent, actions):
            return 100 * (1 + self.goals[agent])

    learner = first_algorithm(build(Wage, {"agent.reward_scale": scale}, steps=100))
    learner.set_rates()
    learner.step()
    assert learner.metrics()["explained_variance/a"] < 0.5
    for _ in range(200):
        learner.step()
    record = learner.metrics()
    assert record["real_return/a"] == pytest.approx(200, abs=15)
    assert record["predicted_return/a"] == pytest.approx(record["real_return/a"], rel=0.02)
    assert record["explained_variance/a"] > 0.98
    assert 0 < record["grad_norm/critic/a"] < np.inf


def test_watching_takes_no_random_number_from_training():
    class Global(probes.Probe):
        def draw(self):
            self.goals = {"a": np.random.randint(3), "b": random.randrange(3)}

    def network(inputs, outputs):
        return torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(inputs, outputs))

    rival = quick_train(Global, 8, TEAMS).run_dir
    settings = TEAMS | {"teams.them.run": str(rival), "agent.actor_network": network}
    runs, drawn = [], []
    for every in (16, 10**6):
        np.random.seed(0), random.seed(0)
        often = {f"train.{key}_every": every for key in ("log", "eval", "snapshot", "checkpoint")}
        calls = [lambda *_: drawn.append(torch.rand(()).item())]
        runs.append(quick_train(Global, 128, settings | often, callbacks=calls).run_dir)
    assert weights(runs[0]) == weights(runs[1]) and len(set(drawn)) == 8


def test_measuring_changes_no_run():
    settings = {"agent.dropout": 0.1, "agent.critic_norm": "batch", "agent.target_noise": 0.1}
    often, rarely = (
        quick_train(Units, overrides=settings | {"train.log_every": every}).run_dir
        for every in (16, 10**6)
    )
    assert "saturation/dial" in metrics(often)[-2] and "saturation/switch" not in metrics(often)[-2]
    assert weights(often) == weights(rarely)


@pytest.mark.parametrize("seed", [203, 205, 211])
def test_teammates_who_take_turns_to_miss_are_not_called_opposed(seed):
    untrained = {"agent.warmup_steps": 2000, "train.eval_episodes": 0}
    (warning,) = maddpg.train("tennis", 1000, seed=seed, overrides=untrained).summary["warnings"]
    assert "before the first update" in warning


def test_rivals_in_one_team_stop_the_run_but_those_who_share_a_prize_do_not():
    class TwoASide(probes.Probe):
        possible_agents = ["a", "b", "c", "d"]

        def pay(self, agent, actions):
            return (actions["a"] - actions["b"]) * (1 if agent in "ac" else -1) - 0.01

    class Prize(probes.Probe):
        def pay(self, agent, actions):
            return float((actions["a"] == 0) == (agent == "a"))

    with pytest.raises(maddpg.MaddpgError, match=r"one=\[a,c\] env.teams.other=\[b,d\]"):
        quick_train(TwoASide, run_dir="rivals")
    assert summary("rivals")["checkpoint_steps"] == summary("rivals")["env_steps"] < 64
    meant = quick_train(TwoASide, 64, {"env.teams.all": ["*"]})
    assert "opposed" in meant.summary["warnings"][0]
    skilled = quick_train(Prize, 72, init=quick_train(Prize, 8).run_dir)
    assert not any("opposed" in warning for warning in skilled.summary["warnings"])


def test_a_finding_stays_a_warning_and_that_of_no_update_lasts_until_there_is_one():
    class Unpaid(probes.Probe):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, {"a": rewards["a"]}, *rest

    run = quick_train(Unpaid, 8, {"train.eval_episodes": 0})
    found, idle = summary(run.run_dir)["warnings"]
    assert "'b' acted but got no reward" in found and "before the first update of 'a'" in idle
    assert maddpg.train(Unpaid, 80, resume=run.run_dir, quiet=True).summary["warnings"] == [found]


def test_a_callbacks_odd_values_do_not_fail_the_run():
    def odd(record, policy):
        record |= {"critic_loss/parts": {"x": np.float32(2)}, "return/huge": 10**400, "set": {1}}
        record |= {"real_return/x": 1, "saturation/a": "high", "eval_score": "good", "nan": np.nan}
        return np.ones(2)

    run = quick_train(probes.Probe, 72, {"train.eval_episodes": 0}, callbacks=[odd])
    (answer, value), record = run.summary["warnings"], metrics(run.run_dir)[-1]
    assert "neither true nor false" in answer and "set 'set' to a set" in value
    assert "eval_score" not in record
    assert (record["critic_loss/parts"], record["nan"]) == ({"x": 2}, None)


class Cliff(probes.Probe):
    def pay(self, agent, actions):
        return -100.0


@pytest.mark.parametrize(("agent", "curiosity"), [("mappo", 0), ("maddpg", 0), ("maddpg", 0.01)])
def test_the_largest_possible_value_remembers_old_rewards_and_allows_for_curiosity(
    agent, curiosity
):
    keys = {"agent.rollout_steps": 16} if agent == "mappo" else QUICK
    parts = build(Cliff, keys | {"agent.gamma": 0.5, "agent.curiosity": curiosity}, agent)
    for _ in range(16):
        parts.step()
        parts.learn()
    parts.context.replay.links.rewards[:] = 0.001  # as once it has learned to avoid the cliff
    assert 200 + bool(curiosity) <= first_algorithm(parts).largest_value() <= 200 + 1000 * curiosity

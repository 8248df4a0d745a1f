"""`benchmark what=rules`."""

from maddpg.benchmark import ablation
from maddpg.benchmark.config import BenchmarkConfig
from maddpg.core.automatic import RULES, Stage


def test_every_trial_turns_a_rule_off():
    during = {rule.name for rule in RULES if rule.stage == Stage.TRAINING}
    assert {*ablation.TRIALS} <= {rule.name for rule in RULES}
    assert {*ablation.FIXED} == during | {"a global state"}  # its trials set the key themselves


def test_a_trial_runs_with_its_rule_and_without_and_puts_it_back(monkeypatch):
    short = {"train.eval_episodes": 1, "train.compile": False, "agent.update_every": 32}
    trial = ablation.Trial("CartPole-v1", 600, settings=short, figure="updates")
    monkeypatch.setitem(ablation.TRIALS, "the start of learning", [trial])
    before = RULES[:]
    row = ablation.attempt(("the start of learning", 0), BenchmarkConfig(), 0)
    assert float(row["with"]) > float(row["without"]) == 0  # the warm-up outlasts the run
    assert before == RULES

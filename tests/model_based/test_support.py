"""From a log alone, a policy must stay where the log has been."""

import numpy as np
import pytest

import maddpg
from maddpg.benchmark.games import Game
from tests.helpers import metrics, slow
from tests.model_based.tasks import UNIT, box, record, rows, short_stages  # noqa: F401


class Office(Game):
    """A chiller costs money. So does a room above its limit, which the rule never lets happen."""

    possible_agents = ["a"]
    length, truncates, sees, acts = 24, True, box(3), UNIT

    @staticmethod
    def limit(hour):
        return 25

    def start(self):
        self.inside, self.heat = self.limit(0) + self.rng.uniform(-1.2, -0.8, 1), 1.0

    def advance(self, actions):
        power = 1 + actions[0]
        self.inside = self.inside + self.heat - power + 0.1 * (25 - self.inside)
        self.heat = self.rng.uniform(0.8, 1.2)
        self.excess = np.maximum(self.inside - self.limit(self.time + 1), 0)
        return -power - 5 * self.excess

    def views(self):
        return rows(self.time, self.inside, self.heat)

    def infos(self):
        return [{"metrics": {"excess": self.excess[0]}}]

    @classmethod
    def rule(cls, observations):
        hour, inside, heat = observations["a"]
        return {"a": np.clip([heat - 1 + 0.9 * inside + 2.5 - (cls.limit(hour + 1) - 1)], -1, 1)}


class Shifts(Office):
    """The nights may be warmer, so the log holds temperatures that would be wrong by day."""

    @staticmethod
    def limit(hour):
        return 25 + 0.4 * max(abs(hour - 12) - 4, 0)


def cost_beside_the_rule(task, noise, monkeypatch):
    monkeypatch.setattr("maddpg.algorithms.masvg.RISE", 320)
    monkeypatch.setattr("maddpg.training.pretraining.MOST_CLONING", 400)
    monkeypatch.setattr("maddpg.training.pretraining.MOST_PRETRAINING", 640 if noise else 320)
    keys = {"agent.hidden": [32, 32], "train.eval_episodes": 0}
    log = record(task.rule, task, 40, noise)
    result = maddpg.train(task, 0, init=log, overrides=keys, quiet=True)
    assert bool(metrics(result.run_dir)[-1]["horizon"]) == bool(noise)
    own, rule = (maddpg.evaluate(x, task, episodes=8) for x in (result.policy, task.rule))
    assert rule.metrics["excess"] == 0
    return own.score / rule.score


@pytest.mark.parametrize(("task", "noise"), [slow(Office, 0.2), slow(Shifts, 0.2), (Office, 0)])
def test_a_penalty_that_the_log_never_met_is_not_met(task, noise, monkeypatch):
    assert cost_beside_the_rule(task, noise, monkeypatch) < 1.01


@pytest.mark.slow
def test_without_its_distrust_the_model_leads_there(monkeypatch):
    monkeypatch.setattr("maddpg.model_based.source.DISTRUST", 0)
    assert cost_beside_the_rule(Shifts, 0.2, monkeypatch) > 2

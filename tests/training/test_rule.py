"""Starting from a rule or a log, and being scored beside a baseline."""

import json
import signal
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

import maddpg
from maddpg.benchmark.games import Game
from maddpg.core.schedules import Progress
from maddpg.core.spaces.actions import ActionCodec
from maddpg.learning import imitation
from maddpg.networks.distribution import Distribution
from maddpg.networks.head import ActionHead
from maddpg.training.pretraining import Pretraining
from tests.helpers import build, command, metrics, quick_train, summary, weights

ENV, RULE = "tests.training.test_rule:Aim", "tests.training.test_rule:rule"


class Aim(Game):
    """Each agent sees a goal. It loses its squared miss, or 1 for picking another third."""

    length, sees = 4, spaces.Box(-1, 1, (1,))

    def __init__(self, discrete=False, bonus=0):
        self.acts = spaces.Discrete(3) if discrete else spaces.Box(-1, 1, (1,))
        self.discrete, self.bonus = discrete, bonus

    def advance(self, actions):
        picks = np.ravel(actions)
        misses = picks != third(self.goals) if self.discrete else (picks - self.goals) ** 2
        self.worst = float(misses.max())
        return self.bonus - 1.0 * misses

    def views(self):
        self.goals = self.rng.uniform(-0.9, 0.9, 2)
        return self.goals[:, None].astype(np.float32)

    def infos(self):
        return [{"metrics": {"worst": self.worst}}] * 2


def third(goal):
    return np.digitize(goal, [-0.3, 0.3])


def rule(observations):
    """It goes half way, and so loses 4 * 0.27 / 4 an episode."""
    return {name: seen / 2 for name, seen in observations.items()}


def exact(observations):
    return dict(observations)


def chooser(observations):
    return {name: third(seen[0]) for name, seen in observations.items()}


def record(player, episodes):
    maddpg.evaluate(player, Aim, episodes=episodes, overrides={"record": "log.csv"})
    return "log.csv"


def actions_at(policy, goal):
    return np.ravel([*policy.act(dict.fromkeys("ab", np.float32([goal]))).values()])


def test_straying_by_hand():
    codec = ActionCodec(spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(2)]), "a")
    logits = torch.tensor([[[np.arctanh(0.5), 0, np.log(3)]] * 2], dtype=torch.float32)
    expert_actions = torch.tensor([[[0.1, 1, 0], [np.nan] * 3]])
    policy = Distribution(ActionHead(codec, torch.device("cpu")), logits, None, None)
    expected = 2 * (0.4 - 0.005) + 3 * 0.4**2 / 2 + 2 * np.log(4)
    assert imitation.cloning_loss(policy, expert_actions, 1, 3, 2)[0].tolist() == pytest.approx(
        [expected, 0]
    )


def test_a_dip_in_validation_raises_the_cloning_weight_and_luck_does_not():
    own = build(Aim, {"init": rule}).pretraining
    progress = own.context.progress
    progress.steps, progress.spent = 1, 0.5
    for scores in ([-10.0, -20.0], [-13.0, -18.0], [-9.0, -19.0]):
        own.watch(np.array(scores))
    assert imitation.cloning_weight(progress) == imitation.cloning_weight(
        Progress(steps=1, spent=0.5)
    )
    own.watch(np.array([-10.2, -20.2]))
    assert imitation.cloning_weight(progress) == pytest.approx(
        imitation.cloning_weight(Progress(steps=1, spent=0.2))
    )


def test_a_learner_never_dips_below_the_rule_and_ends_better(capsys):
    keys = ["train.steps=400", "train.eval_every=100", "agent.warmup_steps=0"]
    keys += ["agent.update_every=1", "agent.policy_delay=1"]
    keys += ["agent.batch_size=32", "agent.hidden=[32,32]", "agent.actor_lr=3e-3", "run_dir=run"]
    command("train", "agent=maddpg", f"env.id={ENV}", f"init={RULE}", *keys)
    scored = [record for record in metrics("run") if "eval_score" in record]
    assert all(record["eval_score"] > 1.1 * record["baseline_score"] for record in scored)
    result, printed = summary("run"), capsys.readouterr().out
    assert result["eval_score"] > 0.7 * result["baseline_score"]
    assert "  baseline -0." in printed and "is better than the baseline test_rule:rule" in printed
    assert "lower than the baseline's" in printed  # the metric

    ours, theirs = (maddpg.evaluate(p, Aim, overrides=result["scored_with"]) for p in ("run", rule))
    gains, gain = np.subtract(ours.scores, theirs.scores), result["baseline"]["gain"]
    assert result["baseline_score"] == pytest.approx(theirs.score)
    assert gain["high"] == pytest.approx(gains.mean() + 2.045 * gains.std(ddof=1) / 30**0.5, 1e-3)

    command("report", "runs=run")
    assert "test_rule:rule" in capsys.readouterr().out


@pytest.mark.parametrize("agent", ["dqn", "mappo"])
def test_choices_are_copied(agent):
    keys = {"env.kwargs.discrete": True, "agent.hidden": [16]}
    policy = quick_train(Aim, 240, keys, agent=agent, init=chooser).policy
    assert [actions_at(policy, goal).tolist() for goal in (-0.7, 0, 0.7)] == [
        [0, 0],
        [1, 1],
        [2, 2],
    ]


@pytest.mark.slow
def test_a_rule_for_one_agent_leaves_the_other_to_the_policy():
    result = quick_train(Aim, 160, init=lambda seen: {"a": seen["a"] / 2})
    own, other = actions_at(result.policy, 0.8)
    assert own == pytest.approx(0.4, abs=0.05) and abs(other) < 0.2
    assert result.summary["baseline"]["leaves_out"] == ["b"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"init": lambda seen: {}}, "acts for no agent that learns"),
        ({"init": lambda seen: {"c": 0}}, "'c', who is no agent"),
        ({"init": __file__}, "Name a script in it"),
        ({"init": "none.csv"}, "init=none.csv: There is no file"),
        ({"train.eval_kwargs.bonsu": 1}, "With train.eval_kwargs: .*bonsu"),
        ({"train.eval_kwargs.discrete": True}, "must leave the agents and their spaces"),
        ({"train.baseline": "gone"}, "train.baseline: No policy found"),
        ({"train.steps": 0}, "needs init="),
        ({"train.baseline": rule, "train.eval_episodes": 0}, "train.baseline would have no effect"),
    ],
)
def test_what_cannot_work_is_refused(keys, message):
    with pytest.raises(maddpg.MaddpgError, match=message):
        maddpg.train(Aim, overrides={"train.steps": 16} | keys, quiet=True)


@pytest.mark.slow
def test_a_random_log_is_beaten_by_learning_its_values():
    keys = {"agent.hidden": [16, 16], "agent.gamma": 0, "agent.actor_lr": 0.01}
    result = maddpg.train(Aim, 0, init=record("random", 150), overrides=keys, quiet=True)
    assert result.summary["env_steps"] == 0
    assert result.eval_score > -0.75  # a copy would aim at 0 and score -1.08; the log has -2.4


class Described(ParallelEnv):
    possible_agents = ["a", "b"]
    observation_spaces = action_spaces = dict.fromkeys("ab", Aim.sees)


class OneAgent(gymnasium.Env):
    observation_space = action_space = Aim.sees


def test_spaces_alone_give_a_policy_with_no_score(capsys):
    record(rule, 20)
    command(
        "train",
        "env.id=tests.training.test_rule:Described",
        "init=log.csv",
        "train.steps=0",
        "run_dir=run",
    )
    assert "NO SCORE" in capsys.readouterr().out and summary("run")["eval_score"] is None
    assert actions_at(maddpg.Policy.load("run"), 0.6) == pytest.approx([0.3, 0.3], abs=0.05)
    with pytest.raises(maddpg.MaddpgError, match=r"serves only init=TABLE train\.steps=0"):
        maddpg.train(OneAgent, 10, quiet=True)


@pytest.mark.parametrize("stage", ["wants_demonstrations", "_clone", "_pretrain"])
def test_it_resumes_exactly_from_each_stage_and_opens_nothing_unasked(stage, monkeypatch):
    init = record(rule, 10) if stage == "_pretrain" else rule
    keys = {"train.log_every": 16, "agent.hidden": [8], "agent.warmup_steps": 16}
    whole = quick_train(Aim, 48, keys, init=init).run_dir
    method, calls = getattr(Pretraining, stage), []

    def stop_once(*arguments):
        calls.append(stage)
        if len(calls) == 1 + (stage != "_pretrain"):
            signal.raise_signal(signal.SIGINT)
        return method(*arguments)

    monkeypatch.setattr(Pretraining, stage, stop_once)
    with pytest.raises(KeyboardInterrupt):
        quick_train(Aim, 48, keys, init=init, run_dir="part")
    if init is rule:
        with pytest.raises(maddpg.MaddpgError, match="pass it again as init="):
            maddpg.train(Aim, resume="part", quiet=True)
    else:
        Path(init).unlink()
    maddpg.train(Aim, resume="part", init=rule if init is rule else None, quiet=True)
    assert weights("part") == weights(whole)
    assert summary("part")["eval_score"] == summary(whole)["eval_score"]


def test_a_resume_names_all_the_code_that_it_needs():
    run = quick_train(ENV, 8, {"train.baseline": RULE}).run_dir
    with pytest.raises(maddpg.MaddpgError, match=r"as env\.id=.* Likewise train\.baseline"):
        maddpg.train(resume=run, steps=16)


def test_a_run_says_when_it_stands_for_an_earlier_policy(capsys):
    def spoil(record, policy):
        Fading.bonus = -record["env_steps"]

    class Fading(Aim):
        bonus = 0

        def __init__(self):
            self.acts, self.discrete = self.sees, False

    keys = {"train.eval_every": 16, "train.log_every": 16, "train.eval_episodes": 2}
    maddpg.train(Fading, 48, overrides=keys, callbacks=[spoil])
    assert "policies/best, of step 16: its last policy scored lower" in capsys.readouterr().out


def test_scoring_has_its_own_kwargs_and_a_plot_needs_none_of_the_baselines_code(capsys):
    Path("own.py").write_text("def exact(seen):\n    return seen\n")
    keys = {"train.eval_kwargs.bonus": 10, "train.baseline": "own.py:exact"}
    result = quick_train(Aim, 64, keys, run_dir="run").summary
    assert result["score"] < 0 < 30 < result["eval_score"] < result["baseline_score"]
    assert result["baseline_score"] == pytest.approx(40)
    assert (
        maddpg.evaluate("run", Aim, overrides=result["scored_with"]).score == result["eval_score"]
    )
    rewards = json.loads(Path("run/baseline.json").read_text())["trace"][
        "Sum over the team: reward"
    ]
    np.testing.assert_allclose(rewards, [[step, 20] for step in range(4)])

    Path("own.py").unlink()
    same = ["evaluate", "run=run", f"env.id={ENV}", "episodes=8", "plot=day.svg"]
    command(*same, "env.kwargs.bonus=10")
    assert "baseline: own:exact" in Path("day.svg").read_text()
    command(*same, "baseline=tests.training.test_rule:exact")
    assert "is WORSE than the baseline test_rule:exact" in capsys.readouterr().out


def test_a_stored_run_imports_no_baseline_unasked():
    Path("my-rule.py").write_text("def exact(seen):\n    return seen\n")
    keys = {"train.baseline": "my-rule:exact", "teams.b.agent": "random"}
    own = quick_train(Aim, 16, keys, run_dir="run").summary
    with pytest.raises(maddpg.MaddpgError, match=r"pass it again as train\.baseline="):
        maddpg.train(Aim, 32, resume="run", quiet=True)
    terms = (f"{key}={value}" for key, value in own["scored_with"].items())
    command("evaluate", "run=run", f"env.id={ENV}", *terms, "baseline=my-rule:exact", "out=r.json")
    assert json.loads(Path("r.json").read_text())["baseline"] == own["baseline"]

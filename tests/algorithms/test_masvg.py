"""MASVG as a user meets it. tests/model_based checks its parts."""

import shutil
import signal
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import maddpg
from maddpg.algorithms import Masvg
from maddpg.benchmark.games import Game
from maddpg.learning.add_on import AddOn
from maddpg.settings.stored import read_config
from maddpg.training.pretraining import Pretraining
from tests import combination_game, probes
from tests.helpers import (
    QUICK,
    ROOT,
    build,
    command,
    first_algorithm,
    metrics,
    quick_train,
    slow,
    weights,
    whole_and_part,
)
from tests.model_based.tasks import (  # noqa: F401
    UNIT,
    Leaves,
    Track,
    Unequal,
    box,
    record,
    rows,
    short_stages,
)

KEYS = {
    "env.num_envs": 8,
    "agent.warmup_steps": 600,
    "agent.update_every": 1,  # as so small a budget gets, once its task is probed
    "agent.hidden": [16],
    "agent.critic_hidden": [16],
    "agent.batch_size": 32,
    "agent.actor_lr": 0.02,
    "train.eval_episodes": 0,
    "train.log_every": 10**6,
    "train.snapshot_every": 10**6,
    "device": "cpu",
}
SHORT = {"agent.horizon": 4, "agent.hidden": [8], "train.eval_episodes": 0, "env.num_envs": 4}


def learn(task, keys=None, steps=1000, **arguments):
    """A run that has learned through its model."""
    overrides = {key: x for key, x in (KEYS | (keys or {})).items() if x is not None}
    result = maddpg.train(task, steps, agent="masvg", overrides=overrides, quiet=True, **arguments)
    assert metrics(result.run_dir)[-1]["horizon"] > 0
    return result


def misses(policy, task=Track):
    """Each agent's, as a share of those of doing nothing."""
    env, found = task(), []
    for seed in range(4):
        seen, _ = env.reset(seed=seed)
        while len(env.agents) == len(env.possible_agents) and env.time < Track.length:
            seen, *_ = env.step(policy.act(seen))
            found.append([(env.position - env.goal) ** 2, env.goal**2])
    own, idle = np.sum(found, 0)
    return own / idle


class Varies(Track):
    truncates = False

    def start(self):
        super().start()
        self.length = self.rng.integers(2, 20)


class Endless(Track):
    length = np.inf


class Envious(Track):
    """Their sum would be largest if both missed."""

    def pay(self, misses):
        return 1.5 * misses[::-1] - misses


class Rivals(Track):
    possible_agents = ["a0", "a1", "b0", "b1"]

    def pay(self, misses):
        return (misses[2:].sum() - misses[:2].sum()) * np.array([1, 1, -1, -1])


class Follows(Track):
    """Only the second agent is paid, and only for what the first does."""

    def pay(self, misses):
        return [0, -misses[0]]


def network(inputs, outputs):
    layers = torch.nn.Linear(inputs, 16), torch.nn.Tanh(), torch.nn.Linear(16, outputs)
    return torch.nn.Sequential(*layers)


SMALL_REPLAY = {"agent.buffer_size": 640, "agent.priority.enabled": True, "agent.reward_scale": 1}
TWO_TEAMS = {"env.teams.a": ["a0", "a1"], "env.teams.b": ["b0", "b1"]}


@pytest.mark.parametrize(
    ("task", "keys"),
    [
        (Unequal, SMALL_REPLAY),
        slow(Varies, {}),
        slow(Track, {"agent.actor_network": network, "agent.hidden": None}),
        slow(Envious, {"agent.share_parameters": True}),
        slow(Leaves, {"agent.team_reward": True}),
        slow(Rivals, TWO_TEAMS),
        slow(Endless, {}),
        slow(Track, {"env.num_envs": 128}),
    ],
)
def test_it_learns_what_pays_a_step_later(task, keys):
    found = misses(learn(task, keys).policy, task)
    assert found.max() < (0.3 if task is Leaves else 0.1)  # one who leaves has few steps


@pytest.mark.slow
def test_it_serves_a_scripted_teammate():
    def idle(seen):
        return {"b": np.zeros(1)}

    policy = learn(Follows, {"teams.b.script": idle, "agent.team_reward": True}).policy
    seen = np.float32([0, 0, 0.2])
    assert policy.act({"a": seen})["a"] == pytest.approx(0.4, abs=0.1)


@pytest.mark.slow
def test_it_learns_from_stacked_observations():
    run = learn(Track, {"env.wrappers": ["FrameStackV3"]}).run_dir
    assert maddpg.evaluate(run, Track, episodes=8).score > -0.2 * 11


class Guess(Game):
    """One step, with numbers that are far from standard."""

    length, sees, acts = 1, box(1), UNIT

    def advance(self, actions):
        return -((np.ravel(actions) - self.goal) ** 2)

    def views(self):
        self.goal = self.rng.uniform(-0.7, 0.7, 2)
        return rows(500 + 100 * self.goal)


@pytest.mark.slow
def test_it_learns_from_episodes_of_one_step():
    policy = learn(Guess).policy
    for goal in (-0.5, 0, 0.5):
        actions = policy.act(dict.fromkeys("ab", np.float32([500 + 100 * goal])))
        assert np.ravel([*actions.values()]) == pytest.approx([goal, goal], abs=0.15)


class Cliff(Game):
    """Pushing pays, but the episode ends beyond 0.5. Doing nothing earns 4, and the best 14."""

    possible_agents = ["a"]
    sees, acts = box(2), UNIT

    def start(self):
        self.position, self.length, self.truncates = np.zeros(1), 20, True

    def advance(self, actions):
        self.position = (self.position + actions[0]) / 2
        if self.position[0] + self.rng.normal(0, 0.03) > 0.5:
            self.length, self.truncates = 0, False
        return 0.2 + actions[0]

    def views(self):
        return rows(self.position, self.rng.normal(5, 1))


def test_it_stops_short_of_an_ending_that_it_would_cause():
    assert maddpg.evaluate(learn(Cliff).policy, Cliff, episodes=8).score > 7


class Worn(Track):
    """The best play costs about 3.5 an episode."""

    def infos(self):
        return [{"cost": {"wear": push**2}} for push in self.pushes]


@pytest.mark.slow
def test_a_limit_ends_near_its_bound():
    run = learn(Worn, {"env.limits.wear": 2.0}, 1200).run_dir
    assert maddpg.evaluate(run, Worn, episodes=40).costs["wear"] == pytest.approx(2, rel=0.1)


class Gentle(Masvg):
    def actor_loss(self, batch, values, actions, logits):
        effort = (batch.weights * (actions - 0.5).square().mean(2)).mean(1)
        return super().actor_loss(batch, values, actions, logits) + 100 * effort


def test_a_subclass_adds_to_the_actors_loss(monkeypatch):
    monkeypatch.setattr("maddpg.model_based.world.FIRST_FITS", 8)
    policy = quick_train(
        Track, 480, SHORT | {"agent.algorithm": Gentle, "agent.actor_lr": 0.05}
    ).policy
    assert policy.act({"a": np.zeros(3, "f4")})["a"] == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("task", "own", "keys"),
    [
        (Worn, {"agent.horizon": 0}, {"init": Track.timid, "env.limits.wear": 1}),
        (probes.Probe, {}, {}),
        (Track, {}, {"agent.warmup_steps": 8}),  # too few steps to show what actions do
    ],
)
def test_with_no_horizon_it_is_maddpg(task, own, keys, monkeypatch):
    monkeypatch.setattr("maddpg.model_based.world.FIRST_FITS", 8)
    monkeypatch.setattr("maddpg.training.pretraining.MOST_CLONING", 20)
    keys = keys | {"train.eval_episodes": 0, "agent.hidden": [8], "env.num_envs": 4}
    keys |= {"agent.atoms": 64, "agent.twin_critics": True, "agent.policy_delay": 2}
    keys |= {"agent.tau": 0.1, "agent.noise.kind": "coloured"}  # MADDPG's, which masvg changes
    plain = quick_train(task, 96, keys, agent="maddpg")
    assert plain.summary["updates"]
    assert weights(quick_train(task, 96, keys | own, agent="masvg").run_dir) == weights(
        plain.run_dir
    )


class Bonus(AddOn):
    def reward_bonus(self, reached, counts):
        return counts


class Curious(Masvg):
    add_ons = (*Masvg.add_ons, Bonus)


TURNS = {"env.kwargs": {"actions": "box", "masks": "none", "turns": True, "leave": False}}


@pytest.mark.parametrize(
    ("task", "keys", "reason"),
    [
        (probes.Probe, {}, "some actions are discrete"),
        (Track, {"agent.memory": "gru"}, "agent.memory is set"),
        (Track, {"agent.algorithm": Curious}, "an add-on gives a reward bonus"),
        (combination_game.make, TURNS, "agents take turns"),
        (Rivals, TWO_TEAMS | {"teams.b.agent": "maddpg", "teams.b.memory": "gru"}, "another team"),
    ],
)
def test_where_no_model_can_be_used_the_run_says_why(task, keys, reason, capsys):
    keys = QUICK | keys | {"train.eval_episodes": 0, "agent.hidden": [4]}
    with pytest.raises(maddpg.MaddpgError, match=f"horizon=4 cannot be used, since {reason}"):
        maddpg.train(task, 80, agent="masvg", overrides=keys | {"agent.horizon": 4}, quiet=True)
    maddpg.train(task, 80, agent="masvg", overrides=keys)
    assert capsys.readouterr().out.count(f"Actors learn through their critics: {reason}") == 1


@pytest.mark.parametrize(
    ("words", "agent"),
    [([], "masvg"), (["agent.horizon=2"], "masvg"), (["agent=maddpg"], "maddpg")],
)
def test_a_rule_brings_masvg_unless_an_agent_is_named(words, agent, capsys):
    own = ["env.id=tests.model_based.tasks:Track", "init=tests.model_based.tasks:Track.timid"]
    command("train", *own, *words, "train.steps=16", "train.eval_episodes=0", "run_dir=run")
    assert read_config(Path("run"))["agent"]["algorithm"] == agent
    said = [line for line in capsys.readouterr().out.splitlines() if "agent=masvg" in line]
    assert len(said) == (agent == "masvg")


@pytest.mark.slow
def test_a_stored_run_from_a_log_stays_maddpg():
    run = Path(shutil.copytree(ROOT / "tests/fixtures/format_5/log_and_limit/run", "run"))
    maddpg.train(read_config(run)["env"]["id"], 80, resume=run, quiet=True)
    settings = read_config(run)["agent"]
    assert settings["algorithm"] == "maddpg" and not settings["team_reward"]


def test_it_resumes_exactly_and_its_policy_needs_no_model(monkeypatch):
    monkeypatch.setattr("maddpg.model_based.world.FIRST_FITS", 8)
    keys = SHORT | {"env.limits.wear": 1, "agent.buffer_size": 100}
    whole, part = whole_and_part(lambda: quick_train(Worn, 200, keys, agent="masvg"), 120)
    assert weights(part) != weights(whole)
    maddpg.train(Worn, resume=part, quiet=True)
    assert weights(part) == weights(whole)

    plain = quick_train(Worn, 8, {"agent.hidden": [8], "train.eval_episodes": 0}).run_dir
    assert weights(part).keys() == weights(plain).keys()
    shutil.rmtree(part / "checkpoint")
    assert np.isfinite(maddpg.evaluate(part, Worn, episodes=2).score)


@pytest.mark.slow
def test_its_policy_is_exported():
    policy = quick_train(Track, 120, SHORT, agent="masvg", run_dir="run").policy
    command("export", "run=run", "out=onnx")
    seen, session = np.float32([0.1, 0, 0.2]), onnxruntime.InferenceSession("onnx/a.onnx")
    action, *_ = session.run(None, {"observation": seen[None]})
    assert action[0] == pytest.approx(policy.act({"a": seen})["a"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("start", "steps"), [("rule", 160), ("log", 0), ("log", 80)])
def test_it_resumes_exactly_from_pretraining(start, steps, monkeypatch):
    monkeypatch.setattr("maddpg.model_based.world.FIRST_FITS", 8)
    monkeypatch.setattr("maddpg.training.pretraining.MOST_CLONING", 20)
    init = Track.timid if start == "rule" else record(Track.timid, Track, 20, noise=0.3)
    whole = quick_train(Track, steps, SHORT, init=init).run_dir
    pretrain = Pretraining._pretrain

    def stop_once(own, timed):
        if not own.stage.studied:
            signal.raise_signal(signal.SIGINT)
        pretrain(own, timed)

    monkeypatch.setattr(Pretraining, "_pretrain", stop_once)
    with pytest.raises(KeyboardInterrupt):
        quick_train(Track, steps, SHORT, init=init, run_dir="part")
    maddpg.train(Track, resume="part", init=init if start == "rule" else None, quiet=True)
    assert weights("part") == weights(whole)


def test_a_thousand_environments_leave_recent_steps_to_fit(monkeypatch):
    monkeypatch.setattr("maddpg.model_based.world.FIRST_FITS", 1)
    keys = QUICK | SHORT | {"env.num_envs": 1024, "agent.update_every": 1024}
    parts = build(Track, keys, "masvg", 1)
    parts.learn()
    assert first_algorithm(parts).updates[0]


@pytest.mark.slow
def test_a_compiled_update_follows_a_setback(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # the trace decides
    monkeypatch.setattr("maddpg.model_based.world.FIRST_FITS", 1)
    keys = QUICK | SHORT | {"agent.algorithm": Gentle, "train.compile": True, "init": Track.timid}
    parts = build(Worn, keys | {"env.limits.wear": 1, "agent.warmup_steps": 16}, steps=8)
    learner, progress = first_algorithm(parts), parts.context.progress
    for setback, graphs in ((0, 2), (0.3, 3)):  # for the critics, the actors, and held actors
        progress.spent, progress.setback = 0.5, setback
        learner.pretrain(32)
        assert len(learner.engine._kernels) == graphs

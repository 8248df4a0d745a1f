"""Agents that exchange messages or decide in turn go through everything that others do."""

import json
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, Tuple
from onnxruntime import InferenceSession

import maddpg
from maddpg import MaddpgError, Policy
from maddpg.algorithms.mappo import Mappo
from maddpg.core.spaces.layout import Agent, Layout
from maddpg.envs.protocol import Observation
from maddpg.networks import catalogue
from maddpg.networks.actor import Architecture
from tests import probes
from tests.acting import teams
from tests.acting.teams import Crossed, Follow, InTurn, Messages
from tests.helpers import (
    build,
    command,
    first_algorithm,
    quick_train,
    slow,
    weights,
    whole_and_part,
)

GOALS, OWN = np.eye(3, dtype=np.float32), "agent.actor_network"
SHARED = {"agent.share_parameters": True}
PPO = {"agent.rollout_steps": 128, "agent.actor_lr": 5e-3, "env.num_envs": 16}


def untrained(kind, actions=None, names="ab", draws="", **plan):
    agents = [Agent(name, Box(0, 1, (3,)), actions or Box(-1, 1, (2,))) for name in names]
    label = f"{teams.__name__}:{kind.__name__}"
    architecture = Architecture([8], shared=True, network=label, draws="everything", **plan)
    actor = kind(agents, architecture, torch.Generator())
    actor.flat.normal_(0, 0.5, generator=torch.Generator().manual_seed(0))
    return Policy([actor], {"all": list(names)}, {}, draws)


def exported(run, kind):
    command("export", f"run={run}", "out=onnx", f"{OWN}={teams.__name__}:{kind.__name__}")
    entry = json.loads(Path("onnx/manifest.json").read_text())["agents"]["b"]
    assert [file.name for file in Path("onnx").glob("*.onnx")] == [entry["file"]]
    return entry, InferenceSession(f"onnx/{entry['file']}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "env", "keys", "seen", "best"),
    [
        (Messages, Crossed, {}, GOALS[[[0, 1], [2, 0]]], [[1, 0], [0, 2]]),
        (InTurn, Follow, SHARED, GOALS[[[1, 0], [2, 0]]] * [[1], [0]], [[1, 1], [2, 2]]),
    ],
)
def test_a_team_learns_what_independent_agents_cannot_and_ships(kind, env, keys, seen, best):
    keys = PPO | keys | {"train.eval_episodes": 10, "train.eval_sample": False}
    run = quick_train(env, 2560, keys | {OWN: kind}, agent="mappo")
    assert run.eval_score == 1
    with pytest.raises(MaddpgError, match=f"{kind.__name__}.*If you trust that code"):
        Policy.load(run.run_dir)
    policy, seen = Policy.load(run.run_dir, kind), np.float32(seen)
    actions = policy.act({"b": seen[:, 1], "a": seen[:, 0]})
    assert np.stack([actions["a"], actions["b"]], 1).tolist() == best
    assert maddpg.evaluate(run.run_dir, env, episodes=30, overrides={OWN: kind}).score == 1
    assert maddpg.evaluate(policy, env, episodes=30, sample=True).score > 0.85

    entry, model = exported(run.run_dir, kind)
    actions, familiar = model.run(None, {"observation": seen, "acting": np.ones((2, 2), bool)})
    assert (entry["team"], actions.tolist(), familiar.all()) == (["a", "b"], best, True)


@pytest.mark.parametrize(("env", "most"), [slow(Crossed, 0.5), slow(Follow, 0.8)])
def test_independent_agents_stay_at_chance_on_those_tasks(env, most):
    assert maddpg.evaluate(quick_train(env, 2560, PPO, agent="mappo").policy, env).score < most


@pytest.mark.parametrize("agent", ["maddpg", slow("masac"), slow("qmix")])
def test_messages_are_learned_from_a_replay_too(agent):
    keys = {OWN: Messages, "agent.batch_size": 64, "agent.update_every": 2}
    policy = quick_train(Crossed, 1200, keys, agent=agent).policy
    assert maddpg.evaluate(policy, Crossed, episodes=30, sample=False).score > 0.9


@pytest.mark.parametrize(
    ("kind", "agent", "keys"),
    [
        (Messages, "maddpg", {"agent.memory": "gru"}),
        (InTurn, "mappo", SHARED | {"agent.rollout_steps": 32}),
    ],
)
def test_a_team_resumes_exactly_and_starts_another_run(kind, agent, keys):
    def train(steps=160, **more):
        return quick_train(probes.ComeAndGo, steps, keys | {OWN: kind}, agent=agent, **more)

    whole, part = whole_and_part(train, 96)
    before = weights(part)
    maddpg.train(probes.ComeAndGo, 160, resume=part, overrides={OWN: kind}, quiet=True)
    assert weights(part) == weights(whole) != before
    source = Policy.load(whole, kind)._actors[0].flat
    assert train(8, init=whole).policy._actors[0].flat.equal(source)


def test_a_team_in_turn_clones_a_rule():
    def rule(observations):
        return dict.fromkeys(observations, int(observations["a"].argmax()))

    keys = PPO | SHARED | {OWN: InTurn}
    policy = quick_train(Follow, 512, keys, agent="mappo", init=rule).policy
    assert policy.act({"a": GOALS, "b": 0 * GOALS}, sample=False)["b"].tolist() == [0, 1, 2]


def test_in_a_loss_nothing_comes_from_an_agent_that_does_not_act():
    learner = first_algorithm(build(probes.ComeAndGo, {OWN: Messages}, steps=12))
    (seen,), _ = learner.replay.read([np.arange(len(learner.replay))], None)
    features = seen.features.clone().requires_grad_()
    (logits,) = learner.team_actors(seen._replace(features=features)).logits
    heard = torch.autograd.grad(logits[0].sum(), features)[0][:, 3:6].abs().sum(1) > 0
    assert heard.equal(seen.acting[:, 1]) and 0 < heard.sum() < len(heard)


def test_a_team_of_any_size_hears_newcomers_and_not_the_absent():
    three, two = untrained(Messages, names="abc"), untrained(Messages)
    seen = dict(zip("abc", GOALS, strict=True))
    pair = {name: seen[name] for name in "ab"}
    np.testing.assert_allclose(two.act(seen)["a"], three.act(seen)["a"], atol=1e-6)
    np.testing.assert_allclose(three.act(pair)["a"], two.act(pair)["a"], atol=1e-6)
    assert np.abs(two.act(seen)["a"] - two.act(pair)["a"]).max() > 1e-3
    with pytest.raises(MaddpgError, match="no agent 'c'"):
        untrained(InTurn).act(seen)


def test_one_faulty_observation_hands_the_whole_team_to_the_fallback():
    untrained(Messages).save("policy")
    policy = Policy.load("policy", Messages, fallback=lambda seen: dict.fromkeys(seen, (0, 1)))
    seen = {"a": GOALS[0], "b": GOALS[1] - 9999}
    assert policy.familiar(seen) == {"a": False, "b": False}
    assert policy.act(seen)["a"].tolist() == [0, 1] and policy.fallbacks == 2
    rows = Observation(np.tile(np.r_[seen["a"], seen["b"]], (2, 1)), np.bool_([[1, 1], [1, 0]]))
    flags = policy._familiar_rows(rows, Layout(policy._actors[0].agents))
    assert flags.tolist() == [[False, False], [True, True]]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "draws"), [(Messages, ""), (InTurn, "abc")])
def test_an_exported_team_has_memories_masks_samples_and_absent_agents(kind, draws):
    actions = Tuple((Discrete(3), MultiBinary(2), Box(-1, 1, (1,))))
    policy = untrained(kind, actions, "abc", draws, memory=4)
    policy.save("policy")
    _, model = exported("policy", kind)
    feed = {"observation": GOALS[None].copy(), "memory": np.zeros((1, 3, 4), np.float32)}
    feed["observation"][0, 0] = np.nan
    feed["acting"] = np.array([[False, True, True]])
    box, memory, familiar = model.run(["action.2", "next_memory", "familiar"], feed)
    expected = policy.act({"b": GOALS[1], "c": GOALS[2]})
    assert familiar.all() and memory[0].any(1).tolist() == [False, True, True]
    assert draws or box[0, 2] == pytest.approx(expected["c"][2], abs=1e-5)


def test_a_built_in_team_policy_loads_by_name_with_its_settings(monkeypatch):
    class Sized(Messages):
        keys = ("message_size",)

        def build(self, inputs, outputs):
            size = self.architecture.options["message_size"]
            self.send, self.body = self.mlp(inputs, size), self.mlp(inputs + size, outputs)

    class Talking(Mappo):
        class Settings(Mappo.Settings):
            team_policy: ClassVar[str] = "sized"
            message_size: int = 2

    monkeypatch.setitem(catalogue.POLICIES, "sized", Sized)
    run = quick_train(Crossed, 8, {"agent.algorithm": Talking, "agent.message_size": 5}).run_dir
    assert Policy.load(run)._actors[0].send.sizes[-1] == 5
    monkeypatch.delitem(catalogue.POLICIES, "sized")
    with pytest.raises(MaddpgError, match="no built-in policy is called 'sized'"):
        Policy.load(run)


def test_a_team_is_not_split_or_loaded_with_other_code():
    class Deaf(Messages):
        def decide(self, x, own, actions):
            return self.body(torch.cat([x, 0 * self.send(x)], -1))

    (policy := untrained(Messages, Discrete(3))).save("policy")
    with pytest.raises(MaddpgError, match="'a' and 'b' decide together"):
        maddpg.evaluate(policy, Crossed, seats={"b": "random"})
    with pytest.raises(MaddpgError, match="the same weights give other outputs"):
        Policy.load("policy", Deaf)


class Peeks(InTurn):
    def decide(self, x, own, actions):
        return self.body(torch.cat([x, actions.cumsum(0)], -1))


@pytest.mark.parametrize(
    ("env", "agent", "keys", "message"),
    [
        (Follow, "maddpg", SHARED | {OWN: InTurn}, "decides in turn.*agent=mappo"),
        (Follow, "mappo", SHARED | {OWN: Peeks}, "reads the action of 'a'"),
        (Follow, "mappo", {OWN: InTurn, "agent.share_parameters": False}, "share_parameters=true"),
        (Crossed, "mappo", {OWN: Messages, "agent.ensemble": 2}, "cannot have agent.ensemble"),
        (probes.Unlike, "mappo", {OWN: Messages}, "need the same spaces"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(env, agent, keys, message):
    with pytest.raises(MaddpgError, match=message):
        quick_train(env, 80, keys, agent=agent)

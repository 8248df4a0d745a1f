"""Learned messages: who can reach whom, what is lost, and that they are learned and shipped."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import maddpg
from maddpg.benchmark.teams import Relay
from maddpg.data.neighbours import packed, sender_lists
from maddpg.envs.config import EnvConfig
from maddpg.envs.factory import make_batched
from maddpg.envs.messages import Channel
from maddpg.networks.attention import attend
from maddpg.networks.observations import Observations
from tests.helpers import (
    build,
    command,
    first_algorithm,
    quick_train,
    slow,
    weights,
    whole_and_part,
)

TALK = {"agent.communication": "attention"}
RELAY = "maddpg.benchmark.teams:Relay"


def test_attention_is_a_softmax_over_what_is_heard_and_silence():
    inbox = torch.tensor([[1.0, 0, 0, 0], [0, 1, 0, 0], [9, 9, 9, 9]])
    query = torch.tensor([2 * np.log(2), 2 * np.log(5), 0, 0]).float()
    gathered = attend(query, inbox, torch.tensor([True, True, False]))
    assert gathered.tolist() == pytest.approx([2 / 8, 5 / 8, 0, 0])
    assert not attend(query, inbox, torch.zeros(3, dtype=torch.bool)).any()


@pytest.mark.parametrize(("agents", "share", "room"), [(1, 1, 1), (5, 0.5, 4), (70, 0.02, 8)])
def test_lists_hold_each_link_once(agents, share, room):
    hears = np.random.default_rng(0).random((6, agents, agents)) < share
    lists = sender_lists(packed(hears), agents)
    assert lists.shape == (6, agents, room)
    for sample, agent in np.ndindex(6, agents):
        listed = [other for other in lists[sample, agent] if other != agent]
        assert listed == [x for x in np.flatnonzero(hears[sample, agent]) if x != agent]


@pytest.mark.parametrize(
    ("agents", "share", "shared"), [(6, 0.6, False), (80, 0.05, True), (24, 0.8, True)]
)
def test_gradients_reach_only_the_teammates_that_are_heard_and_there(agents, share, shared):
    names, rng = [f"agent_{n}" for n in range(agents)], np.random.default_rng(1)
    keys = {"env.teams": {"even": names[::2], "odd": names[1::2]}, "agent.share_parameters": shared}
    learner = first_algorithm(build(partial(Relay, agents), TALK | keys, "mappo"))
    hears, acting = rng.random((3, agents, agents)) < share, rng.random((3, agents)) < 0.8
    features = torch.randn(3, agents * Relay.goals, requires_grad=True)
    lists = torch.from_numpy(sender_lists(packed(hears), agents))
    joint = Observations(features, acting=torch.from_numpy(acting), neighbours=lists)
    (logits,) = learner.nets.actor(joint).logits
    teammate = np.arange(agents) % 2 == 0
    for row, agent in enumerate(range(0, agents, 2)):
        (gradient,) = torch.autograd.grad(logits[row].square().sum(), features, retain_graph=True)
        allowed = (hears[:, agent] & teammate) | (np.arange(agents) == agent)
        reached = gradient.view(3, agents, -1).any(2).numpy()
        assert np.array_equal(reached, allowed & acting)


def test_the_two_ways_to_gather_messages_agree():
    (actor,) = first_algorithm(build(partial(Relay, 40), TALK, "mappo")).actors
    hears = np.random.default_rng(0).random((2, 40, 40)) < 0.05
    short = torch.from_numpy(sender_lists(packed(hears), 40)).transpose(0, 1)
    long = torch.cat([short, torch.arange(40)[:, None, None].expand(-1, 2, 20)], 2)
    own = Observations(torch.randn(40, 2, Relay.goals))
    few, many = (actor.logits(own._replace(neighbours=x)) for x in (short, long))
    assert torch.allclose(few, many, atol=1e-6) and not torch.allclose(few, actor.logits(own))


@pytest.mark.parametrize("workers", [0, slow(2)])
def test_a_channel_loses_its_share_of_the_named_links_by_the_episodes_seed(workers):
    task = EnvConfig(id=RELAY, kwargs={"agents": 12, "heard": 3}, num_envs=40, workers=workers)
    env = make_batched(task)
    channel = Channel(env, dict.fromkeys(env.agents[1:], 0.25))
    first = channel.reset(np.arange(40), np.arange(40) % 39).neighbours
    second = channel.step(np.tile(np.eye(4, dtype="f4")[0], (40, 12))).observation.neighbours
    env.close()
    named = sum(np.roll(np.eye(12, dtype=bool), -back, 1) for back in (1, 2, 3)) > 0
    assert not (first & ~named).any() and (first[:, 0] == named[0]).all()
    assert first[:, 1:].sum() / (40 * named[1:].sum()) == pytest.approx(0.75, abs=0.04)
    assert (first & second)[:, 1:].sum() / (40 * named[1:].sum()) == pytest.approx(0.56, abs=0.04)
    assert (first[0] == first[39]).all() and (first[0] != first[1]).any()


@pytest.mark.parametrize(
    ("given", "cause"), [(["agent_9"], "who is no agent"), (3, "must list"), ([True], "must list")]
)
def test_faulty_neighbours_are_refused_only_where_they_are_read(given, cause):
    class Faulty(Relay):
        def infos(self):
            return [{"neighbours": given}] * 4

    build(Faulty, steps=2)
    with pytest.raises(maddpg.MaddpgError, match=cause):
        build(Faulty, TALK, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "steps", "keys"),
    [
        ("mappo", 8000, {"agent.rollout_steps": 256}),
        ("maddpg", 20_000, {}),
        ("masac", 20_000, {"agent.share_parameters": True}),
        ("qmix", 40_000, {}),
        ("mappo", 40_000, {"agent.memory": "gru", "agent.share_parameters": False}),
    ],
)
def test_agents_learn_to_tell_each_other_their_goals(agent, steps, keys):
    result = maddpg.train(Relay, steps, agent=agent, seed=1, overrides=TALK | keys, quiet=True)
    assert result.summary["eval_score"] > 0.9
    silent = maddpg.evaluate(result.run_dir, Relay, episodes=40, overrides={"message_loss": 1})
    assert silent.score == pytest.approx(Relay.best(1), abs=0.06)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    keys = {"env.kwargs.heard": 2, "agent.message_loss": 0.3, "agent.message_size": 3}
    keys |= {"agent.memory": "gru", "agent.memory_size": 4, "agent.hidden": [8], "agent.burn_in": 2}
    keys |= {"env.kwargs.agents": 3, "agent.actor_lr": 0.02, "train.compile": False}
    folders = (tmp_path_factory.mktemp("talk") / "run" for _ in range(2))
    return whole_and_part(
        lambda: quick_train(RELAY, 192, TALK | keys, run_dir=next(folders), seed=2), 136
    )


@pytest.mark.slow
def test_a_run_that_loses_messages_resumes_exactly(trained):
    whole, part = trained
    assert weights(part) != weights(whole)
    maddpg.train(resume=part, overrides={"env.id": RELAY}, quiet=True)
    assert weights(part) == weights(whole)


def test_a_run_starts_from_a_talking_policy_with_no_further_key(trained):
    keys = {"init": str(trained[0]), "env.kwargs.agents": 3}
    assert quick_train(RELAY, 16, keys).policy._actors[0].size == 3


def test_a_scenario_loses_other_messages_each_time_that_it_is_trained_on():
    keys = TALK | {"agent.message_loss": 0.5, "env.scenarios.train": [7], "env.num_envs": 2}
    first, second = build(Relay, keys, steps=2).collector.current.neighbours
    assert (first != second).any()


def test_batched_observations_take_neighbours_by_environment_and_others_ignore_them(trained):
    talking, silent = maddpg.Policy.load(trained[0]), quick_train(Relay, 8).policy
    seen = {f"agent_{n}": np.array([n, n]) for n in range(3)}
    infos = {name: {"neighbours": [[], ["agent_0"]]} for name in seen}
    alone, told = talking.probabilities(seen, infos, sample=True)["agent_1"]
    assert not np.allclose(alone, told)
    faulty = {name: {"neighbors": [["agent_0"]]} for name in seen}
    assert len(silent.act(seen, faulty)["agent_0"]) == 2
    with pytest.raises(maddpg.MaddpgError, match="must list"):
        talking.act(seen, faulty)


def test_a_loss_is_refused_for_a_policy_that_sends_nothing():
    with pytest.raises(maddpg.MaddpgError, match="communication=attention"):
        maddpg.evaluate("random", Relay, overrides={"message_loss": 0.1})


def test_an_unfamiliar_agent_falls_back_alone_and_sends_nothing(trained):
    seen = {"agent_0": 1, "agent_1": 2, "agent_2": 3}
    plain = maddpg.Policy.load(trained[0]).probabilities(dict([*seen.items()][:2]), {})
    policy = maddpg.Policy.load(trained[0], fallback=lambda seen: dict.fromkeys(seen, 0))
    broken = seen | {"agent_2": 77}
    assert policy.familiar(broken) == {"agent_0": True, "agent_1": True, "agent_2": False}
    assert np.array_equal(policy.probabilities(broken, {})["agent_0"], plain["agent_0"])


@pytest.mark.slow
def test_each_agents_two_models_play_alone_as_the_policy_does(trained):
    command("export", f"run={trained[0]}", "out=onnx", "sample=true")
    entries = json.loads(Path("onnx/manifest.json").read_text())["agents"]
    policy, rng = maddpg.Policy.load(trained[0]), np.random.default_rng(0)

    def run(entry, **feed):
        session = onnxruntime.InferenceSession(f"onnx/{entry['file']}")
        return dict(
            zip((x["name"] for x in entry["outputs"]), session.run(None, feed), strict=True)
        )

    memories = dict.fromkeys(entries, np.zeros((1, 4), "f4"))
    for count in 2, 1, 0:
        seen = {name: rng.integers(4) for name in entries}
        own = {n: {"observation": np.array([seen[n]]), "memory": memories[n]} for n in entries}
        sent = {name: run(entries[name]["send"], **own[name])["message"][0] for name in entries}
        infos = {n: {"neighbours": [x for x in entries if x != n][:count]} for n in entries}
        expected = policy.probabilities(seen, infos, sample=True)
        everyone = policy.probabilities(seen, {}, sample=True)
        assert (count == 2) == np.allclose(everyone["agent_0"], expected["agent_0"], atol=1e-5)
        policy.act(seen, infos)
        for name, entry in entries.items():
            inbox = [sent[x] for x in infos[name]["neighbours"]] + [[np.nan] * 3] * (count == 1)
            messages = np.array(inbox, "f4").reshape(1, len(inbox), 3)
            out = run(entry, **own[name], messages=messages, heard=np.ones((1, len(inbox)), bool))
            assert out["probabilities"][0] == pytest.approx(expected[name], abs=1e-5)
            memories[name] = out["next_memory"]


def test_a_policy_that_had_neighbours_needs_the_infos_in_every_form():
    policy = quick_train(partial(Relay, heard=1), 16, TALK).policy
    seen, infos = Relay(heard=1).reset(seed=0)
    with pytest.raises(maddpg.MaddpgError, match="trained with neighbours"):
        policy.act(seen)
    twice = {name: np.array([x, x]) for name, x in seen.items()}
    lists = {name: {"neighbours": [own["neighbours"], []]} for name, own in infos.items()}
    both = policy.probabilities(twice, lists, sample=True)["agent_0"]
    assert both[0] == pytest.approx(policy.probabilities(seen, infos, sample=True)["agent_0"])
    assert (both[0] != both[1]).any()

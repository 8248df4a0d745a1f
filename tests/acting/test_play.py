"""A policy knows how it plays: whether it draws, and whether it needs masks."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from onnxruntime import InferenceSession

import maddpg
from maddpg.acting.exploration import coloured
from maddpg.core.spaces.layout import Agent
from maddpg.networks.actor import Actor, Architecture
from maddpg.networks.observations import Observations
from tests import probes
from tests.helpers import build, command, quick_train, slow

TEAMS = {"env.teams": {"us": ["a"], "them": ["b"]}}
SEEN = {"a": np.ones(2, np.float32), "b": np.ones(2, np.float32)}


def untrained(actions, draws=(), masked=(), **plan):
    agents = [Agent(name, spaces.Box(-1, 1, (2,)), actions) for name in SEEN]
    actor = Actor(agents, Architecture([8], draws="everything", **plan), torch.Generator())
    with torch.no_grad():
        actor.flat.normal_(0, 0.5, generator=torch.Generator().manual_seed(0))
    return maddpg.Policy([actor], {"all": list(SEEN)}, {}, draws, masked)


def test_a_saved_policy_draws_with_the_chances_that_it_states(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    actions = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1), spaces.MultiBinary(2)])
    untrained(actions, draws=SEEN, masked=SEEN).save("~/kept")
    policy = maddpg.Policy.load(tmp_path / "home/kept")
    seen = {"a": np.ones((2000, 2), np.float32)}
    infos = {"a": {"action_mask": np.tile([True, False, True, True, False], (2000, 1))}}
    for sample in (None, False):
        stated = policy.probabilities(seen, infos, sample=sample)["a"][0]
        choice, _, bits = policy.act(seen, infos, sample=sample)["a"]
        assert np.r_[np.eye(3)[choice].mean(0), bits.mean(0)] == pytest.approx(stated, abs=0.04)
        assert stated[1] == stated[4] == 0
        assert (0.1 < stated[0] < 0.9) == (sample is None)
    for missing in (None, {"a": {}}):
        with pytest.raises(maddpg.MaddpgError, match=r"act\(observations, infos\)"):
            policy.act(SEEN, missing)


@pytest.mark.parametrize("seed", [None, np.int64(3)])
@pytest.mark.parametrize(("plan", "rival"), [({}, "b"), ({}, "a"), ({"ensemble": 3}, "b")])
def test_two_policies_draw_apart_and_a_program_repeats(seed, plan, rival):
    def moves(name, nudge=0):
        policy = untrained(spaces.Discrete(3), draws=SEEN, shared=True, **plan)
        policy._actors[0].flat.data *= 1e-3 + nudge  # nearly uniform
        policy.reset(seed)
        drawn = policy.act({name: np.ones((600, 2), np.float32)})[name]
        return np.array(
            [drawn, [policy._inference.members.get((name, n), 0) % 3 for n in range(600)]]
        )

    ties = (moves("a") == moves(rival, 1e-4 * (rival == "a"))).mean(1)
    assert ties == pytest.approx([1 / 3, 1 / 3 if plan else 1], abs=0.07)
    assert (moves("a") == moves("a")).all()


def test_asking_for_probabilities_changes_nothing_and_episodes_differ():
    def episodes(asks):
        policy, played = untrained(spaces.Discrete(5), draws=SEEN, memory=4, ensemble=2), []
        for _ in range(2):
            policy.reset()
            for _ in range(6):
                if asks:
                    policy.probabilities([SEEN, SEEN])
                played.append(policy.act([SEEN, SEEN]))
        return played[:6], played[6:]

    first, second = episodes(asks=True)
    assert (first, second) == episodes(asks=False)
    assert first != second


class Twins(probes.Probe):
    """They see the same, and are paid if one takes 0 and the other 1.

    With shared weights the best is 1/2. Random play gets 2/9, and any likeliest action nothing.
    """

    length = 20

    def observe(self, agent):
        return np.zeros(3, np.float32)

    def pay(self, agent, actions):
        return float({*actions.values()} == {0, 1})


def mappo(env, steps, **keys):
    shared = {"share_parameters": True, "agent_id": False, "rollout_steps": 256}
    keys = {"agent": shared, "device": "cpu"} | keys
    return maddpg.train(env, steps, agent="mappo", overrides=keys, quiet=True)


@pytest.mark.parametrize(
    ("episodes", "exports"),
    [(10, False), slow(0, False), slow(10, True)],
)
def test_twins_who_must_differ_draw_with_no_flag(episodes, exports):
    run = mappo(Twins, 4096, train={"eval_episodes": episodes})
    seen = np.zeros((4000, 3), np.float32)
    plays = [run.policy.act({"a": seen, "b": seen})]
    if exports:
        command("export", f"run={run.run_dir}", "out=onnx")
        models = {name: InferenceSession(f"onnx/{name}.onnx") for name in "ab"}
        plays.append({name: models[name].run(None, {"observation": seen})[0] for name in "ab"})
    scores = [np.mean(each["a"] + each["b"] == 1) for each in plays]
    scores += [maddpg.evaluate(run.run_dir, Twins, episodes=30).score]
    assert min(scores + [run.eval_score] * bool(episodes)) > 0.8 / 2
    assert maddpg.evaluate(run.run_dir, Twins, episodes=2, sample=False).score == 0
    assert maddpg.Policy.load(run.run_dir / "policies/step_4096").draws == {"a", "b"}


def test_a_policy_whose_likeliest_actions_are_better_does_not_draw():
    run = mappo(probes.Probe, 1024)
    assert run.eval_score == 1 and not run.policy.draws
    mate = quick_train(probes.Probe, 8, {"train.eval_sample": True}).run_dir
    assert mappo(probes.Probe, 1024, teams={"b": {"run": str(mate)}}).policy.draws == {"b"}


def test_an_older_policy_draws_only_in_a_run_that_was_scored_so():
    mate = {}
    for sample in (False, True):
        run = quick_train(probes.Probe, 8, {"train.eval_sample": sample} | mate).run_dir
        mate = {"teams.b.run": str(run)}  # a frozen player did not draw
        data = json.loads((file := run / "policies/best/policy.json").read_text())
        old = {key: data[key] for key in ("teams", "env", "actors")}
        file.write_text(json.dumps(old | {"format_version": 2}))
        assert maddpg.Policy.load(run).draws == ({"a"} if sample else set())
        assert not maddpg.Policy.load(shutil.copytree(file.parent, Path(str(sample)))).draws


@pytest.mark.parametrize("source", ["random", "mappo"])
def test_an_episodes_draws_do_not_depend_on_the_copies_that_play(source):
    source = mappo(probes.BoxBounds, 8).policy if source == "mappo" else source
    keys = {"episodes": 12, "sample": source != "random" or None}
    one, five = (
        maddpg.evaluate(source, probes.BoxBounds, overrides={"env.num_envs": n}, **keys).scores
        for n in (1, 5)
    )
    assert one == pytest.approx(five, abs=1e-5) and len(set(one)) == 12


def test_evaluation_draws_with_the_stated_chances():
    class Tally(probes.Probe):
        seen, length, played = spaces.Box(-1, 1, (2,)), 20, []
        done = spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(1), spaces.Box(-1, 1)])

        def observe(self, agent):
            return SEEN[agent]

        def pay(self, agent, actions):
            choice, bit, box = actions[agent]
            self.played += [np.r_[np.eye(3)[choice], bit, box]] * (agent == "a")
            return 0

    policy = untrained(Tally.done, draws=SEEN)
    maddpg.evaluate(policy, Tally)
    boxes, played = (
        policy.act({"a": np.ones((2000, 2), np.float32)})["a"][2],
        np.array(Tally.played),
    )
    assert played[:, :4].mean(0) == pytest.approx(policy.probabilities(SEEN)["a"], abs=0.04)
    assert (played[:, 4].mean(), played[:, 4].std()) == pytest.approx(
        (boxes.mean(), boxes.std()), abs=0.05
    )


@pytest.mark.parametrize(("seat", "draws"), [("pool", True), ("run", None), ("run", False)])
def test_a_rival_plays_its_own_way_and_critics_expect_that(seat, draws):
    if seat == "run":
        quick_train(Twins, 8, TEAMS | {"train.eval_sample": draws}, run_dir="us")
    keys = TEAMS | {f"teams.them.{seat}": "us"}
    parts = build(Twins, keys | {"env.num_envs": 64}, steps=1)
    rival, draws = parts.context.behaviours[-1], draws is not False
    seen = Observations(torch.zeros(64, 6), member_draws=torch.zeros(64, 2, dtype=torch.int32))
    for actions in (rival.predict(seen)[0].numpy(), parts.collector.actions[:, 3:]):
        assert len(np.unique(actions, axis=0)) == (3 if draws else 1)
    assert quick_train(Twins, 8, keys).policy.draws == {"a", "b" if draws else "a"}


def test_masks_cannot_be_dropped():
    class Bare(probes.MaskInInfo):
        def info(self, agent):
            return {}

    class Later(probes.MaskInInfo):
        length = 2

        def info(self, agent):
            return super().info(agent) if self.time else {}

        def pay(self, agent, actions):
            return 0.0

    run = quick_train(probes.MaskInInfo, 8, TEAMS)
    assert run.policy.masked == {"a", "b"}
    with pytest.raises(maddpg.MaddpgError, match="this environment gives it none"):
        maddpg.evaluate(run.policy, Bare)
    with pytest.raises(maddpg.MaddpgError, match="this environment gives it none"):
        quick_train(Bare, 8, TEAMS | {"teams.them.run": str(run.run_dir)})
    policy, (observations, infos) = quick_train(Later, 16).policy, Later().reset()
    assert policy.act(observations, infos).keys() == {"a", "b"}
    with pytest.raises(maddpg.MaddpgError, match="Pass the infos"):
        policy.act(observations)


class TwoMasks(probes.MaskInInfo):
    """The observation forbids nothing, so only the infos do."""

    seen = probes.MaskInObservation.seen

    def observe(self, agent):
        return {"observation": super().observe(agent), "action_mask": np.ones(3, np.int8)}


@pytest.mark.slow
def test_a_mask_in_the_observation_does_not_stand_in_for_one_in_the_infos():
    run = quick_train(TwoMasks, 16, {"train.eval_sample": True}).run_dir
    policy = maddpg.train(TwoMasks, resume=run, quiet=True).policy
    with pytest.raises(maddpg.MaddpgError, match="Pass the infos"):
        policy.act(TwoMasks().reset()[0])
    command("export", f"run={run}", "out=onnx")
    feed = {"observation.observation": np.zeros((50, 3), np.float32)}
    feed["observation.action_mask"] = np.int8([[1, 1, 0]] * 50)
    model = InferenceSession("onnx/a.onnx")
    assert {*model.run(None, feed | {"action_mask": np.int8([[0, 1, 1]] * 50)})[0]} == {1}
    with pytest.raises(ValueError, match="action_mask"):
        model.run(None, feed)

    class Twice(probes.MaskInObservation):
        def info(self, agent):
            return probes.MaskInInfo.info(self, agent)

    assert quick_train(Twice, 16).policy.act(Twice().reset()[0]).keys() == {"a", "b"}


def test_a_script_is_shown_its_masks_and_must_obey_them():
    def player(choose):
        return lambda seen, infos: {name: choose(infos[name]["action_mask"]) for name in seen}

    assert len(maddpg.evaluate(player(np.argmax), probes.MaskInInfo).scores) == 100
    with pytest.raises(maddpg.MaddpgError, match="which its mask forbids"):
        maddpg.evaluate(player(np.argmin), probes.MaskInInfo)


def test_coloured_noise_has_one_size_and_lasts_longer_in_each_further_environment():
    generator, noise = torch.Generator().manual_seed(0), torch.zeros(1, 3, 20_000)
    steps = [noise := coloured(noise, torch.randn(noise.shape, generator=generator)) for _ in "123"]
    assert torch.stack(steps).std(3).flatten().tolist() == pytest.approx([1] * 9, abs=0.03)
    correlations = (steps[1] * steps[2]).mean(2)[0].tolist()
    assert correlations == pytest.approx([0, 1 - 20**-0.5, 0.95], abs=0.03)

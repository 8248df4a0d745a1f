"""A policy knows the range of what it saw, and fails safe outside it."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

import maddpg
from maddpg import MaddpgError, Policy
from maddpg.acting.behaviour import random_actor
from maddpg.core.spaces.layout import Agent, Layout
from maddpg.core.tensor_files import TensorFile
from maddpg.data.moments import Moments
from maddpg.data.returns import ACTING
from maddpg.envs.protocol import Observation
from maddpg.export import model
from maddpg.networks.actor import Actor, Architecture
from tests.helpers import ROOT, command, quick_train, slow

FAULTS = np.nan, np.inf, -np.inf, 1e38, -9999
STICK, RNG = Box(np.float32([-2, 0]), np.float32([2, 1])), np.random.default_rng
USUAL = np.float32([20, 25_000, 1, 0, 5])  # a temperature, a power, a month, a flag and a setpoint


def unbounded(*shape):
    return Box(-np.inf, np.inf, shape)


def readings(count, seed=0):
    return np.float32(USUAL + RNG(seed).uniform(-1, 1, (count, 5)) * [3, 25_000, 0, 0, 1e-4])


def changed(column, value):
    return np.float32([value if index == column else x for index, x in enumerate(USUAL)])


def encoded(layout, copies):
    features = np.zeros((len(copies), layout.width("features")), np.float32)
    pixels = np.zeros(layout.width("pixels"), np.uint8)
    for row, seen in zip(features, copies, strict=True):
        for name, own in seen.items():
            layout[name].observation.encode(own, row[layout.span("features", name)], pixels)
    return Observation(features, np.array([[n in seen for n in layout.names] for seen in copies]))


def having_seen(observations, space=None, action=STICK, fallback=None, draws="", **plan):
    """A saved and loaded policy with random weights. Both its agents saw `observations`."""
    layout = Layout([Agent(name, space or unbounded(5), action) for name in "ab"])
    moments, columns = Moments(layout, 0), layout.columns("features", "ab").reshape(2, -1)
    moments.observe(encoded(layout, [dict.fromkeys("ab", each) for each in observations]))
    actor = Actor(layout.agents, Architecture([8], draws="everything", **plan), torch.Generator())
    actor.flat.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    if actor.input:
        actor.input.mean[:], actor.input.scale[:] = moments.mean_and_scale(columns)
    actor.set_range(lambda *pools: moments.ranges(columns, *pools))
    Policy([actor], {"all": ["a", "b"]}, {}, draws).save("policy")
    return Policy.load("policy", fallback=fallback)


def share_familiar(policy, env, episodes=3):
    flags = []
    for seed in range(episodes):
        observations, infos = env.reset(seed=1000 + seed)
        policy.reset()
        while env.agents:
            flags += policy.familiar(observations).values()
            observations, *_, infos = env.step(policy.act(observations, infos))
    return np.mean(flags)


@pytest.mark.parametrize("plan", [{}, {"shared": True, "ensemble": 2, "normalize": True}])
def test_faults_are_unfamiliar_in_every_input_and_form(plan):
    policy = having_seen(readings(300), **plan)
    faulty = [changed(column, value) for column in range(5) for value in FAULTS]
    rows = np.array([*readings(50, seed=1), *faulty, changed(0, 60), changed(2, 7)])
    expected = [True] * 50 + [False] * 27
    assert policy.familiar({"b": rows})["b"].tolist() == expected
    copies = [{"a": USUAL, "b": row} for row in rows]
    assert policy.familiar(copies) == [{"a": True, "b": flag} for flag in expected]
    assert policy.familiar({"a": faulty[0], "b": USUAL}) == {"a": False, "b": True}
    layout = Layout([Agent(name, unbounded(5), STICK) for name in ("b", "waits", "a")])
    flags = policy._familiar_rows(encoded(layout, copies), layout)
    assert flags.tolist() == [[flag, True, True] for flag in expected]


def test_one_glitch_does_not_become_familiar():
    policy = having_seen([*readings(300), changed(0, -9999), changed(3, 65535)], normalize=True)
    rows = np.array([USUAL, changed(0, -9999), changed(3, 65535)])
    assert policy.familiar({"a": rows})["a"].tolist() == [True, False, False]
    assert np.ptp(policy.act({"a": np.array([USUAL, changed(0, 22)])})["a"], axis=0).all()


@pytest.mark.parametrize("normalize", [False, True])
def test_inputs_that_hardly_varied_do_not_steer(normalize):
    seen = readings(600) * [1, 1e-4, 1, 1, 1]
    seen[-1, 2], usual = 2, changed(1, 2.5)  # the log's last row is in the next month
    policy = having_seen(seen, normalize=normalize)
    rows = usual + np.float32(np.diag([2, 0, 6, 1, 0.5]))
    moved = np.abs(policy.act({"a": rows})["a"] - policy.act({"a": usual})["a"]).max(1)
    assert moved[0] > 1e-3 and moved[1:].max() < (0.01 if normalize else 1e-5)
    assert moved[2:4].max() < 1e-6


@pytest.mark.parametrize("exported", [False, slow(True)])
def test_entities_may_be_padded_or_of_any_number_for_a_larger_team(exported):
    space = Dict(own=unbounded(1), cars=unbounded(2, 3), cars_mask=MultiBinary(2))

    def view(speeds, mask=None):
        cars, mask = np.float32(speeds).repeat(3).reshape(-1, 3), mask or [1] * len(speeds)
        return {"own": np.float32([1]), "cars": cars, "cars_mask": np.int8(mask)}

    seen = [view([100, 100]), view([100, 110])]
    policy = having_seen(seen, space, encoder="entities", entity_width=4, shared=True)
    views = [view([110, 100, 105]), view([]), view([100, -9999], [1, 0]), view([0, 105], [0, 1])]
    views += [view([100, 100, -9999]), view([100, np.nan], [1, 0]), view([np.inf])]
    expected = [True] * 4 + [False] * 3
    assert [each["c"] for each in policy.familiar([{"c": x} for x in views])] == expected
    if not exported:
        return
    command("export", "run=policy", "out=onnx")
    session = onnxruntime.InferenceSession("onnx/b.onnx")
    for each, flag in zip(views, expected, strict=True):
        action, familiar = session.run(None, {f"observation.{k}": x[None] for k, x in each.items()})
        assert familiar.tolist() == [flag] and STICK.contains(action[0])


def test_a_faulty_image_or_choice_goes_to_the_fallback():
    space = Tuple((Box(0, 1, (16, 16)), Discrete(3)))
    image = np.full((16, 16), 0.5, np.float32)
    policy = having_seen(
        [(image, 0), (image, 1)], space, Discrete(4), lambda seen: dict.fromkeys(seen, 3)
    )
    views = [(image * 2, 1), (image, 2), (image, -9999), (image * np.nan, 0), (image - 9999, 0)]
    copies = [{"a": view} for view in views]
    assert [each["a"] for each in policy.familiar(copies)] == [True] + [False] * 4
    assert policy.act(copies)[1:] == [{"a": 3}] * 4 and policy.fallbacks == 4


def test_an_agent_that_plays_at_random_is_held_to_its_space():
    policy = Policy([random_actor([Agent("a", Box(0, 1, (1,)), STICK)])], {"all": ["a"]}, {})
    flags = policy.familiar({"a": np.float32([[0.5], *zip(FAULTS)])})["a"]
    assert flags.tolist() == [True] + [False] * 5


def test_a_fallback_acts_agent_by_agent_and_the_memory_skips_its_steps():
    Path("rules.py").write_text("def safe(seen):\n    return {'a': [0.3, seen['b'][2] / 2]}\n")
    policy = having_seen(readings(300), fallback="rules.py:safe", memory=4, normalize=True)
    alone = Policy.load("policy")
    for fault in FAULTS:
        actions = policy.act({"a": changed(0, fault), "b": USUAL})
        np.testing.assert_array_equal(actions["a"], np.float32([0.3, 0.5]), strict=True)
        np.testing.assert_array_equal(actions["b"], alone.act({"b": USUAL})["b"])
    np.testing.assert_array_equal(policy.act({"a": USUAL})["a"], alone.act({"a": USUAL})["a"])
    assert (policy.fallbacks, alone.fallbacks) == (5, 0)


def test_a_class_sees_every_step_of_its_own_episode_and_the_infos():
    class Counter:
        steps = 0

        def __call__(self, observations, infos):
            self.steps += infos["a"]["stride"]
            assert infos["a"]["action_mask"].tolist() == [True] * 8 + [False]
            return {"a": self.steps}

    policy = having_seen(readings(300), action=Discrete(9), fallback=Counter)
    infos = {"a": {"stride": np.array([1, 2]), "action_mask": np.array([[1] * 8 + [0]] * 2)}}
    stuck = {"a": np.array([changed(0, -9999)] * 2)}
    policy.act({"a": readings(2)}, infos)
    assert policy.probabilities(stuck, infos)["a"].argmax(1).tolist() == [2, 4]
    assert policy.act(stuck, infos)["a"].tolist() == [2, 4]
    policy.reset(copies=[0])
    assert policy.act(stuck, infos)["a"].tolist() == [1, 6] and policy.fallbacks == 4
    with pytest.raises(MaddpgError, match="its mask forbids"):
        policy.act(stuck, infos)


def test_no_action_is_silently_nan():
    faulty = {"a": changed(0, np.nan)}
    policy = having_seen(readings(9), fallback=lambda seen: {"a": seen["a"][:2]})
    with pytest.raises(MaddpgError, match=r"gave 'a' the action .*nan"):
        policy.act(faulty)
    with pytest.raises(MaddpgError, match=r"not finite.*fallback=rule"):
        Policy.load("policy").act(faulty)
    actor = Actor(policy._actors[0].agents, Architecture([8], memory=2))  # with no range
    actor.flat.fill_(2)
    policy = Policy([actor], {"all": ["a", "b"]}, {})
    with pytest.raises(MaddpgError, match="no finite action"):
        policy.act({"a": np.float32([3e38, 3e38, 0, -3e38, -3e38])})
    assert np.isfinite(policy.act({"a": USUAL})["a"]).all()


@pytest.mark.parametrize("draws", ["", slow("ab")])
def test_an_exported_model_stays_within_its_bounds(draws, capfd):
    policy = having_seen(readings(300), memory=3, draws=draws)
    command("export", "run=policy", "out=onnx")
    rows = np.array([USUAL, *(changed(c, x) for c in range(5) for x in FAULTS), USUAL])
    memory = np.zeros((len(rows), 3), np.float32)
    memory[-1] = FAULTS[:3]
    session = onnxruntime.InferenceSession("onnx/b.onnx")
    actions, memory, familiar = session.run(None, {"observation": rows, "memory": memory})
    assert all(map(STICK.contains, actions)) and (np.abs(memory) <= 1).all()
    assert familiar.tolist() == [*policy.familiar({"b": rows[:-1]})["b"], False]
    assert "CastLike" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_model_that_passes_nan_on_is_not_written(monkeypatch):
    having_seen(readings(9), memory=3)
    monkeypatch.setattr(model, "_bounded", lambda x, bound: x)
    with pytest.raises(SystemExit, match="leaves its bounds on faulty inputs"):
        command("export", "run=policy", "out=onnx")


def test_a_run_gives_its_policy_a_range_that_a_next_run_inherits():
    first = quick_train("pendulum", 1600, {"agent.update_every": 64, "train.eval_episodes": 0})
    second = quick_train("pendulum", 8, {"train.eval_episodes": 0}, init=first.run_dir)
    for policy in (Policy.load(run.run_dir) for run in (first, second)):
        low, high = policy._actors[0].range.values[0, :2]
        assert low[:2].tolist() + high[:2].tolist() == pytest.approx([-1, -1, 1, 1], abs=0.01)
        assert share_familiar(policy, maddpg.envs.make("pendulum"), 1) == 1
        assert policy.familiar({"agent_0": np.float32([4, 0, 0])}) == {"agent_0": False}


def test_an_older_run_resumes_to_the_range_of_all_its_steps():
    run = Path(shutil.copytree(ROOT / "tests/fixtures/format_4/defaults/run", "run"))
    older = Policy.load(run)
    assert older._actors[0].range is None
    maddpg.train(None, 72, resume=run, quiet=True)
    policy = Policy.load(run / "policies/last")
    layout = Layout([policy._lookup.agent(name) for name in policy.agents])
    stored = next((ROOT / "tests/fixtures/format_4/defaults").glob("run/checkpoint/tensors*"))
    features = TensorFile(stored)["replay/features"].numpy()
    seen = Observation(features, TensorFile(stored)["replay/status"].numpy() == ACTING)
    assert policy._actors[0].range is not None and policy._familiar_rows(seen, layout).all()
    seen.features = features + 30
    assert (policy._familiar_rows(seen, layout) == ~seen.acting).all()


def test_the_shipped_policy_knows_its_court():
    policy = Policy.load("pretrained/tennis", fallback=lambda seen: dict.fromkeys(seen, (0, 0)))
    assert policy._actors[0].range is not None
    assert share_familiar(policy, maddpg.envs.make("tennis"), 1) >= 0.99
    assert not policy.act({"player_1": np.full(24, -9999, np.float32)})["player_1"].any()


def test_none_is_a_missing_reading():
    def rule(observations):
        return {name: [1, np.isnan(seen["x"][0])] for name, seen in observations.items()}

    usual = {"x": [1.0, 2.0], "mode": 0}
    policy = having_seen([usual], Dict(x=unbounded(2), mode=Discrete(2)), fallback=rule)
    missing = [usual | {"x": [None, 2.0]}, usual | {"x": None}, None, usual | {"mode": None}]
    envs = [{"a": each} for each in missing]
    assert policy.familiar([{"a": usual}, *envs]) == [{"a": True}] + [{"a": False}] * 4
    assert [each["a"].tolist() for each in policy.act(envs)] == [[1, 1]] * 3 + [[1, 0]]
    batched = {"x": np.array([[1.0, 2.0], [None, 2.0]]), "mode": np.zeros(2, int)}
    assert policy.familiar({"a": batched})["a"].tolist() == [True, False]

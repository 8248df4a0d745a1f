import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from scipy import stats

from maddpg import Policy
from maddpg.core.spaces.layout import Agent
from maddpg.core.spaces.tree import pick
from maddpg.export import model
from maddpg.export.write import file_names
from maddpg.networks.actor import Actor, Architecture
from maddpg.networks.distribution import Distribution
from tests.helpers import command, quick_train, slow

VECTOR, STICK = Box(-3, 3, (5,)), Box(np.float32([-2, 0]), np.float32([2, 1]))
MIXED = Dict(
    aim=Box(-1, 3, (2, 2), np.float64),
    buttons=MultiBinary((2, 2)),
    gear=Tuple((Discrete(3, start=-1), Box(0, 9, (2,), np.int32))),
    keys=MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 5]]),
)
CASES = {
    "continuous": (VECTOR, STICK, {"normalize": True}),
    "layer_norm": (VECTOR, STICK, {"norm": "layer", "shared": True, "identities": 2}),
    "batch_norm": (VECTOR, STICK, {"norm": "batch", "dropout": 0.5}),
    "ensemble": (VECTOR, STICK, {"ensemble": 3, "normalize": True}),
    "shared_ensemble": (VECTOR, STICK, {"ensemble": 2, "shared": True, "identities": 2}),
    "discrete": (Discrete(9, start=-4), Discrete(5, start=2), {}),
    "masked": (Dict(observation=VECTOR, action_mask=MultiBinary(6)), Discrete(6), {}),
    "masked_by_info": (VECTOR, MIXED, {}),
    "nested_mask": (
        Dict(x=VECTOR, action_mask=Dict([("b", Box(0, 1, (4,), np.int8)), ("a", MultiBinary(3))])),
        Dict(a=Discrete(3), aa=Discrete(2), ab=STICK, b=Discrete(4)),
        {},
    ),
    "nested": (
        Dict({"a.b": VECTOR, "a": Dict(b=Tuple((Discrete(3),))), "a.b.0": MIXED["keys"]}),
        MIXED,
        {"normalize": True},
    ),
    "image": (Box(0, 255, (12, 10, 3), np.uint8), STICK, {"normalize": True}),
    "atari_image": (Box(0, 255, (2, 40, 44), np.uint8), STICK, {"encoder": "nature"}),
    "several_images": (
        Tuple((Box(0, 1, (16, 18), np.float64), VECTOR, Box(0, 3, (9, 9, 2), np.uint8))),
        STICK,
        {"normalize": True},
    ),
}
RARE = ("ensemble", "batch_norm", "atari_image", "image", "masked", "shared_ensemble", "discrete")
RARE += ("several_images", "nested_mask", "layer_norm", "masked_by_info")
WITHOUT_TORCH = """
import pickle, sys, onnxruntime
file, feed = pickle.load(sys.stdin.buffer)
results = onnxruntime.InferenceSession(file).run(None, feed)
assert "torch" not in sys.modules and "maddpg" not in sys.modules
pickle.dump(results, sys.stdout.buffer)
"""


def make_actor(observation, action, names=("a", "b"), **shape):
    """Every tensor is moved off its initial value, so that leaving one out shows."""
    generator = torch.Generator().manual_seed(0)
    agents = [Agent(name, observation, action) for name in names]
    actor = Actor(agents, Architecture(hidden=[16, 12], **shape), generator)
    for name, tensor in actor.state().items():
        if not name.startswith("cnn") or name.endswith("bias"):
            spread = 1 / tensor.shape[1] ** 0.5 if name.endswith("weight") else 0.2
            tensor += spread * (2 * torch.rand(tensor.shape, generator=generator) - 1)
    if "input.scale" in actor.state():
        actor.state()["input.scale"][..., :1] = 8  # far enough to be clipped
    return actor


def export(folder, *actors, keys=(), **ways):
    policy = Policy(actors, {"all": [name for a in actors for name in a.names]}, {}, **ways)
    policy.save(folder)
    command("export", f"run={folder}", f"out={folder / 'onnx'}", *keys)
    return policy, json.loads((folder / "onnx/manifest.json").read_text())


@pytest.mark.parametrize("case", [slow(case) if case in RARE else case for case in CASES])
def test_onnx_agrees_with_the_policy_without_torch(tmp_path, case):
    observation, action, shape = CASES[case]
    policy, manifest = export(tmp_path, make_actor(observation, action, **shape))
    entry = manifest["agents"]["b"]
    file = str(tmp_path / "onnx" / entry["file"])
    onnx.checker.check_model(file, full_check=True)
    observation.seed(1)
    seen, actions, members = [observation.sample() for _ in range(40)], [], []
    masks = np.random.default_rng(1).integers(2, size=(40, 18), dtype=np.int8)
    for each, mask in zip(seen, masks, strict=True):
        policy.reset()
        members.append(policy._inference.members["b", 0] % entry["members"])
        infos = {"b": {"action_mask": mask}} if case == "masked_by_info" else None
        actions.append(policy.act({"b": each}, infos)["b"])
    feed = {
        port["name"]: np.array([pick(each, port["path"]) for each in seen], port["dtype"])
        for port in entry["inputs"]
        if port["path"] is not None
    }
    feed |= {"member": np.array(members)} if "ensemble" in case else {}
    feed |= {"action_mask": masks} if case == "masked_by_info" else {}
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH], input=pickle.dumps((file, feed)), capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    *got, familiar = pickle.loads(done.stdout)
    assert familiar.tolist() == [policy.familiar({"b": each})["b"] for each in seen]
    expected = [np.array([pick(a, p["path"]) for a in actions]) for p in entry["outputs"][:-1]]
    assert any(output.std(0).max() > 1e-3 for output in expected), "the actor ignores its input"
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_a_trained_run_exports_without_its_environment_and_skips_random_teams():
    quick_train("mpe/tag", run_dir="run", overrides={"teams.prey.agent": "random"})
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("mpe/simple_tag", "missing.py:make"))
    command("export", "run=run", "out=onnx")
    manifest = json.loads(Path("onnx/manifest.json").read_text())
    assert (manifest["format_version"], manifest["random_agents"]) == (1, ["agent_0"])
    assert sorted(file.stem for file in Path("onnx").glob("*.onnx")) == list(manifest["agents"])
    entry = manifest["agents"]["adversary_2"]
    assert [list(port.values()) for port in entry["inputs"] + entry["outputs"]] == [
        ["observation", "float32", ["batch", 16], [], False],
        ["action_mask", "int8", ["batch", 5], None, True],
        ["action", "int64", ["batch"], [], False],
        ["probabilities", "float32", ["batch", 5], None, False],  # opposed teams draw
        ["familiar", "bool", ["batch"], None, False],
    ]


def test_file_names_are_safe_and_distinct(tmp_path):
    names = ["../up", "a/b", "a_b", "A_B", "a_b-2", "NUL", "", "-rf", "é" * 300, "manifest.json"]
    _, manifest = export(tmp_path / "policy", make_actor(VECTOR, STICK, names, shared=True))
    files = [entry["file"] for entry in manifest["agents"].values()]
    assert len({file.lower() for file in files}) == len(names)
    assert set(tmp_path.rglob("*.onnx")) == {tmp_path / "policy/onnx" / file for file in files}
    assert files[:3] == ["___up.onnx", "a_b-3.onnx", "a_b.onnx"]
    assert files[5:8] == ["_NUL.onnx", "_.onnx", "_rf.onnx"]
    assert file_names(["Bob", "bob"]) == {"Bob": "Bob.onnx", "bob": "bob-2.onnx"}


def session(folder, agent):
    return onnxruntime.InferenceSession(folder / f"onnx/{agent}.onnx")


@pytest.mark.slow
def test_twins_draw_apart_in_every_session_and_call_and_a_seed_repeats_them(tmp_path):
    twins = make_actor(VECTOR, Discrete(3), shared=True, draws="everything")
    policy, manifest = export(tmp_path, twins, draws="ab")
    assert manifest["agents"]["a"]["draws"] is True
    feed = {"observation": np.zeros((1, 5), np.float32)}
    odds = policy.probabilities({"a": feed["observation"][0]})["a"]

    def moves(*agents):
        onnxruntime.set_seed(1)  # as two processes with one seed would
        sessions = [session(tmp_path, agent) for agent in agents]
        return np.array([[s.run(None, feed)[0][0] for s in sessions] for _ in range(3000)]).T

    (a, b, again), (alone,), (other,) = moves("a", "b", "a"), moves("a"), moves("b")
    for x, y in [(a, b), (a, again), (alone, other), (alone[:-1:2], alone[1::2])]:
        pairs = np.bincount(3 * x + y, minlength=9)
        expected = np.outer(odds, odds).ravel().astype(float)
        assert stats.chisquare(pairs, expected / expected.sum() * len(x)).pvalue > 1e-6
    assert (moves("a") == alone).all()
    np.testing.assert_allclose(session(tmp_path, "a").run(None, feed)[1], [odds], atol=1e-6)


@pytest.mark.slow
def test_a_masked_model_draws_every_kind_of_action_within_a_required_mask(tmp_path):
    action = Tuple((Discrete(3, start=4), MultiBinary(3), STICK))
    actor = make_actor(VECTOR, action, draws="everything", ensemble=2, memory=3)
    actor.log_std.data -= 1
    policy, manifest = export(tmp_path, actor, draws="ab", masked="b", ever_masked="a")
    assert not any(manifest["agents"][name]["inputs"][-1]["optional"] for name in "ab")
    policy._inference.members["b", 0], count = 1, 20_000
    one = {
        "observation": np.ones(5, np.float32),
        "member": np.int64(1),
        "memory": np.zeros(6, np.float32),
        "action_mask": np.int8([1, 0, 1, 0, -1, 1]),
    }
    feed, played = {name: np.array([x] * count) for name, x in one.items()}, session(tmp_path, "b")
    choice, bits, stick, _, odds, _ = played.run(None, feed)
    infos = {"b": {"action_mask": (np.int8([1, 0, 1]), np.int8([0, 1, 2]), None)}}
    expected = policy.probabilities({"b": one["observation"]}, infos)["b"]
    np.testing.assert_allclose(odds[0], expected, atol=1e-6)
    shares = np.hstack([choice[:, None] == [4, 5, 6], bits]).mean(0)
    assert shares[[1, 3, 4]].tolist() == odds[0, [1, 3, 4]].tolist() == [0, 0, 1]
    np.testing.assert_allclose(shares, expected, atol=0.02)
    likeliest = policy.act({"b": one["observation"]}, infos, sample=False)["b"][2]
    drawn, mean = (np.arctanh((x - [0, 0.5]) / [2, 0.5]) for x in (stick, likeliest))
    noise = (drawn - mean) / actor.log_std[3, 0, -2:].exp().detach().numpy()
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-6
    assert abs(np.corrcoef(noise.T)[0, 1]) < 0.04
    with pytest.raises(ValueError, match="action_mask"):
        played.run(None, {name: x for name, x in feed.items() if name != "action_mask"})


@pytest.mark.parametrize("sample", [False, slow(True)])
def test_sample_overrules_how_a_policy_was_saved(tmp_path, sample):
    actor, saved = make_actor(VECTOR, Discrete(3), "a", draws="choices"), "" if sample else "a"
    _, manifest = export(tmp_path, actor, draws=saved, keys=[f"sample={sample}"])
    outputs = [port.name for port in session(tmp_path, "a").get_outputs()]
    assert outputs == ["action", *["probabilities"] * sample, "familiar"]
    assert manifest["agents"]["a"]["draws"] is sample


def scaled_noise(self, logits, own, noise, drawn=model.Deployed._sampled):
    return logits + 0.7 * (drawn(self, logits, own, noise) - logits)


@pytest.mark.parametrize(
    ("action", "draws", "fault", "message"),
    [
        (STICK, "", ("_features", lambda x, space: -x), "differs from"),
        slow(Discrete(8), "", ("_features", lambda x, space: -x), "differs from"),
        slow(STICK, "ab", ("Deployed._sampled", scaled_noise), "samples otherwise"),
        *(
            slow(*case)
            for case in [
                (STICK, "ab", ("_features", lambda x, space: -x), "samples otherwise"),
                (Discrete(8), "ab", ("FORBIDDEN", -5.0), "plays what its mask forbids|samples"),
                (
                    Discrete(8),
                    "ab",
                    ("Distribution", lambda head, x, *rest: Distribution(head, -x, *rest)),
                    "in probabilities",
                ),
            ]
        ),
    ],
)
def test_a_model_that_disagrees_is_not_written(
    tmp_path, monkeypatch, action, draws, fault, message
):
    monkeypatch.setattr(f"{model.__name__}.{fault[0]}", fault[1])
    with pytest.raises(SystemExit, match=f"model of 'a'.* ({message})"):
        export(
            tmp_path, make_actor(VECTOR, action, normalize=True, draws="everything"), draws=draws
        )
    assert not (tmp_path / "onnx").exists()


def test_refusals_name_their_cause(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="plays at random"):
        export(tmp_path, make_actor(VECTOR, STICK, random=True))
    with pytest.raises(SystemExit, match="sample=true needs a stochastic policy"):
        export(tmp_path, make_actor(VECTOR, STICK), keys=["sample=true"])
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(SystemExit, match=r"needs onnxruntime.*\[export\]"):
        export(tmp_path, make_actor(VECTOR, STICK))

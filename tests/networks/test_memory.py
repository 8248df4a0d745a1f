"""agent.memory=gru: the unit itself, sequences from the replay, and a policy's state."""

import numpy as np
import onnxruntime
import pytest
import torch

import maddpg
from maddpg.benchmark.games import Recall
from maddpg.data import sequences
from maddpg.networks.gru import Gru
from tests import probes
from tests.helpers import build, command, first_algorithm, quick_train
from tests.learners import batch_at

GRU = {"agent.memory": "gru", "agent.memory_size": 8}


class Pauses(probes.Probe):
    """`b` sits out every third step."""

    length, done = 9, probes.UNIT

    def step(self, actions):
        self.time += 1
        self.draw()
        over = self.time == self.length
        shown = ["a"] if self.time % 3 == 2 else ["a", "b"]
        self.agents = [] if over else shown
        return (
            {name: self.observe(name) for name in shown},
            {name: float(action[0]) for name, action in actions.items()},
            dict.fromkeys(shown, over),
            dict.fromkeys(shown, False),
            {name: {} for name in shown},
        )


@pytest.mark.parametrize("sets", [1, 2])
def test_it_is_torchs_gru_in_values_and_gradients(sets):
    generator = torch.Generator().manual_seed(0)
    gru, x = Gru(sets, 3, 4, generator), torch.randn(2, 6, 5, 3, generator=generator)
    acting = torch.rand(2, 6, 5, 1, generator=generator) < 0.7
    weights = torch.randn(2, 6, 5, 4, generator=generator)
    ours = gru.unroll(x.flatten(1, 2), acting.flatten(1, 2), 5).view(2, 6, 5, 4)
    (ours * weights).sum().backward()

    cells = [torch.nn.GRUCell(3, 4) for _ in range(sets)]
    for number, cell in enumerate(cells):
        cell.weight_ih.data, cell.weight_hh.data = (
            w[number].detach().T.clone() for w in (gru.input.weight, gru.weight)
        )
        cell.bias_ih.data, cell.bias_hh.data = gru.input.bias[number, 0].detach(), torch.zeros(12)
    memory, stepped = [torch.zeros(5, 4)] * 2, torch.zeros(2, 5, 4)
    total = 0
    for time in range(6):
        for agent in range(2):
            moved = cells[agent % sets](x[agent, time], memory[agent])
            memory[agent] = torch.where(acting[agent, time], moved, memory[agent])
            total += (memory[agent] * weights[agent, time]).sum()
        stepped = gru(x[:, time], acting[:, time], stepped)
        torch.testing.assert_close(ours[:, time], torch.stack(memory))
        torch.testing.assert_close(stepped, torch.stack(memory))
    total.backward()
    for own, name in ((gru.weight, "weight_hh"), (gru.input.weight, "weight_ih")):
        torch.testing.assert_close(own.grad, torch.stack([getattr(c, name).grad.T for c in cells]))


@pytest.mark.parametrize(
    "settings", [{}, {"agent.share_parameters": True, "agent.ensemble": 2}], ids=str
)
def test_the_replay_recalls_the_memory_that_played(settings):
    exact = {"agent.noise": {"start": 0, "end": 0}, "agent.warmup_steps": 0, "env.num_envs": 3}
    parts = build(Pauses, GRU | exact | settings | {"agent.buffer_size": 500})
    learner = first_algorithm(parts)
    learner.actors[0].flat.normal_(0, 0.2, generator=torch.Generator().manual_seed(0))
    for _ in range(30):
        parts.step()
    (actor,), rows = learner.actors, learner.source.recent_rows(64, None, parts.context.rng)
    own = batch_at(learner, rows).of(learner.agent_groups.groups[0])
    acted, again = own.weights > 0, actor.logits(own.observations).tanh()
    assert acted.any(1).all() and not acted.all()
    torch.testing.assert_close(again[acted], own.actions[acted])
    forgotten = actor.logits(own.observations._replace(history=None)).tanh()
    assert (forgotten - own.actions)[acted].abs().max() > 0.01
    steps, _, at, *_ = own.next_observations.history
    assert torch.equal(steps.features[:, at], own.next_observations.features)


def test_every_step_of_an_episode_is_as_likely_to_be_in_a_sequence():
    replay = build(Recall, GRU | {"env.num_envs": 1}, steps=11).context.replay
    rng = np.random.default_rng(0)
    rows = sequences.around(replay.links, replay.uniform(40_000, rng), 8, rng)
    np.testing.assert_allclose(np.bincount(rows.ravel()) / rows.size, [1 / 11] * 11, rtol=0.04)


def test_the_burn_in_is_the_steps_before_in_the_same_episode():
    links = build(Recall, GRU | {"env.num_envs": 1}, steps=22).context.replay.links
    wanted = np.array([[7, 13], [6, 14]])  # the second episode begins in row 12
    rows, at = sequences.tape(links, wanted, -wanted, 3)
    assert rows.T.tolist() == [[3, 4, 5, 6, 7], [12, 13, 14, links.none, links.none]]
    assert (rows.ravel()[at] == wanted).all()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    shared = {"agent.share_parameters": True, "agent.agent_id": False, "agent.actor_lr": 0.01}
    return quick_train(Pauses, 200, GRU | shared, run_dir=tmp_path_factory.mktemp("gru")).run_dir


def test_a_policy_keeps_a_memory_for_each_agent_and_copy_until_reset(run):
    policy, (x, y, _) = maddpg.Policy.load(run), np.eye(3, dtype=np.float32)
    first, second = (policy.act({"a": x})["a"] for _ in range(2))
    assert first != second
    np.testing.assert_allclose([*policy.act({"b": x, "new": x}).values()], [first] * 2, 1e-5)
    policy.reset()
    policy.act([{"a": y}, {"a": x}])
    policy.reset(copies=[0])
    both = policy.act([{"a": x}, {"a": x}])
    np.testing.assert_allclose([each["a"] for each in both], [first, second], 1e-5)


@pytest.mark.slow
def test_the_onnx_model_takes_and_returns_the_memory(run):
    command("export", f"run={run}", "out=out")
    session, policy = onnxruntime.InferenceSession("out/a.onnx"), maddpg.Policy.load(run)
    memory = np.zeros((1, 8), np.float32)
    for seen in np.eye(3, dtype=np.float32)[[0, 2, 2, 1]]:
        feed = {"observation": seen[None], "memory": memory}
        action, memory = session.run(["action", "next_memory"], feed)
        np.testing.assert_allclose(action[0], policy.act({"a": seen})["a"], atol=1e-5)


def test_init_follows_the_policys_memory(run):
    assert quick_train(Pauses, 16, init=run).policy._actors[0].architecture.memory == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "steps"),
    [
        ("mappo", 12_000),
        ("maddpg", 20_000),
        ("qmix", 20_000),
    ],
)
def test_a_cue_is_recalled_with_a_memory_and_not_without(agent, steps):
    def score(memory):
        settings = {"agent.memory": memory, "train.eval_episodes": 50}
        if agent == "mappo":  # as this budget sets it after a probe
            settings["agent.rollout_steps"] = 256
        return maddpg.train(Recall, steps, agent=agent, overrides=settings, quiet=True).eval_score

    assert score("gru") >= 0.95
    assert score("none") < 0.35

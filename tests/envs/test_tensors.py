from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import maddpg
from maddpg.core.errors import EnvError
from maddpg.envs import survey
from maddpg.envs.protocol import BatchedEnv, Observation, Step
from tests.helpers import build, quick_train, slow, weights, whole_and_part


class Sums(BatchedEnv):
    """Each agent sees a number and the time. `a` is paid to repeat it, and `b` to give its sign."""

    agents = ("a", "b")

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.observation_spaces = dict.fromkeys(self.agents, spaces.Box(-9, 9, (2,)))
        self.action_spaces = {"a": spaces.Box(-2, 4, (1,)), "b": spaces.Discrete(3)}
        self.state_space = spaces.Box(-9, 9, (1,))
        self.number, self.time, self.length = np.zeros((3, num_envs, 1), np.float32)

    def reset(self, indices, seeds):
        self.number[indices, 0], self.length[indices, 0] = seeds % 7 / 4 - 0.8, 3 + seeds % 3
        self.time[indices] = 0
        return self.observe(indices)

    def step(self, actions):
        actions = self.take(actions)
        assert not actions[:, 3].any()  # it is masked
        self.time += 1
        right = np.where(self.number > 0, actions[:, 1:2], actions[:, 2:3])
        rewards = np.hstack([-abs(actions[:, :1] - self.number), right])
        over = (self.time >= self.length).repeat(2, 1)
        flags = map(self.give, (rewards, over & False, over))
        extras = {"metrics": {"time": self.give(self.time[:, 0])}}
        extras["costs"] = {"cost": self.give(abs(rewards))}
        return Step(self.observe(np.arange(self.num_envs)), *flags, **extras)

    def observe(self, indices):
        number, time = self.number[indices], self.time[indices]
        masks = np.tile([True, True, True, False], (len(indices), 1))
        return Observation(
            self.give(np.hstack([number, time, -number, time])),
            self.give((time < self.length[indices]).repeat(2, 1)),
            masks=self.give(masks),
            state=self.give(self.length[indices]),
        )

    def take(self, actions):
        assert isinstance(actions, np.ndarray)
        return actions

    def give(self, array):
        return array


class InTorch(Sums):
    def __init__(self, num_envs, device="cpu"):
        super().__init__(num_envs)
        self.device = torch.device(device)

    def take(self, actions):
        assert actions.device.type == self.device.type
        return np.array(actions.tolist(), np.float32)

    def give(self, array):
        return torch.tensor(array, device=self.device)


KINDS = InTorch, Sums
KEYS = {"env.num_envs": 5, "agent.critic_state": True, "env.limits.cost": 3}


@pytest.mark.parametrize("agent", ["maddpg", slow("mappo")])
def test_tensors_and_arrays_train_and_score_alike(agent):
    keys = KEYS | ({"agent.rollout_steps": 80} if agent == "mappo" else {})
    own, other = (quick_train(env, 200, keys, agent=agent) for env in KINDS)
    assert own.summary["updates"] and own.eval_score == pytest.approx(other.eval_score, rel=1e-4)


@pytest.mark.parametrize("agent", ["maddpg", "mappo"])
def test_no_observation_or_action_passes_through_numpy(agent, monkeypatch):
    keys = {"env.id": f"{__name__}:InTorch", "env.num_envs": 5}
    keys |= {"agent.rollout_steps": 80} if agent == "mappo" else {"agent.warmup_steps": 20}
    parts, to_numpy = build("custom", keys, agent=agent), torch.Tensor.numpy

    def refuse_rows(tensor, *args, **kwargs):
        """Observations, masks and actions have four columns. Flags and rewards have two."""
        assert tensor.ndim < 2 or tensor.shape[-1] != 4
        return to_numpy(tensor, *args, **kwargs)

    parts.algorithms["all"].returns.measure_delay = lambda: None  # it reads a sample, twice a run
    monkeypatch.setattr(torch.Tensor, "numpy", refuse_rows)
    with pytest.raises(AssertionError):
        np.asarray(torch.zeros(5, 4))
    for _ in range(20):
        parts.step()
        parts.learn()
    assert parts.algorithms["all"].updates[0] and parts.context.progress.episodes


def test_a_probe_tells_tensors_from_arrays():
    found = [survey.probe(survey.Plan(partial(env, 2), None, range(17), 600, ())) for env in KINDS]
    assert [(x.tensors, x.decided_by) for x in found] == [(True, "seed"), (False, "seed")]


@pytest.mark.slow
def test_a_run_on_tensors_resumes_exactly():
    whole, part = whole_and_part(lambda: quick_train(InTorch, 200, KEYS), 120)
    maddpg.train(InTorch, resume=part, quiet=True)
    assert weights(part) == weights(whole)


def rule(observations):
    return {name: x[:1] if name == "a" else int(x[0] > 0) for name, x in observations.items()}


@pytest.mark.parametrize(
    "keys",
    [
        {"init": rule},
        {"teams.a.script": rule},
        {"env.teams": {"one": ["a"], "other": ["b"]}},
        slow({"env.workers": 1}),
        {"env.max_steps": 2},
    ],
)
def test_what_needs_arrays_gets_them(keys):
    assert quick_train(InTorch, 200, keys).summary["updates"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda seen: {"features": seen.features.double()}, "float32 .* not float64 tensor"),
        (lambda seen: {"features": seen.features / 0}, "observation of 'a' is -?inf"),
        (lambda seen: {"masks": seen.masks.numpy()}, "masks must be a tensor"),
    ],
)
def test_faults_are_named(fault, message):
    class Faulty(InTorch):
        def observe(self, indices):
            seen = super().observe(indices)
            return Observation(**vars(seen) | fault(seen))

    with pytest.raises(EnvError, match=message):
        quick_train(Faulty, 40, {"train.eval_episodes": 0})

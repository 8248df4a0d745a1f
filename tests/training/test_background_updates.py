"""Updates that run beside the simulator give the same weights as on one core."""

import threading
import time

import numpy as np
import pytest
import torch

from maddpg.learning import compiling
from maddpg.native import stream
from tests import probes
from tests.helpers import QUICK, build, ending_at, first_algorithm, quick_train, slow, weights

COMPILED = {"train.compile": True, "train.eval_episodes": 0}


@pytest.mark.parametrize(
    ("env", "overrides"),
    [("tennis", {"agent.noise.kind": "ou"}), slow("mpe/spread", {"env.num_envs": 8})],
)
def test_cores_delays_reports_and_resumes_change_no_weight(env, overrides, monkeypatch):
    monkeypatch.setitem(compiling.ENOUGH_UPDATES, "cpu", 10)
    monkeypatch.setattr(compiling, "EAGER_SAMPLES", 128)
    run, threads = stream._run, set()

    def train(own=None, **arguments):
        settings = {"train.eval_episodes": 0} | overrides | (own or {})
        return quick_train(env, 400, settings, **arguments).run_dir

    def late(calls, programs, tensors, begin):
        threads.add(threading.current_thread())
        begin()
        time.sleep(0.003 * (threading.current_thread() is not threading.main_thread()))
        run(calls, programs, tensors, lambda: None)

    monkeypatch.setattr(stream, "_run", late)
    monkeypatch.setattr(stream, "_cores", lambda: 1)
    alone = weights(train())
    assert len(threads) == 1
    monkeypatch.setattr(stream, "_cores", lambda: 2)
    assert weights(train()) == alone
    assert len(threads) == 2
    with ending_at(200):
        part = train({"train.log_every": 24, "train.checkpoint_every": 56})
    assert weights(train(resume=part)) == alone


@pytest.mark.parametrize("overlap", [True, False])
def test_actions_lag_by_one_round_only_with_overlap(overlap):
    quiet = {"agent.noise.start": 0.0, "agent.noise.end": 0.0, "agent.random_warmup": False}
    fast = {"agent.normalize_observations": False, "agent.actor_lr": 0.1, "agent.overlap": overlap}
    parts = build("pendulum", QUICK | quiet | fast | {"agent.patient_actors": False}, steps=70)
    parts.collector.start_episodes()

    def greedy():
        return parts.collector.joint_behaviour.act(parts.collector.current, None).copy()

    before = greedy()
    parts.learn()
    after = greedy()
    parts.step()
    assert not np.allclose(before, after)
    assert np.array_equal(parts.collector.actions, before if overlap else after)


@pytest.mark.parametrize(
    ("env", "agent", "overrides"),
    [
        (probes.Unlike, "maddpg", {"agent.epsilon.start": 0.5, "agent.ensemble": 2}),
        (probes.MaskInInfo, "mappo", {"agent.memory": "gru", "agent.memory_size": 4}),
    ],
)
def test_compiled_actors_play_as_eager_ones_do(env, agent, overrides):
    warm = {"agent.random_warmup": False} if agent == "maddpg" else {}
    played = []
    for wanted in (False, True):
        parts = build(env, overrides | warm | {"train.compile": wanted}, agent)
        played.append([])
        for _ in range(6):
            first_algorithm(parts).actors[0].flat.mul_(1.5)  # compiled code must see this
            parts.step()
            played[-1].append(torch.tensor(parts.collector.actions))
        assert all(any(x.play._compiled.values()) == wanted for x in parts.context.behaviours)
    torch.testing.assert_close(*played)

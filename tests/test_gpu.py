import numpy as np
import pytest
import torch
from gymnasium import spaces

import maddpg
from maddpg.benchmark.bands import Cooling
from tests import probes
from tests.algorithms.test_algorithms import train
from tests.algorithms.test_learning import mean_return
from tests.envs.test_tensors import InTorch
from tests.helpers import build, first_algorithm, metrics, quick_train, weights, whole_and_part
from tests.learning import test_compile

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize(("agent", "probe"), [("matd3", probes.Nested), ("dqn", probes.Pixels)])
def test_it_learns_on_the_gpu(agent, probe, graph):
    result = maddpg.train(
        probe, 6000, agent=agent, device="cuda", overrides={"train.compile": graph}, quiet=True
    )
    assert mean_return(result.policy, probe) >= 0.9


@pytest.mark.parametrize("agent", ["mappo", "masac", "facmac", "qmix"])
def test_memory_entities_and_curiosity_run_on_the_gpu(agent):
    task = {"env.num_envs": 8, "env.kwargs.continuous_actions": agent != "qmix"}
    options = {"agent.memory": "gru", "agent.curiosity": 0.5, "device": "cuda"}
    assert train("mpe/spread", agent, overrides=task | options).summary["updates"]


def test_a_graph_replays_the_same_update():
    flats = []
    for graph in (False, True):
        parts = build("mpe/spread", {"device": "cuda", "train.compile": graph}, steps=10)
        for _ in range(10):
            first_algorithm(parts).step()
        flats.append(first_algorithm(parts).engine.step.state.targets)
    torch.testing.assert_close(*flats, atol=1e-4, rtol=0)


class Planes(probes.Probe):
    seen = spaces.Box(0, 2, (16, 16, 2))

    def observe(self, agent):
        return np.ones((16, 16, 2), np.float32)


CASES = test_compile.CASES | {"grid": (Planes, "maddpg", {})}


@pytest.mark.parametrize("case", CASES)
def test_eager_and_compiled_updates_agree_on_the_gpu(case):
    env, agent, overrides = CASES[case]
    test_compile.assert_both_learn_alike(env, agent, overrides | {"device": "cuda"})


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("env", ["mpe/spread", Planes])
def test_the_replay_is_on_the_gpu_and_an_update_never_waits_for_it(env, compiled):
    unpacked = {"agent.buffer_size": 20_000}  # a larger table of planes is kept on the host
    parts = build(env, unpacked | {"device": "cuda", "train.compile": compiled}, steps=10)
    assert parts.context.replay.tables["features"].is_cuda
    for _ in range(4):  # these send the input statistics, and record the graph
        first_algorithm(parts).step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        first_algorithm(parts).step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_gpu_run_resumes_on_the_cpu():
    run = quick_train("tennis", device="cuda").run_dir
    assert maddpg.train(steps=512, resume=run, device="cpu", quiet=True).summary["env_steps"] == 512


@pytest.mark.parametrize("agent", ["maddpg", "mappo"])
def test_a_gpu_run_resumes_exactly(agent):
    keys = {"env.num_envs": 4, "train.compile": False}
    whole, part = whole_and_part(lambda: train("mpe/spread", agent, 256, keys, device="cuda"), 128)
    maddpg.train(resume=part, quiet=True)
    assert weights(part) == weights(whole)


def idle(observations):
    return dict.fromkeys(observations, 0)


class Costly(probes.Probe):
    def info(self, agent):
        return {"cost": 1.0}


@pytest.mark.parametrize("agent", ["maddpg", "masac", "mappo"])
def test_a_rule_and_a_limit_run_on_the_gpu(agent):
    keys = {"env.limits.cost": 0.5}
    assert train(Costly, agent, 400, keys, device="cuda", init=idle).summary["updates"]


def test_self_play_runs_on_the_gpu():
    assert train("classic/tictactoe", "dqn", 400, device="cuda").summary["updates"]


@pytest.mark.parametrize("limits", [{}, {"env.limits.outside": 2.0}])
def test_a_model_is_unrolled_on_the_gpu(limits):
    keys = {"train.eval_episodes": 0, "train.log_every": 100} | limits
    run = maddpg.train(Cooling, 1200, init=Cooling.heuristic, device="cuda", overrides=keys).run_dir
    assert metrics(run)[-1]["horizon"] > 0


@pytest.mark.parametrize("agent", ["maddpg", "mappo"])
@pytest.mark.parametrize("env", [InTorch, "vmas/balance"])
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_simulator_on_the_gpu_trains_and_resumes_exactly(agent, env, device):
    keys = {"env.kwargs.device": "cuda", "env.num_envs": 64, "train.compile": False}
    whole, part = whole_and_part(lambda: train(env, agent, 4096, keys, device=device), 2048)
    maddpg.train(env, resume=part, quiet=True)
    assert weights(part) == weights(whole)

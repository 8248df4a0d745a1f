import pytest
import torch

import maddpg
from tests import probes
from tests.helpers import build, first_algorithm, quick_train
from tests.test_algorithms import train
from tests.test_learning import mean_return

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize(("agent", "probe"), [("matd3", probes.Nested), ("dqn", probes.Pixels)])
def test_it_learns_on_the_gpu(agent, probe, graph):
    result = maddpg.train(
        probe, 6000, agent=agent, device="cuda", overrides={"train.cuda_graph": graph}, quiet=True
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


def test_the_replay_is_on_the_gpu_and_an_update_never_waits_for_it():
    parts = build("mpe/spread", {"device": "cuda"}, steps=10)
    assert parts.context.replay.tables["features"].is_cuda
    first_algorithm(parts).step()  # this one also sends the input statistics
    torch.cuda.set_sync_debug_mode("error")
    try:
        first_algorithm(parts).step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_gpu_run_resumes_on_the_cpu():
    run = quick_train("tennis", device="cuda").run_dir
    assert maddpg.train(steps=512, resume=run, device="cpu", quiet=True).summary["env_steps"] == 512

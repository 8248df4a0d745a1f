"""Choosing a device, and refusing what does not fit on it. The GPUs here are mocks."""

import resource

import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces

from maddpg import MaddpgError
from maddpg.core.spaces.layout import Agent
from maddpg.networks import devices
from maddpg.networks.grid import Grid
from tests import probes
from tests.helpers import build, command, quick_train


@pytest.fixture
def a_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


def test_auto_keeps_small_updates_on_the_cpu_and_says_so(a_card, capsys):
    command("train", "env=tennis", "train.steps=8", "train.eval_episodes=0")
    assert "Device: cpu (updates this small" in capsys.readouterr().out


def test_auto_takes_a_card_only_if_it_runs_this_torch(a_card, monkeypatch):
    def no_kernel(*shape, device):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(torch, "ones", lambda *shape, device: torch.zeros(shape))
    assert devices.choose_device("auto", 1e10)[0].type == "cuda"
    monkeypatch.setattr(torch, "ones", no_kernel)
    device, reason = devices.choose_device("auto", 1e10)
    assert device.type == "cpu" and "no kernel image" in reason
    with pytest.raises(MaddpgError, match="device=cuda, but the GPU cannot run this torch"):
        devices.choose_device("cuda", 1e10)


def test_torchs_cached_gpu_memory_counts_as_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (100, 1000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 700)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 200)
    assert devices.free_memory(torch.device("cuda")) == 600


def test_critics_whose_input_layers_would_not_fit_are_refused(monkeypatch):
    class Crowded(probes.Probe):
        possible_agents, seen = [f"a{i}" for i in range(1000)], spaces.Box(0, 1, (100,))

    monkeypatch.setattr(devices.memory, "available", lambda: 32e9)
    with pytest.raises(MaddpgError, match=r"needs over [\d,]+ GB for 1000 agents.*invariant"):
        quick_train(Crowded, overrides={"env.num_envs": 1, "agent.critic": "mlp"})


class Swarm(probes.Probe):
    seen = spaces.Dict({"others": spaces.Box(-1, 1, (1000, 3))})

    def observe(self, agent):
        return {"others": np.ones((1000, 3), np.float32)}


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        ({"agent.buffer_size": 100_000}, "agent.buffer_size"),
        (
            {
                "agent.buffer_size": 100,
                "agent.encoder": "entities",
                "env.entities.others.position": [0, 1],
            },
            "agent.nearest",
        ),
    ],
)
def test_what_would_pass_the_limit_on_address_space_is_refused(overrides, advice):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9, before[1]))
    try:
        with pytest.raises(MaddpgError, match=advice):
            build(Swarm, overrides)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def test_a_grid_takes_its_index_along_and_does_not_store_it():
    codec = Agent("a", spaces.Box(0, 2, (16, 16, 2)), spaces.Discrete(2)).observation
    grid = Grid(codec, 1, None).to("meta")
    plain = [x for part in grid.modules() for x in vars(part).values() if torch.is_tensor(x)]
    assert plain and all(x.is_meta for x in plain)
    assert all(x.is_floating_point() for x in grid.buffers())

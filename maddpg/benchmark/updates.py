"""How long an update takes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from maddpg.benchmark.config import BenchmarkConfig
from maddpg.benchmark.plain import PlainMaddpg, plain_mlp
from maddpg.benchmark.timing import (
    Row,
    learner,
    median_seconds,
    milliseconds,
    peers,
    take_turns,
)
from maddpg.core.checks import flatten
from maddpg.learning.off_policy import OffPolicy
from maddpg.networks.linear import linear

TEAM_SIZES = (6, 12, 24, 48)


def update(config: BenchmarkConfig) -> list[Row]:
    """The paper's unshared 64x64 networks on spread."""
    compiled: dict[str, Any] = {"train.compile": True} | dict(flatten(config.overrides))
    own = {"agent.actor_network": plain_mlp, "agent.critic_network": plain_mlp}
    variants = {"ours": compiled, "ours, eager": {}, "ours, a user's MLP": compiled | own}
    ours = {name: learner(config, overrides) for name, overrides in variants.items()}
    eager = ours["ours, eager"]
    widths, rng = eager.context.layout.agents[0].widths, eager.context.rng
    plain = PlainMaddpg(
        config.agents, widths["features"], widths["actions"], eager.settings, eager.device
    )

    def plain_update() -> None:
        plain.update(eager.sample(eager.replay.uniform(config.batch, rng), eager.rule, rng))

    works = {name: each.step for name, each in ours.items()} | {"plain": plain_update}
    contenders = {name: milliseconds(work, config) for name, work in works.items()}
    times = take_turns(contenders | peers(config, "update", "ms_per_update"), config)
    rows: list[Row] = [
        {"update by": name, "ms": ms, "x ours": ms / times["ours"]} for name, ms in times.items()
    ]
    with FlopCounterMode(display=False) as counter:
        eager.step()
    peak, flops = _matmul_peak(eager.device), counter.get_total_flops() / times["ours"] * 1e3
    rows[0] |= {"peak GFLOP/s": peak / 1e9, "share of peak": flops / peak}
    return rows


def scaling(config: BenchmarkConfig) -> list[Row]:
    """The invariant critic as the team grows."""
    invariant: dict = {
        "agent.critic": "invariant",
        "agent.encoder": "auto",
        "agent.hidden": [128, 128],
    }
    invariant |= {"agent.mixer": "none", "agent.buffer_size": 4 * config.batch + 1000}
    runs = {n: learner(config, invariant | {"env.kwargs.N": n}, "maddpg") for n in TEAM_SIZES}
    times = _times(runs, config)
    rows = []
    for agents, parts in runs.items():
        width = parts.context.layout.width
        megabytes = 4e-6 * config.batch * (2 * width("features") + width("actions") + 2 * agents)
        ms = times[str(agents)]
        rows.append(
            {"agents": agents, "ms": ms, "batch MB": megabytes, "ms per MB": ms / megabytes}
        )
    return rows


def entities(config: BenchmarkConfig) -> list[Row]:
    """Spread's own networks, with 24 agents and with 96."""
    small = replace(config, batch=32)
    settings = {"agent.buffer_size": 1000} | dict(flatten(config.overrides))
    times = _times(
        {n: learner(small, settings | {"env.kwargs.N": n}, "maddpg") for n in (24, 96)}, config
    )
    return [{"agents": n, "ms": ms, "x 24": ms / times["24"]} for n, ms in times.items()]


def priority(config: BenchmarkConfig) -> list[Row]:
    """Prioritised against uniform replay, with the largest of `steps` stored."""
    stored = max(config.steps)
    sizes = {"agent.buffer_size": stored, "env.num_envs": min(1024, stored // 4)}
    kinds = {"uniform": sizes, "prioritised": sizes | {"agent.priority.enabled": True}}
    times = _times({n: learner(config, keys, stored=stored) for n, keys in kinds.items()}, config)
    return [{"replay": n, "ms": ms, "x uniform": ms / times["uniform"]} for n, ms in times.items()]


def _times(learners: Mapping[Any, OffPolicy], config: BenchmarkConfig) -> dict[str, float]:
    return take_turns({str(n): milliseconds(x.step, config) for n, x in learners.items()}, config)


def _matmul_peak(device: torch.device) -> float:
    """fp32 FLOP/s of one large product, by the faster of our kernel and torch's."""
    side = 8192 if device.type == "cuda" else 1024
    x = torch.randn(1, side, side, device=device)
    kernels = (lambda: x @ x, lambda: linear(x, x, x[:, :1]))
    return 2 * side**3 / min(median_seconds(kernel, 0.2) for kernel in kernels)

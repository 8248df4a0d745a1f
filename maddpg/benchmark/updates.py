"""How long an update takes."""

import math
from dataclasses import replace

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
    spread,
    take_turns,
)
from maddpg.core.checks import flatten
from maddpg.networks.linear import linear
from maddpg.training.assembly import Assembly

TEAM_SIZES = (6, 12, 24, 48)


def update(config: BenchmarkConfig) -> list[Row]:
    """The paper's unshared 64x64 networks on spread."""
    variants: dict[str, dict] = {
        "ours": {},
        "ours, bf16": {"agent.precision": "bf16"},
        "ours, a user's MLP": {"agent.actor_network": plain_mlp, "agent.critic_network": plain_mlp},
    }
    ours = {name: spread(config, overrides) for name, overrides in variants.items()}
    parts = ours["ours"]
    algorithm = learner(parts)
    replay, settings, rng = algorithm.replay, algorithm.settings, parts.context.rng
    if replay.device.type == "cuda":
        ours["ours, CUDA graph"] = spread(config, {"train.cuda_graph": True})
    widths = parts.context.layout.agents[0].widths
    plain = PlainMaddpg(
        config.agents, widths["features"], widths["actions"], settings, replay.device
    )

    def plain_update() -> None:
        rows = replay.uniform(config.batch, rng)
        plain.update(replay.gather(algorithm.draw(rows, algorithm.rule, rng)))

    contenders = {name: milliseconds(learner(run).step, config) for name, run in ours.items()}
    contenders["plain"] = milliseconds(plain_update, config)
    times = take_turns(contenders | peers(config, "update", "ms_per_update"), config)
    rows: list[Row] = [
        {
            "update by": name,
            "ms": ms,
            "x ours": ms / times["ours"],
            "x bf16": ms / times["ours, bf16"],
        }
        for name, ms in times.items()
    ]
    peak = _matmul_peak(replay.device)
    rows[0] |= {
        "peak GFLOP/s": peak / 1e9,
        "share of peak": _flops(parts) / times["ours"] * 1e3 / peak,
    }
    return rows


def scaling(config: BenchmarkConfig) -> list[Row]:
    """The invariant critic as the team grows."""
    invariant: dict = {
        "agent.critic": "invariant",
        "agent.encoder": "auto",
        "agent.hidden": [128, 128],
    }
    invariant |= {"agent.mixer": "none", "agent.buffer_size": 4 * config.batch + 1000}
    runs = {n: spread(config, invariant | {"env.kwargs.N": n}, "maddpg") for n in TEAM_SIZES}
    times = take_turns(
        {str(n): milliseconds(learner(r).step, config) for n, r in runs.items()}, config
    )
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
    runs = {n: spread(small, settings | {"env.kwargs.N": n}, "maddpg") for n in (24, 96)}
    times = take_turns(
        {str(n): milliseconds(learner(r).step, config) for n, r in runs.items()}, config
    )
    return [{"agents": n, "ms": ms, "x 24": ms / times["24"]} for n, ms in times.items()]


def priority(config: BenchmarkConfig) -> list[Row]:
    """Prioritised against uniform replay, with the largest of `steps` stored."""
    stored = max(config.steps)
    runs = {}
    for name in ("uniform", "prioritised"):
        overrides = {"agent.priority.enabled": name != "uniform", "agent.buffer_size": stored}
        runs[name] = parts = spread(config, overrides | {"env.num_envs": min(1024, stored // 4)})
        while len(learner(parts).replay) < stored:
            parts.step()
    times = take_turns({n: milliseconds(learner(r).step, config) for n, r in runs.items()}, config)
    return [{"replay": n, "ms": ms, "x uniform": ms / times["uniform"]} for n, ms in times.items()]


def _flops(parts: Assembly) -> int:
    def onednn(x: torch.Size, weight: torch.Size, *others: object, out_shape: torch.Size) -> int:
        return 2 * math.prod(out_shape) * math.prod(weight[1:])

    known = {torch.ops.aten.mkldnn_convolution: onednn}  # torch does not count it
    with FlopCounterMode(display=False, custom_mapping=known) as counter:
        learner(parts).step()
    return counter.get_total_flops()


def _matmul_peak(device: torch.device) -> float:
    """fp32 FLOP/s of one large product, by the faster of our kernel and torch's."""
    side = 8192 if device.type == "cuda" else 1024
    x = torch.randn(1, side, side, device=device)
    kernels = (lambda: x @ x, lambda: linear(x, x, x[:, :1]))
    return 2 * side**3 / min(median_seconds(kernel, 0.2) for kernel in kernels)

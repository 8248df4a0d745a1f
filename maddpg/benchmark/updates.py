"""How long an update takes."""

from dataclasses import replace
from typing import Any

from torch.utils.flop_counter import FlopCounterMode

from maddpg.benchmark.config import BenchmarkConfig
from maddpg.benchmark.plain import PlainMaddpg, plain_mlp
from maddpg.benchmark.timing import Row, compare, milliseconds, peers, spread
from maddpg.core.checks import flatten
from maddpg.learning.off_policy import OffPolicy

TEAM_SIZES = (6, 12, 24, 48)


def update(config: BenchmarkConfig) -> list[Row]:
    """The paper's unshared 64x64 networks on spread."""
    compiled: dict[str, Any] = {"train.compile": True} | config.overrides
    own = {"agent.actor_network": plain_mlp, "agent.critic_network": plain_mlp}
    plainly = {"train.compile": False}
    variants = {"ours": compiled, "ours, eager": plainly, "ours, a user's MLP": compiled | own}
    ours = {name: _learner(config, overrides) for name, overrides in variants.items()}
    eager = ours["ours, eager"]
    widths, rng = eager.context.layout.agents[0].widths, eager.context.rng
    plain = PlainMaddpg(
        config.agents, widths["features"], widths["actions"], eager.settings, eager.device
    )

    def plain_update() -> None:
        plain.update(eager.source.sample(config.batch, rng))

    works = {name: each.step for name, each in ours.items()} | {"plain": plain_update}
    contenders = {name: milliseconds(work, config) for name, work in works.items()}
    contenders |= peers(config, "update", "ms_per_update")
    rows = compare("update by", "ms", contenders, config)
    with FlopCounterMode(display=False) as counter:
        eager.step()
    rows[0]["GFLOP/s"] = counter.get_total_flops() / rows[0]["ms"] / 1e6
    return rows


def scaling(config: BenchmarkConfig) -> list[Row]:
    """The invariant critic as the team grows."""
    agent = {"critic": "invariant", "encoder": "auto", "hidden": [128, 128], "mixer": "none"}
    keys = dict(flatten({"agent": agent})) | {"agent.buffer_size": 4 * config.batch + 1000}
    teams = {n: _learner(config, keys | {"env.kwargs.N": n}, agent="maddpg") for n in TEAM_SIZES}
    rows = _compare("agents", teams, config)
    for row, (agents, learner) in zip(rows, teams.items(), strict=True):
        width = learner.context.layout.width
        megabytes = 4e-6 * config.batch * (2 * width("features") + width("actions") + 2 * agents)
        row |= {"batch MB": megabytes, "ms per MB": row["ms"] / megabytes}
    return rows


def entities(config: BenchmarkConfig) -> list[Row]:
    """Spread's own networks, with 24 agents and with 96."""
    small, keys = replace(config, batch=32), {"agent.buffer_size": 1000} | config.overrides
    teams = {n: _learner(small, keys | {"env.kwargs.N": n}, agent="maddpg") for n in (24, 96)}
    return _compare("agents", teams, config)


def priority(config: BenchmarkConfig) -> list[Row]:
    """Prioritised against uniform replay, with the largest of `steps` stored."""
    stored = max(config.steps)
    sizes = {"agent.buffer_size": stored, "env.num_envs": min(1024, stored // 4)}
    kinds = {"uniform": sizes, "prioritised": sizes | {"agent.priority.enabled": True}}
    learners = {name: _learner(config, keys, stored=stored) for name, keys in kinds.items()}
    return _compare("replay", learners, config)


def _learner(config: BenchmarkConfig, overrides: dict, **options: Any) -> OffPolicy:
    """As no round ever falls due, its `step` is one update, sampling included."""
    parts = spread(config, {"agent.update_every": 10**9, **overrides}, **options)
    (algorithm,) = parts.algorithms.values()
    assert isinstance(algorithm, OffPolicy)
    return algorithm


def _compare(title: str, learners: dict[Any, OffPolicy], config: BenchmarkConfig) -> list[Row]:
    contenders = {str(name): milliseconds(each.step, config) for name, each in learners.items()}
    return compare(title, "ms", contenders, config)

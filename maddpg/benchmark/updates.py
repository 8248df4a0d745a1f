"""How long an update takes."""

from dataclasses import replace
from typing import Any

from torch.utils.flop_counter import FlopCounterMode

from maddpg.benchmark.config import BenchmarkConfig
from maddpg.benchmark.plain import PlainMaddpg, plain_mlp
from maddpg.benchmark.timing import Contender, Row, compare, milliseconds, peers, spread
from maddpg.core.checks import flatten
from maddpg.envs.factory import make_batched
from maddpg.learning.off_policy import OffPolicy
from maddpg.settings import resolve
from maddpg.training.assembly import assemble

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


def messages(config: BenchmarkConfig) -> list[Row]:
    """Compiled updates of 128 samples, with each algorithm's own networks."""
    talking, rows = {"agent.communication": "attention"}, list[Row]()
    for agent in config.algorithms or ["maddpg", "masac", "mappo", "qmix"]:
        task = {"env.id": "mpe/simple_spread", "env.kwargs.N": config.agents}
        kinds = {"silent": task, "talking": task | talking}
        updates = {name: _update(config, agent, keys) for name, keys in kinds.items()}
        rows += [{"agent": agent} | row for row in compare("team", "ms", updates, config)]
    large = talking | {"env.id": "maddpg.benchmark.teams:Relay", "env.kwargs.heard": 8}
    large |= {"agent.share_parameters": True, "agent.critic": "options"}
    sizes = {str(n): _update(config, "maddpg", large | {"env.kwargs.agents": n}) for n in (24, 96)}
    return rows + [{"agent": "maddpg"} | row for row in compare("team", "ms", sizes, config)]


def _update(config: BenchmarkConfig, agent: str, keys: dict[str, Any]) -> Contender:
    """It times a round, sampling included, so that those which move no actor count too."""
    on_policy, count = agent == "mappo", 4
    keys = keys | {"device": config.device, "train.compile": True}
    if on_policy:
        keys |= {"agent.rollout_steps": 128 * count, "agent.epochs": 1, "agent.minibatches": count}
    else:
        keys |= {"agent.update_every": 10**9, "agent.buffer_size": 1000}
    run = resolve.compose("custom", agent, None, keys | config.overrides)
    parts = assemble(run, make_batched(run.env))
    while parts.collector.progress.steps < 128 * count:
        parts.step()
    learner: Any = next(iter(parts.algorithms.values()))
    if on_policy:
        learner.source.assess()

    def work() -> object:
        return learner.improve(count) if on_policy else [learner.step() for _ in range(count)]

    return lambda: milliseconds(work, config)() / count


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

"""Environment steps a second."""

import time
from contextlib import ExitStack, closing
from typing import Any

from gymnasium import Wrapper, make

from maddpg import envs
from maddpg.benchmark.config import BenchmarkConfig
from maddpg.benchmark.timing import Contender, Row, compare, peers, rate, spread, take_turns
from maddpg.envs.factory import make_batched
from maddpg.settings import resolve
from maddpg.training.assembly import Assembly, assemble

EPISODE = 25  # spread's length. Timing whole episodes counts their resets
SLOW_STEP_SECONDS = 0.005
BENCHMARL_MAPPO = {
    "env.id": "vmas/balance",
    "env.kwargs.n_agents": 4,
    "env.kwargs.max_steps": 100,
    "env.num_envs": 10,
    "agent.hidden": [256, 256],
    "agent.activation": "tanh",
    "agent.actor_norm": "none",
    "agent.critic_norm": "none",
    "agent.rollout_steps": 6000,
    "agent.epochs": 45,
    "agent.minibatches": 15,
    "agent.max_kl": None,
    "agent.share_parameters": True,
    "agent.agent_id": False,
    "agent.team_reward": True,
}


def loop(config: BenchmarkConfig) -> list[Row]:
    """Collection and updates together, on the paper's schedule."""
    parts = spread(config, {"train.compile": True} | config.overrides)
    return _beside_peers("loop of", "e2e", _rate(parts, EPISODE, config, learn=True), config)


def mappo(config: BenchmarkConfig) -> list[Row]:
    """Collection and updates together, on VMAS balance, with BenchMARL's default settings."""
    settings = BENCHMARL_MAPPO | {"device": config.device, "train.compile": True}
    run = resolve.compose("custom", "mappo", None, settings | config.overrides)
    parts, steps = assemble(run, make_batched(run.env)), run.agent["rollout_steps"]
    ours = _rate(parts, steps // run.env.num_envs, config, learn=True)
    return _beside_peers("MAPPO of", "mappo", ours, config)


def collect(config: BenchmarkConfig) -> list[Row]:
    """Acting, stepping and storing, beside mpe2 stepped alone with ready-made actions."""
    env, episodes = envs.make("mpe/spread", N=config.agents), 8
    actions = {name: env.action_space(name).sample() for name in env.possible_agents}

    def bare() -> None:
        for seed in range(episodes):
            env.reset(seed=seed)
            while env.agents:
                env.step(actions)

    real = spread(config, {"env.vectorized": False, "env.num_envs": episodes})
    contenders = {
        "bare": rate(bare, EPISODE * episodes, config),
        "ours on mpe2": _rate(real, EPISODE, config),
        "ours, vectorized": _rate(spread(config, {}), EPISODE, config),
    }
    return compare("collection", "steps/s", contenders, config)


def workers(config: BenchmarkConfig) -> list[Row]:
    """One worker process against two, on an environment that computes for 5 ms a step."""
    return _compare_workers({"one": {"env.workers": 1}, "two": {}}, config)


def ray(config: BenchmarkConfig) -> list[Row]:
    """Two Ray actors against two worker processes, on that same slow environment."""
    return _compare_workers({"processes": {}, "ray": {"env.workers_on": "ray"}}, config)


def _rate(parts: Assembly, steps: int, config: BenchmarkConfig, learn: bool = False) -> Contender:
    def work() -> None:
        for _ in range(steps):
            parts.step()
            if learn:
                parts.learn()

    return rate(work, steps * parts.collector.env.num_envs, config)


def _beside_peers(title: str, what: str, ours: Contender, config: BenchmarkConfig) -> list[Row]:
    rates = take_turns({"ours": ours} | peers(config, what, "steps_per_s"), config)
    return [{title: n, "steps/s": r, "ours is x": rates["ours"] / r} for n, r in rates.items()]


def _compare_workers(settings: dict[str, dict[str, Any]], config: BenchmarkConfig) -> list[Row]:
    with ExitStack() as stack:
        contenders = {}
        for name, own in settings.items():
            run = resolve.compose("custom", None, None, {"env.workers": 2, "device": "cpu"} | own)
            env = stack.enter_context(closing(make_batched(run.env, _slow_pendulum)))
            contenders[name] = _rate(assemble(run, env), 1, config)
        return compare("workers", "steps/s", contenders, config)


def _slow_pendulum() -> Wrapper:
    class Slow(Wrapper):
        def step(self, action: Any) -> Any:
            end = time.thread_time() + SLOW_STEP_SECONDS
            while time.thread_time() < end:
                pass
            return super().step(action)

    return Slow(make("Pendulum-v1"))

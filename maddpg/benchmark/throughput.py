"""Environment steps a second."""

import time
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from gymnasium import Wrapper, make

from maddpg.benchmark.config import BenchmarkConfig
from maddpg.benchmark.timing import Row, peers, rate, spread, take_turns
from maddpg.core.checks import flatten, merge
from maddpg.envs.factory import make_batched, make_parallel
from maddpg.settings import resolve
from maddpg.training.assembly import Assembly, assemble

EPISODE = 25  # spread's length. Timing whole episodes counts their resets
SLOW_STEP_SECONDS = 0.005


def loop(config: BenchmarkConfig) -> list[Row]:
    """Collection and updates together, on the paper's schedule."""
    parts = spread(config, {"train.compile": True} | dict(flatten(config.overrides)))

    def episodes() -> None:
        for _ in range(EPISODE):
            parts.step()
            parts.learn()

    ours = rate(episodes, EPISODE * parts.collector.env.num_envs, config)
    rates = take_turns({"ours": ours} | peers(config, "e2e", "steps_per_s"), config)
    return [{"loop of": n, "steps/s": r, "ours is x": rates["ours"] / r} for n, r in rates.items()]


def mappo(config: BenchmarkConfig) -> list[Row]:
    """Collection and updates together, on VMAS balance, with BenchMARL's default settings."""
    task = {"id": "vmas/balance", "kwargs": {"n_agents": 4, "max_steps": 100}, "num_envs": 10}
    layers = {"hidden": [256, 256], "activation": "tanh", "critic_norm": "none"}
    rounds = {"rollout_steps": 6000, "epochs": 45, "minibatches": 15}
    agent = layers | rounds | {"share_parameters": True, "agent_id": False, "team_reward": True}
    settings = {"env": task, "agent": agent, "device": config.device, "train": {"compile": True}}
    run = resolve.compose("custom", "mappo", None, merge(settings, config.overrides))
    parts = assemble(run, make_batched(run.env))

    def one_round() -> None:
        for _ in range(run.agent["rollout_steps"] // run.env.num_envs):
            parts.step()
            parts.learn()

    ours = rate(one_round, run.agent["rollout_steps"], config)
    rates = take_turns({"ours": ours} | peers(config, "mappo", "steps_per_s"), config)
    return [{"MAPPO of": n, "steps/s": r, "ours is x": rates["ours"] / r} for n, r in rates.items()]


def collect(config: BenchmarkConfig) -> list[Row]:
    """Acting, stepping and storing, beside mpe2 stepped alone with ready-made actions."""
    real, vectorized = (
        spread(config, {"env.vectorized": False, "env.num_envs": 8}),
        spread(config, {}),
    )
    env = make_parallel(
        resolve.compose("mpe/spread", None, None, {"env.kwargs.N": config.agents}).env
    )
    actions = {name: env.action_space(name).sample() for name in env.possible_agents}

    def bare() -> None:
        for seed in range(real.collector.env.num_envs):
            env.reset(seed=seed)
            while env.agents:
                env.step(actions)

    contenders = {"bare mpe2": rate(bare, EPISODE * real.collector.env.num_envs, config)}
    for name, parts in (("ours on mpe2", real), ("ours, vectorized", vectorized)):
        contenders[name] = rate(
            partial(_episodes, parts), EPISODE * parts.collector.env.num_envs, config
        )
    rates = take_turns(contenders, config)
    return [
        {"collection": n, "steps/s": r, "x bare": r / rates["bare mpe2"]} for n, r in rates.items()
    ]


def workers(config: BenchmarkConfig) -> list[Row]:
    """One worker process against two, on an environment that computes for 5 ms a step."""
    rates = _slow_rates({str(count): {"env.workers": count} for count in (1, 2)}, config)
    return [{"workers": n, "steps/s": r, "x one": r / rates["1"]} for n, r in rates.items()]


def ray(config: BenchmarkConfig) -> list[Row]:
    """Two Ray actors against two worker processes, on that same slow environment."""
    rates = _slow_rates({kind: {"env.workers_on": kind} for kind in ("processes", "ray")}, config)
    return [
        {"workers": n, "steps/s": r, "x processes": r / rates["processes"]}
        for n, r in rates.items()
    ]


def _slow_rates(settings: dict[str, dict[str, Any]], config: BenchmarkConfig) -> dict[str, float]:
    with ExitStack() as stack:
        contenders = {}
        for name, own in settings.items():
            run = resolve.compose("custom", None, None, {"env.workers": 2, "device": "cpu"} | own)
            env = stack.enter_context(closing(make_batched(run.env, _slow_pendulum)))
            contenders[name] = rate(assemble(run, env).step, env.num_envs, config)
        return take_turns(contenders, config)


def _episodes(parts: Assembly) -> None:
    for _ in range(EPISODE):
        parts.step()


def _slow_pendulum() -> Wrapper:
    class Slow(Wrapper):
        def step(self, action: Any) -> Any:
            end = time.thread_time() + SLOW_STEP_SECONDS
            while time.thread_time() < end:
                pass
            return super().step(action)

    return Slow(make("Pendulum-v1"))

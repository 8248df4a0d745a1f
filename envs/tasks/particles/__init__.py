"""Vectorized NumPy versions of the six mpe2 tasks in the MADDPG paper, and the paper's metrics."""

from pettingzoo import ParallelEnv

from maddpg.envs.tasks.particles import tasks
from maddpg.envs.tasks.particles.task import ParticleTask
from maddpg.envs.tasks.particles.wrapper import MetricsWrapper

TASKS: dict[str, type[ParticleTask]] = {
    "mpe/simple_spread": tasks.Spread,
    "mpe/simple_speaker_listener": tasks.SpeakerListener,
    "mpe/simple_adversary": tasks.Adversary,
    "mpe/simple_tag": tasks.Tag,
    "mpe/simple_push": tasks.Push,
    "mpe/simple_crypto": tasks.Crypto,
}


def with_metrics(env_id: str, parallel_env: ParallelEnv) -> ParallelEnv:
    """Make a real mpe2 task report the paper's metrics. Any other task is returned unchanged."""
    ours = TASKS.get(env_id)
    return parallel_env if ours is None else MetricsWrapper(parallel_env, ours.score)

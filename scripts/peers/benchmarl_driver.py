"""BenchMARL's MADDPG on spread. On VMAS balance, `mappo` is its MAPPO as it comes, and `balance`
its MADDPG with the settings that its authors tuned for VMAS (fine_tuned/vmas in their repository).

With `--copies`, spread is VMAS's batched one, whose actions and rewards differ a little.
"""

import json
import math
import tempfile
import time
from argparse import Namespace
from contextlib import suppress
from typing import Any

import torch
from benchmarl.algorithms import MaddpgConfig, MappoConfig
from benchmarl.environments import PettingZooTask, VmasTask
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.experiment.callback import Callback
from benchmarl.models.mlp import MlpConfig
from stopwatch import STEPS_AN_UPDATE, Stopwatch, options
from torchrl.envs.utils import ExplorationType, set_exploration_type

EPISODE = 25


class TimeIsUp(BaseException):
    """BenchMARL reports an ordinary exception as a failed experiment."""


class Laps(Callback):
    """Marks each update, or else each round of collecting and learning."""

    def __init__(self, given: Namespace) -> None:
        super().__init__()
        self.given, self.watch = given, Stopwatch(given)

    def on_train_step(self, *_: Any) -> None:
        if self.given.what == "update":
            self.mark()

    def on_train_end(self, *_: Any) -> None:
        if self.given.what != "update":
            self.mark()

    def mark(self) -> None:
        if self.experiment.total_frames >= self.given.batch and self.watch.mark():
            raise TimeIsUp


class Validations(Callback):
    """Records the return without exploration after each round. That is not on its clock."""

    def __init__(self, file: str) -> None:
        super().__init__()
        self.file = file

    def on_setup(self) -> None:
        self.began = time.perf_counter()

    @torch.no_grad()
    def on_train_end(self, *_: Any) -> None:
        run, seconds = self.experiment, time.perf_counter() - self.began
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            steps = run.test_env.rollout(run.max_steps, run.policy, break_when_any_done=False)
        done = steps["next", "done"][..., 0].int()  # (episodes, steps)
        in_first_episode = done.cumsum(1) - done == 0
        rewards = steps["next", "agents", "reward"].mean((2, 3))
        score = (rewards * in_first_episode).sum(1).mean().item()
        with open(self.file, "a") as file:
            record = {"env_steps": run.total_frames, "seconds": seconds, "eval_score": score}
            print(json.dumps(record), file=file)
        self.began = time.perf_counter() - seconds


def learn_balance(given: Namespace, config: Any) -> None:
    """The rest of the tuned settings are its defaults."""
    task = VmasTask.BALANCE.get_from_yaml()
    task.config["n_agents"], config.evaluation_episodes = 3, 32
    config.gamma, config.off_policy_n_envs_per_worker = 0.9, 60
    config.exploration_anneal_frames, config.max_n_frames = 1_000_000, 10_000_000
    parts = task, MaddpgConfig.get_from_yaml(), MlpConfig.get_from_yaml()
    callbacks = [Validations(given.records)]
    with tempfile.TemporaryDirectory() as config.save_folder:
        Experiment(*parts, seed=given.seed, config=config, callbacks=callbacks).run()


def set_up_maddpg(given: Namespace, config: Any) -> tuple[Any, Any, Any]:
    if given.copies > 1:
        task = VmasTask.SIMPLE_SPREAD.get_from_yaml()
        task.config |= {"n_agents": given.agents, "max_steps": EPISODE}
    else:
        task = PettingZooTask.SIMPLE_SPREAD.get_from_yaml()
        task.config |= {"N": given.agents, "max_cycles": EPISODE}
    steps = math.lcm(EPISODE * given.copies, STEPS_AN_UPDATE)
    updates = steps // STEPS_AN_UPDATE
    if given.what == "update":  # one round fills a batch, and never ends
        steps, updates = steps * math.ceil(given.batch / steps), 10**6
    config.off_policy_collected_frames_per_batch = config.evaluation_interval = steps
    config.off_policy_n_optimizer_steps, config.max_n_frames = updates, 10**6 * steps
    config.off_policy_n_envs_per_worker = given.copies
    config.off_policy_train_batch_size, config.off_policy_memory_size = given.batch, 100_000
    algorithm = MaddpgConfig.get_from_yaml()
    algorithm.share_param_critic = config.share_policy_params = False
    return task, algorithm, MlpConfig([64, 64], torch.nn.Linear, torch.nn.ReLU)


def main() -> None:
    given, config = options("mappo", "balance"), ExperimentConfig.get_from_yaml()
    config.loggers, config.create_json, config.evaluation = [], False, False
    if given.what == "balance":
        return learn_balance(given, config)
    on_policy, laps = given.what == "mappo", Laps(given)
    if on_policy:
        parts = tuple(each.get_from_yaml() for each in (VmasTask.BALANCE, MappoConfig, MlpConfig))
    else:
        parts = set_up_maddpg(given, config)
    with tempfile.TemporaryDirectory() as config.save_folder, suppress(TimeIsUp):
        Experiment(*parts, seed=0, config=config, callbacks=[laps]).run()
    laps.watch.report(config.collected_frames_per_batch(on_policy))


if __name__ == "__main__":
    main()

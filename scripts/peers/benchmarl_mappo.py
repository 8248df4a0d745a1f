"""BenchMARL's MAPPO on VMAS balance, for `maddpg benchmark what=mappo`.

Run it from an environment that has benchmarl and vmas. Its defaults are what we match.
"""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
from benchmarl.algorithms import MappoConfig
from benchmarl.environments import VmasTask
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.experiment.callback import Callback
from benchmarl.models.mlp import MlpConfig


class Enough(BaseException):
    pass


class Stopwatch(Callback):
    """The first round warms up, and those after it are timed."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds, self.marks = seconds, list[float]()

    def on_train_end(self, *_: Any) -> None:
        self.marks.append(time.perf_counter())
        if self.marks[-1] - self.marks[0] > self.seconds:
            raise Enough


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--epochs", type=int, default=45)
    given, _ = parser.parse_known_args()
    torch.set_num_threads(1)
    watch, config = Stopwatch(given.seconds), ExperimentConfig.get_from_yaml()
    config.loggers, config.create_json, config.evaluation = [], False, False
    config.on_policy_n_minibatch_iters = given.epochs
    with tempfile.TemporaryDirectory() as config.save_folder, suppress(Enough):
        Experiment(
            VmasTask.BALANCE.get_from_yaml(),
            MappoConfig.get_from_yaml(),
            MlpConfig.get_from_yaml(),
            seed=0,
            config=config,
            callbacks=[watch],
        ).run()
    seconds = statistics.median(end - start for start, end in pairwise(watch.marks))
    print(json.dumps({"steps_per_s": config.on_policy_collected_frames_per_batch / seconds}))


if __name__ == "__main__":
    main()

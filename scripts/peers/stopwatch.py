"""What the drivers share. Each runs in its library's own environment, without maddpg."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from itertools import pairwise

import torch

STEPS_AN_UPDATE = 100


def options(*more_measures: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--what", default="update", choices=["update", "e2e", *more_measures])
    parser.add_argument("--agents", type=int, default=3)
    parser.add_argument("--batch", type=int, default=1024)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--copies", type=int, default=1, help="for XuanCe, and BenchMARL on VMAS")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--records", help="the file to which `balance` appends its validations")
    torch.set_num_threads(1)
    return parser.parse_args()


class Stopwatch:
    """Times the laps between marks. What comes before the first mark is the warm-up."""

    def __init__(self, given: argparse.Namespace) -> None:
        self.given, self.marks = given, list[float]()

    def mark(self) -> bool:
        """Returns whether time is up."""
        self.marks.append(time.perf_counter())
        return self.marks[-1] - self.marks[0] > self.given.seconds

    def repeat(self, work: Callable[[], object]) -> None:
        work()
        while not self.mark():
            work()

    def report(self, steps: int = STEPS_AN_UPDATE) -> None:
        """The median lap, which was one update or else so many `steps`."""
        lap = statistics.median(end - start for start, end in pairwise(self.marks))
        updating = self.given.what == "update"
        print(
            json.dumps({"ms_per_update": 1e3 * lap} if updating else {"steps_per_s": steps / lap})
        )

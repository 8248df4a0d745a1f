"""Running the chosen measures and printing their tables."""

import os
from collections.abc import Callable
from dataclasses import replace

import torch

from maddpg.benchmark import (
    ablation,
    adapters,
    comparison,
    paper,
    rule,
    runs,
    scoreboard,
    speed,
    suite,
    throughput,
    updates,
)
from maddpg.benchmark.config import BenchmarkConfig, check_known
from maddpg.benchmark.timing import Row
from maddpg.core import files
from maddpg.core.text import aligned
from maddpg.runs.folder import versions

MEASURES: dict[str, Callable[[BenchmarkConfig], list[Row]]] = {
    measure.__name__: measure
    for measure in (
        *(updates.update, updates.scaling, updates.entities, updates.priority, updates.messages),
        *(throughput.loop, throughput.collect, throughput.workers, throughput.ray),
        *(adapters.adapters, throughput.mappo, comparison.algorithms),
        *(runs.start, runs.learning, runs.memory, runs.multirun),
        *(paper.paper, paper.strangers, suite.suite, rule.rule, scoreboard.scoreboard),
        *(speed.vmas, speed.balance, speed.tennis, speed.first_run, speed.cores),
        *(speed.spread, speed.peak, ablation.rules),
    )
}


def benchmark(config: BenchmarkConfig) -> None:
    chosen = [config.what] if isinstance(config.what, str) else config.what
    check_known("measure", chosen, MEASURES)
    torch.set_num_threads(1)
    machine = {
        "cores": os.cpu_count(),
        "simd": torch.backends.cpu.get_cpu_capability(),
    } | versions()
    print(", ".join(f"{key} {value}" for key, value in machine.items()), flush=True)
    results = {}
    for name in chosen:
        seeds = config.seeds or [*range(suite.SEEDS if name == "suite" else 1)]
        results[name] = MEASURES[name](replace(config, seeds=[*dict.fromkeys(seeds)]))
        print(f"\n{table(results[name])}", flush=True)
    if config.out:
        files.write_json(files.expanded(config.out), {"machine": machine} | results)


def table(rows: list[Row]) -> str:
    def cell(value: object) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.2f}"
        return "-" if value is None else str(value)

    keys = list(dict.fromkeys(key for row in rows for key in row))
    return "\n".join(aligned([keys, *([cell(row.get(key)) for key in keys] for row in rows)]))

"""The speed that a user sees: whole `train` commands, beside another checkout's and the peers'."""

import math
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from maddpg.benchmark.config import BenchmarkConfig, check_known
from maddpg.benchmark.records import OURS, Record, Stop, Watched, watch_peer, watch_training
from maddpg.benchmark.scoreboard_tasks import TASKS
from maddpg.benchmark.throughput import BENCHMARL_MAPPO
from maddpg.benchmark.timing import Row, median_seconds
from maddpg.core import files
from maddpg.core.errors import refuse_if, require
from maddpg.training.monitor import WINDOW

BARE_COPIES, EPISODE = 600, 100
RETURN, EPISODES = 45, 32  # on balance, in a validation of so many episodes
RELEASED_SECONDS = 240  # a budget that older code can spend, so that its schedules run out
SOLVED = 0.5  # on Tennis
STOP_AT = 20  # times our seconds
ALGORITHMS = ["maddpg", "mappo"]

Finish = Callable[[Watched], float | None]  # when the run got there, by its own clock


def vmas(config: BenchmarkConfig) -> list[Row]:
    """Steps a second while training on balance, over those of bare VMAS just before and after."""
    rows, bare = list[Row](), _bare_vmas(config.seconds)
    for agent in config.algorithms or ALGORITHMS:
        for name, checkout in _checkouts(config).items():
            before, keys = bare(), _keys(config, TASKS["balance"].settings, agent=agent)
            run = watch_training(checkout, keys, partial(_has_trained, config.window))
            rate, alone = training_rate(run.records), (before + bare()) / 2
            row = {"agent": agent, "of": name, "steps/s": rate, "bare steps/s": alone}
            rows.append(row | {"% of bare": 100 * rate / alone, "peak MB": run.megabytes})
    return rows


def balance(config: BenchmarkConfig) -> list[Row]:
    """Seconds until MADDPG first validates at a return of 45, or of `target`."""
    target = RETURN if config.target is None else config.target

    def finish(run: Watched) -> float | None:
        there = (x for x in run.records if x.get("eval_score", -math.inf) >= target)
        return next((record["seconds"] for record in there), None)

    def training(checkout: Path, seed: int, stop: Stop) -> Watched:
        settings = TASKS["balance"].settings | {"train.eval_episodes": EPISODES}
        settings |= {} if checkout == OURS else {"train.max_seconds": RELEASED_SECONDS}
        return watch_training(checkout, _keys(config, settings, agent="maddpg", seed=seed), stop)

    def peer(command: str, seed: int, stop: Stop) -> Watched:
        return watch_peer(command, ["--what", "balance", "--seed", str(seed)], stop)

    runners = {name: partial(training, path) for name, path in _checkouts(config).items()}
    runners |= {name: partial(peer, command) for name, command in config.peers.items()}
    return race(runners, finish, config)


def tennis(config: BenchmarkConfig) -> list[Row]:
    """Seconds until `make train` logs a solved task. `stop_when_solved` could delay compiling."""

    def finish(run: Watched) -> float | None:
        there = (x for x in run.records if x["episodes"] >= WINDOW and x["score"] >= SOLVED)
        return next((record["seconds"] for record in there), None)

    def training(checkout: Path, seed: int, stop: Stop) -> Watched:
        return watch_training(checkout, _keys(config, {}, env="tennis", seed=seed), stop)

    runners = {name: partial(training, path) for name, path in _checkouts(config).items()}
    return race(runners, finish, config)


def first_run(config: BenchmarkConfig) -> list[Row]:
    """`make train` from its launch to its exit, with an empty compile cache and then again."""
    rows, keys = list[Row](), _keys(config, {}, agent="maddpg", env="tennis")
    for name, checkout in _checkouts(config).items():
        with tempfile.TemporaryDirectory() as cache:
            runs = {x: watch_training(checkout, keys, cache=cache) for x in ("empty", "warm")}
        for state, run in runs.items():
            times = [0, *(record["seconds"] for record in run.records)]
            rows.append(
                {"of": name, "cache": state, "seconds": run.seconds}
                | {"x warm": run.seconds / runs["warm"].seconds, "start-up s": run.start_up}
                | {"longest pause s": max(b - a for a, b in pairwise(times))}
                | {"peak MB": run.megabytes}
            )
    return rows


def cores(config: BenchmarkConfig) -> list[Row]:
    """Steps a second while training on Ant, over the same steps with two cores and with one."""
    keys = _keys(config, TASKS["ant"].settings, agent=config.agent or "maddpg")
    two = watch_training(OURS, keys, partial(_has_trained, config.window), cores=2)
    rates, last = {2: training_rate(two.records)}, _after_updates(two.records)[-1]["env_steps"]
    one = watch_training(OURS, keys, lambda run: _last(run, "env_steps") >= last, cores=1)
    rates[1] = training_rate([record for record in one.records if record["env_steps"] <= last])
    return [
        {"cores": n, "steps/s": rates[n], "x one": rates[n] / rates[1], "peak MB": run.megabytes}
        for n, run in ((1, one), (2, two))
    ]


def spread(config: BenchmarkConfig) -> list[Row]:
    """The final score on spread after a minute, with its preset."""
    rows = list[Row]()
    for agent in config.algorithms or ALGORITHMS:
        keys = partial(_keys, config, {"train.max_seconds": 60}, env="mpe/spread", agent=agent)
        for name, checkout in _checkouts(config).items():
            runs = [watch_training(checkout, keys(seed=seed)) for seed in config.seeds]
            scores = [run.summary["eval_score"] for run in runs]
            refuse_if(None in scores, "A run has no score: it needs time and train.eval_episodes.")
            rows.append(
                {"agent": agent, "of": name, "score": statistics.median(scores)}
                | {"by seed": ", ".join(f"{score:.2f}" for score in scores)}
                | {"steps": statistics.median(run.summary["env_steps"] for run in runs)}
                | {"peak MB": max(run.megabytes for run in runs)}
            )
    return rows


def peak(config: BenchmarkConfig) -> list[Row]:
    """The peak memory of short runs with the settings of `update`, `mappo` and `cores`."""
    paper = {"env": "mpe/spread", "agent": "maddpg_paper", "agent.batch_size": config.batch}
    paper |= {"env.kwargs.N": config.agents, "agent.warmup_steps": 2 * config.batch}
    ant = {k: x for k, x in TASKS["ant"].settings.items() if k != "env.kwargs.full_state"}
    cases = {"update": paper, "mappo": {"agent": "mappo"} | BENCHMARL_MAPPO, "cores": ant}
    check_known("task", config.tasks, cases)
    rows = list[Row]()
    for case in config.tasks or cases:
        keys, stop = _keys(config, cases[case]), partial(_has_trained, config.seconds)
        peaks = {n: watch_training(x, keys, stop).megabytes for n, x in _checkouts(config).items()}
        for name, own in peaks.items():
            rows.append({"of": name, "for": case, "peak MB": own, "ours is x": peaks["ours"] / own})
    return rows


def race(runners: dict[str, Any], finish: Finish, config: BenchmarkConfig) -> list[Row]:
    """Ours runs first. The others are stopped at a multiple of its median."""
    check_known("contender", config.stop_at, runners)
    rows, ours, launched = list[Row](), math.inf, math.inf
    for name, runner in runners.items():
        limit = config.stop_at.get(name, STOP_AT) * ours
        runs = [*_laps(runner, finish, limit, config.seeds, patient=name == "ours")]
        times = [seconds for seconds, _ in runs]
        median = statistics.median(times)
        whole = statistics.median(seconds + run.start_up for seconds, run in runs)
        ours, launched = (median, whole) if name == "ours" else (ours, launched)
        reached = [f"{x:.1f}" if x < math.inf else f">{_last(r, 'seconds'):.0f}" for x, r in runs]
        row: Row = {"of": name, "by seed": ", ".join(reached)}
        if median < math.inf:
            row |= {"seconds": median, "with start-up": whole}
            row |= {"x ours": median / ours, "x ours with start-up": whole / launched}
        elif ours < math.inf:
            least = statistics.median(min(x, _last(run, "seconds")) for x, run in runs)
            row |= {"seconds": f">{least:.0f}", "x ours": f">{least / ours:.1f}"}
        rows.append(row | {"peak MB": max(run.megabytes for _, run in runs)})
        print(f"{name}: {row['by seed']}", flush=True)
        if ours == math.inf:  # there is nothing to compare with
            break
    return rows


def training_rate(records: list[Record]) -> float:
    """Over whole rounds of updates, from the first. So compiling is out, and validation is in."""
    marks = _after_updates(records)
    refuse_if(len(marks) < 2, "The run ended before it had trained long enough to be timed.")
    steps, seconds = (marks[-1][key] - marks[0][key] for key in ("env_steps", "seconds"))
    return steps / seconds


def _laps(
    runner: Any, finish: Finish, limit: float, seeds: list[int], patient: bool
) -> Iterator[tuple[float, Watched]]:
    """Once most seeds have missed, the rest cannot change the median, so only ours goes on."""
    missed = 0
    for seed in seeds:
        run = runner(seed, lambda run: finish(run) is not None or _last(run, "seconds") > limit)
        seconds = finish(run)
        yield math.inf if seconds is None else seconds, run
        missed += seconds is None
        if missed > len(seeds) / 2 and not patient:
            return


def _after_updates(records: list[Record]) -> list[Record]:
    return [
        now for then, now in pairwise([{}, *records]) if now["updates"] > then.get("updates", 0)
    ]


def _has_trained(seconds: float, run: Watched) -> bool:
    marks = _after_updates(run.records)
    return bool(marks) and marks[-1]["seconds"] - marks[0]["seconds"] >= seconds


def _last(run: Watched, key: str) -> float:
    return run.records[-1][key] if run.records else 0


def _keys(config: BenchmarkConfig, settings: dict[str, Any], **keys: Any) -> dict[str, Any]:
    return {"seed": config.seeds[0], "device": config.device} | keys | settings | config.overrides


def _checkouts(config: BenchmarkConfig) -> dict[str, Path]:
    if config.released is None:
        return {"ours": OURS}
    other = files.expanded(config.released).absolute()
    is_checkout = (other / "maddpg/__main__.py").is_file()
    refuse_if(not is_checkout, f"released={config.released} is not a checkout of maddpg.")
    return {"ours": OURS, "released": other}


def _bare_vmas(seconds: float) -> Callable[[], float]:
    """Its rate with ready-made actions, and one reset of all copies for an episode."""
    env = require("vmas", "vmas").make_env("balance", BARE_COPIES, seed=0, n_agents=3)
    actions = [env.get_random_actions() for _ in range(EPISODE)]

    def episode() -> None:
        env.reset()
        for action in actions:
            env.step(action)

    return lambda: BARE_COPIES * EPISODE / median_seconds(episode, seconds)

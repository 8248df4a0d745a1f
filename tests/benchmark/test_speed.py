"""The measures of whole runs."""

import sys
from pathlib import Path

import psutil
import pytest

from maddpg.benchmark import speed
from maddpg.benchmark.config import BenchmarkConfig
from maddpg.benchmark.records import Watched, watch_peer, watch_training
from maddpg.core.errors import MaddpgError
from tests.helpers import command

HOARDER = """
import json, os, sys, time
read, write = os.pipe()
child = os.fork()
hoard = b"x" * 100_000_000
if child:
    os.read(read, 1)
    print(json.dumps({"seconds": 0, "child": child}), file=open(sys.argv[-1], "w"), flush=True)
else:
    os.write(write, b"!")
time.sleep(600)
"""


def test_a_rate_spans_whole_rounds_after_the_first():
    rows = [(100, 0, 1), (200, 5, 31), (300, 5, 32), (400, 10, 36), (500, 10, 37)]
    records = [dict(zip(("env_steps", "updates", "seconds"), row, strict=True)) for row in rows]
    assert speed.training_rate(records) == 200 / 5
    with pytest.raises(MaddpgError, match="long enough"):
        speed.training_rate(records[:3])


def test_the_others_are_stopped_at_a_multiple_of_our_median():
    needs = {"ours": [30, 10, 20], "slower": [50, 900, 70], "slowest": [900, 900, 1]}
    played = []

    def runner(name):
        def play(seed, stop):
            run = Watched(start_up=5)
            while not stop(run):
                now = len(run.records) + 1
                run.records.append({"seconds": now, "there": now == needs[name][seed]})
            played.append(len(run.records))
            return run

        return play

    def finish(run):
        return next((record["seconds"] for record in run.records[-1:] if record["there"]), None)

    config = BenchmarkConfig(seeds=[0, 1, 2], stop_at={"slower": 4})
    _, slower, slowest = speed.race({name: runner(name) for name in needs}, finish, config)
    assert played == [30, 10, 20, 50, 81, 70, 401, 401]
    assert slower["by seed"] == "50.0, >81, 70.0"
    assert (slower["x ours"], slower["x ours with start-up"]) == (3.5, 3)
    assert (slowest["seconds"], slowest["x ours"]) == (">401", ">20.1")


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_memory_is_of_all_processes_and_a_stop_ends_them_all():
    Path("hoarder.py").write_text(HOARDER)
    polls = iter(range(10))
    run = watch_peer(f"{sys.executable} hoarder.py", [], lambda x: x.records and next(polls) == 9)
    assert 200 < run.megabytes < 260
    child = run.records[0]["child"]
    left = [x for x in psutil.process_iter(["status"]) if x.pid == child]
    _, alive = psutil.wait_procs([x for x in left if x.info["status"] != "zombie"], timeout=5)
    assert all(each.status() == "zombie" for each in alive)


def test_a_run_uses_the_code_of_its_checkout_and_its_failure_is_reported():
    Path("old/maddpg").mkdir(parents=True)
    Path("old/maddpg/__init__.py").touch()
    Path("old/maddpg/__main__.py").write_text("import sys; sys.exit(f'old got {sys.argv[1:4]}')")
    with pytest.raises(MaddpgError, match=r"old got \['train', 'a=null', 'b=\[1, 2\]'\]"):
        watch_training(Path("old").absolute(), {"a": None, "b": [1, 2]})


@pytest.mark.parametrize(
    ("key", "message"),
    [("released=nowhere", "not a checkout"), ("stop_at.relased=4", "no contender 'relased'")],
)
def test_a_mistake_is_refused_before_any_run(key, message):
    with pytest.raises(SystemExit, match=message):
        command("benchmark", "what=tennis", key)

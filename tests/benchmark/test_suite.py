"""`benchmark what=suite`."""

import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from scipy.stats import trim_mean

from maddpg.benchmark import suite
from maddpg.benchmark.config import BenchmarkConfig
from maddpg.benchmark.suite_tasks import TASKS
from maddpg.evaluation.evaluate import evaluate
from tests.helpers import command

SHORT = {"train": {"steps": 64, "eval_episodes": 2}}


def test_the_effect_of_a_change_is_the_difference_of_interquartile_means():
    scores = np.random.default_rng(0).normal([[[0.5]], [[1.5]]], 0.2, (2, 4, 5))
    scores[1, 2, 3] = -7
    runs = {
        side: {
            f"task{task}": [{"normalised": x, "met": x >= 1} for x in seeds]
            for task, seeds in enumerate(own)
        }
        for side, own in zip(("default", "changed"), scores, strict=True)
    }
    default, changed, effect = suite.overall(runs, [10, 11, 12, 13, 14])
    middles = [trim_mean(own.ravel(), 0.25) for own in scores]
    assert [default["IQM"], changed["IQM"]] == pytest.approx(middles)
    assert 0.7 < effect["low"] < effect["IQM"] == pytest.approx(np.diff(middles)[0])
    assert (changed["worst"], changed["by seed"], changed["met"]) == (-7, "task2, 13", "19 of 20")


@pytest.mark.parametrize(
    ("idle", "rule", "expected"), [(-1000, -100, (-150, -103)), (-1020, -1000, (-1020, -1001))]
)
def test_a_rule_sets_the_stricter_of_two_bars(idle, rule, expected):
    assert TASKS["cooling"].scale(idle, rule) == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, task in TASKS.items() if task.idle])
def test_each_rule_beats_doing_nothing(name):
    task = TASKS[name]
    idle, rule = (
        evaluate(player, task.env, episodes=3).score for player in (task.idle, task.target)
    )
    assert idle < rule < 0


def test_a_finished_cell_is_not_run_again_until_its_terms_change(monkeypatch):
    ran, real = [], suite._attempt
    monkeypatch.setattr(suite, "_attempt", lambda *given: ran.append(1) or real(*given))
    Path("mine.py").write_text("from maddpg.algorithms import Maddpg\nclass Mine(Maddpg): pass\n")

    def cell(side, seed=0, **agent):
        return suite.cell(
            ("probe", side), BenchmarkConfig(overrides=SHORT | {"agent": agent}), seed
        )

    assert cell("default", tau=0.5) == cell("default", tau=0.7) and len(ran) == 1
    cell("default", 1)
    cell("changed", algorithm="mine.py:Mine")
    cell("changed", algorithm="mine.py:Mine")
    assert len(ran) == 3
    Path("mine.py").write_text(Path("mine.py").read_text() + "# edited\n")
    cell("changed", algorithm="mine.py:Mine")
    assert len(ran) == 4


def test_a_mistyped_change_is_refused_before_anything_is_trained(capsys):
    with pytest.raises(SystemExit, match="No task could be run"):
        command("benchmark", "what=suite", "tasks=[probe,cooling]", "overrides.agent.n_stepp=3")
    assert capsys.readouterr().out.count("left out. Unknown key 'agent.n_stepp'") == 2
    assert not Path("runs").exists()


@pytest.mark.slow
def test_the_command_compares_a_change_and_leaves_out_what_cannot_take_it(capsys):
    keys = ["overrides.train.steps=1400", "overrides.agent.noise.start=0.2", "seeds=[0,1]"]
    command("benchmark", "what=suite", "tasks=[probe_huge_rewards,signal]", *keys)
    printed = capsys.readouterr().out
    assert "signal: left out. agent.noise.start would have no effect" in printed
    assert [line.split()[:2] for line in printed.splitlines()[-3:]] == [
        ["all", side] for side in ("default", "changed", "effect")
    ]
    with pytest.raises(SystemExit, match=r"no task 'hoper'.*hopper"):
        command("benchmark", "what=suite", "tasks=[hoper]")


@pytest.mark.slow
def test_a_killed_benchmark_leaves_no_worker():
    arguments = ["-m", "maddpg", "benchmark", "what=suite", "tasks=[batteries]", "seeds=[0]"]
    with psutil.Popen([sys.executable, *arguments]) as benchmark:
        while benchmark.poll() is None and len(workers := benchmark.children()) < 2:
            time.sleep(0.1)  # for the worker and multiprocessing's resource tracker
        time.sleep(1)
        benchmark.kill()
    _, left = psutil.wait_procs(workers, 60)
    left = [worker for worker in left if worker.status() != psutil.STATUS_ZOMBIE]
    for worker in left:
        worker.kill()
    assert len(workers) == 2 and not left

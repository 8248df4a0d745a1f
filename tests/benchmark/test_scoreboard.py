"""`benchmark what=scoreboard`."""

import json
from pathlib import Path

import pytest
from filelock import FileLock

from maddpg.benchmark import scoreboard, scoreboard_page
from maddpg.benchmark.config import BenchmarkConfig
from maddpg.benchmark.records import read_records
from maddpg.benchmark.scoreboard_page import Entry, verdict
from maddpg.benchmark.scoreboard_tasks import TASKS, VMAS, Family, Task
from maddpg.settings import resolve
from maddpg.training.monitor import Monitor
from tests.helpers import command

BOARD = Path("runs/scoreboard")
SHORT = {"train.eval_every": 32, "train.eval_episodes": 2, "train.checkpoint_every": 32}
A_STEP = Family("Toys", "reward a step", "a book", "Ours are small", 4, SHORT, VMAS.read)


@pytest.fixture
def toys(monkeypatch):
    """Whatever it does, CartPole earns 1 a step."""
    pole = Task(A_STEP, "CartPole-v1", {}, "maddpg", 96, (0.5, "Someone, 1M"), 1)
    monkeypatch.setitem(TASKS, "pole", pole)
    monkeypatch.setitem(TASKS, "broken", pole._replace(kwargs={"colour": "red"}))


def run(tasks, seeds):
    return scoreboard.scoreboard(BenchmarkConfig(tasks=tasks, seeds=seeds))


@pytest.mark.parametrize("name", TASKS)
def test_a_row_gives_only_its_task_and_a_budget(name):
    task = TASKS[name]
    resolve.compose("custom", task.agent, None, task.settings)
    others = {key for key in task.settings if not key.startswith("env.kwargs.")}
    assert others <= {"env.id", "env.score", "train.steps", "train.max_seconds", *task.keys}
    assert {*task.keys} <= {"agent.communication", "agent.message_loss", "env.max_agents"}


def test_invocations_add_up_to_one_page_with_every_seed(toys):
    run(["pole"], [3])
    written = (BOARD / "pole/maddpg-seed3/entry.json").stat().st_mtime_ns
    pole, broken = run(["broken", "pole"], [1, 3])
    assert (BOARD / "pole/maddpg-seed3/entry.json").stat().st_mtime_ns == written
    assert (pole["by seed"], pole["met"], pole["steps"]) == ("1: 1; 3: 1", "2 of 2", "96")
    assert (broken["by seed"], broken["met"]) == ("1: failed; 3: failed", "0 of 2")
    page = (BOARD / "scoreboard.md").read_text()
    for text in "0.5 (Someone, 1M)", "reward a step", "a book", "Ours are small", "colour":
        assert text in page
    assert (BOARD / "scoreboard.png").read_bytes().startswith(b"\x89PNG")


def test_a_stopped_run_resumes_and_a_busy_one_is_left_alone(toys, monkeypatch):
    monkeypatch.setattr(scoreboard_page, "_draw", lambda *_: None)
    folder, log, logged = BOARD / "pole/maddpg-seed0", Monitor.log, []

    def stopping_once(monitor, record):
        logged.append(record["env_steps"])
        if logged == [32, 64, 96]:
            raise KeyboardInterrupt
        log(monitor, record)

    monkeypatch.setattr(Monitor, "log", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        run(["pole"], [0])
    with FileLock(folder / ".lock"):
        assert run(["pole"], [0])[0]["by seed"] == "0: unfinished"
    assert run(["pole"], [0])[0]["by seed"] == "0: 1"
    assert logged == [32, 64, 96, 96]
    curve = [A_STEP.read(record) for record in read_records(folder / "run/metrics.jsonl")]
    assert curve == [1, 1, 1]


@pytest.mark.parametrize(
    ("name", "figures", "expected"),
    [
        ("ant", [2500, 3600, 4000], (3600, "2 of 3, and the median")),
        ("ant", [3000, 4000, "failed", None], (3000, "2 of 3, not the median")),
        ("cologne", [19, 21, 25], (21, "1 of 3")),
        ("cologne", ["failed"], (None, "0 of 1")),
        ("multiwalker", [-3], (-3, "-")),
    ],
)
def test_a_failure_counts_as_the_worst_and_less_delay_is_better(name, figures, expected):
    ends = ({"error": x} if x == "failed" else {"figure": x} for x in figures)
    entries = [Entry(name, "maddpg", seed, [], **end) for seed, end in enumerate(ends)]
    assert verdict(TASKS[name], entries) == expected


def test_a_line_that_is_being_written_is_not_read():
    Path("metrics.jsonl").write_text(json.dumps({"env_steps": 8}) + '\n{"env_st')
    assert read_records(Path("metrics.jsonl")) == [{"env_steps": 8}]


@pytest.mark.parametrize(
    ("key", "message"),
    [("tasks=[hoper]", "no task 'hoper'.*hopper"), ("overrides.agent.n_stepp=3", "Unknown key")],
)
def test_a_mistake_is_refused_before_anything_is_written(key, message):
    with pytest.raises(SystemExit, match=message):
        command("benchmark", "what=scoreboard", key)
    assert not Path("runs").exists()

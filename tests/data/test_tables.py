"""Tables of steps: what `record=` writes, and what `init=` makes of one."""

import csv
import gzip
import random
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import openpyxl
import polars as pl
import pytest
from gymnasium import spaces

import maddpg
from maddpg.benchmark.games import Game
from maddpg.core.spaces.layout import Agent, Layout
from maddpg.data import sheet
from maddpg.data.log import read_log
from maddpg.data.returns import ACTING, GONE, TRUNCATED, WAITING
from maddpg.evaluation import record
from tests import combination_game as game
from tests.helpers import build

LAYOUT = Layout(
    [
        Agent("pump", spaces.Box(0, 10, (2,)), spaces.Box(0, 4, (1,))),
        Agent("valve", spaces.Box(0, 10, (1,)), spaces.Discrete(3, start=1)),
    ]
)
HEADER = "episode,step,agent,observation.0,observation.1,action.0,reward,terminated,cost.heat"
ROWS = [
    "2,0,pump,1.5,2,3,-0.5,false,1",
    "2,0,valve,7,,1,1,false,2",
    "2,1,pump,2.5,3,1,-1.5,false,0",
    "2,1,valve,8,,3,2,true,4",
    "2,2,pump,3.5,4,,,false,",
    "10,5,pump,4,5,0,3,true,0",
    "10,5,valve,9,,2,4,true,8",
]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"


def read(text, layout=LAYOUT, name="log.csv"):
    if text is not None:
        Path(name).write_bytes(text.encode())
    return read_log(Path(name), layout, ["heat"], np.arange(len(layout.names)))


def arrays(log):
    return [log.observation.features, log.observation.masks, *log[1:]]


def test_rows_become_joint_steps():
    log = read(CLEAN)
    both = [ACTING, ACTING]
    assert log.status.tolist() == [both, both, [TRUNCATED, GONE], both, [GONE, GONE]]
    assert log.last.tolist() == [False, False, True, False, True]
    assert log.observation.features[:4].tolist() == [
        [1.5, 2, 7],
        [2.5, 3, 8],
        [3.5, 4, 0],
        [4, 5, 9],
    ]
    assert log.actions[[0, 1, 3]].tolist() == [[0.5, 1, 0, 0], [-0.5, 0, 0, 1], [-1, 0, 1, 0]]
    assert log.rewards[[0, 1, 3]].tolist() == [[-0.5, 1], [-1.5, 2], [3, 4]]
    assert log.costs[:, 0].tolist() == [3, 4, 0, 8, 0]


def test_a_last_step_with_no_outcome_only_shows_where_the_one_before_led():
    log = read("\n".join([HEADER, *ROWS[:3], ROWS[3].replace("true", "false")]))
    assert log.status.tolist() == [[ACTING, ACTING], [TRUNCATED, TRUNCATED]]
    assert np.isnan(log.expert_actions[1]).all()


def test_a_games_last_move_ends_it_for_the_player_who_waits():
    moves = ["1,0,pump,1,1,1,0,false,", "1,1,valve,1,,1,-1,false,", "1,2,pump,1,1,1,1,true,"]
    log = read("\n".join([HEADER, *moves]))
    assert log.status.T.tolist() == [[ACTING, WAITING, ACTING, GONE], [GONE, ACTING, GONE, GONE]]
    assert log.rewards.sum(0).tolist() == [1, -1]


SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": HEADER.replace(",", ";") + "\n" + "\n".join(ROWS).translate({44: 59, 46: 44}),
    "tabs": CLEAN.replace(",", "\t"),
    "capitals": CLEAN.upper(),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": 'Steps by episode, for each "agent\n\n' + CLEAN,
    "empty rows": CLEAN.replace("\n2,1", "\n\n,,,,\n  \n2,1") + ",,,,,,,,,,,\n",
    "another order": "\n".join([HEADER, *random.Random(0).sample(ROWS, len(ROWS))]),
    "more columns": "\n".join(f'"a, b",{line},note' for line in CLEAN.splitlines()),
    "spaces": CLEAN.replace(",", ", "),
    "flags as numbers": CLEAN.replace("true", "1").replace("false", ""),
    "dates": CLEAN.replace("\n2,", "\n2026-01-02,").replace("\n10,", "\n2026-01-10,"),
    "labels alike as numbers": CLEAN.replace("\n2,", "\n7.1,").replace("\n10,", "\n7.10,"),
    "spare empty cells": "\n".join([HEADER, *(row + ",,," for row in ROWS)]),
    "a comma in a name": "\n".join(f"a, b;{line}" for line in CLEAN.replace(",", ";").splitlines()),
    "a lone action": CLEAN.replace("action.0", "action"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_log_as_people_save_it_reads_the_same(way):
    np.testing.assert_equal(arrays(read(SAVED[way])), arrays(read(CLEAN)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("reward", "profit", "The column reward is missing"),
        ("cost.heat", "reward", "2 columns named reward"),
        ("2,2,pump", "2,3,pump", "Row 6, column step: '3' follows a gap"),
        ("2,1,pump,2.5,3,1,-1.5,false,0\n", "", "Row 2, column step: .* gap in this agent's"),
        ("2,1,pump", "2,0,pump", "Row 2, column step: '0' comes twice"),
        ("10,5,valve", "10,5,vlave", "Row 8, column agent: 'vlave' is not an agent"),
        ("2.5,3,1", "2.5,13,1", "Row 4, column observation.1: '13' is outside its space"),
        ("8,,3", "8,,0", "Row 5, column action.0: '0' is outside its space"),
        ("8,,3", "8,,1.5", "Row 5, column action.0: '1.5' is outside its space"),
        ("-1.5", "low", "Row 4, column reward: 'low' is not a finite number"),
        ("-0.5,false", "-0.5,true", "Row 2, column terminated: .* plays on"),
        ("1.5,2,3", "1,5,2,3", "Row 2 has more cells than the header"),
        ("cost.heat", "action.1", "a column action.1, one more than"),
        ("2,0,valve,7,,1,1,false,2\n", "", "Row 4, column step: '1' follows a gap in this agent's"),
        ("false,1\n2,0,valve,7,,1,1,false,2", 'false,"\n2,0,valve,7,,1,1,false,"', "Row 2 opens a"),
        (
            CLEAN,
            SAVED["tabs"].replace(".5", ",500").replace("-0,", "-1,"),
            "'1,500' has two readings",
        ),
        ("\n".join(ROWS), "", "no rows"),
        (CLEAN, "", "names the columns step, observation.0"),
    ],
)
def test_a_fault_is_refused_by_its_row_and_column(old, new, message):
    with pytest.raises(maddpg.MaddpgError, match=message):
        read(CLEAN.replace(old, new))


def test_a_point_beside_decimal_commas_has_two_readings():
    with pytest.raises(maddpg.MaddpgError, match=r"Row 4, column reward: '-1\.500'"):
        read(SAVED["decimal commas"].replace("-1,5", "-1.500"))


PLANT = Layout(
    [Agent(n, spaces.Box(0, 999, (1,)), spaces.Box(0, 4, (1,))) for n in ("süd", "nord")]
)
BERLIN, HOURS = ZoneInfo("Europe/Berlin"), 60
JANUARY, SPRING, AUTUMN = (datetime(2026, *day, tzinfo=UTC) for day in ((1, 2), (3, 28), (10, 24)))


def plant(stamp=None, start=JANUARY, minutes=60, agents=PLANT.names):
    """Rows in which an observation is the step's number. `stamp` writes a time."""
    rows, noise = [], random.Random(0)
    for step in range(HOURS):
        when = start + timedelta(minutes=minutes * step)
        for agent in agents:
            row = {"time": stamp(when)} if stamp else {"episode": 0, "step": step}
            row |= {"agent": agent, "observation.0": step, "action.0": noise.uniform(0, 4)}
            row |= {"reward": noise.uniform(0, 1e-9), "cost.heat": 1}
            rows.append(row if stamp else row | {"terminated": False})
    return rows


def wide(rows):
    joint = {}
    for row in rows:
        keys = {k: v for k, v in row.items() if k in ("episode", "step", "time", "terminated")}
        own = {f"{row['agent']}.{k}": v for k, v in row.items() if k not in (*keys, "agent")}
        joint.setdefault(tuple(keys.values()), keys).update(own)
    return [*joint.values()]


def load(rows, name="log.csv", encoding="utf-8", layout=PLANT):
    cells = [[*rows[0]], *([row.get(key) for key in rows[0]] for row in rows)]
    if name.endswith(".xlsx"):
        book = openpyxl.Workbook()
        book.active.append(["Notes on another sheet"])
        steps = book.create_sheet()
        for line in [["A title"], [], *cells]:
            steps.append(line)
        book.save(name)
    elif name.endswith(".parquet"):
        pl.DataFrame(rows).write_parquet(name)
    else:
        opener = gzip.open if name.endswith(".gz") else open
        with opener(name, "wt", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter="," if ".csv" in name else "\t").writerows(cells)
    return read(None, layout, name)


def local(form):
    return lambda when: when.astimezone(BERLIN).strftime(form)


def starts(log):
    """The steps whose transitions are kept, each of which must lead to the next."""
    step, kept = log.observation.features[:, 0], np.flatnonzero(~log.last)
    assert (step[kept + 1] == step[kept] + 1).all()
    assert (log.status[kept] == ACTING).all()
    assert (log.status[log.last] == TRUNCATED).all()
    assert all(np.isfinite(x).all() for x in (log.observation.features, log.rewards, log.costs))
    return {*step[kept].astype(int)}


STAMPS = {
    "iso": datetime.isoformat,
    "offsets": lambda when: when.astimezone(BERLIN).isoformat(),
    "named offsets": local("%Y-%m-%d %H:%M UTC%z"),
    "local": local("%Y-%m-%d %H:%M:%S"),
    "local with a zone's name": local("%Y/%m/%d %H:%M %Z"),
    "day first": local("%d.%m.%Y %H:%M"),
    "month first": local("%m/%d/%y %I:%M %p"),
    "month's name": local("%d-%b-%Y %H:%M"),
    "digits": local("%Y%m%d%H%M"),
    "seconds": datetime.timestamp,
    "nanoseconds": lambda when: int(when.timestamp()) * 10**9,
    "spreadsheet days": lambda when: round(25569 + when.timestamp() / 86400, 5),
    "jitter": lambda when: (when + timedelta(seconds=random.uniform(-90, 90))).isoformat(),
}


@pytest.mark.parametrize("form", STAMPS)
def test_timestamps_give_the_steps_of_a_clean_log(form):
    clean = arrays(load(plant()))
    for start, minutes in ((JANUARY, 60), (SPRING, 60), (AUTUMN, 30)):
        np.testing.assert_equal(arrays(load(plant(STAMPS[form], start, minutes))), clean)


def test_a_date_may_have_its_own_column_and_end_at_24():
    rows = plant(lambda when: when - timedelta(hours=1))
    for row in rows:
        row |= {"date": f"{row['time']:%d/%m/%Y}", "time": f"{row['time'].hour + 1}:00"}
    np.testing.assert_equal(arrays(load(rows)), arrays(load(plant())))


@pytest.mark.parametrize("shape", [list, wide])
@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("log.tsv", "utf-8"),
        ("log.csv.gz", "utf-8"),
        ("log.txt", "utf-16"),
        ("log.csv", "cp1252"),
        ("log.xlsx", None),
        ("log.parquet", None),
    ],
)
def test_every_format_and_shape_gives_the_steps_of_a_clean_log(shape, name, encoding):
    rows = shape(plant(lambda when: when.replace(tzinfo=None)))
    np.testing.assert_equal(arrays(load(rows, name, encoding)), arrays(load(plant())))


def test_one_agent_needs_no_name_and_several_do():
    rows, alone = plant(agents=["süd"]), Layout(PLANT.agents[:1])
    bare = [{key: value for key, value in row.items() if key != "agent"} for row in rows]
    np.testing.assert_equal(arrays(load(bare, layout=alone)), arrays(load(rows, layout=alone)))
    with pytest.raises(maddpg.MaddpgError, match="The column agent is missing"):
        load(bare)


def test_a_cost_that_a_wide_row_has_once_counts_once():
    rows = [{k: v for k, v in row.items() if "cost" not in k} for row in wide(plant())]
    assert load([row | {"cost.heat": 5} for row in rows]).costs[0, 0] == 5


def test_without_an_episode_column_play_begins_again_once_all_have_ended():
    rows = [row | {"terminated": row["step"] % 20 == 19} for row in plant()]
    labelled = [row | {"episode": row["step"] // 20} for row in rows]
    bare = [{key: value for key, value in row.items() if key != "episode"} for row in rows]
    np.testing.assert_equal(arrays(load(bare)), arrays(load(labelled)))


@pytest.mark.parametrize("shape", [list, wide])
@pytest.mark.parametrize(
    ("column", "cell", "lost"),
    [
        ("observation.0", "", {9, 10}),
        ("observation.0", "#N/A", {9, 10}),
        ("action.0", "NaN", {10}),
        ("reward", "#DIV/0!", {10}),
        ("cost.heat", "", {10}),
        ("time", "", {9, 10}),
    ],
)
def test_a_blank_cell_drops_only_the_transitions_that_it_touches(shape, column, cell, lost):
    rows = plant(datetime.isoformat)
    rows[21][column] = cell
    log = load(shape(rows))
    assert starts(log) == {*range(HOURS - 1)} - lost
    assert log.dropped.startswith(f"Dropped {len(lost)} of the table's 59 transitions")
    assert (log.time_limit, log.lengths_vary) == (59, False)


@pytest.mark.parametrize(
    ("gone", "lost"),
    [
        (range(20, 26), {9, 10, 11, 12}),
        ([21, 23], {9, 10, 11}),
        ([1], {0}),
        ([119], {58}),
        ([117, 119], {57, 58}),
    ],
)
def test_a_hole_drops_only_the_transitions_that_it_touches(gone, lost):
    log = load([row for at, row in enumerate(plant(datetime.isoformat)) if at not in gone])
    assert starts(log) == {*range(HOURS - 1)} - lost
    absent = sum(2 * hour in gone and 2 * hour + 1 in gone for hour in range(HOURS))
    assert log.dropped.startswith(f"Dropped {len(lost) - absent} of the table's {59 - absent} ")


def test_a_blank_last_action_does_not_move_the_termination():
    rows = plant()
    rows[-2:] = [row | {"terminated": True, "action.0": ""} for row in rows[-2:]]
    assert starts(load(rows)) == {*range(HOURS - 1)}


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["01/02/2026 10:00", "02/01/2026 10:00", "03/03/2026 10:00"], "has two readings"),
        (["13/01/2026", "01/14/2026"], "Row 4, column time: '01/14/2026' has its month first"),
        (["2026-01-01", "soon"], "Row 4, column time: 'soon' is not a date"),
        (["2026-01-01", "2026-01-02", "2026-01-02"], "column time: '2026-01-02' comes twice"),
    ],
)
def test_a_time_that_cannot_be_placed_is_refused(times, message):
    rows = plant(datetime.isoformat)[: 2 * len(times)]
    with pytest.raises(maddpg.MaddpgError, match=message):
        load([row | {"time": times[at // 2]} for at, row in enumerate(rows)])


@pytest.mark.parametrize(
    ("cell", "message"),
    [([1.0], "column reward, of type List"), (None, "column reward: the empty cell needs a num")],
)
def test_a_column_without_numbers_is_named(cell, message):
    with pytest.raises(maddpg.MaddpgError, match=message):
        load([row | {"reward": cell} for row in plant()], "log.parquet")


@pytest.mark.parametrize("name", ["log.xlsx", "log.csv.gz", "log.parquet"])
def test_a_file_of_another_format_than_its_name_is_refused(name):
    with pytest.raises(maddpg.MaddpgError, match="cannot be read"):
        read(CLEAN, name=name)


def test_a_record_is_not_written_in_another_format_than_its_name():
    with pytest.raises(maddpg.MaddpgError, match="record= writes"):
        record.check_format(Path("log.xlsx"))


class Plant(Game):
    possible_agents, length = PLANT.names, 1
    sees, acts = spaces.Box(0, 999, (1,)), spaces.Box(0, 4, (1,))

    def advance(self, actions):
        return [0, 0]

    def views(self):
        return [np.zeros(1, np.float32)] * 2


def test_a_run_says_how_many_transitions_it_dropped_and_links_none_across_them():
    rows = plant(datetime.isoformat)
    load(rows[:20] + rows[22:])
    parts = build(Plant, {"init": "log.csv"})
    assert parts.collector.findings["dropped transitions"].startswith("Dropped 1 of")
    links = parts.context.replay.links
    assert links.forward[9] == links.back[10] == links.none


@pytest.mark.parametrize(
    ("agent", "keys", "rows"),
    [("maddpg", {"agent.buffer_size": 100}, 100), ("mappo", {"agent.rollout_steps": 32}, 204)],
)
def test_a_rule_needs_no_more_replay_than_its_size_and_the_budget_allow(agent, keys, rows):
    Path("rule.py").write_text("def off(seen):\n    return {name: [0] for name in seen}\n")
    keys = keys | {"init": "rule.py:off", "env.num_envs": 1, "train.steps": 200}
    parts = build(Plant, keys, agent)
    while parts.pretraining.wants_demonstrations(parts.context.progress.steps / 200, 0):
        parts.step()
    assert parts.context.replay.written[0] <= parts.context.replay.capacity == rows


def test_too_many_rows_are_refused(monkeypatch):
    monkeypatch.setattr(sheet, "MAX_ROWS", 6)
    with pytest.raises(maddpg.MaddpgError, match="7 rows, and the limit is 6"):
        read(CLEAN)


@pytest.mark.parametrize(
    ("actions", "masks", "turns", "name"),
    [
        ("box", "none", False, "log.csv"),
        ("discrete", "observed", True, "log.parquet"),
        ("nested", "infos", True, "log.tsv.gz"),
    ],
)
def test_what_is_recorded_is_what_was_played_and_reads_back(actions, masks, turns, name):
    game.finished.clear()
    kwargs = {"actions": actions, "masks": masks, "turns": turns, "leave": True}
    keys = {"env.kwargs": kwargs, "env.num_envs": 1, "record": name}
    maddpg.evaluate("random", game.make, episodes=3, overrides=keys)
    env = game.Together(actions, masks, True)
    layout = Layout([Agent(agent, env.sees, env.acts) for agent in game.AGENTS])
    log = read(None, layout, name)
    played = layout.to_env_units(log.actions)
    for index, agent in enumerate(game.AGENTS):
        moves = [move for episode in game.finished for move in episode.moves[agent]]
        rows, span = log.status[:, index] == ACTING, layout.span("actions", agent)
        seen = log.observation.features[rows, layout.span("features", agent)]
        np.testing.assert_equal(seen, np.float32([game.flat(env.sees, m[0]) for m in moves]))
        np.testing.assert_allclose(
            played[rows, span], [game.flat(env.acts, move[2]) for move in moves], atol=1e-5
        )
        if masks != "none":
            allowed = log.observation.masks[rows, span][:, : game.OPTIONS[actions]]
            np.testing.assert_equal(allowed, np.array([move[1] for move in moves]))
        earned = sum(episode.returns[agent] for episode in game.finished)
        assert log.rewards[:, index].sum() == pytest.approx(earned, abs=1e-4)
        assert (log.status[:, index] == TRUNCATED).sum() == 3 * (agent in ("a0", "b1"))


class Formulas(Game):
    possible_agents = ["=1+1", "007"]
    length, sees, acts = 2, spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Discrete(2)

    def advance(self, actions):
        return [1, 2]

    def views(self):
        return [np.arange(192, dtype=np.uint8).reshape(8, 8, 3)] * 2

    def infos(self):
        return [{"cost": {"heat": 3}, "metrics": {"worn": 5}} for _ in range(2)]


def test_a_record_keeps_names_as_text_with_costs_metrics_and_images():
    maddpg.evaluate("random", Formulas, episodes=1, overrides={"record": "log.csv"})
    rows = list(csv.DictReader(Path("log.csv").read_text().splitlines()))
    assert [row["agent"] for row in rows] == ["'=1+1", "'007"] * 2
    assert [row["metric.worn"] for row in rows] == ["", "", "5.0", "5.0"]
    assert {row["action.0"] for row in rows} <= {"0", "1"}
    assert pl.read_csv("log.csv")["observation.100"].to_list() == [100] * 4
    layout = Layout([Agent(n, Formulas.sees, Formulas.acts) for n in Formulas.possible_agents])
    log = read(None, layout)
    assert log.costs[:, 0].tolist() == [6, 6, 0]
    assert log.observation.pixels[0, :3].tolist() == [0, 3, 6]  # channels come first

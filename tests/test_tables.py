"""Tables of steps: what `record=` writes, and what `init=` makes of one."""

import csv
import random
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from gymnasium import spaces

import maddpg
from maddpg.benchmark.games import Game
from maddpg.core.spaces.layout import Agent, Layout
from maddpg.data import sheet
from maddpg.data.log import read_log
from maddpg.data.returns import ACTING, GONE, TRUNCATED, WAITING
from tests import combination_game as game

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
    "2,1,pump,2.5,3,1,-1.5,false,",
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
    assert np.isnan(log.advice[1]).all()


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
        ("2,1,pump,2.5,3,1,-1.5,false,\n", "", "Row 2, column step: .* gap in this agent's"),
        ("2,1,pump", "2,0,pump", "Row 2, column agent: 'pump' has two rows"),
        ("10,5,valve", "10,5,vlave", "Row 8, column agent: 'vlave' is not an agent"),
        ("2.5,3,1", "2.5,13,1", "Row 4, column observation.1: '13' is outside its space"),
        ("8,,3", "8,,0", "Row 5, column action.0: '0' is outside its space"),
        ("8,,3", "8,,1.5", "Row 5, column action.0: '1.5' is outside its space"),
        ("1.5,2,3", "1.5,2,", "Row 2, column action.0: the empty cell needs a number"),
        ("-1.5", "#N/A", "Row 4, column reward: '#N/A' is not a finite number"),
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
        (CLEAN, "", "names the columns episode, step, agent"),
    ],
)
def test_a_fault_is_refused_by_its_row_and_column(old, new, message):
    with pytest.raises(maddpg.MaddpgError, match=message):
        read(CLEAN.replace(old, new))


def test_a_point_beside_decimal_commas_has_two_readings():
    with pytest.raises(maddpg.MaddpgError, match=r"Row 4, column reward: '-1\.500'"):
        read(SAVED["decimal commas"].replace("-1,5", "-1.500"))


def test_too_many_rows_are_refused(monkeypatch):
    monkeypatch.setattr(sheet, "MAX_ROWS", 6)
    with pytest.raises(maddpg.MaddpgError, match="7 rows, and the limit is 6"):
        read(CLEAN)


@pytest.mark.parametrize(
    ("actions", "masks", "turns", "name"),
    [
        ("box", "none", False, "log.csv"),
        ("discrete", "observed", True, "log.parquet"),
        ("nested", "infos", True, "log.csv"),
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
        return [{"cost": {"heat": 3}, "metrics": {"worn": 5}}] * 2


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

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv
from PIL import Image
from scipy import optimize, stats

from maddpg import Policy
from maddpg.core.spaces.layout import Agent
from maddpg.evaluation import ratings
from maddpg.evaluation.crossplay_tables import means
from maddpg.evaluation.entrants import Entrant, common_task
from maddpg.networks.actor import Actor, Architecture
from tests.helpers import command, quick_train

GAME = "tests.evaluation.test_crossplay:Game"
SIDES = {"first": ["a"], "second": ["b"]}
LUCK, MOVES = Box(-1, 1, (1,)), Discrete(3)


class Game(ParallelEnv):
    """One move each from 0, 1 and 2. Both players see the episode's luck."""

    possible_agents = ["a", "b"]

    def __init__(self, rules):
        self.rules = rules

    def observation_space(self, agent):
        return LUCK

    def action_space(self, agent):
        return MOVES

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        self.luck = np.random.default_rng(seed).uniform(-1, 1, 1).astype(np.float32)
        return dict.fromkeys("ab", self.luck), {"a": {}, "b": {}}

    def step(self, actions):
        a, b, luck = actions["a"], actions["b"], float(self.luck[0])
        rewards = {
            "rock_paper_scissors": ((a - b + 1) % 3 - 1, (b - a + 1) % 3 - 1),
            # Higher is better on both sides, but the first always earns far more.
            "lopsided": (100 + 10 * luck + a - b, 2 * b),
            "meet": (luck + (a == b),) * 2,
        }[self.rules]
        self.agents, ended = [], dict.fromkeys("ab", True)
        rewards = dict(zip("ab", rewards, strict=True))
        return dict.fromkeys("ab", self.luck), rewards, ended, dict.fromkeys("ab", False), {}


def scripted(folder, rules, a, b=None, above=-2.0):
    """Saves players who make move `a` or `b` when the luck is `above` a level, and else move 0."""
    actors = []
    for name, move in (("a", a), ("b", a if b is None else b)):
        actor = Actor([Agent(name, LUCK, MOVES)], Architecture(random=move == "uniform"))
        if move != "uniform":
            actor.state()["body.layers.0.weight"][..., move] = 1
            actor.state()["body.layers.0.bias"][..., move] = -above
        actors.append(actor)
    teams = {} if rules == "meet" else SIDES
    env = {"id": GAME, "kwargs": {"rules": rules}, "teams": teams}
    Policy(actors, teams or {"all": ["a", "b"]}, env).save(folder)
    return str(folder)


def crossplay(*runs, episodes=40, extra=(f"env.id={GAME}",)):
    command("crossplay", f"runs=[{','.join(runs)}]", f"episodes={episodes}", "out=out", *extra)
    return json.loads(Path("out/crossplay.json").read_text())


def test_two_players_match_the_elo_formula():
    # With the extra draw, 7-2 is 7.5-2.5, and 10-0 is 10.5-0.5.
    for wins, odds in (([[0, 7], [2, 0]], 3), ([[0, 10], [0, 0]], 21)):
        half = 200 * np.log10(odds)
        np.testing.assert_allclose(ratings.fit(np.array(wins)), [half, -half])


def test_ratings_maximise_the_likelihood():
    wins = np.array([[0, 900, 1000, 1000], [100, 0, 3, 1000], [0, 9, 0, 40], [0, 0, 2, 0]])

    def surprise(elo):
        pairs = [(i, j) for i in range(4) for j in range(4) if i != j]
        return sum((wins[i, j] + 0.5) * np.log1p(10 ** ((elo[j] - elo[i]) / 400)) for i, j in pairs)

    best = optimize.minimize(surprise, np.zeros(4), method="Powell", tol=1e-12).x
    np.testing.assert_allclose(ratings.fit(wins), best - best.mean(), atol=0.01)


def test_a_rating_interval_matches_the_binomial_one():
    points = np.full((2, 2, 400), 0.5)
    points[0, 1] = np.arange(400) < 300
    points[1, 0] = 1 - points[0, 1]
    wins = stats.binom.ppf([0.025, 0.975], 400, 0.75)
    rating = ratings.rate(points, np.arange(400))[0]
    expected = 200 * np.log10((wins + 0.5) / (400.5 - wins))
    np.testing.assert_allclose([rating["low"], rating["high"]], expected, atol=3)


def test_ratings_recover_the_order_of_scripted_players_on_a_lopsided_task(capsys):
    levels = {"sometimes": 0.0, "always": -2.0, "never": 2.0, "often": -0.5, "rarely": 0.5}
    result = crossplay(*(scripted(name, "lopsided", 2, above=x) for name, x in levels.items()))
    rated = dict(zip(result["labels"], (r["rating"] for r in result["ratings"]), strict=True))
    assert sorted(rated, key=rated.get) == ["never", "rarely", "sometimes", "often", "always"]
    assert result["win_rate"][1][2] == 1
    payoff = means(result["payoff"])
    # Equal moves cancel, which leaves the luck: the same in each cell only if the episodes are.
    np.testing.assert_allclose(np.diag(payoff), payoff[0, 0])
    assert payoff[1, 2] == pytest.approx(payoff[0, 0] + 2)
    np.testing.assert_allclose(means(result["opponent_payoff"])[:, 1:3], [[4, 0]] * 5)
    assert "Score of second" in capsys.readouterr().out


def test_a_cycle_shows_in_the_matrix_and_not_in_the_ratings(capsys):
    result = crossplay(*(scripted(f"p{move}", "rock_paper_scissors", move) for move in range(3)))
    assert means(result["payoff"]).tolist() == [[0, -1, 1], [1, 0, -1], [-1, 1, 0]]
    assert [r["rating"] for r in result["ratings"]] == pytest.approx([0, 0, 0], abs=1e-6)
    assert "Score of second" not in capsys.readouterr().out  # it would only mirror the first


def test_a_mixed_strategy_plays_as_it_was_saved_unless_sample_says_otherwise():
    mixed = Actor([Agent(name, LUCK, MOVES) for name in "ab"], Architecture(draws="everything"))
    mixed.state()["body.layers.0.bias"][..., 0] = 0.05  # its likeliest move is rock
    env = {"id": GAME, "kwargs": {"rules": "rock_paper_scissors"}, "teams": SIDES}
    for name, draws in (("draws", "ab"), ("greedy", "")):
        Policy([mixed], SIDES, env, draws).save(name)
    runs = "draws", "greedy", scripted("paper", "rock_paper_scissors", 1)
    for sample, against_paper in (("null", [0, -1]), ("true", [0, 0]), ("false", [-1, -1])):
        result = crossplay(*runs, episodes=300, extra=[f"env.id={GAME}", f"sample={sample}"])
        payoff = means(result["payoff"])
        assert [*payoff[:2, 2], *-payoff[2, :2]] == pytest.approx(2 * against_paper, abs=0.15)
        assert result["draws"] == [score == 0 for score in against_paper] + [False]
        if sample != "false":  # the two sides do not draw alike, which would always tie
            assert result["payoff"][0][0]["high"] - payoff[0, 0] > 0.08


def test_the_cooperative_gap_is_paired_and_leaves_random_play_out():
    runs = [scripted(name, "meet", move) for name, move in (("x", 1), ("y", 1), ("z", 2))]
    result = crossplay(*runs, "random")
    # Two of the six mixed pairs meet. Pairing removes the luck, and with it all the spread.
    assert result["gap"] == pytest.approx(dict.fromkeys(("mean", "low", "high"), 2 / 3))
    assert result["self_play"]["high"] - result["self_play"]["low"] > 0.2
    assert (result["row_agents"], result["column_agents"]) == (["a"], ["b"])
    assert crossplay("x", "random", episodes=1)["gap"] is None


def test_labels_stay_text(capsys):
    names = ["=1+1", r"$\frac$ 好", "bell\a"]
    result = crossplay(*(scripted(name, "lopsided", 1) for name in names), episodes=1)
    assert result["labels"] == names
    assert "\a" not in capsys.readouterr().out
    with open("out/crossplay.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["column"] for row in rows] == ["'=1+1", names[1], "bell "] * 3
    assert float(rows[1]["payoff"]) == result["payoff"][0][1]["mean"]
    assert rows[1]["payoff_low"] == ""
    assert np.asarray(Image.open("out/crossplay.png")).std() > 20


@pytest.mark.slow
def test_one_run_gives_its_snapshots_in_order_on_the_vectorized_task():
    quick_train("mpe/tag", 1536, {"train.snapshot_every": 512}, run_dir="run")
    result = crossplay("run", episodes=3, extra=())
    assert result["labels"] == ["step_512", "step_1024", "step_1536"] and result["vectorized"]
    result = crossplay("run/policies", "random", episodes=1, extra=["env.vectorized=false"])
    assert (result["labels"][2:], result["vectorized"]) == (["step_1536", "random"], False)


def test_a_strangers_run_runs_no_code():
    Path("trap.py").write_text("open('sprung', 'w')")
    for name in ("x", "y"):
        file = Path(scripted(name, "meet", 0), "policy.json")
        file.write_text(file.read_text().replace(GAME, "trap.py:make"))
    with pytest.raises(SystemExit, match="If you trust that code"):
        crossplay("x", "y", extra=())
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        (["x", "other"], "different tasks: env.kwargs is .*meet.* in x, and .*lopsided.* in other"),
        (["x", "wider"], "different tasks: env.action_range is None in x, and 5.0 in wider"),
        (["x", "renamed"], "renamed: The policy has no agent 'b'"),
        (["x", "./x"], "more than once"),
        (["x"], "two players or more"),
        (["random"], "two players or more"),
        ([], "two players or more"),
        (["x", "absent"], "absent is missing"),
    ],
)
def test_refusals_name_their_cause(runs, message):
    scripted("x", "meet", 0)
    scripted("other", "lopsided", 0)
    file = Path(scripted("renamed", "meet", 0), "policy.json")
    file.write_text(file.read_text().replace('"b"', '"c"'))
    file = Path(scripted("wider", "meet", 0), "policy.json")
    file.write_text(file.read_text().replace('"kwargs"', '"action_range": 5, "kwargs"'))
    with pytest.raises(SystemExit, match=message):
        crossplay(*runs)
    assert not Path("out").exists()


@pytest.mark.parametrize(("other", "warns"), [("v2/env.py:make", True), ("v1.env:make", False)])
def test_code_of_one_name_in_two_folders_is_not_taken_for_the_same(other, warns, capsys):
    entrants = [Entrant(n, n, Policy([], {}, {"id": n})) for n in ("./v1/env.py:make", other)]
    common_task(entrants, {"id": GAME})
    assert ("These runs trained on" in capsys.readouterr().err) == warns

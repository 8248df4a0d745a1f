import csv
import itertools
import json
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from scipy import stats

from maddpg.core.checks import merge
from maddpg.core.errors import MaddpgError
from maddpg.report import build, statistics, tables
from maddpg.report.config import ReportConfig
from maddpg.report.page import render_page
from maddpg.report.runs import find_runs
from maddpg.report.sections import make_sections
from tests.evaluation.test_crossplay import GAME, scripted
from tests.helpers import command

pytestmark = pytest.mark.filterwarnings("error")

BASE = {"agent": {"name": "maddpg"}, "env": {"name": "tennis", "id": "tennis", "kwargs": {}}}
SPREAD = {"env.name": "mpe/spread", "env.id": "mpe/simple_spread"}


@pytest.fixture
def add_run(tmp_path):
    seeds = itertools.count()

    def add(score, settings=None, lines=3, **summary):
        seed = next(seeds)
        folder = tmp_path / "runs" / f"run{seed}"
        folder.mkdir(parents=True)
        config = merge(BASE | {"seed": seed, "run_dir": str(folder)}, settings or {}, dots=True)
        (folder / "config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8-sig")
        rows = [{"env_steps": 10 * i, "seconds": i, "score": i or None} for i in range(lines)]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        summary = {"status": "finished", "eval_score": score} | summary
        (folder / "summary.json").write_text(json.dumps(summary))
        return folder

    return add


def write_report(runs, out, **keys):
    return build.write_report(ReportConfig([*map(str, runs)], str(out), **keys))


def sections_in(folder):
    return {section.title: section for section in make_sections(find_runs([folder]))}


def labels_in(folder):
    return {title: sorted(m.label for m in s.methods) for title, s in sections_in(folder).items()}


def read_csv(file):
    with file.open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines))


def arrays(*strata):
    return [np.array(scores, float) for scores in strata]


def test_interquartile_mean_drops_a_quarter_at_each_end():
    scores = arrays([1e30, 1, 2, 3, 10, -1e30, 0, 50])
    assert statistics.interquartile_mean(scores).value == pytest.approx((1 + 2 + 3 + 10) / 4)
    rng = np.random.default_rng(0)
    for shape in [(1, 1), (1, 3), (1, 5), (1, 11), (3, 5)]:
        strata = rng.normal(size=shape)
        expected = stats.trim_mean(strata, 0.25, axis=None)
        assert statistics.interquartile_mean(list(strata)).value == pytest.approx(expected)


def test_tasks_are_strata_of_equal_weight():
    # Pooled, the six ones would outvote the zeros, and resamples would vary in their mix.
    assert statistics.interquartile_mean(arrays([0, 0], [1] * 6)) == pytest.approx((0.5,) * 3)


def test_the_interval_matches_an_exhaustive_bootstrap_and_is_seeded():
    scores = np.sqrt([0, 1, 7, 30, 53, 140])
    every_resample = np.sort(list(itertools.product(scores, repeat=6)))[:, 1:5].mean(1)
    _, low, high = statistics.interquartile_mean([scores])
    percentiles = stats.percentileofscore(every_resample, [low, high])
    assert percentiles == pytest.approx([2.5, 97.5], abs=1)
    noisy = [np.random.default_rng(0).normal(size=30)]
    assert statistics.interquartile_mean(noisy) == statistics.interquartile_mean(noisy)


def test_one_run_has_no_interval_and_equal_runs_have_a_point():
    np.testing.assert_equal(tuple(statistics.interquartile_mean(arrays([4]))), (4, np.nan, np.nan))
    assert statistics.interquartile_mean(arrays([4, 4, 4])) == pytest.approx((4, 4, 4))
    assert statistics.chance_of_beating(arrays([4, 4]), arrays([4, 4])) == (0.5, 0.5, 0.5)
    np.testing.assert_equal(statistics.normalise(arrays([4], [4, 4])), arrays([0.5], [0.5, 0.5]))


def test_chance_of_beating_counts_pairs_and_averages_tasks():
    # Of the six pairs, three are won and one is tied. The second task is always lost.
    assert statistics.chance_of_beating(arrays([1, 3, 5]), arrays([2, 3])).value == 3.5 / 6
    both = statistics.chance_of_beating(arrays([1, 3, 5], [0, 0]), arrays([2, 3], [9, 9]))
    assert both.value == pytest.approx(3.5 / 12)
    # Each of our runs wins or loses outright, so a resample's wins are binomial.
    coin = statistics.chance_of_beating(arrays([0] * 30 + [2] * 70), arrays([1, 1]))
    assert coin[1:] == pytest.approx(stats.binom.ppf([0.025, 0.975], 100, 0.7) / 100, abs=0.011)


def test_a_mean_curve_stays_within_every_run():
    long, short, late = arrays([0, 10], [0, 10]), arrays([2, 6], [6, 18]), arrays([7, 9], [0, 0])
    x, mean, low, high = statistics.mean_curve([long, short])
    assert (x[0], x[-1]) == (2, 6)
    np.testing.assert_allclose([low, mean, high], [x, 2 * x, 3 * x])
    assert len(statistics.mean_curve([short, late])[0]) == 0


def test_unsolved_and_failed_runs_count_in_the_time_to_solve(add_run, tmp_path):
    for episode in (100, 300, 200, None):
        add_run(1, solved_episode=episode, solved_seconds=episode and episode / 10)
    add_run(None, status="failed")
    add_run(0, {"agent.name": "ddpg"}, solved_episode=50, solved_seconds=5)
    add_run(0, {"agent.name": "ddpg"})
    _, maddpg, ddpg = tables.ranking(sections_in(tmp_path)["tennis"])
    assert maddpg[-3:] == ["3 of 5", "300", "30"]
    assert ddpg[-3:] == ["1 of 2", "not reached", "not reached"]


def test_labels_name_only_what_the_preset_does_not_explain(add_run, tmp_path):
    add_run(1, {"agent.actor_lr": 1, "name": "a", "logger.name": "wandb", "train.threads": 2})
    add_run(1, {"agent.actor_lr": 1.0, "train.checkpoint_every": 5})
    add_run(1, {"agent.actor_lr": 0.00123456789})
    add_run(1, {"agent.actor_lr": 0.00123456788})
    add_run(1, {"agent.name": "matd3", "agent.twin_critics": True, "agent.policy_delay": 2})
    for agents in (3, 6):
        add_run(1, SPREAD | {"env.kwargs.N": agents, "agent.gamma": 0.9})
    add_run(1, {"env.name": "custom", "env.id": "Pendulum-v1"})
    add_run(1, {"env.name": "custom", "env.id": "Pendulum-v1"} | {f"agent.{k}": 1 for k in "abcd"})
    close = "maddpg actor_lr=0.001235"
    assert labels_in(tmp_path) == {
        "tennis": [close, f"{close} #2", "maddpg actor_lr=1", "matd3"],
        "mpe/spread N=3": ["maddpg"],
        "mpe/spread N=6": ["maddpg"],
        "Pendulum-v1": ["maddpg a=1 (+3 more)", "maddpg a=unset (+3 more)"],
    }


def test_runs_against_a_frozen_team_are_a_task_of_their_own(add_run, tmp_path):
    add_run(1)
    add_run(2, {"teams.left.run": "old"})
    assert set(labels_in(tmp_path)) == {"tennis left.run=old", "tennis left.run=unset"}


TEAMS = {"env.teams": {"x": ["a"], "y": ["b"]}}
OF_X, OF_Y = (f"mean over team {team} of the episode's return" for team in "xy")


def sizes_in(folder):
    return {t: sorted(len(m.runs) for m in s.methods) for t, s in sections_in(folder).items()}


def test_scores_share_a_table_only_if_they_mean_the_same(add_run, tmp_path):
    def add(meaning, against, settings=None):
        meaning = f"{meaning}, against {against} in evaluation"
        return add_run(1, TEAMS | (settings or {}), score_meaning=meaning, scored_with={})

    add(OF_X, "trained opponents")
    add(OF_X, "random play", {"teams.y.pool": "x"})
    add(OF_Y, "random play", {"teams.x.agent": "random"})
    add(OF_Y, "random play", {"teams.x.agent": "random"}).joinpath("summary.json").unlink()
    for weights, path in [("1a", "old"), ("1a", "/moved/old"), ("2b", "old")]:
        add(OF_X, f"the frozen policy {weights}", {"teams.y.run": path})
    # Earlier summaries left the opponent out.
    add_run(1, TEAMS, score_meaning=OF_X)
    add_run(1, TEAMS | {"teams.y.agent": "random"}, score_meaning=OF_X)
    assert sizes_in(tmp_path) == {
        "tennis scored=team x, against trained opponents y.run=unset": [2],
        "tennis scored=team x, against random play y.run=unset": [1, 1],
        "tennis scored=team y, against random play y.run=unset": [2],
        "tennis scored=team x, against the frozen policy 1a y.run=old": [2],
        "tennis scored=team x, against the frozen policy 2b y.run=old": [1],
    }


def test_only_keys_that_change_the_result_split_runs(add_run, tmp_path):
    idle = {"device": "cuda", "env.workers": 2, "env.workers_on": "ray", "train.log_every": 7}
    idle |= {"train.snapshot_every": 9, "train.compile": True, "train.cuda_graph": True}
    add_run(1, idle, device="cuda:0")
    for settings in ({}, {"env.num_envs": 3}, {"env.action_range": 5}):
        add_run(1, settings, device="cpu")
    assert sizes_in(tmp_path) == {"tennis action_range=null": [1, 2], "tennis action_range=5": [1]}
    assert "different devices" in sections_in(tmp_path)["tennis action_range=null"].notes[0]


@pytest.mark.parametrize(("draws", "sizes"), [([], [1, 3]), (["a"], [1, 1, 2])])
def test_runs_that_stored_every_key_join_those_that_store_their_own(
    add_run, tmp_path, draws, sizes
):
    used = {"agent.algorithm": "mappo", "agent.clip": 0.2}
    new = add_run(1, used | {"train.compile": "auto", "train.eval_sample": None})
    (new / "policies/best").mkdir(parents=True)
    (new / "policies/best/policy.json").write_text(json.dumps({"draws": draws}))
    for own in ({"agent.tau": 1}, {"agent.teammate_actions": "current"}, {"agent.clip": 0.1}):
        add_run(1, used | {"train.eval_sample": False} | own)
    assert sizes_in(tmp_path) == {"tennis": sizes}


def test_a_key_that_only_some_runs_use_splits_those_and_labels_no_others(add_run, tmp_path):
    add_run(1, {"train.compile": "auto", "agent.memory": "none"})
    add_run(1, {"agent.memory": "none", "agent.memory_size": 8})
    add_run(1, {"agent.memory": "gru", "agent.memory_size": 8})
    assert labels_in(tmp_path) == {"tennis": ["maddpg memory=gru", "maddpg memory=none"]}
    add_run(1, {"agent.memory": "gru", "agent.memory_size": 16})
    assert sizes_in(tmp_path) == {"tennis": [1, 1, 2]}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("env.id", "game.py:<lambda>"),
        ("env.id", "game.py:make<partial>"),
        ("env.kwargs.level", "${oc.env:LEVEL}"),
        ("agent.actor_network", "nets:build.<locals>.Net"),
    ],
)
def test_what_cannot_be_told_apart_is_said(add_run, tmp_path, key, value):
    add_run(1, {key: value})
    assert not make_sections(find_runs([tmp_path]))[0].cautions
    add_run(2, {key: value})
    sections = make_sections(runs := find_runs([tmp_path]))
    page = render_page(sections, [{}], runs)
    for text in (tables.plain_text(sections, runs), tables.methods_csv(sections), page):
        assert f"Warning: Cannot tell whether 2 runs had the same {key}" in text


def test_the_aggregate_normalises_each_task_whatever_its_tuning(add_run, tmp_path):
    for name, tennis, spread in [("maddpg", (2, 4), (-100, -60)), ("ddpg", (0, 1), (-200, -80))]:
        for score in tennis:
            add_run(score, {"agent.name": name})
        for score in spread:
            add_run(score, SPREAD | {"agent.name": name, "agent.gamma": 0.9})
    add_run(1000, {"agent.name": "matd3"})
    aggregate, *tasks = sections_in(tmp_path).values()
    assert [task.title for task in tasks] == ["mpe/spread", "tennis"]
    assert {method.label: method.score.value for method in aggregate.methods} == pytest.approx(
        {"maddpg": (100 / 140 + 1) / 2, "ddpg": (0 + 1 / 4) / 2}
    )
    assert aggregate.chances()["maddpg", "ddpg"].value == (1 + 3 / 4) / 2
    assert aggregate.chances()["ddpg", "maddpg"] == (1 / 8, 0, 1 / 2)
    assert "matd3" in aggregate.notes[-1]


def test_damaged_runs_are_listed_with_their_reason_and_not_scored(add_run, tmp_path):
    cut_off = add_run(-2.5)
    with (cut_off / "metrics.jsonl").open("a") as file:
        file.write('{"env_steps": 40, "sec')
    reasons = {
        add_run(99, status="failed", error="loss was NaN"): "failed: loss was NaN",
        add_run(99, status="running"): "running",
        add_run(float("nan")): "no finite eval_score",
        add_run("high"): "no finite eval_score",
    }
    for name, content in [
        ("summary.json", None),
        ("summary.json", b'{"status": "fini'),
        ("summary.json", b"[]"),
        ("config.yaml", None),
        ("config.yaml", b"a: [\xff"),
        ("config.yaml", b"a: &a {b: *a}"),
    ]:
        file = add_run(99) / name
        file.write_bytes(content) if content else file.unlink()
        reasons[file.parent] = f"{name} is {'unreadable' if content else 'missing'}"

    printed = write_report([tmp_path / "runs"], tmp_path / "out")
    listed = {row["run"]: row["problems"] for row in read_csv(tmp_path / "out/runs.csv")}
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert listed[str(cut_off)] == ""
    for folder, reason in reasons.items():
        assert reason in listed[str(folder)] and reason in page and f"{folder}: " in printed
    (method,) = read_csv(tmp_path / "out/methods.csv")
    assert (method["runs"], method["runs_scored"], method["iqm"]) == ("8", "1", "-2.5")


def test_each_run_is_found_once_and_a_repeated_seed_is_noted(add_run, tmp_path):
    first, second = add_run(1), add_run(2, {"seed": 0})
    for part in (".hydra", "wandb/run/files", "checkpoint"):
        (first / part).mkdir(parents=True)
        (first / part / "config.yaml").write_text("seed: 0")
    (second / "loop").symlink_to(tmp_path)
    assert [run.folder for run in find_runs([first, tmp_path, second])] == [first, second]
    assert "share a seed" in sections_in(tmp_path)["tennis"].notes[0]


def test_user_text_stays_text_everywhere(add_run, tmp_path):
    name = r"=1+1 <script>$\nope{$</script> 日本"
    settings = {"agent.name": name, "env.name": f"../{name}"}
    add_run(1, settings, solved_episode=3, solved_seconds=1)
    add_run(2, settings | {"agent.<script>": "<script>"})
    add_run(2, settings, status="@failed", error="<script>\x1b[2J\ud800")
    out = tmp_path / "out"
    printed = write_report([tmp_path / "runs"], out)
    assert name in printed and "\x1b" not in printed

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((out / "report.html").read_text(encoding="utf-8"))
    assert f"../{name}" in texts and "script" not in dict(tags)
    sources = [attributes["src"] for tag, attributes in tags if tag == "img"]
    assert len(sources) == len(list(out.glob("*.png"))) == 3
    assert all(source.startswith("data:image/png;base64,") for source in sources)

    rows = read_csv(out / "runs.csv") + read_csv(out / "methods.csv")
    assert all(row["method"].startswith(f"'{name}") for row in rows)
    assert rows[2]["status"] == "'@failed"
    (curves,) = out.glob("*-curves.csv")
    assert all(row["method"].startswith(f"'{name}") for row in read_csv(curves))
    assert any(name in text for text in texts_of(curves.with_suffix(".svg")))


def texts_of(svg):
    return ["".join(text.itertext()) for text in ElementTree.parse(svg).iterfind(".//{*}text")]


def test_figures_for_a_paper_have_the_users_labels_order_and_baselines(add_run, tmp_path):
    add_run(3, {"agent.actor_lr": 0.5}, random_score=-1.5)
    add_run(2, {"agent.actor_lr": 0.25}, random_score=-1.5)
    add_run(1, {"agent.name": "ddpg"}, random_score=-1.5)
    keys = [
        "labels={maddpg actor_lr 0.25: Lent (η / 2), tennis: Rallies}",
        "labels.ddpg=DDPG",
        "order=[ddpg,Lent (η / 2)]",
        "baselines={Random play: random, Paper: 2.5e0}",
    ]
    command("report", f"runs={tmp_path / 'runs'}", f"out={(out := tmp_path / 'out')}", *keys)
    expected = ["DDPG", "Lent (η / 2)", "maddpg actor_lr=0.5", "Random play", "Paper"]
    rows = [(row["method"], float(row["iqm"])) for row in read_csv(out / "methods.csv")]
    assert rows == list(zip(expected, [1, 2, 3, -1.5, 2.5], strict=True))
    for kind in ("scores", "curves"):
        assert [t for t in texts_of(out / f"01-rallies-{kind}.svg") if t in expected] == expected
        assert b"/Type3" not in (pdf := (out / f"01-rallies-{kind}.pdf").read_bytes())
        assert pdf.startswith(b"%PDF")
    points = [
        row for row in read_csv(out / "01-rallies-curves.csv") if row["x_axis"] == "env_steps"
    ]
    assert {row["method"] for row in points} == {*expected[:3]}
    assert all(float(row["x"]) == pytest.approx(10 * float(row["mean"])) for row in points)


def matches_goal(observations):
    return {name: int(seen.argmax()) for name, seen in observations.items()}


def test_a_scripted_baseline_plays_the_task_only_once_its_code_is_confirmed(add_run, tmp_path):
    run = add_run(0.5, {"env.id": "tests.probes:Probe", "train": {}, "logger": {}}, lines=0)
    baselines = {"Script": "tests.report.test_report:matches_goal", "Chance": "random"}
    with pytest.raises(MaddpgError, match="If you trust that code"):
        write_report([run], out := tmp_path / "out", baselines=baselines)
    write_report([run], out, baselines=baselines, env={"id": "tests.probes:Probe"}, formats="svg")
    levels = [float(row["iqm"]) for row in read_csv(out / "methods.csv")]
    assert levels == [0.5, 1, pytest.approx(1 / 3, abs=0.1)]
    assert {file.suffix for file in out.glob("[!.]*")} == {".svg", ".csv", ".html"}


def test_a_baseline_plays_the_runs_task_and_not_its_own(add_run, tmp_path):
    def baseline(settings, **env):
        run = add_run(0, {"env.id": GAME, "train": {}, "logger": {}} | settings, lines=0)
        summary = {"status": "finished", "score_meaning": "sum over agents"}
        (run / "summary.json").write_text(json.dumps(summary))
        keys = {"baselines": {"Old": "old"}, "env": {"id": GAME} | env, "episodes": 400}
        printed = write_report([run], tmp_path / "out", **keys)
        return float(read_csv(tmp_path / "out/methods.csv")[1]["iqm"]), "Warning" in printed

    scripted("old", "lopsided", 1)  # two teams, other rules and another kind of score
    meet = {"env.kwargs.rules": "meet", "env.score": "sum"}
    assert baseline(meet) == (pytest.approx(2, abs=0.2), False)
    assert baseline(meet, kwargs={"rules": "rock_paper_scissors"}) == (0, True)
    with pytest.raises(MaddpgError, match="depends on the others"):
        baseline(meet | {"teams.b.agent": "random"})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"labels": {"madpg": "Ours"}}, "'madpg', which is no method or task.*maddpg"),
        ({"order": ["tenis"]}, "order names 'tenis'"),
        ({"labels": {"ddpg": "maddpg"}}, "2 different groups of runs 'maddpg'"),
        ({"baselines": {"Paper": 1}}, "Say which baselines.Paper is for"),
        ({"baselines": {"Paper": {"ddpg": 1}}}, "'ddpg', which is no task"),
        ({"baselines": {name: {"tennis": 1} for name in "abcde"}}, "4 baselines at most"),
    ],
)
def test_names_that_match_nothing_or_too_much_are_refused(add_run, tmp_path, keys, message):
    for settings in ({}, {"agent.name": "ddpg"}, SPREAD):
        add_run(1, settings)
    with pytest.raises(MaddpgError, match=message):
        write_report([tmp_path / "runs"], tmp_path / "out", **keys)
    assert not (tmp_path / "out").exists()


def test_a_large_sweep_is_cut_short_only_in_figures_and_print(add_run, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "SECTIONS_DRAWN", 1)
    add_run(0, SPREAD)
    for index in range(11):
        add_run(index, {"agent.n_step": index}, lines=0)
    printed = write_report([tmp_path / "runs"], out := tmp_path / "out")
    assert "n_step=10" in printed and "n_step=2" not in printed and "3 more" in printed
    assert [file.name for file in out.glob("*.png")] == ["02-tennis-scores.png"]
    assert len(read_csv(out / "methods.csv")) == 12
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "n_step=0" in page and "best 8 of 11" in page and "runs alone" in page


def test_bad_paths_are_named(add_run, tmp_path):
    with pytest.raises(MaddpgError, match="No runs found"):
        write_report([tmp_path], tmp_path / "out")
    run = add_run(None, lines=0)
    with pytest.raises(MaddpgError, match="typo': it does not exist"):
        write_report([run, tmp_path / "typo"], tmp_path / "out")
    with pytest.raises(MaddpgError, match="is not a folder"):
        write_report([run / "config.yaml"], tmp_path / "out")
    with pytest.raises(MaddpgError, match="Cannot write the report"):
        write_report([run], run / "config.yaml")


def test_reporting_needs_neither_torch_nor_pyplot():
    code = "import sys, maddpg.report.build; print({'torch', 'matplotlib.pyplot'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

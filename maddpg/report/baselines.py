"""The scores that figures draw as lines: given as numbers, or earned by a player on the task."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from maddpg.core.checks import flatten, merge
from maddpg.core.code import short_name
from maddpg.core.errors import MaddpgError
from maddpg.core.text import printable
from maddpg.envs.config import changes_task
from maddpg.report.config import Level, ReportConfig
from maddpg.report.groups import SCORED
from maddpg.report.likeness import OPAQUE
from maddpg.report.names import require_known, typeable
from maddpg.report.runs import Run, as_text
from maddpg.report.sections import Section
from maddpg.report.statistics import interquartile_mean

MOST = 4  # that line styles can tell apart
Scores = dict[Path, float]  # by run, on the episodes of its final score


def add_baselines(sections: Sequence[Section], config: ReportConfig) -> None:
    tasks = [section for section in sections if not section.is_aggregate]
    for name, given in config.baselines.items():
        key = f"baselines.{name}"
        if isinstance(given, Mapping):
            require_known(key, given, (each for task in tasks for each in task.names), "task")
            levels = {typeable(title): level for title, level in given.items()}
        elif given == "random" or len(tasks) <= 1:
            levels = {task.names[0]: given for task in tasks}
        else:
            raise MaddpgError(
                f"These runs are of {len(tasks)} tasks. Say which {key} is for, as in "
                f'"{key}={{{tasks[0].names[0]}: {given}}}".'
            )
        for task in tasks:
            for title in levels.keys() & task.names:
                if len(task.baselines) >= MOST:
                    raise MaddpgError(f"A task can have {MOST} baselines at most.")
                changes = dict(config.env)
                if len(tasks) > 1 and "id" in _changed(task, changes):  # it is another task's
                    del changes["id"]
                _add(task, printable(name), _scores(levels[title], task, key, changes, config))
    for task in tasks:
        own: dict[str, Scores] = defaultdict(dict)
        for run in task.runs:
            if isinstance(facts := run.summary.get("baseline"), dict):
                own[printable(str(facts.get("name")))][run.folder] = run.result("baseline_score")
        for name in (name for name in own if name not in task.baselines):
            _add(task, name, own[name])


def _add(task: Section, name: str, scores: Scores | float) -> None:
    """A level stands only beside runs whose episodes it was measured on."""
    if not isinstance(scores, dict):
        task.baselines[name] = scores
        return
    levels, known = {}, np.array([x for x in scores.values() if not np.isnan(x)])
    if len(known) and not any(len(method.scores) for method in task.methods):  # for the curves
        levels[name] = interquartile_mean([known]).value
    for method in (method for method in task.methods if len(method.scores)):
        scored = [r for r in method.runs if r.finished and not np.isnan(r.result("eval_score"))]
        if not np.isnan(own := np.array([scores.get(r.folder, np.nan) for r in scored])).any():
            levels[f"{name}, beside {method.label}"] = interquartile_mean([own]).value
            task.gains[name][method.label] = interquartile_mean([method.scores - own])
    everyone = len(levels) == sum(bool(len(method.scores)) for method in task.methods)
    if everyone and len(distinct := {*levels.values()}) == 1:
        levels = {name: distinct.pop()}
    task.baselines |= dict([*levels.items()][: max(MOST - len(task.baselines), 0)])


def _scores(
    level: Level, task: Section, key: str, changes: dict[str, Any], config: ReportConfig
) -> Scores | float:
    if not isinstance(level, str):
        return level
    measured = {run.folder: run.result("random_score") for run in task.runs if run.finished}
    if level == "random" and measured and not np.isnan([*measured.values()]).any():
        return measured
    run = task.runs[0]
    teams = [name for name in run.settings if name.startswith("env.teams.")]
    # After a comma, the score's meaning names any other players.
    if "," in run.settings.get(SCORED, "") or len(teams) > 1:
        raise MaddpgError(
            f"{task.title} has several teams or players, so {key} depends on the others. Score "
            "those players with maddpg evaluate, and give the number."
        )
    if changed := _changed(task, changes):
        task.cautions.append(f"Warning: {key} played with another env.{changed[0]} than the runs.")

    # Only playing needs torch.
    from maddpg.acting.policy import Policy
    from maddpg.acting.policy_mapping import load_player
    from maddpg.evaluation.arena import Arena
    from maddpg.evaluation.sources import env_config
    from maddpg.settings.stored import read_config

    # The runs' environment, and nothing of the one that a baseline's policy trained on.
    stored, player = env_config(run.folder, Policy([], {}, {}), changes), load_player(level, key)
    unseen = read_config(run.folder)["train"]["eval_kwargs"]
    stored = replace(stored, kwargs=merge(merge(stored.kwargs, unseen), changes.get("kwargs", {})))

    @cache
    def score(episodes: int, seed: int, split: Any) -> float:
        with Arena(stored, episodes, seed, split=split) as arena:
            seats, _ = arena.sides(player, arena.layout.names)
            return float(arena.play(seats, next(iter(arena.teams)))[0][0].mean())

    runs = [run for run in task.runs if run.finished] or [run]
    return {run.folder: score(*_episodes(run, config)) for run in runs}


def _episodes(run: Run, config: ReportConfig) -> tuple[int, int, str | None]:
    """The count, the seed and the split of a run's final score, as far as its summary says."""
    keys = given if isinstance(given := run.summary.get("scored_with"), dict) else {}
    count, seed = keys.get("episodes"), keys.get("seed")
    if not (type(count) is type(seed) is int and 0 < count <= 10**6 and seed >= 0):
        return config.episodes or 100, 0, None
    return config.episodes or count, seed, "test" if keys.get("split") else None


def _changed(task: Section, changes: Mapping[str, Any]) -> list[str]:
    """The keys that make it another task. Others only confirm code, or say what was not stored."""
    settings = task.runs[0].settings
    return [
        key
        for key, value in flatten(changes)
        if changes_task(key)
        and not OPAQUE.search(stored := settings.get(f"env.{key}", "null"))
        and short_name(stored) != short_name(as_text(value))
    ]

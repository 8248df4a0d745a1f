"""The scores that figures draw as lines: given as numbers, or earned by a player on the task."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from maddpg.core.checks import flatten, merge
from maddpg.core.code import short_name
from maddpg.core.errors import MaddpgError
from maddpg.core.text import printable
from maddpg.evaluation.task_keys import changes_task
from maddpg.report.config import Level, ReportConfig
from maddpg.report.groups import SCORED
from maddpg.report.likeness import OPAQUE
from maddpg.report.names import require_known, typeable
from maddpg.report.runs import as_text
from maddpg.report.sections import Section

MOST = 4  # that line styles can tell apart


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
                if len(task.baselines) == MOST:
                    raise MaddpgError(f"A task can have {MOST} baselines at most.")
                changes = dict(config.env)
                if len(tasks) > 1 and "id" in _changed(task, changes):  # it is another task's
                    del changes["id"]
                score = _score(levels[title], task, key, changes, config.episodes)
                task.baselines[printable(name)] = score
    for task in tasks:
        _add_own(task)


def _add_own(task: Section) -> None:
    """The baselines that played beside the runs, each at its mean over their final episodes."""
    scores = defaultdict(list)
    for run in task.runs:
        own, score = run.summary.get("baseline"), run.result("baseline_score")
        if isinstance(own, dict) and not np.isnan(score):
            scores[printable(str(own.get("name")))].append(score)
    for name in list(scores)[: MOST - len(task.baselines)]:
        task.baselines.setdefault(name, float(np.mean(scores[name])))


def _score(level: Level, task: Section, key: str, changes: dict[str, Any], episodes: int) -> float:
    if not isinstance(level, str):
        return level
    measured = np.array([run.result("random_score") for run in task.runs])
    if level == "random" and not np.isnan(measured).all():
        return float(np.nanmean(measured))
    run = task.runs[0]
    teams = [name for name in run.settings if name.startswith("env.teams.")]
    # After a comma, the score's meaning names any other players.
    if "," in run.settings.get(SCORED, "") or len(teams) > 1:
        raise MaddpgError(
            f"{task.title} has several teams or players, so {key} depends on the others. Score "
            "that line-up with maddpg evaluate, and give the number."
        )
    if changed := _changed(task, changes):
        task.cautions.append(f"Warning: {key} played with another env.{changed[0]} than the runs.")

    # Only playing needs torch.
    from maddpg.acting.policy import Policy
    from maddpg.acting.seating import load_player
    from maddpg.evaluation.arena import Arena
    from maddpg.evaluation.rollout import make_env
    from maddpg.evaluation.sources import env_config
    from maddpg.settings.stored import read_config

    # The runs' environment, and nothing of the one that a baseline's policy trained on.
    stored, player = env_config(run.folder, Policy([], {}, {}), changes), load_player(level, key)
    unseen = read_config(run.folder)["train"]["eval_kwargs"]
    stored = replace(stored, kwargs=merge(merge(stored.kwargs, unseen), changes.get("kwargs", {})))
    with closing(make_env(stored, episodes)) as env:
        arena = Arena(env, stored, 0, episodes, None)
        seats, _ = arena.sides(player, arena.layout.names)
        return float(arena.play(seats, next(iter(arena.teams)))[0].mean())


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

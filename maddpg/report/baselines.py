"""The scores that figures draw as lines: given as numbers, or earned by a player on the task."""

from collections.abc import Mapping, Sequence

import numpy as np

from maddpg.core.errors import MaddpgError
from maddpg.core.text import printable
from maddpg.report.config import Level, ReportConfig
from maddpg.report.names import require_known, typeable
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
                task.baselines[printable(name)] = _score(levels[title], task, key, config)


def _score(level: Level, task: Section, key: str, config: ReportConfig) -> float:
    if not isinstance(level, str):
        return level
    measured = np.array([run.result("random_score") for run in task.runs])
    if level == "random" and not np.isnan(measured).all():
        return float(np.nanmean(measured))

    # Only playing needs torch.
    from maddpg.acting.seating import load_player
    from maddpg.evaluation.evaluate import evaluate
    from maddpg.settings.stored import confirm_code, read_config

    folder = task.runs[0].folder
    env = read_config(folder)["env"]
    if len(env.get("teams") or ()) > 1:
        raise MaddpgError(
            f"{task.title} has several teams, so {key} depends on the opponent. Score that line-up "
            "with maddpg evaluate, and give the number."
        )
    confirm_code("env.id", env.get("id"), config.env.get("id"), folder)
    overrides = {"env": env | {"vectorized": False} | config.env}
    player = load_player(level, key) or "random"
    return evaluate(player, episodes=config.episodes, overrides=overrides).score

"""Sorts runs into tasks, and a task's runs into methods, by what differs in their settings."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from maddpg.core.text import printable, shorten
from maddpg.envs.config import changes_task
from maddpg.report.runs import Run

Settings = dict[str, str]

IGNORED = re.compile(
    r"seed|run_dir|name|device|logger(\..*)?|env\.(name|workers|workers_on|isolated)"
    r"|train\.((checkpoint|log|snapshot)_every|threads|compile|cuda_graph|baseline)"
    r"|train\.eval_opponent"  # where it has an effect, the score's meaning shows it
)
FIXED_PLAYER = re.compile(r"teams\..*\.(run|script)", re.DOTALL)
SCORED = "scored"  # stands among a run's settings for what its score means
KEYS_IN_LABEL = 3
UNSET = "unset"


@dataclass
class Group:
    label: str
    differences: Settings  # every setting that is not the same in all the groups beside it
    runs: list[Run]
    names: list[str] = field(default_factory=list, kw_only=True)  # by which a user may mean it


def task_of(settings: Settings) -> Settings:
    """What can change the meaning or the scale of a score."""
    task = {
        key: value
        for key, value in settings.items()
        if key == SCORED
        or key.startswith("train.eval_kwargs.")
        or (FIXED_PLAYER.fullmatch(key) and value != "null")
        or (key.startswith("env.") and changes_task(key[4:]) and key != "env.frame_stack")
    }
    if task.get("env.id", "null") == "null":  # with no id, the name is all there is
        task["env.id"] = settings.get("env.name", "task")
    return task


def method_of(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if not IGNORED.fullmatch(key)}


def by_task(runs: Sequence[Run]) -> list[Group]:
    def name(settings: Settings) -> str:
        preset = settings.get("env.name", "custom")
        return task_of(settings)["env.id"] if preset == "custom" else preset

    return _group(runs, task_of, name)


def by_method(runs: Sequence[Run]) -> list[Group]:
    """Group one task's runs. Labels omit the tuning they share, so they match across tasks."""
    return _group(runs, method_of, lambda settings: settings.get("agent.name", "agent"))


def partition(runs: Sequence[Run], identity: Callable[[Settings], Settings]) -> list[list[Run]]:
    """The runs that share each identity, in the order of those."""
    members = defaultdict(list)
    for run in runs:
        members[tuple(sorted(identity(run.settings).items()))].append(run)
    return [members[key] for key in sorted(members)]


def _group(
    runs: Sequence[Run], identity: Callable[[Settings], Settings], name: Callable[[Settings], str]
) -> list[Group]:
    members = partition(runs, identity)
    varying = _varying([identity(own[0].settings) for own in members])
    namesakes = defaultdict(list)
    for own in members:
        values = identity(own[0].settings)
        differences = {key: values.get(key, UNSET) for key in varying}
        namesakes[name(own[0].settings)].append(Group("", differences, own))

    # A name stands for every setting that follows from it; only namesakes need more.
    groups, taken = [], Counter[str]()
    for shared_name, alike in sorted(namesakes.items()):
        keys = _varying([group.differences for group in alike])
        # The score's meaning follows from other keys, and so does whether a key is stored.
        typed = [key for key in keys if key != SCORED]
        chosen = [key for key in typed if len({g.differences[key] for g in alike} - {UNSET}) > 1]
        keys = next(
            each for each in (chosen, typed, keys) if _told_apart(each, alike) == len(alike)
        )
        shown = _telling_keys(keys, alike)
        for group in alike:
            words = [f"{_short_key(k)}={_short_value(k, group.differences[k])}" for k in shown]
            more = [f"(+{len(keys) - len(shown)} more)"] if len(keys) > len(shown) else []
            label = printable(" ".join([shared_name, *words, *more]))
            taken[label] += 1
            group.label = label if taken[label] == 1 else f"{label} #{taken[label]}"
        groups += alike
    return groups


def _varying(settings: Sequence[Settings]) -> list[str]:
    keys = {key for own in settings for key in own}
    return sorted(key for key in keys if len({own.get(key) for own in settings}) > 1)


def _telling_keys(keys: list[str], groups: Sequence[Group]) -> list[str]:
    """All of `keys` if they are few, or else just enough of them to tell `groups` apart."""
    if len(keys) <= KEYS_IN_LABEL:
        return keys
    chosen: list[str] = []
    while _told_apart(chosen, groups) < len(groups):
        chosen.append(max(keys, key=lambda key: _told_apart([*chosen, key], groups)))
    return sorted(chosen)


def _told_apart(keys: list[str], groups: Sequence[Group]) -> int:
    return len({tuple(group.differences[key] for key in keys) for group in groups})


def _short_key(key: str) -> str:
    return re.sub(r"^(agent|env\.kwargs|env|train|teams)\.", "", key)


def _short_value(key: str, value: str) -> str:
    if key == SCORED:
        return shorten(re.sub(r"^\w+ over | of the episode's return| in evaluation", "", value), 60)
    if re.fullmatch(r"-?\d+\.\d{6,}(e[-+]\d+)?", value):  # as drawn by a random sweep
        return f"{float(value):.4g}"
    return shorten(value, 40)

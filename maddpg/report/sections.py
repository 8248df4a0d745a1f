"""What a report says: the methods on each task, ranked, and then on all tasks together."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from maddpg.report.groups import Group, by_method, by_task
from maddpg.report.runs import Run
from maddpg.report.statistics import Estimate, chance_of_beating, interquartile_mean, normalise

LEADERS = 8  # how many methods are drawn and compared in pairs; tables list them all


@dataclass
class Method(Group):
    strata: list[np.ndarray]  # the final scores of its finished runs, an array a task
    score: Estimate = field(init=False)

    def __post_init__(self) -> None:
        self.score = interquartile_mean(self.strata)

    @property
    def scores(self) -> np.ndarray:
        return np.concatenate(self.strata)

    def results(self, key: str) -> np.ndarray:
        return np.array([run.result(key) for run in self.runs])


@dataclass
class Section:
    title: str
    methods: list[Method]  # best first
    notes: list[str] = field(default_factory=list)
    is_aggregate: bool = False

    def __post_init__(self) -> None:
        self.methods.sort(key=lambda method: np.nan_to_num(-method.score.value, nan=np.inf))
        if len(self.methods) > LEADERS:
            self.notes.append(
                f"Figures and pairwise chances cover the best {LEADERS} of {len(self.methods)} "
                "methods. The best of many is partly lucky: confirm it on fresh seeds."
            )

    @property
    def leaders(self) -> list[Method]:
        return self.methods[:LEADERS]

    @property
    def runs(self) -> list[Run]:
        return [run for method in self.methods for run in method.runs]

    @property
    def can_be_solved(self) -> bool:
        return not self.is_aggregate and any(
            run.settings.get("env.solved_score", "null") != "null"
            or run.result("solved_episode") >= 0
            for run in self.runs
        )

    def chances(self) -> dict[tuple[str, str], Estimate]:
        """By pair of labels, the chance that the first beats the second."""
        chances = {}
        for ours, theirs in combinations([m for m in self.leaders if len(m.scores)], 2):
            value, low, high = chance_of_beating(ours.strata, theirs.strata)
            chances[ours.label, theirs.label] = Estimate(value, low, high)
            chances[theirs.label, ours.label] = Estimate(1 - value, 1 - high, 1 - low)
        return chances


def make_sections(runs: Sequence[Run]) -> list[Section]:
    tasks = [_task(group) for group in by_task([run for run in runs if run.settings])]
    return [*_aggregate(tasks), *tasks]


def _task(task: Group) -> Section:
    methods, notes = [], []
    for group in by_method(task.runs):
        finished = [run for run in group.runs if run.finished]
        scores = np.array([run.result("eval_score") for run in finished])
        methods.append(
            Method(group.label, group.differences, group.runs, [scores[~np.isnan(scores)]])
        )
        seeds = [run.settings["seed"] for run in finished if "seed" in run.settings]
        if len(set(seeds)) < len(seeds):
            notes.append(f"Runs of {group.label} share a seed, so its intervals may be too narrow.")
    return Section(task.label, methods, notes)


def _aggregate(tasks: Sequence[Section]) -> list[Section]:
    """The methods that ran on several tasks, over the tasks that all of them ran on, if any."""
    scored = {t.title: {m.label: m for m in t.methods if len(m.scores)} for t in tasks}
    counts = Counter(label for methods in scored.values() for label in methods)
    labels = sorted(label for label, count in counts.items() if count > 1)
    shared = {title: own for title, own in scored.items() if own.keys() >= set(labels)}
    if len(labels) < 2 or len(shared) < 2:
        return []
    scaled = [normalise([own[label].scores for label in labels]) for own in shared.values()]
    methods = [
        Method(label, {}, [run for own in shared.values() for run in own[label].runs], list(strata))
        for label, strata in zip(labels, zip(*scaled, strict=True), strict=True)
    ]
    notes = [
        f"Covers {', '.join(shared)}, with equal weight. On each, the worst run scores 0 and the "
        "best 1. Methods are matched by label, so their tuning may differ from task to task."
    ]
    if partial := sorted(scored.keys() - shared.keys()) + sorted(counts.keys() - set(labels)):
        notes.append(f"Left out for lack of scores in common: {', '.join(partial)}.")
    return [Section("Across tasks (normalised)", methods, notes, is_aggregate=True)]

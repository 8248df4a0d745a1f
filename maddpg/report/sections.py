"""What a report says: the methods on each task, ranked, and then on all tasks together."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations

import numpy as np

from maddpg.report.groups import SCORED, Group, by_method, by_task
from maddpg.report.likeness import align, doubts
from maddpg.report.names import position, relabel, require_known
from maddpg.report.runs import Run
from maddpg.report.statistics import (
    Estimate,
    chance_of_beating,
    interquartile_mean,
    mean_curve,
    normalise,
)

LEADERS = 8  # how many methods are drawn and compared in pairs; tables list them all
CURVES = [(x, y) for y in ("score", "eval_score") for x in ("env_steps", "seconds")]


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

    @cached_property
    def curves(self) -> dict[tuple[str, str], tuple[np.ndarray, ...]]:
        """By the names of x and y, the `mean_curve` of its finished runs."""
        means = {}
        for axes in CURVES:
            logged = (run.curve(*axes) for run in self.runs if run.finished)
            if curves := [curve for curve in logged if len(curve[0])]:
                means[axes] = mean_curve(curves)
        return means


@dataclass
class Section:
    title: str
    methods: list[Method]  # as in `order`, then best first
    notes: list[str] = field(default_factory=list)
    order: Sequence[str] = ()
    is_aggregate: bool = False
    names: list[str] = field(default_factory=list)  # as a `Group`'s
    baselines: dict[str, float] = field(default_factory=dict)
    # By baseline and method: the gain over it, with each run on its own episodes.
    gains: dict[str, dict[str, Estimate]] = field(default_factory=lambda: defaultdict(dict))
    cautions: list[str] = field(default_factory=list)  # notes that are printed too

    def __post_init__(self) -> None:
        self.methods.sort(key=lambda method: np.nan_to_num(-method.score.value, nan=np.inf))
        self.methods.sort(key=lambda method: position(method, self.order))
        if len(self.methods) > LEADERS:
            self.notes.append(
                f"Figures and pairwise chances cover the {'first' if self.order else 'best'} "
                f"{LEADERS} of {len(self.methods)} methods. The best of many is partly lucky: "
                "confirm it on fresh seeds."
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


def make_sections(
    runs: Sequence[Run], labels: Mapping[str, str] | None = None, order: Sequence[str] = ()
) -> list[Section]:
    align(runs := [run for run in runs if run.settings])
    tasks, labels = by_task(runs), labels or {}
    methods = [by_method(task.runs) for task in tasks]
    for groups in (tasks, *methods):
        relabel(groups, labels)
    every = [group for groups in (*methods, tasks) for group in groups]
    require_known("labels", labels, (group.names[0] for group in every), "method or task")
    require_known("order", order, (n for group in every for n in group.names), "method or task")
    pairs = sorted(zip(tasks, methods, strict=True), key=lambda pair: position(pair[0], order))
    sections = [_task(*pair, order) for pair in pairs]
    return [*_aggregate(sections, order), *sections]


def _task(task: Group, groups: Sequence[Group], order: Sequence[str]) -> Section:
    methods, notes = [], []
    for group in groups:
        finished = [run for run in group.runs if run.finished]
        scores = np.array([run.result("eval_score") for run in finished])
        strata = [scores[~np.isnan(scores)]]
        methods.append(
            Method(group.label, group.differences, group.runs, strata, names=group.names)
        )
        seeds = [run.settings["seed"] for run in finished if "seed" in run.settings]
        if len(set(seeds)) < len(seeds):
            notes.append(f"Runs of {group.label} share a seed, so its intervals may be too narrow.")
        if len({str(run.summary.get("device")).partition(":")[0] for run in finished}) > 1:
            notes.append(f"Runs of {group.label} used different devices, so their seconds differ.")
    meaning = task.runs[0].settings.get(SCORED)
    cautions = [f"The score is the {meaning}."] if meaning else []
    cautions += [f"Warning: {doubt}" for doubt in doubts(task.runs)]
    return Section(task.label, methods, notes, order, names=task.names, cautions=cautions)


def _aggregate(tasks: Sequence[Section], order: Sequence[str]) -> list[Section]:
    """The methods that ran on several tasks, over the tasks that all of them ran on, if any."""
    scored = {t.title: {m.label: m for m in t.methods if len(m.scores)} for t in tasks}
    counts = Counter(label for methods in scored.values() for label in methods)
    labels = sorted(label for label, count in counts.items() if count > 1)
    shared = {title: own for title, own in scored.items() if own.keys() >= set(labels)}
    if len(labels) < 2 or len(shared) < 2:
        return []
    scaled = [normalise([own[label].scores for label in labels]) for own in shared.values()]
    methods = []
    for label, strata in zip(labels, zip(*scaled, strict=True), strict=True):
        parts = [own[label] for own in shared.values()]
        runs, names = [r for m in parts for r in m.runs], [n for m in parts for n in m.names]
        methods.append(Method(label, {}, runs, list(strata), names=names))
    notes = [
        f"Covers {', '.join(shared)}, with equal weight. On each, the worst run scores 0 and the "
        "best 1. Methods are matched by label, so their tuning may differ from task to task."
    ]
    if partial := sorted(scored.keys() - shared.keys()) + sorted(counts.keys() - set(labels)):
        notes.append(f"Left out for lack of scores in common: {', '.join(partial)}.")
    return [Section("Across tasks (normalised)", methods, notes, order, is_aggregate=True)]

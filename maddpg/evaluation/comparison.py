"""A policy beside a baseline on the same episodes, and beside its limits: in figures and words."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from maddpg.core.text import printable
from maddpg.envs.teams import Score
from maddpg.evaluation.rollout import Episodes
from maddpg.evaluation.summary import estimate
from maddpg.runs.observers import Observer

UNPAIRED = "on other episodes, since the environment does not repeat one from its seed"


def costs_of(played: Episodes, score: Score, limits: Mapping[str, float]) -> dict[str, Any]:
    """By name: each cost's estimate, its bound, and whether it was kept. None where unknown."""
    spent, costs = played.spent(score.members, limits), {}
    for name in dict.fromkeys([*limits, *spent]):
        values, bound = spent.get(name, np.empty(0)), limits.get(name)
        own = estimate(values if np.isfinite(values).all() else values[:0])
        kept = None if bound is None or own["mean"] is None else own["mean"] <= bound
        costs[name] = own | {"bound": bound, "kept": kept}
    return costs


def compare(own: Episodes, theirs: Episodes, score: Score) -> dict[str, Any]:
    """Each difference is taken episode by episode, so that luck cancels."""

    def pair(ours: np.ndarray, others: np.ndarray) -> dict[str, Any]:
        return {"baseline": estimate(others)["mean"], "gain": estimate(ours - others)}

    costs = [each.spent(score.members, ()) for each in (own, theirs)]
    nothing, both = np.zeros(len(own.lengths)), [n for n in own.metrics if n in theirs.metrics]
    return pair(score(own.returns), score(theirs.returns)) | {
        "metrics": {name: pair(own.metrics[name], theirs.metrics[name]) for name in both},
        "costs": {n: pair(*(each.get(n, nothing) for each in costs)) for n in costs[0] | costs[1]},
    }


def verdict(result: Mapping[str, Any]) -> list[str]:
    """From the `baseline` and the `costs` of a summary, or of an evaluation."""
    lines = _beside_baseline(result["baseline"]) if result.get("baseline") else []
    lines += [_cost_line(name, cost) for name, cost in result["costs"].items()]
    return [printable(line) for line in lines]


class Verdict(Observer):
    def finish(self, summary: dict[str, Any]) -> None:
        for line in verdict(summary):
            print(line)


def _cost_line(name: str, cost: Mapping[str, Any]) -> str:
    if cost["mean"] is None:
        unknown = ", so nothing shows that its limit was kept" * (cost["bound"] is not None)
        return f"Cost '{name}': these episodes never reported it, or it is not finite{unknown}."
    line = f"Cost '{name}': {cost['mean']:.4g} an episode{_interval(cost)}"
    if cost["bound"] is None:
        return f"{line}."
    if not cost["kept"]:
        return f"{line}. The limit of {cost['bound']:.4g} was NOT kept."
    close = cost["high"] is None or cost["high"] > cost["bound"]
    return f"{line}. The limit of {cost['bound']:.4g} was kept{', within the noise' * close}."


def _beside_baseline(own: Mapping[str, Any]) -> list[str]:
    how = _side(own["gain"], ("better than", "WORSE than", "not shown to be better than"))
    share = f", or {own['gain']['mean'] / abs(own['baseline']):+.2%}" if own["baseline"] else ""
    where = "on the same episodes" if own.get("paired", True) else UNPAIRED
    lines = [
        f"The policy is {how} the baseline {own['name']}, which scores {own['baseline']:.3f}.",
        f"  score: {own['gain']['mean']:+.4g}{_interval(own['gain'])}{share}, {where}",
    ]
    for name, pair in [*own["metrics"].items(), *own["costs"].items()]:
        if (gain := pair["gain"])["mean"] is not None:
            how = _side(gain, ("higher than", "lower than", "no clear difference from"))
            change = f"{gain['mean']:+.4g}{_interval(gain)}"
            lines.append(f"  {name}: {change}, {how} the baseline's {pair['baseline']:.4g}")
    if own["leaves_out"]:
        lines.append(f"  The baseline leaves {', '.join(own['leaves_out'])} to the policy.")
    return lines


def _side(gain: Mapping[str, Any], words: Sequence[str]) -> str:
    known = gain["low"] is not None
    return words[0 if known and gain["low"] > 0 else 1 if known and gain["high"] < 0 else 2]


def _interval(value: Mapping[str, Any]) -> str:
    if value["low"] is None:
        return ""
    return f" (95% interval {value['low']:.4g} to {value['high']:.4g})"

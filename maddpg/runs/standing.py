"""What a sweep ranks a setting by. As for policies/best, the limits come before the score."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple


class Standing(NamedTuple):
    score: float | None  # None if the runs give nothing to rank by
    excess: float  # over the limits, as a sum of shares
    note: str  # why it cannot win, or what is in doubt


def standing(summaries: Sequence[Mapping[str, Any]]) -> Standing:
    """Of one run, or the mean of a trial's seeds. Test scenarios never take part in a choice."""
    scores = [x.get("best_eval_score" if x.get("scenarios") else "eval_score") for x in summaries]
    if any(each.get("eval_cut_off") for each in summaries):
        return Standing(None, 0, "its episodes were cut off")
    costs = [cost for each in summaries for cost in each.get("costs", {}).values()]
    if None in scores or any(cost["mean"] is None for cost in costs):
        return Standing(None, 0, "it lacks a score or a cost")
    excess = fmean(map(_excess, summaries))
    doubt = "" if all(cost["kept"] for cost in costs) else "not shown to keep its limits"
    note = f"its costs are {excess:.1%} over their limits" if excess else doubt
    return Standing(fmean(score or 0 for score in scores), excess, note)


def _excess(summary: Mapping[str, Any]) -> float:
    if summary.get("scenarios"):
        return summary["best_eval_excess"] or 0
    pairs = ((cost["mean"], cost["bound"]) for cost in summary.get("costs", {}).values())
    return sum(max(mean - bound, 0) / (abs(bound) or 1) for mean, bound in pairs)

"""An evaluation's metrics: the policy's own, beside a baseline, and beside its limits."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from maddpg.envs.config import Scenarios
from maddpg.envs.scenarios import reset_arguments, scenario_of
from maddpg.envs.teams import Score
from maddpg.evaluation.rollout import Episodes
from maddpg.evaluation.statistics import estimate, is_kept, sign_of


def summarise(played: Episodes, agents: Sequence[str], score: Score) -> dict[str, Any]:
    scores, units, (moves, unfamiliar) = score(played.returns), played.units, played.moves.sum(0)
    return {
        "episodes": len(scores),
        "distinct_episodes": played.distinct,
        "score": estimate(scores, units),
        "score_meaning": score.meaning,
        "returns": {name: estimate(played.returns[:, i], units) for i, name in enumerate(agents)},
        "metrics": {name: estimate(values, units) for name, values in played.metrics.items()},
        "length": estimate(played.lengths, units),
        "cut_off": played.cut_off,
        "unfamiliar": float(unfamiliar / moves) if moves else None,
        "scores": scores.tolist(),
    }


def costs_of(
    played: Episodes, ids: np.ndarray, score: Score, limits: Mapping[str, float], listed: bool
) -> dict[str, Any]:
    """By name: each cost's estimate, its bound, and whether it was kept. None where unknown.

    `listed` scenarios are a sample of all that may come, so each counts once, however it varies.
    """
    spent, costs = played.spent(score.members, limits), {}
    # If all seeds gave one episode, each shows that nothing rare happened.
    units = ids if played.distinct == 1 else played.units
    scenarios = scenario_of(ids)
    if (count := len(np.unique(scenarios))) < len(np.unique(units)):
        units = scenarios
    for name in dict.fromkeys([*limits, *spent]):
        values, bound = spent.get(name, played.lengths * np.nan), limits.get(name)
        own = estimate(values if np.isfinite(values).all() else values * np.nan, played.units)
        kept = None if bound is None or played.cut_off else is_kept(values, bound, units)
        costs[name] = (
            own | {"bound": bound, "kept": kept} | ({"scenarios": count} if listed else {})
        )
    return costs


def compare(own: Episodes, theirs: Episodes, score: Score) -> dict[str, Any]:
    """Differences are taken episode by episode, so that luck cancels where the two are paired."""
    # A policy that samples its actions hides the repeats that its baseline shows.
    units = (theirs if 1 < theirs.distinct < own.distinct or own.distinct == 1 else own).units
    cut_off = int((own.cut | theirs.cut).sum())

    def pair(ours: np.ndarray, others: np.ndarray) -> dict[str, Any]:
        whole = np.isfinite(ours).all() and np.isfinite(others).all()
        gains = ours - others if whole else ours * np.nan
        sign = 0 if cut_off else sign_of(gains, units)
        return {"baseline": estimate(others)["mean"], "gain": estimate(gains, units), "sign": sign}

    costs = [each.spent(score.members, ()) for each in (own, theirs)]
    nothing, both = np.zeros(len(own.lengths)), [n for n in own.metrics if n in theirs.metrics]
    return pair(score(own.returns), score(theirs.returns)) | {
        "distinct_episodes": len(np.unique(units)),
        "cut_off": cut_off,
        "metrics": {name: pair(own.metrics[name], theirs.metrics[name]) for name in both},
        "costs": {n: pair(*(each.get(n, nothing) for each in costs)) for n in costs[0] | costs[1]},
    }


def by_scenario(
    scenarios: Scenarios, ids: np.ndarray, score: Score, own: Episodes, theirs: Episodes | None
) -> list[dict[str, Any]]:
    """A row of means for each scenario that was played."""
    keys, rows = scenario_of(ids), []
    ours, spent = score(own.returns), own.spent(score.members, ())
    for key in dict.fromkeys(keys.tolist()):
        mine = keys == key
        given = reset_arguments(scenarios, ids[mine][0])
        row = {"scenario": given.get("options", given["seed"]), "episodes": int(mine.sum())}
        row["score"] = float(ours[mine].mean())
        if theirs:
            row["baseline"] = float(score(theirs.returns)[mine].mean())
            row["gain"] = row["score"] - row["baseline"]
        rows.append(row | {"costs": {n: estimate(x[mine])["mean"] for n, x in spent.items()}})
    return rows

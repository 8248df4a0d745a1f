"""Means with 95% intervals, as JSON and as a table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

from maddpg.core.text import printable
from maddpg.envs.teams import Score
from maddpg.evaluation.rollout import Episodes


def estimate(values: np.ndarray) -> dict[str, float | None]:
    """The mean and its Student's t interval. One value has no interval."""
    values = values[np.isfinite(values)]
    mean = float(values.mean()) if len(values) else None
    if mean is None or len(values) < 2:
        return {"mean": mean, "low": None, "high": None}
    half = float(stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / np.sqrt(len(values)))
    return {"mean": mean, "low": mean - half, "high": mean + half}


def summarise(played: Episodes, agents: Sequence[str], score: Score) -> dict[str, Any]:
    scores = score(played.returns)
    return {
        "episodes": len(scores),
        "score": estimate(scores),
        "score_meaning": score.meaning,
        "returns": {name: estimate(played.returns[:, i]) for i, name in enumerate(agents)},
        "metrics": {name: estimate(values) for name, values in played.metrics.items()},
        "length": estimate(played.lengths),
        "cut_off": played.cut_off,
        "scores": scores.tolist(),
    }


def table(result: Mapping[str, Any]) -> str:
    rows = {
        **{f"return of {name}": value for name, value in result["returns"].items()},
        **result["metrics"],
        "episode length": result["length"],
        "score": result["score"],
    }
    width = max(map(len, rows)) + 2
    played = f"{result['episodes']} episode{'s' * (result['episodes'] != 1)}"
    lines = [f"{played:<{width}}{'mean':>10}   95% interval"]
    for label, value in rows.items():
        mean = "-" if value["mean"] is None else f"{value['mean']:.3f}"
        interval = "-" if value["low"] is None else f"{value['low']:.3f} to {value['high']:.3f}"
        lines.append(f"{label:<{width}}{mean:>10}   {interval}")
    lines.append(f"The score is the {result['score_meaning']}.")
    if result["cut_off"]:
        lines.append(f"{result['cut_off']} episodes were cut off at max_steps.")
    return "\n".join(map(printable, lines))

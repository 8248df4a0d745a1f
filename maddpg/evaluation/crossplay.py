"""The `crossplay` command's work."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from maddpg.core.errors import MaddpgError
from maddpg.core.files import Output, expanded
from maddpg.core.text import printable
from maddpg.envs.factory import why_not_vectorized
from maddpg.evaluation import crossplay_tables, ratings
from maddpg.evaluation.arena import Arena
from maddpg.evaluation.crossplay_config import CrossplayConfig
from maddpg.evaluation.entrants import Entrant, common_task, find_entrants
from maddpg.evaluation.heat_map import draw_heat_map
from maddpg.evaluation.statistics import estimate

FILES = ("crossplay.png", "crossplay.csv", "crossplay.json")
OUTPUT = Output("crossplay", "|".join(FILES), index="crossplay.json", mark='"row_agents"')


def crossplay(config: CrossplayConfig) -> dict[str, Any]:
    runs = [config.runs] if isinstance(config.runs, str) else config.runs
    entrants = find_entrants(runs, config.agent.actor_network, config.sample)
    task, out = common_task(entrants, config.env), expanded(config.out)
    OUTPUT.earlier(out, FILES)  # a refusal comes before the long part
    with Arena(task, config.episodes, config.seed, max_steps=config.max_steps) as arena:
        (team, members), *opponents = arena.teams.items()
        if len(arena.layout.names) < 2:
            raise MaddpgError(f"Cross-play needs two agents or more, and {task.id} has one.")
        row_agents = members if opponents else members[: (len(members) + 1) // 2]
        (first, second), units = _play_all(arena, entrants, row_agents, team)

    result: dict[str, Any] = {
        "env": task.id,
        "vectorized": task.vectorized and why_not_vectorized(task) is None,
        "seed": config.seed,
        "episodes": arena.count,
        "cut_off": arena.cut_off,
        "sources": [entrant.source for entrant in entrants],
        "labels": [entrant.label for entrant in entrants],
        "draws": [bool(entrant.policy and entrant.policy.draws) for entrant in entrants],
        "teams": list(arena.teams),
        "row_agents": row_agents,
        "column_agents": [name for name in arena.layout.names if name not in row_agents],
        "score_meaning": arena.scores[team].meaning,
        "payoff": _estimates(first, units),
    }
    if opponents:
        points = ratings.duel_points(first, second)
        result["opponent_payoff"] = _estimates(second, units)
        result["win_rate"] = points.mean(2).tolist()
        result["ratings"] = ratings.rate(points, units)
    else:
        result |= _self_play_gap(first, units, entrants)
    print(crossplay_tables.plain_text(result))
    table, whole = crossplay_tables.csv_text(result), json.dumps(result, indent=2, allow_nan=False)
    contents = draw_heat_map(result), table.encode(), f"{whole}\n".encode()
    OUTPUT.write(out, dict(zip(FILES, contents, strict=True)))
    print(printable(f"Wrote {', '.join(FILES)} in {out}"))
    return result


def _play_all(
    arena: Arena, entrants: Sequence[Entrant], row_agents: Sequence[str], team: str
) -> tuple[np.ndarray, np.ndarray]:
    """(2, rows, columns, episodes): both sides' scores, with the row playing for `row_agents`.

    Then the episodes' units: two are the same only if they were for every pair.
    """
    sides = []
    for entrant in entrants:
        try:
            sides.append(arena.sides(entrant.policy, row_agents))
        except MaddpgError as error:
            raise MaddpgError(f"{printable(entrant.source)}: {error}") from error
    cells = [[arena.play({**row, **column}, team) for _, column in sides] for row, _ in sides]
    scores = np.array([[scores for scores, _ in row] for row in cells])
    units = np.unique([units for row in cells for _, units in row], axis=1, return_inverse=True)[1]
    return np.moveaxis(scores, 2, 0), units.ravel()


def _estimates(scores: np.ndarray, units: np.ndarray) -> list[list[dict[str, float | None]]]:
    return [[estimate(cell, units) for cell in row] for row in scores]


def _self_play_gap(
    scores: np.ndarray, units: np.ndarray, entrants: Sequence[Entrant]
) -> dict[str, Any]:
    """Paired by episode. Random play is left out, since it has no conventions to share."""
    trained = np.array([entrant.policy is not None for entrant in entrants])
    if trained.sum() < 2:
        return dict.fromkeys(("self_play", "cross_play", "gap"))
    scores, same = scores[trained][:, trained], np.eye(trained.sum(), dtype=bool)
    own, mixed = scores[same].mean(0), scores[~same].mean(0)
    parts = {"self_play": own, "cross_play": mixed, "gap": own - mixed}
    return {name: estimate(values, units) for name, values in parts.items()}

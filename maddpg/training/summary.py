"""A run's results, and the terms of its score: in words, and as keys for `evaluate`."""

from typing import Any

from maddpg.acting.policy import Policy
from maddpg.acting.policy_mapping import RANDOM
from maddpg.core.checks import flatten
from maddpg.core.code import short_name
from maddpg.core.user_code import name_of
from maddpg.envs.factory import why_not_vectorized
from maddpg.evaluation.arena import Arena, copies_for
from maddpg.runs.folder import versions
from maddpg.settings.config import Config, plain
from maddpg.training.assembly import Assembly
from maddpg.training.evaluator import Evaluator
from maddpg.training.run import Run


def summarise(run: Run, evaluator: Evaluator) -> dict[str, Any]:
    config, parts, state = run.config, run.parts, run.state
    current = state.scored == run.progress.steps and state.judged_by == evaluator.terms
    final = (state.final if current else None) or {}
    baseline = final.get("baseline")
    return {
        **({"random_score": final["random"]} if final else {}),
        "eval_score": final.get("mean"),
        "eval_interval": [final["low"], final["high"]] if final else None,
        "eval_episodes": final.get("episodes", 0),
        "eval_distinct_episodes": final.get("distinct", 0),
        "eval_cut_off": final.get("cut_off", 0),
        "scenarios": final.get("scenarios", []),
        "baseline_score": baseline and baseline["baseline"],
        "baseline": baseline,
        "costs": final.get("costs", {}),
        "can_play": parts.can_play,
        "best_eval_score": state.best_score,
        "best_eval_excess": state.best_excess,
        "last_eval_score": state.last_score,
        "score_meaning": score_meaning(config, parts),
        "scored_with": scored_with(config, parts, evaluator.arena, final.get("episodes", 0)),
        "scored_since": run.scored_since,
        "warnings": list(state.warnings.values()),
        "solved_episode": state.solved_episode,
        "solved_seconds": state.solved_seconds,
        "device": str(parts.context.device),
        "versions": versions(),
    }


def score_meaning(config: Config, parts: Assembly) -> str:
    """Runs on one environment whose scores may be compared have the same."""
    team, teams, meaning = parts.scored_team, parts.context.teams, parts.score.meaning
    for name in (name for name in teams[team] if name in parts.opponents):
        meaning += f", with {_who(config, parts, name)} for {name}"
    rivals = dict.fromkeys(
        _who(config, parts, name) if name in parts.opponents else "trained opponents"
        for other in teams
        if other != team
        for name in teams[other]
    )
    return meaning + (f", against {' and '.join(rivals)} in evaluation" if rivals else "")


def scored_with(config: Config, parts: Assembly, arena: Arena, episodes: int) -> dict[str, Any]:
    """The saved policy knows the rest: how it plays, its team, and any frozen players."""
    seed = config.references.get("seed", config.seed)
    keys: dict[str, Any] = {"split": "test", "episodes": episodes, "seed": seed} if episodes else {}
    keys |= flatten(plain(config)["train"]["eval_kwargs"], ("env", "kwargs"))
    keys |= {"max_steps": arena.max_steps} if arena.cut_off else {}
    if config.env.vectorized and why_not_vectorized(config.env) is None:
        keys["env.vectorized"] = True
    if episodes:  # a network's rounding may depend on the size of its batch
        num_envs = copies_for(arena.task, min(episodes, arena.count))
        keys |= {"env.num_envs": num_envs} if num_envs != copies_for(arena.task, episodes) else {}
    sources = {
        name: RANDOM if player is None else _reference(config, parts, name) or name_of(player)
        for name, player in parts.opponents.items()
        if not isinstance(player, Policy)
    }
    for team, names in parts.context.teams.items():
        seats = {name: sources[name] for name in names if name in sources}
        if len(seats) == len(names) and len({*seats.values()}) == 1:
            seats = {team: seats[names[0]]}
        keys |= {f"seats.{name}": source for name, source in seats.items()}
    return keys


def _who(config: Config, parts: Assembly, name: str) -> str:
    if (player := parts.opponents[name]) is None:
        return "random play"
    if not isinstance(player, Policy):
        return f"the script {_reference(config, parts, name) or short_name(name_of(player))}"
    # By its weights, since a path may differ for one policy and be the same for two.
    return f"the frozen policy {player._checksum:08x}" + " (drawing)" * player._draws_for(name)


def _reference(config: Config, parts: Assembly, name: str) -> str | None:
    """What stands for an agent's script, if its name came from an environment variable."""
    team = next(team for team, names in parts.context.teams.items() if name in names)
    return config.references.get(f"teams.{name if name in config.teams else team}.script")

"""The terms on which a run is scored: in words, and as the `evaluate` keys that repeat them."""

from typing import Any

from maddpg.acting.policy import Policy
from maddpg.acting.policy_mapping import RANDOM
from maddpg.core.checks import flatten
from maddpg.core.code import short_name
from maddpg.core.user_code import name_of
from maddpg.envs.factory import why_not_vectorized
from maddpg.evaluation.arena import Arena, copies_for
from maddpg.settings.config import Config, plain
from maddpg.training.assembly import Assembly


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
        copies = copies_for(arena.task, min(episodes, arena.count))
        keys |= {"env.num_envs": copies} if copies != copies_for(arena.task, episodes) else {}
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

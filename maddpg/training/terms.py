"""The terms on which a run is scored: in words, and as the `evaluate` keys that repeat them."""

import zlib
from typing import Any

from maddpg.acting.policy import Policy
from maddpg.acting.seating import RANDOM, Player
from maddpg.core.code import short_name
from maddpg.core.user_code import name_of
from maddpg.envs.factory import why_not_vectorized
from maddpg.evaluation.rollout import copies_for
from maddpg.settings.config import Config
from maddpg.training.assembly import Assembly


def score_meaning(parts: Assembly) -> str:
    """Runs on one environment whose scores may be compared have the same."""
    team, teams, meaning = parts.scored_team, parts.context.teams, parts.score.meaning
    for name in (name for name in teams[team] if name in parts.opponents):
        meaning += f", with {_who(parts.opponents[name])} for {name}"
    rivals = dict.fromkeys(
        _who(parts.opponents[name]) if name in parts.opponents else "trained opponents"
        for other in teams
        if other != team
        for name in teams[other]
    )
    return meaning + (f", against {' and '.join(rivals)} in evaluation" if rivals else "")


def scored_with(config: Config, parts: Assembly, episodes: int) -> dict[str, Any]:
    """The saved policy knows the rest: how it plays, its team, and any frozen players."""
    keys: dict[str, Any] = {"episodes": episodes, "seed": config.seed} if episodes else {}
    if config.env.vectorized and why_not_vectorized(config.env) is None:
        keys["env.vectorized"] = True
    if episodes:  # a network's rounding may depend on the size of its batch
        copies = copies_for(config.env, min(episodes, config.train.eval_episodes))
        keys |= {"env.num_envs": copies} if copies != copies_for(config.env, episodes) else {}
    sources = {
        name: RANDOM if player is None else name_of(player)
        for name, player in parts.opponents.items()
        if not isinstance(player, Policy)
    }
    for team, names in parts.context.teams.items():
        seats = {name: sources[name] for name in names if name in sources}
        if len(seats) == len(names) and len({*seats.values()}) == 1:
            seats = {team: seats[names[0]]}
        keys |= {f"seats.{name}": source for name, source in seats.items()}
    return keys


def _who(player: Player) -> str:
    if not isinstance(player, Policy):
        return "random play" if player is None else f"the script {short_name(name_of(player))}"
    # By its weights, since a path may differ for one policy and be the same for two.
    weights = (x for actor in player._actors for _, x in sorted(actor.state().items()))
    return f"the frozen policy {zlib.crc32(b''.join(x.numpy().tobytes() for x in weights)):08x}"

"""Who plays for each team of a resolved config, and with which settings."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from maddpg import algorithms
from maddpg.core.checks import check, merge
from maddpg.core.errors import MaddpgError
from maddpg.settings.config import Config, TeamConfig

SEAT_KEYS = TeamConfig.__annotations__.keys()


class Team(NamedTuple):
    seat: TeamConfig
    algorithm: type[algorithms.Algorithm]
    settings: Any  # of that algorithm


def seat_of(own: Mapping[str, Any], team: str | None) -> TeamConfig:
    seat = check(TeamConfig, {key: own[key] for key in own if key in SEAT_KEYS}, f"teams.{team}.")
    if sum(source is not None for source in (seat.agent, seat.run, seat.script, seat.pool)) > 1:
        raise MaddpgError(f"Give only one of teams.{team}.agent, run, script and pool.")
    return seat


def team_settings(config: Config, team: str | None) -> Team:
    """A team with an `algorithm` of its own has all its keys. Others change `config.agent`."""
    own = config.teams.get(team or "", {})
    values = own if "algorithm" in own else merge(config.agent, own)
    prefix = f"teams.{team}." if own else "agent."
    algorithm = algorithms.find(values["algorithm"], f"{prefix}algorithm")
    values = {key: values[key] for key in algorithm.Settings.model_fields if key in values}
    return Team(seat_of(own, team), algorithm, check(algorithm.Settings, values, prefix))


def actor_networks(config: Config) -> list[Any]:
    """The user's modules that a policy of this run needs."""
    given = (section.get("actor_network") for section in (config.agent, *config.teams.values()))
    return [network for network in dict.fromkeys(given) if network is not None]


def stand_ins(config: Config) -> dict[str, Any]:
    """By team: a script, or "random" for a pool. They play in place of the policy when scoring."""
    seats = {
        team: own.get("script") or (own.get("pool") and "random")
        for team, own in config.teams.items()
    }
    return {team: player for team, player in seats.items() if player}

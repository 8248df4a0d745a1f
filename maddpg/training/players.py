"""Who plays for each team: an algorithm, a frozen policy, a script, a pool or random play."""

from collections.abc import Callable, Mapping
from typing import Any

from maddpg.acting.behaviour import Behaviour
from maddpg.acting.policy import Policy
from maddpg.acting.policy_mapping import Player, behaviours_of
from maddpg.acting.pool import Pool
from maddpg.core.errors import MaddpgError, refuse_if, suggest
from maddpg.core.user_code import resolve
from maddpg.learning.algorithm import Algorithm
from maddpg.learning.context import Context
from maddpg.settings.config import Config
from maddpg.settings.teams import actor_networks, team_settings


class Players:
    def __init__(
        self, config: Config, teams: Mapping[str, list[str]], kept_copy: Callable[[str], Any]
    ) -> None:
        self.members = _members(config, teams)
        plans = {team: team_settings(config, team) for team in self.members}
        self.learning = {team: plan for team, plan in plans.items() if plan.seat.learns}
        for name in (name for name in self.learning if name not in teams):
            raise MaddpgError(
                f"teams.{name} names one agent, so it takes script=, run= or agent=random. To give "
                "it settings of its own, make it a team in env.teams."
            )
        refuse_if(
            not self.learning,
            "No team learns: each is frozen, scripted, random or a pool. Use evaluate instead.",
        )
        seats = {team: plan.seat for team, plan in plans.items() if not plan.seat.learns}
        self.pools: dict[str, Any] = {
            team: seat for team, seat in seats.items() if seat.pool is not None
        }
        self.frozen: dict[str, Policy] = {}  # by team
        self.fixed: dict[str, Player] = {}  # by agent. A pool's is random play, for evaluation
        for team, seat in seats.items():
            if seat.run:
                self.frozen[team] = Policy.load(kept_copy(team) or seat.run, actor_networks(config))
            script = None if seat.script is None else resolve(seat.script, f"teams.{team}.script")
            self.fixed |= dict.fromkeys(self.members[team], self.frozen.get(team, script))

    def agents_of(self, *teams: str) -> list[str]:
        return [name for team in teams for name in self.members[team]]

    def have_ensembles(self) -> bool:
        sizes = [plan.settings.ensemble for plan in self.learning.values()]
        sizes += [a.architecture.ensemble for own in self.frozen.values() for a in own._actors]
        return bool(self.pools) or max(sizes) > 1

    def behaviours(self, algorithms: Mapping[str, Algorithm], context: Context) -> list[Behaviour]:
        """Of those who do not learn."""
        pooled = self.agents_of(*self.pools)
        fixed = {name: player for name, player in self.fixed.items() if name not in pooled}
        found = behaviours_of(fixed, context.layout, context.generator, context.device)
        return [*found, *(x for team in self.pools for x in self._pools(team, algorithms, context))]

    def _pools(
        self, team: str, algorithms: Mapping[str, Algorithm], context: Context
    ) -> list[Pool]:
        seat, layout = self.pools[team], context.layout
        if seat.pool not in algorithms:
            known = ", ".join(algorithms)
            raise MaddpgError(f"teams.{team}.pool must name a team that learns: {known}.")
        source, groups = algorithms[seat.pool], layout.groups(self.members[team])
        if len(groups) != len(source.actors) or not all(
            len(group) == len(actor.agents) and layout[group[0]].same_spaces(actor.agents[0])
            for group, actor in zip(groups, source.actors, strict=True)
        ):
            raise MaddpgError("A pool needs two teams with the same number of agents and spaces.")
        keys = {"size": seat.pool_size, "every": seat.pool_every, "random_share": seat.pool_random}
        shared = layout, context.generator, context.rng
        return [Pool(source, index, group, *shared, **keys) for index, group in enumerate(groups)]


def _members(config: Config, teams: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Each team's agents. One that `teams.AGENT` hands to another player is a team apart."""
    agents = [name for names in teams.values() for name in names]
    apart = [name for name in config.teams if name not in teams]
    for name in (name for name in apart if name not in agents):
        hint = suggest(name, [*teams, *agents])
        raise MaddpgError(f"teams.{name} is not a team in env.teams, nor an agent. {hint}")
    members = {team: [name for name in names if name not in apart] for team, names in teams.items()}
    return {team: names for team, names in members.items() if names} | {n: [n] for n in apart}

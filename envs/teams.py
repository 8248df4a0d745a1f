"""Who wins together, and how returns become a score."""

from collections.abc import Mapping, Sequence

import numpy as np

from maddpg.core.errors import MaddpgError
from maddpg.core.text import printable
from maddpg.envs.adapters import openspiel
from maddpg.envs.config import EnvConfig

EVERYONE = "all"  # the one team of a task that declares none
FEWEST_EPISODES = 12  # that can show opposed rewards
OPPOSED, SIGMAS = -0.5, 4  # a correlation, and how far from chance it must be
LEFT_OVER = 0.25  # of gains and losses that cancel, in size and in standard deviation


def find_teams(config: EnvConfig, agents: Sequence[str]) -> dict[str, list[str]]:
    if not config.teams:
        return openspiel.teams(config.id, config.kwargs) or {EVERYONE: list(agents)}
    teams = {team: [a for a in agents if team in config.teams_of(a)] for team in config.teams}
    for team, members in teams.items():
        if not members:
            raise MaddpgError(f"env.teams.{team} matches none of the agents {', '.join(agents)}.")
    for agent in agents:
        count = sum(agent in members for members in teams.values())
        if count != 1:
            raise MaddpgError(f"env.teams must put '{agent}' in one team, but {count} match it.")
    return teams


def opposition(
    teams: Mapping[str, list[str]], agents: Sequence[str], returns: np.ndarray
) -> str | None:
    """A warning if in (episodes, agents) `returns`, an agent gains as its teammates lose."""
    if len(returns) < FEWEST_EPISODES:
        return None
    enough = min(OPPOSED, -np.tanh(SIGMAS / (len(returns) - 3) ** 0.5))  # by Fisher's z
    for members in teams.values():
        own = returns[:, [agents.index(name) for name in members]]
        own = own - own.mean(0)
        rest = own.sum(1, keepdims=True) - own
        norms = np.linalg.norm(own, axis=0) * np.linalg.norm(rest, axis=0)
        correlations = (own * rest).sum(0) / np.where(norms > 1e-18, norms, np.inf)
        if correlations.min() < enough:
            first = int(np.argmax(correlations <= correlations.min() + 1e-9))
            allied = own[:, first] @ own > 0
            one, other = (",".join(np.array(members)[side]) for side in (allied, ~allied))
            return printable(
                f"The rewards of '{members[first]}' and its teammates are opposed, so the team's "
                f"score says little. Split them, as in env.teams.one=[{one}] "
                f"env.teams.other=[{other}]."
            )
    return None


def is_zero_sum(returns: np.ndarray) -> bool:
    """Whether some lose what others gain. Teammates who share a prize or a penalty do not."""
    paid = returns[returns.any(1)]
    if len(paid) < FEWEST_EPISODES:
        return False
    total = paid.sum(1)
    cancel = np.abs(total).sum() < LEFT_OVER * np.abs(paid).sum()
    return bool(cancel and total.std() < LEFT_OVER * paid.std(0).max())


class Score:
    """One number for an episode: the mean, the sum or the largest of a team's returns."""

    def __init__(self, config: EnvConfig, agents: Sequence[str], team: str | None = None) -> None:
        teams = find_teams(config, agents)
        team = team or next(iter(teams))
        self.members = [agents.index(name) for name in teams[team]]
        # A slot's return adds up those of its holders, so no other score would mean anything.
        how = "sum" if config.max_agents else config.score
        self._reduce = getattr(np, how)
        whose = "agents" if len(teams) == 1 else f"team {team}"
        self.meaning = f"{how} over {whose} of the episode's return"

    def __call__(self, returns: np.ndarray) -> np.ndarray:
        """(episodes, agents) -> (episodes,)"""
        return self._reduce(returns[:, self.members], axis=1)

"""From who should play each agent to behaviours."""

from collections.abc import Mapping, Sequence
from os import PathLike

import torch

from maddpg.acting.behaviour import Behaviour, Greedy, random_actor
from maddpg.acting.policy import Policy, forced, require_stochastic, seat
from maddpg.acting.policy_files import Network
from maddpg.acting.script import Script, Scripted
from maddpg.acting.seeded import Seeded
from maddpg.core.code import names_script
from maddpg.core.errors import MaddpgError, suggest
from maddpg.core.spaces.layout import Layout
from maddpg.core.user_code import resolve
from maddpg.networks.network import CPU

RANDOM = "random"
Player = Policy | Script | None  # None plays at random
Source = Policy | Script | str | PathLike[str]  # as users give a player
Seats = Mapping[str, Player]  # by agent


def load_player(source: Source, key: str, network: Network | list[Network] | None = None) -> Player:
    """A policy, its folder or its run's, "random", a script or a script's name."""
    if isinstance(source, Policy):
        return source
    if source == RANDOM:
        return None
    if not isinstance(source, PathLike) and names_script(source):
        return resolve(source, key)
    if not isinstance(source, str | PathLike):
        raise MaddpgError(
            f"{key} must be a policy, a folder, a function or 'random', not a "
            f"{type(source).__name__}."
        )
    return Policy.load(source, network)


def sampling(seats: Seats, sample: bool | None) -> Seats:
    """The same seats, in which all stochastic policies sample, or none, or each as it was saved."""
    policies = [player for player in seats.values() if isinstance(player, Policy)]
    if sample:
        require_stochastic(policies, "sample=true")
    changed = {} if sample is None else {id(each): forced(each, sample) for each in policies}
    return {name: changed.get(id(player), player) for name, player in seats.items()}


def assign(
    default: Player, seats: Mapping[str, Player], teams: Mapping[str, list[str]]
) -> dict[str, Player]:
    """Each agent's player. `seats` is by team or by agent, and the rest play `default`."""
    agents = [name for members in teams.values() for name in members]
    chosen: dict[str, Player] = dict.fromkeys(agents, default)
    for key in sorted(seats, key=lambda key: key not in teams):  # an agent's own seat wins
        if key not in teams and key not in agents:
            hint = suggest(key, [*teams, *agents])
            raise MaddpgError(f"seats.{key} is neither a team nor an agent. {hint}")
        chosen |= dict.fromkeys(teams.get(key, [key]), seats[key])
    return chosen


def behaviours_of(
    seats: Seats,
    layout: Layout,
    generator: torch.Generator | None = None,
    device: torch.device = CPU,
) -> list[Behaviour]:
    """With no `generator`, an episode's samples follow from its seed."""
    behaviours: list[Behaviour] = []
    for player in {id(player): player for player in seats.values()}.values():
        names = [name for name in layout.names if name in seats and seats[name] is player]
        if player is None:
            groups: Sequence[list[str]] = layout.groups(names)
            actors = [random_actor([layout[name] for name in group], device) for group in groups]
        elif isinstance(player, Policy):
            actors = seat(player, names, layout, device)
        else:
            behaviours.append(Scripted(player, names, layout, device))
            continue
        for actor in actors:
            sample = not player or actor.architecture.random or player._draws_for(actor.names[0])
            kind = Seeded if sample and generator is None else Greedy
            behaviours.append(each := kind(actor, layout, generator or torch.Generator(), sample))
            if player and None not in (each.message_loss, player._message_loss):
                each.message_loss = player._message_loss
            if player:
                each.masked = [
                    n for n in actor.names if player._lookup.agent(n).name in player.masked
                ]
    return behaviours

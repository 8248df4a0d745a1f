"""Which of a policy's actors plays for an agent, even for one that it never met."""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from maddpg.core.errors import MaddpgError, refuse_if, suggest
from maddpg.core.spaces.entities import lengths_in, resized
from maddpg.core.spaces.layout import Agent, Layout
from maddpg.networks.actor import RANGE, Actor

ByAgent = Mapping[Any, Any]


class ActorLookup:
    def __init__(self, actors: Sequence[Actor], teams: Mapping[str, list[str]]) -> None:
        self.actors = actors
        self.rows = {name: (actor, row) for actor in actors for row, name in enumerate(actor.names)}
        self.everyone = [name for names in teams.values() for name in names]  # scripted ones too
        self._resized: dict[Any, Actor] = {}

    @cached_property
    def checksum(self) -> int:
        weights = (x for a in self.actors for k, x in sorted(a.state().items()) if k != RANGE)
        return zlib.crc32(b"".join(x.float().numpy().tobytes() for x in weights))

    def find(self, name: str) -> tuple[Actor, int | None]:
        """Who plays for `name`, and as which of its agents. A newcomer is none of them."""
        if name in self.rows:
            return self.rows[name]
        if name in self.everyone:
            raise MaddpgError(
                f"A script played '{name}' in training, and a policy holds no code. Say who plays "
                f"it, as in seats.{name}=file.py:function."
            )
        kin = [actor for actor in self.actors if _stem(name) in map(_stem, actor.names)]
        if not kin and len(self.actors) == 1 and self.actors[0].plays_for_anyone:
            kin = list(self.actors)
        if len(kin) == 1 and kin[0].plays_for_anyone:
            return kin[0], None
        hint = suggest(name, [each for each in self.everyone if each in self.rows])
        if len(kin) == 1:
            hint = "For a larger team, train with agent.share_parameters=true agent.agent_id=false."
            hint += " A team policy must also set any_size." * (not kin[0].independent)
        raise MaddpgError(f"The policy has no agent '{name}'. {hint}")

    def agent(self, name: str) -> Agent:
        """The one that `name` plays as."""
        actor, row = self.find(name)
        return actor.agents[row or 0]

    def by_actor(self, keys: Iterable[Any]) -> dict[Actor, dict[Any, int]]:
        """Each key's row in its actor. Newcomers' rows come after those that it trained with."""
        found: dict[Actor, dict[Any, int]] = {actor: {} for actor in self.actors}
        for key in dict.fromkeys(keys):
            actor, row = self.find(str(key))
            rows = found[actor]
            rows[key] = max([len(actor.names) - 1, *rows.values()]) + 1 if row is None else row
        return {actor: rows for actor, rows in found.items() if rows}

    def by_size(
        self, actor: Actor, keys: Iterable[Any], envs: list[ByAgent]
    ) -> dict[Actor, list[Any]]:
        """The observations of `keys`, under a version of `actor` for their numbers of entities."""
        first, blocks = actor.agents[0], actor.architecture.entities
        shown: dict[Actor, list[Any]] = defaultdict(lambda: [{} for _ in envs])
        for env, seen in enumerate(envs):
            for key in (key for key in keys if key in seen):
                lengths = lengths_in(seen[key], first.observation, blocks) if actor.entities else {}
                if lengths and (size := (actor, *lengths.items())) not in self._resized:
                    space = resized(first.observation.space, lengths)
                    agents = [Agent(name, space, first.action.space) for name in actor.names]
                    self._resized[size] = actor.copy_for(agents, range(len(agents)))
                shown[self._resized[size] if lengths else actor][env][key] = seen[key]
            if not actor.independent and sum(bool(each[env]) for each in shown.values()) > 1:
                raise MaddpgError(
                    "The agents of a team policy need the same numbers of entities at a step. Pad "
                    "them with rows of zeros."
                )
        return shown

    def seat(self, names: Iterable[str], layout: Layout, device: torch.device) -> list[Actor]:
        """Copies that play for `names` in an environment with `layout`."""
        copies = []
        for actor, rows in self.by_actor(names).items():
            for name in (name for name in rows if not actor.fits(layout[name])):
                trained, met = (
                    f"observes {agent.observation.space} and acts in {agent.action.space}"
                    for agent in (actor.agents[0], layout[name])
                )
                raise MaddpgError(
                    f"The policy does not fit the environment: its '{name}' {trained}; the "
                    f"environment's {met}."
                )
            seated = list(rows)
            if not actor.independent:
                _check_whole(actor, seated, layout)
                seated.sort(key=rows.__getitem__)
            sources = [self.find(name)[1] or 0 for name in seated]
            copies.append(actor.copy_for([layout[name] for name in seated], sources, device))
        return copies


def _check_whole(actor: Actor, seated: Sequence[str], layout: Layout) -> None:
    for name in (name for name in actor.names if name not in seated):
        refuse_if(
            name in layout.index or not actor.plays_for_anyone,
            f"'{seated[0]}' and '{name}' decide together in one team policy, so it cannot play for "
            "one without the other. Give the whole team to one player.",
        )


def _stem(name: str) -> str:
    return re.sub(r"\d+", "", name)

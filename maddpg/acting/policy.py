"""Trained actors on their own: save, load and act."""

import copy as copying
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from functools import cached_property, partial
from os import PathLike
from typing import Any, overload

import numpy as np
import torch

from maddpg.acting import policy_files
from maddpg.acting.batched import copies_in, has_copies, one_copy, stacked
from maddpg.acting.behaviour import chances, choose, logits_of
from maddpg.acting.fallback import ask_fallback
from maddpg.acting.familiarity import are_familiar, range_of
from maddpg.acting.policy_files import DESCRIPTION, Network, policy_folder
from maddpg.acting.script import Script
from maddpg.core import files
from maddpg.core.errors import MaddpgError, NotFiniteError, suggest
from maddpg.core.spaces.actions import ActionCodec
from maddpg.core.spaces.entities import divide, lengths_in, resized
from maddpg.core.spaces.layout import Agent, Layout
from maddpg.core.spaces.masks import ALL_KEYS, share_out
from maddpg.core.user_code import resolve
from maddpg.envs.protocol import Observation
from maddpg.networks.actor import MEMORY, RANGE, Actor
from maddpg.networks.input_range import InputRange
from maddpg.networks.network import CPU
from maddpg.networks.observations import Observations

ByAgent = Mapping[Any, Any]
REMEDY = "To let a rule act at such steps, use Policy.load(path, fallback=rule)."


class Policy:
    """Maps an environment's own observations to members of its own action spaces.

    Get one from `Policy.load` or `maddpg.train`. `agents` and `teams` say whom it plays for. The
    agents in `draws` draw their actions, and those in `masked` refuse to act without a mask.
    `fallbacks` counts the actions that a fallback has taken for it.
    """

    def __init__(
        self,
        actors: Sequence[Actor],
        teams: Mapping[str, list[str]],
        env: Mapping[str, Any],
        draws: Collection[str] = (),
        masked: Iterable[str] = (),
        *,
        ever_masked: Iterable[str] = (),  # at some steps, so they need infos at all of them
        team: str | None = None,  # the one that its run scored
        two_masks: bool = False,  # its infos forbade more than the masks in its observations
    ) -> None:
        self._actors, self._env = list(actors), dict(env)
        self._seats = {name: (a, row) for a in actors for row, name in enumerate(a.names)}
        self.teams = dict(teams)
        self.agents = [name for names in teams.values() for name in names if name in self._seats]
        self._stochastic = frozenset(name for a in actors if a.is_stochastic for name in a.names)
        # The agents of one actor play one way.
        self.draws = self._stochastic & {n for a in actors if a.names[0] in draws for n in a.names}
        self.masked = frozenset(self._seats) & {*masked}
        self._ever_masked, self._team = frozenset(self._seats) & {*ever_masked}, team
        self._two_masks = two_masks
        self._generator = torch.Generator()  # deals the members at a reset
        self._memories: dict[tuple[str, int], torch.Tensor] = {}  # by agent and copy
        self._member_draws: dict[tuple[str, int], int] = {}
        self._resized: dict[Any, Actor] = {}
        self._ranges: dict[Actor, InputRange] = {}
        self._checks: dict[Agent, Any] = {}  # of familiarity, for an environment's agents
        self._fallback: Script | None = None
        self._rules: dict[int, Script] = {}  # by copy, if the fallback is a class
        self.fallbacks = 0
        self.reset(seed=0)

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        network: Network | Sequence[Network] | None = None,
        *,
        fallback: Script | str | None = None,
    ) -> "Policy":
        """From a policy folder, or a run folder: its `best`, or `last` if teams are opposed.

        A file never names code to import, so pass the `network` of your own that it trained with,
        or a list of them if its teams had different ones. A `fallback` is a rule that acts for
        each agent whose observation is not `familiar`.
        """
        folder = policy_folder(files.expanded(path))
        networks = network if isinstance(network, list | tuple) else [network] if network else []
        actors, data = policy_files.read(folder, networks)  # type: ignore[arg-type]
        with files.reading(folder / DESCRIPTION):
            ways = ("draws", "masked", "ever_masked", "team", "two_masks")
            policy = cls(actors, data["teams"], data["env"], **{key: data[key] for key in ways})
        policy._fallback = None if fallback is None else resolve(fallback, "fallback")
        return policy

    def save(self, folder: str | PathLike[str]) -> None:
        facts: dict[str, Any] = {"teams": self.teams, "team": self._team, "env": self._env}
        ways = {"draws": self.draws, "masked": self.masked, "ever_masked": self._ever_masked}
        facts |= {key: sorted(names) for key, names in ways.items()}
        facts["two_masks"] = self._two_masks
        policy_files.write(files.expanded(folder), self._actors, facts)

    def reset(self, seed: int | None = None, *, copies: Iterable[int] | None = None) -> None:
        """Call at the start of an episode: it clears memories, and an ensemble draws its members.

        A `seed` starts its random draws afresh. Without one they go on, so episodes differ.
        `copies` numbers those of a batched `act` whose episodes begin, if not all do.
        """
        if seed is not None:
            self._generator.manual_seed(int(seed) % 2**64)
            self._streams: dict[str, torch.Generator] = {}
        if copies is not None:
            begun = {int(copy) for copy in copies}
            self._memories = {k: v for k, v in self._memories.items() if k[1] not in begun}
            self._member_draws = {k: v for k, v in self._member_draws.items() if k[1] not in begun}
            self._rules = {k: v for k, v in self._rules.items() if k not in begun}
            return
        self._memories, self._rules = {}, {}
        names = (name for members in self.teams.values() for name in members)
        self._member_draws = {(name, 0): _member(self._generator) for name in names}

    @overload
    def act(
        self, observations: ByAgent, infos: ByAgent | None = None, *, sample: bool | None = None
    ) -> dict[Any, Any]: ...

    @overload
    def act(
        self,
        observations: list[ByAgent],
        infos: list[ByAgent] | None = None,
        *,
        sample: bool | None = None,
    ) -> list[dict[Any, Any]]: ...

    def act(self, observations: Any, infos: Any = None, *, sample: bool | None = None) -> Any:
        """Actions for the agents in `observations`, within any `action_mask`.

        For many copies at once, pass a list with a dict for each, or one dict whose arrays have a
        leading axis of copies. The actions come back in the same form. `sample` makes a stochastic
        policy draw them, or take the likeliest, however it was saved.
        """
        draws = drawing(self, sample, "sample=True")
        return self._answer(observations, infos, partial(self._act, draws=draws), stacked)

    def probabilities(
        self, observations: Any, infos: Any = None, *, sample: bool | None = None
    ) -> Any:
        """For each agent, the chance that the next `act` takes each discrete option or sets each
        bit, in the order of a flat mask. Calling it changes nothing that `act` does.
        """
        draws, double = drawing(self, sample, "sample=True"), copying.copy(self)
        double._streams, double._rules = copying.deepcopy((self._streams, self._rules))
        double._memories, double._member_draws = dict(self._memories), dict(self._member_draws)
        ask = partial(double._act, draws=draws, as_chances=True)
        return self._answer(observations, infos, ask, lambda _, rows: np.stack(rows))

    def familiar(self, observations: Any) -> Any:
        """For each agent, whether its observation is finite and near the range that training saw.

        It takes the forms that `act` takes, and changes nothing.
        """
        return self._answer(
            observations, None, lambda copies, _: self._familiar(copies), lambda _, x: np.array(x)
        )

    def _familiar(self, copies: list[ByAgent]) -> list[dict[Any, bool]]:
        flags = [dict.fromkeys(observations, True) for observations in copies]
        for key in dict.fromkeys(key for observations in copies for key in observations):
            trained, row = self._seat(str(key))
            for actor, shown in self._by_size(trained, [key], copies).items():
                own = {copy: seen[key] for copy, seen in enumerate(shown) if seen}
                answers = are_familiar(actor, self._range(trained), row or 0, [*own.values()])
                for copy, answer in zip(own, answers.tolist(), strict=True):
                    flags[copy][key] = answer
        return flags

    def _familiar_rows(self, seen: Observation, layout: Layout) -> np.ndarray:
        """(E, N) bool. It is true for agents that do not act, and for those it cannot play."""
        flags = np.ones(seen.acting.shape, bool)
        for index, agent in enumerate(layout.agents):
            if agent not in self._checks:
                self._checks[agent] = self._check_for(agent)
            if check := self._checks[agent]:
                features = seen.features[:, layout.span("features", agent.name)]
                flags[:, index] = check(torch.as_tensor(features)).numpy()
        return flags | ~seen.acting

    def _check_for(self, agent: Agent) -> Callable[[torch.Tensor], torch.Tensor] | None:
        try:
            actor, row = self._seat(agent.name)
        except MaddpgError:
            return None
        if not actor.fits(agent):
            return None
        parts = divide(agent.observation, actor.architecture.entities) if actor.entities else None
        return partial(self._range(actor).familiar, row=row or 0, parts=parts)

    def _range(self, actor: Actor) -> InputRange:
        if actor not in self._ranges:
            self._ranges[actor] = range_of(actor)
        return self._ranges[actor]

    def _answer(
        self, observations: Any, infos: Any, ask: Callable[..., Any], stack: Callable[..., Any]
    ) -> Any:
        """`ask` takes and gives lists of copies. The answer has the form of `observations`."""
        if isinstance(observations, list) and all(isinstance(o, Mapping) for o in observations):
            return ask(observations, infos or [None] * len(observations))
        if not isinstance(observations, Mapping):
            raise MaddpgError(
                "act needs a dict by agent. Unpack reset()'s observations and infos, and build an "
                "environment that gives no dicts with maddpg.envs.make."
            )
        agents = {key: self._agent(str(key)) for key in observations}
        counts = {copies_in(self._seat(str(k))[0], value) for k, value in observations.items()}
        if len(counts) != 1 or not (count := counts.pop()):
            return ask([observations], [infos])[0]
        masks = {
            key: {k: x for k, x in info.items() if k in ALL_KEYS or has_copies(x, count)}
            for key, info in _own_infos(infos, observations).items()
        }
        answers = ask(
            [one_copy(observations, copy) for copy in range(count)],
            [None if infos is None else one_copy(masks, copy) for copy in range(count)],
        )
        return {key: stack(agents[key], [each[key] for each in answers]) for key in agents}

    @torch.inference_mode()
    def _act(
        self, copies: list[ByAgent], infos: list[ByAgent], draws: Set[str], as_chances: bool = False
    ) -> list[dict[Any, Any]]:
        if len(infos) != len(copies):
            raise MaddpgError(
                f"act got {len(copies)} copies' observations, but {len(infos)} infos."
            )
        if self._two_masks and any(i is None for i in infos):
            raise MaddpgError(
                "This policy trained with action masks in the infos as well as the observations. "
                "Pass the infos that reset() and step() return: policy.act(observations, infos)."
            )
        needy = self.masked | self._ever_masked if any(i is None for i in infos) else self.masked
        infos = [_own_infos(*pair) for pair in zip(infos, copies, strict=True)]
        actions: list[dict[Any, Any]] = [dict.fromkeys(observations) for observations in copies]
        if self._fallback is not None:
            copies = self._fall_back(self._fallback, copies, infos, actions, as_chances)
        asked: dict[Actor, dict[Any, int]] = defaultdict(dict)  # each key's row in its actor
        for key in dict.fromkeys(key for observations in copies for key in observations):
            actor, row = self._seat(str(key))
            rows = asked[actor]
            rows[key] = max([len(actor.names) - 1, *rows.values()]) + 1 if row is None else row
        for trained in (actor for actor in self._actors if actor in asked):
            rows, codec = asked[trained], trained.agents[0].action
            for actor, shown in self._by_size(trained, rows, copies).items():
                own, fixed_on = self._encode(actor, rows, shown, infos, needy)
                places = {(key, c): (rows[key], c) for c, seen in enumerate(shown) for key in seen}
                acting = {(str(key), copy): at for (key, copy), at in places.items()}
                sample = trained.names[0] in draws
                logits = self._logits(actor, own, acting)
                stream = self._stream(min(name for name, _ in acting))
                units = choose(actor, logits, own, stream, sample)
                outputs = (chances(actor, logits, own, sample) if as_chances else units).numpy()
                for (key, copy), at in places.items():
                    actions[copy][key] = _decode(codec, outputs[at], fixed_on[at], as_chances)
        return actions

    def _fall_back(
        self,
        script: Script,
        copies: list[ByAgent],
        infos: list[ByAgent],
        actions: list[dict[Any, Any]],
        as_chances: bool,
    ) -> list[ByAgent]:
        """Fills in the rule's `actions`. Gives the rest, so no other observation moves a memory."""
        flags = self._familiar(copies)
        for copy, seen in ((copy, seen) for copy, seen in enumerate(copies) if seen):
            agents = {key: self._agent(str(key)) for key in seen}
            wanted = [key for key in seen if not flags[copy][key]]
            rows = ask_fallback(script, self._rules, copy, agents, seen, infos[copy], wanted)
            for key, row in rows.items():
                actions[copy][key] = _decode(agents[key].action, *row, as_chances)
            self.fallbacks += len(rows)
        return [{k: x for k, x in seen.items() if flags[c][k]} for c, seen in enumerate(copies)]

    def _by_size(
        self, actor: Actor, keys: Iterable[Any], copies: list[ByAgent]
    ) -> dict[Actor, list[Any]]:
        """The observations of `keys`, under a version of `actor` for their numbers of entities."""
        first, blocks = actor.agents[0], actor.architecture.entities
        shown: dict[Actor, list[Any]] = defaultdict(lambda: [{} for _ in copies])
        for copy, seen in enumerate(copies):
            for key in (key for key in keys if key in seen):
                lengths = lengths_in(seen[key], first.observation, blocks) if actor.entities else {}
                if lengths and (size := (actor, *lengths.items())) not in self._resized:
                    space = resized(first.observation.space, lengths)
                    agents = [Agent(name, space, first.action.space) for name in actor.names]
                    self._resized[size] = actor.copy_for(agents, range(len(agents)))
                shown[self._resized[size] if lengths else actor][copy][key] = seen[key]
        return shown

    def _logits(
        self, actor: Actor, own: Observations, acting: Mapping[Any, tuple[int, int]]
    ) -> torch.Tensor:
        """`acting` gives the row and the copy of each memory that this step moves."""
        plan = actor.architecture
        memory = torch.zeros(plan.ensemble, *own.features.shape[:2], plan.memory)
        for key in acting.keys() & self._memories.keys():
            memory[:, *acting[key]] = self._memories[key]
        logits, carry = logits_of(actor, own, {MEMORY: memory.flatten(0, 1)} if plan.memory else {})
        finite = np.isfinite(logits.numpy()).all(2)
        for name, _ in (key for key, at in acting.items() if not finite[at]):
            raise NotFiniteError(f"The observation of '{name}' gives no finite action. {REMEDY}")
        if plan.memory:
            self._memories |= {k: carry[MEMORY].view_as(memory)[:, *at] for k, at in acting.items()}
        return logits

    def _encode(
        self,
        actor: Actor,
        rows: dict[Any, int],
        copies: list[ByAgent],
        infos: list[ByAgent],
        needy: Set[str],
    ) -> tuple[Observations, dict[tuple[int, int], np.ndarray | None]]:
        """Also gives, by row and copy, the bits that a mask fixes at 1."""
        fixed_on: dict[tuple[int, int], np.ndarray | None] = defaultdict(lambda: None)
        shape = max(len(actor.names), max(rows.values()) + 1), len(copies)
        widths = actor.agents[0].widths
        features = np.zeros((*shape, widths["features"]), np.float32)
        pixels = np.zeros((*shape, widths["pixels"]), np.uint8)
        masks = np.ones((*shape, widths["actions"]), bool)
        draws = np.zeros((*shape, 1), np.int64)
        for key, row in rows.items():
            agent = actor.agents[row if row < len(actor.names) else 0]
            for copy in (copy for copy, seen in enumerate(copies) if key in seen):
                agent.observation.encode(copies[copy][key], features[row, copy], pixels[row, copy])
                if (mask := agent.mask(copies[copy][key], infos[copy].get(key))) is not None:
                    masks[row, copy], fixed_on[row, copy] = mask
                elif agent.name in needy:
                    raise MaddpgError(
                        f"'{key}' trained with action masks, and was given none. Pass the infos "
                        "that reset() and step() return: policy.act(observations, infos), where "
                        f"infos[{key!r}]['action_mask'] has a 1 for each allowed option."
                    )
                if actor.architecture.ensemble > 1:
                    if (str(key), copy) not in self._member_draws:
                        self._member_draws[str(key), copy] = _member(self._stream(str(key)))
                    draws[row, copy] = self._member_draws[str(key), copy]
            if not np.isfinite(features[row]).all():
                raise NotFiniteError(f"The observation of '{key}' is not finite. {REMEDY}")
        return Observations.of(CPU, features, pixels, masks, draws), fixed_on

    def _stream(self, name: str) -> torch.Generator:
        """Policies that share a seed must not draw alike, so whose turn it is counts too."""
        if name not in self._streams:
            identity = ascii((self._generator.initial_seed(), self._checksum, name))
            self._streams[name] = torch.Generator().manual_seed(zlib.crc32(identity.encode()))
        return self._streams[name]

    @cached_property
    def _checksum(self) -> int:
        weights = (x for a in self._actors for k, x in sorted(a.state().items()) if k != RANGE)
        return zlib.crc32(b"".join(x.float().numpy().tobytes() for x in weights))

    def _agent(self, name: str) -> Agent:
        actor, row = self._seat(name)
        return actor.agents[row or 0]

    def _draws_for(self, name: str) -> bool:
        """A newcomer plays as those whom it joins."""
        return self._agent(name).name in self.draws

    def _seat(self, name: str) -> tuple[Actor, int | None]:
        """Who plays for `name`, and as which of its agents. A newcomer is none of them."""
        if name in self._seats:
            return self._seats[name]
        if any(name in members for members in self.teams.values()):
            raise MaddpgError(
                f"A script played '{name}' in training, and a policy holds no code. Say who plays "
                f"it, as in seats.{name}=file.py:function."
            )
        kin = [a for a in self._actors if _stem(name) in map(_stem, a.names)]
        if not kin and len(self._actors) == 1 and self._actors[0].plays_for_anyone:
            kin = self._actors
        if len(kin) == 1 and kin[0].plays_for_anyone:
            return kin[0], None
        hint = (
            "For a larger team, train with agent.share_parameters=true agent.agent_id=false."
            if len(kin) == 1
            else suggest(name, self.agents)
        )
        raise MaddpgError(f"The policy has no agent '{name}'. {hint}")


def require_stochastic(policies: Iterable[Policy], key: str) -> None:
    if not any(policy._stochastic for policy in policies):
        raise MaddpgError(
            f"{key} needs a stochastic policy: one of mappo, ippo or masac, or of maddpg with "
            "discrete actions that was saved in format 2 or later."
        )


def drawing(policy: Policy, sample: bool | None, key: str) -> frozenset[str]:
    """The agents that draw, if `sample` forces it or is unset."""
    if sample:
        require_stochastic([policy], key)
    return policy.draws if sample is None else forced(policy, sample).draws


def forced(policy: Policy, sample: bool) -> Policy:
    """A copy in which every stochastic agent draws, or none does."""
    policy = copying.copy(policy)
    policy.draws = policy._stochastic if sample else frozenset()
    return policy


def seat(
    policy: Policy, names: Iterable[str], layout: Layout, device: torch.device = CPU
) -> list[Actor]:
    """Actors that play for `names` in an environment with `layout`."""
    seated: dict[Actor, dict[str, int]] = {actor: {} for actor in policy._actors}
    for name in names:
        actor, row = policy._seat(name)
        if not actor.fits(layout[name]):
            trained, met = (
                f"observes {agent.observation.space} and acts in {agent.action.space}"
                for agent in (actor.agents[0], layout[name])
            )
            raise MaddpgError(
                f"The policy does not fit the environment: its '{name}' {trained}; the "
                f"environment's {met}."
            )
        seated[actor][name] = row or 0
    return [
        actor.copy_for([layout[name] for name in rows], list(rows.values()), device)
        for actor, rows in seated.items()
        if rows
    ]


def _decode(codec: ActionCodec, row: np.ndarray, fixed_on: Any, as_chances: bool) -> Any:
    if as_chances:
        return np.maximum(row, 0 if fixed_on is None else fixed_on)[~codec.continuous]
    return codec.decode(row * codec.scale + codec.offset, fixed_on)


def _member(generator: torch.Generator) -> int:
    return int(torch.randint(2**31 - 1, (), generator=generator))


def _own_infos(infos: ByAgent | None, observations: ByAgent) -> ByAgent:
    """An info that is not by agent may hold the masks of all."""
    return share_out(infos or {}, list(observations))


def _stem(name: str) -> str:
    return re.sub(r"\d+", "", name)

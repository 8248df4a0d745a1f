"""Trained actors on their own: save, load and act."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from functools import partial
from os import PathLike
from typing import Any, overload

import numpy as np
import torch

from maddpg.acting import policy_files
from maddpg.acting.batched import in_same_form, stack_actions
from maddpg.acting.fallback import ask_fallback
from maddpg.acting.familiarity import Familiarity
from maddpg.acting.inference import Inference, Outputs
from maddpg.acting.lookup import ActorLookup, ByAgent
from maddpg.acting.policy_files import DESCRIPTION, Network, policy_folder
from maddpg.acting.script import Script
from maddpg.core import files
from maddpg.core.errors import MaddpgError
from maddpg.core.spaces.layout import Layout
from maddpg.core.spaces.masks import share_out
from maddpg.core.user_code import resolve
from maddpg.envs.protocol import Observation
from maddpg.networks.actor import Actor
from maddpg.networks.network import CPU


class Policy:
    """Maps an environment's own observations to members of its own action spaces.

    Get one from `Policy.load` or `maddpg.train`. `agents` and `teams` say whom it plays for. The
    agents in `draws` sample their actions, and those in `masked` refuse to act without a mask.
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
        has_neighbours: bool = False,  # its infos said whose messages each agent hears
    ) -> None:
        self._actors, self.teams, self._env = list(actors), dict(teams), dict(env)
        self._lookup = lookup = ActorLookup(self._actors, teams)
        self._inference, self._familiarity = Inference(lookup), Familiarity(lookup)
        self.agents = [name for name in lookup.everyone if name in lookup.rows]
        self._stochastic = frozenset(name for a in actors if a.is_stochastic for name in a.names)
        # The agents of one actor play one way.
        self.draws = self._stochastic & {n for a in actors if a.names[0] in draws for n in a.names}
        self.masked = frozenset(lookup.rows) & {*masked}
        self._ever_masked, self._team = frozenset(lookup.rows) & {*ever_masked}, team
        self._two_masks, self._has_neighbours = two_masks, has_neighbours
        self._message_loss: float | None = None  # in evaluation, if it is not that of training
        self._fallback: Script | None = None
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
            ways = ("draws", "masked", "ever_masked", "team", "two_masks", "has_neighbours")
            policy = cls(actors, data["teams"], data["env"], **{key: data[key] for key in ways})
        policy._fallback = None if fallback is None else resolve(fallback, "fallback")
        return policy

    def save(self, folder: str | PathLike[str]) -> None:
        facts: dict[str, Any] = {"teams": self.teams, "team": self._team, "env": self._env}
        ways = {"draws": self.draws, "masked": self.masked, "ever_masked": self._ever_masked}
        facts |= {key: sorted(names) for key, names in ways.items()}
        facts |= {"two_masks": self._two_masks, "has_neighbours": self._has_neighbours}
        policy_files.write(files.expanded(folder), self._actors, facts)

    def reset(self, seed: int | None = None, *, copies: Iterable[int] | None = None) -> None:
        """Call at the start of an episode: it clears memories, and an ensemble picks its members.

        A `seed` starts its sampling afresh. Without one that goes on, so episodes differ.
        `copies` numbers the environments of a batched `act` whose episodes begin, if not all do.
        """
        self._inference.reset(seed, copies)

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

        For parallel environments, pass a list with a dict for each, or one dict whose arrays have a
        leading axis of them. The actions come back in the same form. `sample` makes a stochastic
        policy sample them, or be greedy, however it was saved.
        """
        ask = partial(self._act, sampling_agents(self, sample, "sample=True"), False)
        return in_same_form(self._lookup, observations, infos, ask, stack_actions)

    def probabilities(
        self, observations: Any, infos: Any = None, *, sample: bool | None = None
    ) -> Any:
        """For each agent, the probability that the next `act` takes each discrete option or sets
        each bit, in the order of a flat mask. Calling it changes nothing that `act` does.
        """
        ask = partial(self._fork()._act, sampling_agents(self, sample, "sample=True"), True)
        return in_same_form(self._lookup, observations, infos, ask)

    def familiar(self, observations: Any) -> Any:
        """For each agent, whether its observation is finite and near the range that training saw.

        It takes the forms that `act` takes, and changes nothing.
        """
        check = self._familiarity.of_observations
        return in_same_form(self._lookup, observations, None, lambda envs, _: check(envs))

    def _familiar_rows(self, seen: Observation, layout: Layout) -> np.ndarray:
        return self._familiarity.of_rows(seen, layout)

    @property
    def _checksum(self) -> int:
        return self._lookup.checksum

    def _draws_for(self, name: str) -> bool:
        """A newcomer plays as those whom it joins."""
        return self._lookup.agent(name).name in self.draws

    def _fork(self) -> "Policy":
        twin = copy.copy(self)
        twin._inference = self._inference.fork()
        return twin

    def _act(
        self, sampling: Set[str], as_probabilities: bool, envs: list[ByAgent], infos: list[Any]
    ) -> list[dict[Any, Any]]:
        if len(infos) != len(envs):
            raise MaddpgError(
                f"act got {len(envs)} environments' observations, but {len(infos)} infos."
            )
        lacks_infos = any(info is None for info in infos)
        if lacks_infos and (self._two_masks or self._has_neighbours):
            held = "action masks in the infos as well as the observations"
            raise MaddpgError(
                f"This policy trained with {held if self._two_masks else 'neighbours'}. Pass the "
                "infos that reset() and step() return: policy.act(observations, infos)."
            )
        masked = self.masked | self._ever_masked if lacks_infos else self.masked
        # An info that is not by agent may hold the masks of all.
        infos = [share_out(info or {}, list(seen)) for info, seen in zip(infos, envs, strict=True)]
        actions: list[dict[Any, Any]] = [dict.fromkeys(seen) for seen in envs]
        ruled = Outputs()
        if self._fallback is not None:  # the actors skip its steps, so those move no memory
            ruled = self._fall_back(self._fallback, envs, infos)
            envs = [{k: s[k] for k in s if (env, k) not in ruled} for env, s in enumerate(envs)]
        own = self._inference.step(envs, infos, sampling, masked, as_probabilities)
        for (env, key), (row, fixed_on) in (ruled | own).items():
            codec = self._lookup.agent(str(key)).action
            if as_probabilities:
                row = np.maximum(row, 0 if fixed_on is None else fixed_on)
                actions[env][key] = row[~codec.continuous]
            else:  # a rule's is in the environment's units already
                row = row if (env, key) in ruled else row * codec.scale + codec.offset
                actions[env][key] = codec.decode(row, fixed_on)
        return actions

    def _fall_back(self, script: Script, envs: list[ByAgent], infos: list[ByAgent]) -> Outputs:
        flags, rules = self._familiarity.of_observations(envs), self._inference.rules
        ruled = Outputs()
        for env, seen in ((env, seen) for env, seen in enumerate(envs) if seen):
            agents = {key: self._lookup.agent(str(key)) for key in seen}
            wanted = [key for key in seen if not flags[env][key]]
            rows = ask_fallback(script, rules, env, agents, seen, infos[env], wanted)
            ruled |= {(env, key): row for key, row in rows.items()}
        self.fallbacks += len(ruled)
        return ruled


def require_stochastic(policies: Iterable[Policy], key: str) -> None:
    if not any(policy._stochastic for policy in policies):
        raise MaddpgError(
            f"{key} needs a stochastic policy: one of mappo, ippo or masac, or of maddpg with "
            "discrete actions that was saved in format 2 or later."
        )


def sampling_agents(policy: Policy, sample: bool | None, key: str) -> frozenset[str]:
    """Those that sample: as it was saved, or as `sample` says."""
    if sample:
        require_stochastic([policy], key)
        return policy._stochastic
    return policy.draws if sample is None else frozenset()


def forced(policy: Policy, sample: bool) -> Policy:
    """A copy in which every stochastic agent samples, or none does."""
    policy = policy._fork()
    policy.draws = policy._stochastic if sample else frozenset()
    return policy


def exchanges_messages(policy: Policy) -> bool:
    return any("message_loss" in actor.architecture.options for actor in policy._actors)


def with_message_loss(policy: Policy, share: float) -> Policy:
    policy = policy._fork()
    policy._message_loss = share
    return policy


def seat(
    policy: Policy, names: Iterable[str], layout: Layout, device: torch.device = CPU
) -> list[Actor]:
    """Actors that play for `names` in an environment with `layout`."""
    return policy._lookup.seat(names, layout, device)

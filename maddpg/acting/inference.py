"""A policy's actors on raw observations, and what they keep of the episodes in progress."""

import copy
import zlib
from collections import defaultdict
from collections.abc import Iterable, Set
from functools import partial
from typing import Any

import numpy as np
import torch

from maddpg.acting.lookup import ActorLookup, ByAgent
from maddpg.core.errors import MaddpgError, NotFiniteError
from maddpg.data.neighbours import packed, sender_lists
from maddpg.envs.messages import named_neighbours
from maddpg.networks.actor import MEMORY, Actor
from maddpg.networks.network import CPU
from maddpg.networks.observations import Observations

REMEDY = "To let a rule act at such steps, use Policy.load(path, fallback=rule)."

# By environment and agent: a row of numbers, and the bits that a mask fixes at 1.
Outputs = dict[tuple[int, Any], tuple[np.ndarray, np.ndarray | None]]


class Inference:
    """`envs` and `infos` have a dict by agent for each parallel environment."""

    def __init__(self, lookup: ActorLookup) -> None:
        self._lookup = lookup
        self._generator = torch.Generator()  # picks an ensemble's members at a reset
        self._streams: dict[str, torch.Generator] = {}
        self.memories: dict[tuple[str, int], torch.Tensor] = {}  # by agent and environment
        self.members: dict[tuple[str, int], int] = {}
        self.rules: dict[int, Any] = {}  # a fallback's instances, by environment

    def reset(self, seed: int | None, envs: Iterable[int] | None) -> None:
        if seed is not None:
            self._generator.manual_seed(int(seed) % 2**64)
            self._streams = {}
        if envs is None:
            self.memories, self.rules = {}, {}
            self.members = {(name, 0): _member(self._generator) for name in self._lookup.everyone}
            return
        begun = {int(env) for env in envs}
        self.memories = {key: x for key, x in self.memories.items() if key[1] not in begun}
        self.members = {key: x for key, x in self.members.items() if key[1] not in begun}
        self.rules = {env: rule for env, rule in self.rules.items() if env not in begun}

    def fork(self) -> "Inference":
        """A copy that goes on as this one would, and leaves it as it is."""
        twin = copy.copy(self)
        twin._streams, twin.rules = copy.deepcopy((self._streams, self.rules))
        twin.memories, twin.members = dict(self.memories), dict(self.members)
        return twin

    @torch.inference_mode()
    def step(
        self,
        envs: list[ByAgent],
        infos: list[ByAgent],
        sampling: Set[str],
        masked: Set[str],  # the agents that must be given a mask
        as_probabilities: bool,
    ) -> Outputs:
        outputs, lookup = Outputs(), self._lookup
        for trained, rows in lookup.by_actor(key for seen in envs for key in seen).items():
            sample = trained.names[0] in sampling
            for actor, shown in lookup.by_size(trained, rows, envs).items():
                own, fixed_on = self._encode(actor, rows, shown, infos, masked)
                places = {(e, key): (rows[key], e) for e, seen in enumerate(shown) for key in seen}
                acting = {(str(key), env): at for (env, key), at in places.items()}
                actions, logits = self._act(actor, own, acting, sample)
                result = actor.probabilities(own, sample, logits) if as_probabilities else actions
                numbers = result.numpy()
                outputs |= {key: (numbers[at], fixed_on[at]) for key, at in places.items()}
        return outputs

    def _act(
        self, actor: Actor, own: Observations, acting: dict[Any, tuple[int, int]], sample: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Actions and logits. `acting` gives the place in `own` of each memory that moves."""
        plan, carry = actor.architecture, {}
        if plan.memory:
            memory = torch.zeros(plan.ensemble, *own.features.shape[:2], plan.memory)
            for key in acting.keys() & self.memories.keys():
                memory[:, *acting[key]] = self.memories[key]
            carry[MEMORY] = memory.flatten(0, 1)
        first = min(name for name, _ in acting)  # newcomers, who have no end, share a stream
        stream = self._stream(first if first in self._lookup.rows else actor.names[0])
        actions, logits, carry = actor.act(own, carry, partial(actor.choose, own, stream, sample))
        finite = np.isfinite(logits.numpy()).all(2)
        for name, _ in (key for key, at in acting.items() if not finite[at]):
            raise NotFiniteError(f"The observation of '{name}' gives no finite action. {REMEDY}")
        if plan.memory:
            memory = carry[MEMORY].view_as(memory)
            self.memories |= {key: memory[:, *at].clone() for key, at in acting.items()}
        return actions, logits

    def _encode(
        self,
        actor: Actor,
        rows: dict[Any, int],
        envs: list[ByAgent],
        infos: list[ByAgent],
        masked: Set[str],
    ) -> tuple[Observations, dict[tuple[int, int], np.ndarray | None]]:
        """Also gives, by row and environment, the bits that a mask fixes at 1."""
        fixed_on: dict[tuple[int, int], np.ndarray | None] = defaultdict(lambda: None)
        shape = max(len(actor.names), max(rows.values()) + 1), len(envs)
        widths = actor.agents[0].widths
        features = np.zeros((*shape, widths["features"]), np.float32)
        pixels = np.zeros((*shape, widths["pixels"]), np.uint8)
        masks = np.ones((*shape, widths["actions"]), bool)
        members, acting = np.zeros((*shape, 1), np.int64), np.zeros((*shape, 1), bool)
        for key, row in rows.items():
            agent = actor.agents[row if row < len(actor.names) else 0]
            for env in (env for env, seen in enumerate(envs) if key in seen):
                acting[row, env] = True
                agent.observation.encode(envs[env][key], features[row, env], pixels[row, env])
                if (mask := agent.mask(envs[env][key], infos[env].get(key))) is not None:
                    masks[row, env], fixed_on[row, env] = mask
                elif agent.name in masked:
                    raise MaddpgError(
                        f"'{key}' trained with action masks, and was given none. Pass the infos "
                        "that reset() and step() return: policy.act(observations, infos), where "
                        f"infos[{key!r}]['action_mask'] has a 1 for each allowed option."
                    )
                if actor.architecture.ensemble > 1:
                    if (str(key), env) not in self.members:
                        self.members[str(key), env] = _member(self._stream(str(key)))
                    members[row, env] = self.members[str(key), env]
            if not np.isfinite(features[row]).all():
                raise NotFiniteError(f"The observation of '{key}' is not finite. {REMEDY}")
        arrays = features, pixels, masks, members, None, None if actor.independent else acting
        own = Observations.of(CPU, *arrays)
        if "message_loss" in actor.architecture.options:
            own = own._replace(neighbours=_neighbours(rows, shape[0], infos))
        return own, fixed_on

    def _stream(self, name: str) -> torch.Generator:
        """Policies that share a seed must not sample alike, so whose turn it is counts too."""
        if name not in self._streams:
            identity = ascii((self._generator.initial_seed(), self._lookup.checksum, name))
            self._streams[name] = torch.Generator().manual_seed(zlib.crc32(identity.encode()))
        return self._streams[name]


def _neighbours(rows: dict[Any, int], agents: int, infos: list[ByAgent]) -> torch.Tensor:
    hears, by_name = np.ones((len(infos), agents, agents), bool), {str(k): rows[k] for k in rows}
    for env, info in enumerate(infos):
        for key, row in rows.items():
            if (names := named_neighbours(key, info.get(key))) is not None:
                hears[env, row] = False
                hears[env, row, [by_name[name] for name in names if name in by_name]] = True
    return torch.from_numpy(sender_lists(packed(hears), agents)).transpose(0, 1)


def _member(generator: torch.Generator) -> int:
    return int(torch.randint(2**31 - 1, (), generator=generator))

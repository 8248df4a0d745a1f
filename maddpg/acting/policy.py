"""Trained actors on their own: save, load and act."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from safetensors.torch import load_file

from maddpg.core import files
from maddpg.core.errors import MaddpgError, NotFiniteError, suggest
from maddpg.core.spaces import serialise
from maddpg.core.spaces.layout import Agent, Layout
from maddpg.networks.actor import CPU, Actor, ActorShape
from maddpg.networks.frames import Frames

FORMAT_VERSION = 1
DESCRIPTION, WEIGHTS = "policy.json", "weights.safetensors"


class Policy:
    """Maps an environment's own observations to members of its own action spaces.

    Get one from `Policy.load` or `maddpg.train`. `agents` and `teams` say whom it plays for.
    """

    def __init__(
        self, actors: Sequence[Actor], teams: Mapping[str, list[str]], env: Mapping[str, Any]
    ) -> None:
        self._actors, self._env = list(actors), dict(env)
        self.teams = dict(teams)
        self.agents = [name for members in teams.values() for name in members]
        self._generator = torch.Generator()
        self.reset(seed=0)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Policy":
        """From a policy folder, or a run folder: its `best`, or `last` if teams are opposed."""
        folder = policy_folder(Path(path).expanduser())
        data = files.read_versioned(folder / DESCRIPTION, FORMAT_VERSION)
        with files.reading(folder / WEIGHTS):
            tensors = load_file(folder / WEIGHTS)
        with files.reading(folder / DESCRIPTION):
            stored = sum(tensor.numel() for tensor in tensors.values())
            actors = [_read_actor(entry, stored) for entry in data["actors"]]
            policy = cls(actors, data["teams"], data["env"])
        with files.reading(folder / WEIGHTS):
            for name, target in policy._tensors().items():
                if tensors[name].shape != target.shape:
                    raise ValueError(f"{name} does not match {DESCRIPTION}")
                target.copy_(tensors[name])
        return policy

    def save(self, folder: str | PathLike[str]) -> None:
        for actor in self._actors:
            if not all(tensor.isfinite().all() for tensor in actor.tensors().values()):
                raise NotFiniteError(f"The weights of '{actor.names[0]}' are not finite.")
        actors = [
            {
                "agents": actor.names,
                "observation_space": serialise.to_json(actor.agents[0].observation.space),
                "action_space": serialise.to_json(actor.agents[0].action.space),
                "shape": asdict(actor.shape),
            }
            for actor in self._actors
        ]
        tensors = {name: tensor.clone() for name, tensor in self._tensors().items()}
        files.write_tensors(Path(folder, WEIGHTS), tensors)
        description = {"teams": self.teams, "actors": actors, "env": self._env}
        files.write_json(
            Path(folder, DESCRIPTION), {"format_version": FORMAT_VERSION} | description
        )

    def reset(self, seed: int | None = None) -> None:
        """Call at the start of an episode: an ensemble draws the members that will play it."""
        if seed is not None:
            self._generator.manual_seed(seed)
        self._tickets = [
            torch.randint(2**31 - 1, (len(actor.names), 1, 1), generator=self._generator)
            for actor in self._actors
        ]

    def act(
        self, observations: Mapping[Any, Any], infos: Mapping[Any, Any] | None = None
    ) -> dict[Any, Any]:
        """Greedy actions for the agents in `observations`, within any `action_mask`."""
        if isinstance(observations, tuple):
            raise MaddpgError("act needs a dict by agent. Unpack reset()'s observations and infos.")
        keys = {str(key): key for key in observations}
        for name in keys:
            if name not in self.agents:
                raise MaddpgError(f"The policy has no agent '{name}'. {suggest(name, self.agents)}")
        actions = {}
        for actor, tickets in zip(self._actors, self._tickets, strict=True):
            asked = [(i, a, keys[a.name]) for i, a in enumerate(actor.agents) if a.name in keys]
            if not asked:
                continue
            widths, count = actor.agents[0].widths, len(actor.agents)
            features = np.zeros((count, 1, widths["features"]), np.float32)
            pixels = np.zeros((count, 1, widths["pixels"]), np.uint8)
            masks = np.ones((count, 1, widths["actions"]), bool)
            for row, agent, key in asked:
                agent.observation.encode(observations[key], features[row, 0], pixels[row, 0])
                if not np.isfinite(features[row]).all():
                    raise NotFiniteError(f"The observation of '{key}' is not finite.")
                mask = agent.action.mask(observations[key], (infos or {}).get(key))
                masks[row, 0] = True if mask is None else mask
            own = Frames.of(CPU, features, pixels, masks)._replace(tickets=tickets)
            units = actor.act(own, self._generator).numpy()
            for row, agent, key in asked:
                codec = agent.action
                actions[key] = codec.decode(units[row, 0] * codec.scale + codec.offset)
        return {key: actions[key] for key in observations}

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {
            f"{index}/{name}": tensor
            for index, actor in enumerate(self._actors)
            for name, tensor in actor.tensors().items()
        }


def policy_folder(path: Path) -> Path:
    for folder in (
        path,
        *([Path(__file__).parents[1] / path] if path.parts[:1] == ("pretrained",) else []),
    ):
        if (folder / DESCRIPTION).is_file():
            return folder
    best, last = path / "policies" / "best", path / "policies" / "last"
    if not (last / DESCRIPTION).is_file():
        files.refuse_if_several_runs(path)
        problem = f"has neither {DESCRIPTION} nor policies/last" if path.exists() else "is missing"
        raise MaddpgError(f"No policy found: {path} {problem}.")
    with files.reading(last / DESCRIPTION):
        opposed = len(files.read_versioned(last / DESCRIPTION, FORMAT_VERSION)["teams"]) > 1
    return best if not opposed and (best / DESCRIPTION).is_file() else last


def seat(
    policy: Policy | None, names: Iterable[str], layout: Layout, device: torch.device = CPU
) -> list[Actor]:
    """Actors that play for `names` in an environment with `layout`. No policy plays at random."""
    names = list(names)
    if policy is None:
        groups = [[layout[name] for name in group] for group in layout.groups(names)]
        return [Actor(group, ActorShape(random=True), device=device) for group in groups]
    own = {agent.name: agent for actor in policy._actors for agent in actor.agents}
    for name in names:
        problem = None
        if name not in own:
            problem = f"it plays for {', '.join(own)}, not for '{name}'"
        elif not own[name].same_spaces(layout[name]):
            trained, met = (
                f"observes {a.observation.space} and acts in {a.action.space}"
                for a in (own[name], layout[name])
            )
            problem = f"its '{name}' {trained}; the environment's {met}"
        if problem:
            raise MaddpgError(f"The policy does not fit the environment: {problem}.")
    parts = [(actor, [name for name in actor.names if name in names]) for actor in policy._actors]
    return [actor.subset(part, device) for actor, part in parts if part]


def _read_actor(entry: Mapping[str, Any], stored: int) -> Actor:
    shape = TypeAdapter(ActorShape).validate_python(entry["shape"])
    observation, action = (
        serialise.from_json(entry[f"{k}_space"]) for k in ("observation", "action")
    )
    agents = [Agent(name, observation, action) for name in entry["agents"]]
    sizes = (agents[0].observation.features, *shape.hidden, agents[0].action.width)
    if (
        min(shape.ensemble, *sizes[1:]) < 1
        or shape.ensemble * sum(a * b for a, b in pairwise(sizes)) > stored
    ):
        raise ValueError(f"its layers are not those in {WEIGHTS}")
    return Actor(agents, shape)

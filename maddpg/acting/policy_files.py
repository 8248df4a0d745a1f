"""A policy's two files, in every format that a release has written."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from maddpg.core import files
from maddpg.core.errors import MaddpgError, NotFiniteError
from maddpg.core.presets import load_yaml
from maddpg.core.spaces import serialise
from maddpg.core.spaces.layout import Agent
from maddpg.core.tensor_files import TensorFile, write_tensors
from maddpg.core.user_code import name_of, resolve
from maddpg.networks.actor import Actor, Architecture
from maddpg.networks.catalogue import class_and_factory

FORMAT_VERSION = 10
DESCRIPTION, WEIGHTS = "policy.json", "weights.safetensors"
NETWORK_KEY = "agent.actor_network"
SIGNATURE_SIZE = 12
# From the names of tensors in format 1, where networks were not modules.
FORMAT_1_NAMES = {
    r"^(\d+\.(weight|bias))$": r"body.layers.\1",
    r"^(norm\.\w+|identity)$": r"body.\1",
    r"^conv\.": "cnn.stacks.",
}

Network = str | Callable[..., Any]


def policy_folder(path: Path) -> Path:
    """The policy that `path` stands for."""
    shipped = [Path(__file__).parents[1] / path] if path.parts[:1] == ("pretrained",) else []
    for folder in (path, *shipped):
        if (folder / DESCRIPTION).is_file():
            return folder
    best, last = path / "policies" / "best", path / "policies" / "last"
    if not (last / DESCRIPTION).is_file():
        files.refuse_if_several_runs(path)
        problem = f"has neither {DESCRIPTION} nor policies/last" if path.exists() else "is missing"
        raise MaddpgError(f"No policy found: {path} {problem}.")
    with files.reading(last / DESCRIPTION):
        opposed = len(describe(last)["teams"]) > 1
    return best if not opposed and (best / DESCRIPTION).is_file() else last


def describe(folder: Path) -> dict[str, Any]:
    """The content of policy.json, with each actor's `architecture` checked."""
    data = files.read_versioned(folder / DESCRIPTION, FORMAT_VERSION)
    with files.reading(folder / DESCRIPTION):
        for entry in data["actors"]:
            if data["format_version"] == 1:
                entry["architecture"] = plan = entry.pop("shape")
                plan["identities"] = len(entry["agents"]) * plan.pop("agent_id")
            entry["architecture"] = TypeAdapter(Architecture).validate_python(entry["architecture"])
        if data["format_version"] < 3:
            data["draws"] = _scored_sampling(folder, data["teams"])
    flags = dict.fromkeys(["two_masks", "has_neighbours"], False)
    return {"masked": [], "ever_masked": [], "team": None} | flags | data


def _scored_sampling(folder: Path, teams: Mapping[str, list[str]]) -> list[str]:
    """Before format 3, only the run around a policy said so, and no frozen player sampled."""
    policies = folder.resolve().parent
    config = policies.parent / "config.yaml"
    text = config.read_bytes() if policies.name == "policies" and config.is_file() else b""
    if b"  eval_sample: true" not in text.splitlines():
        return []
    with files.reading(config):
        frozen = {key for key, own in load_yaml(text)["teams"].items() if own.get("run")}
    return [name for team in teams for name in teams[team] if frozen.isdisjoint((team, name))]


def read(folder: Path, networks: Sequence[Network]) -> tuple[list[Actor], dict[str, Any]]:
    data, stored = describe(folder), TensorFile(folder / WEIGHTS)
    tensors = dict(stored)
    numbers = sum(tensor.numel() for tensor in tensors.values())
    actors = []
    for index, entry in enumerate(data["actors"]):
        with files.reading(folder / DESCRIPTION):
            actors.append(_build(entry, numbers, networks, folder))
        own = {k.partition("/")[2]: t for k, t in tensors.items() if k.startswith(f"{index}/")}
        with files.reading(folder / WEIGHTS):
            if data["format_version"] == 1:
                own = {name_since_format_1(name): tensor for name, tensor in own.items()}
            if not stored.checksums and not actors[-1].architecture.random:
                _check_not_zeroed(own)
            _load(actors[-1], own, entry.get("signature"), folder)
    return actors, data


def write(folder: Path, actors: Sequence[Actor], facts: Mapping[str, Any]) -> None:
    tensors, entries = dict[str, Any](), []
    for index, actor in enumerate(actors):
        own = {f"{index}/{name}": tensor.clone() for name, tensor in actor.state().items()}
        if not all(tensor.isfinite().all() for tensor in own.values()):
            raise NotFiniteError(f"The weights of '{actor.names[0]}' are not finite.")
        tensors |= own
        entries.append(
            {
                "agents": actor.names,
                "observation_space": serialise.to_json(actor.agents[0].observation.space),
                "action_space": serialise.to_json(actor.agents[0].action.space),
                "architecture": asdict(actor.architecture),
            }
            | ({"signature": _signature(actor)} if actor.architecture.network else {})
        )
    write_tensors(folder / WEIGHTS, tensors)
    description = {"format_version": FORMAT_VERSION, **facts, "actors": entries}
    files.write_json(folder / DESCRIPTION, description)


def name_since_format_1(name: str) -> str:
    for pattern, replacement in FORMAT_1_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _build(
    entry: Mapping[str, Any], numbers: int, networks: Sequence[Network], folder: Path
) -> Actor:
    plan = entry["architecture"]
    spaces = [serialise.from_json(entry[f"{kind}_space"]) for kind in ("observation", "action")]
    agents = [Agent(name, *spaces) for name in entry["agents"]]
    sizes = (agents[0].observation.features, *plan.hidden, agents[0].action.width)
    least = (
        1
        if plan.network or plan.kind not in ("independent", "attention")
        else sum(a * b for a, b in pairwise(sizes[plan.encoder in ("entities", "grid") :]))
    )
    least += plan.memory**2 + plan.entity_width + plan.options.get("message_size", 0)
    least += sum(plan.hidden[0] * width for width in plan.hidden) * (plan.kind == "transformer")
    counts = plan.ensemble, plan.memory + 1, plan.entity_width + 1, *sizes[1:]
    if min(counts) < 1 or plan.ensemble * least + plan.identities > numbers:
        raise ValueError(f"its layers are not those in {WEIGHTS}")
    if not 0 <= plan.cutoff < 1:
        raise ValueError("its cutoff is no share")
    own = None
    if plan.network is not None:
        wanted = plan.network.rpartition(":")[2]
        named = [n for n in networks if len(networks) == 1 or name_of(n).endswith(f":{wanted}")]
        if not named:
            raise MaddpgError(
                f"{folder} was trained with the network {plan.network!r}. If you trust that code, "
                f"pass it as {NETWORK_KEY}=... (or as Policy.load's network=)."
            )
        own = resolve(named[0], NETWORK_KEY)
    cls, factory = class_and_factory(plan.kind, own)
    return cls(agents, plan, factory=factory)


def _signature(actor: Actor) -> list[float]:
    outputs = actor.signature()
    return [] if outputs is None else outputs.nan_to_num().flatten()[:SIGNATURE_SIZE].tolist()


def _load(actor: Actor, tensors: Mapping[str, Any], signature: Any, folder: Path) -> None:
    try:
        if odd := sorted(tensors.keys() ^ actor.state().keys()):
            raise ValueError(f"only one of them has {odd[0]}")
        actor.load(tensors)
        if signature and not np.allclose(_signature(actor), signature, rtol=0.01, atol=0.001):
            raise ValueError("the same weights give other outputs")
    except ValueError as error:
        if actor.architecture.network is None:
            raise ValueError(f"it does not match {DESCRIPTION}: {error}") from error
        raise MaddpgError(
            f"The network given is not the {actor.architecture.network!r} that {folder} was "
            f"trained with: {error}."
        ) from error


def _check_not_zeroed(tensors: Mapping[str, Any]) -> None:
    """Format 1 has no checksums, but its weights and scales never end in a run of zeros."""
    for name, tensor in tensors.items():
        tail = tensor.flatten()[-8:]
        if name.endswith(("weight", "scale")) and len(tail) and not tail.any():
            raise ValueError(f"{name} ends in zeros")

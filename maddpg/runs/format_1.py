"""Reading a checkpoint of format 1. A policy's own files are in acting/policy_files.py."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from maddpg.acting.policy_files import name_since_format_1
from maddpg.data.returns import ACTING, TRUNCATED

# Format 1 kept a network's parameters in one row, in this order.
FORMAT_1_ORDER = (
    "cnn.",
    "weight",
    "bias",
    "body.layers",
    "body.norm",
    "action_",
    "tokens.",
    "body.",
)


def tensors_from_format_1(
    old: Mapping[str, Tensor], tree: Mapping[str, Any]
) -> Iterator[tuple[str, Tensor]]:
    """The tensors of `tree` that a format 1 checkpoint holds, where keys were positions.

    Players were numbered: those that learn, in the order of `tree`, then frozen ones, then pools.
    """
    if "replay" in tree:
        yield from _replay(old)
        return
    for name in old:
        if not name.startswith(("players/", "replay/", "history")):
            yield name.replace("tickets", "member_draws"), old[name]
    for number, (team, state) in enumerate(tree["algorithms"].items()):
        own = _under(old, f"players/{number}/")
        yield from ((f"algorithms/{team}/{name}", t) for name, t in _algorithm(own, state))
        for index, group in enumerate(state["latest"]):
            yield f"behaviours/{group}/carry/noise", own[f"drift/{index}"]

    players = sorted(int(name.split("/")[1]) for name in old if name.endswith("/taken"))
    pools = iter(name for name, state in tree["behaviours"].items() if "snapshots" in state)
    for own in (_under(old, f"players/{number}/") for number in players):
        for index in range(len({name.split("/")[1] for name in own if name.startswith("actors/")})):
            pool = f"behaviours/{next(pools)}"
            yield f"{pool}/taken", own["taken"]
            for name, tensor in _under(own, f"actors/{index}/").items():
                yield f"{pool}/snapshots/{name_since_format_1(name)}", tensor


def _replay(old: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name in (name for name in old if name.startswith("replay/")):
        yield name.replace("tickets", "member_draws"), old[name]
    cut_off = TRUNCATED * old["replay/present"]
    yield "replay/status", torch.where(old["replay/alive"], ACTING, cut_off)
    yield "replay/latest", old["collector/rows"]


def _algorithm(old: Mapping[str, Tensor], state: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    yield from (
        (k, t) for k, t in old.items() if k.startswith(("updates", "skipped", "priorities"))
    )
    if "critic_input" in state:
        yield "critic_input/standardizer.mean", old["view/0"]
        yield "critic_input/standardizer.scale", old["view/1"]
    for index, (group, latest) in enumerate(state["latest"].items()):
        for kind, row in zip(latest, old[f"latest/{index}"], strict=True):
            yield f"latest/{group}/{kind}", row
        for name, tensor in _under(old, f"statistics/{index}/").items():
            for side in ("live", "target"):
                yield f"networks/actor/{group}/{side}/{name_since_format_1(name)}", tensor

    names = list(state["networks"])
    models = [name for name in names if name.startswith("model/")]
    followed = sorted(names, key=lambda name: not name.startswith("actor/"))
    for index, name in enumerate(names):
        source = f"inferred/{models.index(name)}" if name in models else f"optimizers/{index}"
        yield f"networks/{name}/optimizer/count", old[f"{source}/count"]
        shapes = state["networks"][name]["optimizer"]["mean"]
        order = sorted(shapes, key=lambda p: [*map(p.startswith, FORMAT_1_ORDER)].index(True))
        for part, flat in {
            "live": old[f"{source}/flat"],
            "target": old[f"targets/{followed.index(name)}"],
            "optimizer/mean": old[f"{source}/mean"],
            "optimizer/square": old[f"{source}/square"],
        }.items():
            pieces = flat.split([shapes[parameter][0].numel() for parameter in order], 1)
            for parameter, piece in zip(order, pieces, strict=True):
                yield f"networks/{name}/{part}/{parameter}", piece.reshape(shapes[parameter].shape)


def _under(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}

"""What a user's algorithm or add-on keeps or reads. A trace would freeze it at the value it had."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from maddpg.core.errors import refuse_if
from maddpg.core.fingerprint import fingerprint
from maddpg.native.tracing import is_tracing

# Our attributes that change between updates, and that none of our losses reads.
CHANGING = {"updates", "returns", "scale", "scales", "replay", "source", "clock", "actor_lr_factor"}
CHANGING |= {"unsettled", "latest", "logged", "nets", "target", "lagrange", "imagination"}
# These lead to what is looked at anyway, or to weights.
LINKS = {"_logging", "_kept", "active_add_ons", "learner", "actors"}


def traced_state(algorithm: Any) -> Any:
    """It differs once any other attribute, a setting, or a variable that its code reads has."""
    return [
        fingerprint([{k: x for k, x in vars(own).items() if k not in changing | LINKS}, type(own)])
        for own, changing in _owners(algorithm)
    ]


@contextmanager
def without_what_changes(algorithm: Any) -> Iterator[None]:
    """Code inside fails if it reads what changes, and whatever it sets is undone."""
    owners, progress = _owners(algorithm), algorithm.context.progress
    try:
        with put_back(algorithm):
            algorithm.context.progress = None
            for own, changing in owners:
                vars(own).update(dict.fromkeys(changing & vars(own).keys()))
            yield
    finally:
        algorithm.context.progress = progress


@contextmanager
def put_back(algorithm: Any) -> Iterator[None]:
    before = [(vars(own), dict(vars(own))) for own in (algorithm, *algorithm.each_add_on)]
    try:
        yield
    finally:
        for attributes, values in before:
            attributes.clear()
            attributes.update(values)


def kept_parameters(algorithm: Any) -> dict[Tensor, str]:
    """The trainable ones that a user's classes hold, each with its attribute's name."""
    return {
        parameter: name
        for own in (algorithm, *algorithm.each_add_on)
        if not type(own).__module__.startswith("maddpg.")
        for name, value in vars(own).items()
        if name not in CHANGING | LINKS | {"team_actors", "views", "heads"}
        for leaf in tree_leaves(value)
        for parameter in (leaf.parameters() if isinstance(leaf, nn.Module) else [leaf])
        if isinstance(parameter, Tensor) and parameter.requires_grad
    }


def refuse_kept(loss: Tensor, kept: dict[Tensor, str]) -> None:
    """An update moves only the stand-ins in `nets.live`, so these would never learn."""
    if kept and not is_tracing():
        gradients = torch.autograd.grad(loss, [*kept], retain_graph=True, allow_unused=True)
        for name, gradient in zip(kept.values(), gradients, strict=True):
            refuse_if(
                gradient is not None,
                f"A loss uses self.{name}, which would never learn. In build(), give a module to "
                f'the algorithm\'s add("{name}", module, role="critic"), and in the loss use '
                f"nets.live.{name}. If it is not meant to learn, call its requires_grad_(False).",
            )


def _owners(algorithm: Any) -> list[tuple[Any, set[str]]]:
    """An add-on's `state` is expected to change, and to reach its losses through `prepare`."""
    return [(algorithm, CHANGING), *((x, CHANGING | x.saved_names) for x in algorithm.each_add_on)]

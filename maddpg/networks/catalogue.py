"""The built-in policies by name, which is all that a saved one may say of its code."""

from typing import Any

from maddpg.core.errors import refuse_if
from maddpg.networks.actor import Actor
from maddpg.networks.attention import Attention
from maddpg.networks.transformer import Transformer

POLICIES: dict[str, type[Actor]] = {
    "independent": Actor,
    "attention": Attention,
    "transformer": Transformer,
}
KINDS = {
    "independent": "acts with no messages",
    "attention": "has agent.communication=attention",
    "transformer": "is agent=mat's",
}


def class_and_factory(kind: str, own: Any) -> tuple[type[Actor], Any]:
    """A user's `own` code is a whole policy, or else it makes the layers of a built-in one."""
    if kind not in POLICIES:
        raise ValueError(f"no built-in policy is called {kind!r}")
    if not (isinstance(own, type) and issubclass(own, Actor)):
        return POLICIES[kind], own
    refuse_if(
        not issubclass(own, POLICIES[kind]),
        f"agent.actor_network={own.__name__} is a whole policy, so it cannot go with "
        "agent.communication or agent=mat.",
    )
    return own, None

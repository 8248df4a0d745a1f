"""What a key needs in order to have an effect. Each is put in that key's annotation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from maddpg.core.code import is_code
from maddpg.core.spaces.layout import Agent
from maddpg.core.user_code import resolve


class Needs(NamedTuple):
    """Unless `holds` for the settings and the agents, a key has no effect, or its `parts` none."""

    holds: Callable[[Any, Sequence[Agent]], object]
    reason: str
    parts: Sequence[str] = ()


def needs(key: str, value: str | None = None) -> Needs:
    reason = f"it needs agent.{key}" + (f"={value}" if value else "")
    return Needs(lambda s, _: getattr(s, key) == value if value else getattr(s, key), reason)


def _acts(continuous: bool, reason: str) -> Needs:
    return Needs(
        lambda _, team: not team or any(continuous in a.action.continuous for a in team), reason
    )


def _actor_has_layers(settings: Any) -> bool:
    """A `TeamPolicy` builds its layers from the same keys."""
    own = settings.actor_network
    return not own or hasattr(resolve(own, "agent.actor_network"), "decide")


def _has_layers(settings: Any, critic_key: str = "") -> bool:
    critic = not (getattr(settings, "critic_network", True) or getattr(settings, critic_key, None))
    return critic or getattr(settings, "infer_policies", False) or _actor_has_layers(settings)


def overrides(algorithm: Any, *methods: str) -> bool:
    """Whether `agent.algorithm` is a user's class with its own form of one of these."""
    if not (callable(algorithm) or is_code(str(algorithm))):
        return False
    own = resolve(algorithm, "agent.algorithm")
    return any(not getattr(own, name).__module__.startswith("maddpg.") for name in methods)


def _allows_atoms(s: Any, _: Sequence[Agent]) -> bool:
    plain = s.critic in ("heads", "mlp") and s.critic_norm != "batch" and not s.action_layer
    scalar = s.mixer != "none" or s.critic_network or s.infer_policies or s.reward_scale != "auto"
    return plain and not scalar and not overrides(s.algorithm, "critic_loss", "next_values")


ATOMS = Needs(
    _allows_atoms,
    "critics are scalar with a mixer, a fixed agent.reward_scale, a network or a critic_loss of "
    "your own, agent.critic=invariant or options, batch norm, action_layer or infer_policies",
)
BOXES, CHOICES = _acts(True, "no action is a Box"), _acts(False, "no action is discrete")
MEMORY, ENTITIES = needs("memory", "gru"), needs("encoder", "entities")
MESSAGES = needs("communication", "attention")
REPLACED = "your own network replaces those layers"
LAYERS = Needs(lambda s, _: _has_layers(s), REPLACED)
CRITIC_LAYERS = Needs(lambda s, _: not s.critic_network, REPLACED)
IMAGES = Needs(
    lambda s, team: (
        s.encoder in ("entities", "grid") or not team or any(a.observation.images for a in team)
    ),
    "nobody observes an image",
)
PLANES = Needs(
    lambda s, team: s.encoder != "grid" or not team or any(a.observation.planes for a in team),
    "nobody observes a 3-D Box of features",
)
PRIORITIES = Needs(
    lambda s, _: s.priority.enabled,
    "it needs agent.priority.enabled=true",
    ("alpha", "beta", "beta_steps", "floor"),
)
UNIFORM = Needs(lambda s, _: not s.priority.enabled, "priorities sample from the whole replay")
WEIGHED = Needs(
    lambda s, _: (
        not (s.curiosity or getattr(s, "self_play", False))
        and "batch" not in (s.actor_norm, getattr(s, "critic_norm", None))
    ),
    "curiosity, batch norm and self-play need steps that are sampled uniformly",
)
TEAMMATES = Needs(lambda s, team: not s.is_local() and len(team) != 1, "no critic sees a teammate")
OU = Needs(
    lambda s, _: s.noise.kind == "ou", "it needs agent.noise.kind=ou", ("theta", "sigma", "reset")
)
HIDDEN = Needs(lambda s, _: _has_layers(s, "critic_hidden"), REPLACED)
ACTOR_LAYERS = Needs(lambda s, _: _actor_has_layers(s), REPLACED)

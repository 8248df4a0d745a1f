"""The defaults of a run in which opposed teams adapt to each other."""

from collections.abc import Mapping
from typing import Any

from maddpg.core.checks import flatten
from maddpg.settings.layers import Layer

# The barrier does the exploring. Any other would shift the equilibrium that the opponents find.
TUNING: dict[str, dict[str, Any]] = {
    "maddpg": {"self_play": True, "epsilon": {"start": 0.0, "end": 0.0}, "discrete_penalty": 0.0},
    "mappo": {
        "self_play": True,
        "entropy_bonus": 0.0,
        "actor_norm": "layers",
        "lr_scale": {"end": 0.1, "unit": "run"},
        "actor_lr": 2e-3,
        "critic_lr": 2e-3,
        "adam_decay": 0.95,  # rare situations then move their weights as far as common ones do
        "critic_hidden": [64, 64],
        "gae_lambda": 0.9,
        "epochs": 2,
        "minibatches": 2,
    },
}
LAYER = Layer("self-play", {"tuning": TUNING}, "env")  # as a task's, so that a recipe drops it


def adapt(values: Mapping[str, Any]) -> bool:
    """Whether two teams or more learn, or are pools of one that does."""
    teams, seats = values["env"].get("teams"), values["teams"]
    if values.get("untuned") or not isinstance(teams, dict) or not isinstance(seats, dict):
        return False
    own = (seat if isinstance(seat := seats.get(team), dict) else {} for team in teams)
    return sum(not (x.get("run") or x.get("script") or x.get("agent") == "random") for x in own) > 1


def keys_in(agent: Mapping[str, Any]) -> list[str]:
    """Those of a stored run's `agent` keys that it has from here."""
    family = "mappo" if "rollout_steps" in agent else "maddpg"
    ours = dict(flatten(TUNING[family])) if agent.get("self_play") else {}
    return [key for key, value in flatten(agent) if ours.get(key, ...) == value]

"""The settings of a run that an earlier release stored, as this one needs them."""

from collections.abc import Mapping
from typing import Any

from maddpg.core.checks import merge
from maddpg.envs.config import upgrade_env

# How a run behaved before a setting existed, whatever that setting's default has since become.
BEFORE_THE_SETTING: dict[str, Any] = {
    "init": None,
    "env": {"action_range": None, "tuple_of": "parts", "entities": {}, "workers_on": "processes"},
    "agent": {
        "activation": "relu",
        "actor_network": None,
        "critic_network": None,
        "teammate_actions": "played",
        "memory": "none",
        "mixer": "none",
        "curiosity": 0.0,
        "time_limits": "bootstrap",
        "weight_init": "fan_in",
        "same_start": False,
        "grad_clip_of": "all",
        "update_clock": "run",
        "critic_first": False,
        "discrete_variety": 0.0,
        "noise": {"draws": "normal", "reset": "episode", "stored": "clipped"},
    },
    "train": {"callbacks": [], "eval_opponent": "trained", "eval_sample": False, "compile": False},
}


def upgrade_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    values = merge(BEFORE_THE_SETTING, values)
    if isinstance(env := values.get("env"), Mapping):
        values["env"] = upgrade_env(env)
    return values

"""The settings of a run that an earlier release stored, as this one needs them."""

from collections.abc import Mapping
from typing import Any

from maddpg.core.checks import flatten, merge
from maddpg.core.exact import from_json
from maddpg.settings.layers import choose_schedules

# How a run behaved before a setting existed, whatever that setting's default has since become.
BEFORE_THE_SETTING: dict[str, Any] = {
    "init": None,
    "env": {
        "action_range": None,
        "tuple_of": "parts",
        "entities": {},
        "workers_on": "processes",
        "limits": {},
        "options": {},
        "isolated": None,
        "max_agents": None,
    },
    "agent": {
        "activation": "relu",
        "actor_network": None,
        "critic_network": None,
        "teammate_actions": "played",
        "memory": "none",
        "communication": "none",
        "mixer": "none",
        "curiosity": 0.0,
        "time_limits": "bootstrap",
        "weight_init": "fan_in",
        "same_start": False,
        "grad_clip_of": "all",
        "update_clock": "run",
        "critic_first": False,
        "discrete_variety": 0.0,
        "forget": 0.0,
        "huber": True,
        "adam_decay": 0.999,
        "patient_actors": False,
        "self_play": False,
        "atoms": None,
        "climbs": "lower",
        "overlap": False,
        "choice_entropy": None,
        "entropy_cap": None,
        "rare_share": 0.0,
        "noise": {"kind": "gaussian", "draws": "normal", "reset": "episode", "stored": "clipped"},
    },
    "train": {
        "callbacks": [],
        "eval_opponent": "trained",
        "eval_sample": False,
        "compile": False,
        "eval_kwargs": {},
        "baseline": None,
        "eval_share": None,
    },
}

# Formats 1 and 2 stored only the name of a team's preset. These are what the names then meant.
_MADDPG: dict[str, Any] = {"algorithm": "maddpg", "critic_scope": "everyone", "mixer": "none"}
_MADDPG |= {"twin_critics": False, "target_noise": 0.0, "policy_delay": 1}
_DQN = {"algorithm": "dqn", "epsilon": {"start": 1.0, "end": 0.02, "duration": 10_000}}
_VDN = _DQN | {"mixer": "sum", "double_dqn": True, "n_step": 1}
_CONSTANT = {"start": 1.0, "end": 1.0, "decay": None, "unit": "steps"}
_MAPPO = {"algorithm": "mappo", "actor_lr": 1e-3, "critic_lr": 1e-3, "lr_scale": _CONSTANT}
_NO_EPSILON = {"epsilon": {"start": 0.0, "end": 0.0}}
TEAM_PRESETS: dict[str, dict[str, Any]] = {
    "maddpg": {},
    "ddpg": {"critic_scope": "own"},
    "facmac": {"mixer": "monotonic"},
    "matd3": {"twin_critics": True, "target_noise": 0.1, "policy_delay": 2},
    "masac": {"algorithm": "masac", "twin_critics": True, "target_actor": False} | _NO_EPSILON,
    "dqn": _DQN,
    "vdn": _VDN,
    "qmix": _VDN | {"mixer": "monotonic"},
    "mappo": _MAPPO,
    "ippo": _MAPPO | {"critic_scope": "own"},
    "maddpg_paper": _NO_EPSILON
    | {"hidden": [64, 64], "actor_lr": 0.01, "critic_lr": 0.01, "tau": 0.01, "gamma": 0.95}
    | {"buffer_size": 10**6, "batch_size": 1024, "update_every": 100, "warmup_steps": 25_600}
    | {"grad_clip": 0.5, "logit_penalty": 1e-3, "discrete_penalty": 1e-3, "n_step": 1}
    | {
        "straight_through": False,
        "noise": _CONSTANT | {"start": 0.1, "end": 0.1, "kind": "gaussian"},
        "reward_scale": 1.0,
    }
    | {"normalize_observations": False, "critic_norm": "none", "teammate_actions": "played"}
    | {"gumbel_temperature": 1.0, "agent_id": False, "random_warmup": False}
    | {"critic": "mlp", "critic_hidden": None, "actor_norm": "none", "target_actor": True}
    | {"lr_scale": _CONSTANT, "forget": 0.0, "patient_actors": False, "adam_decay": 0.999}
    | {"twin_critics": False, "policy_delay": 1, "atoms": None, "choice_entropy": None}
    | {"overlap": False, "rare_share": 0.0},
}


def upgrade_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings, or just their `env`, with every value as it was given."""
    values = _with_missing_keys(values)
    for agent in (values["agent"], *values["teams"].values()):
        # Format 2 stored every algorithm's keys, and only MASAC then had an entropy target.
        if "gae_lambda" in agent and "masac" not in (agent.get("name"), agent.get("algorithm")):
            agent["choice_entropy"] = None
    return values


def _with_missing_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    teams = values.get("teams", {})
    sections = [teams, *(values.get(name, {}) for name in ("env", "agent", "train"))]
    if not all(type(x) is dict for x in sections) or any(type(teams[t]) is not dict for t in teams):
        raise ValueError("a section holds no keys")
    train = dict(values.get("train", {}))
    since_format_3 = "compile" in train  # which holds only the keys in use
    if train.pop("cuda_graph", False):  # it meant compile=true
        train["compile"] = True
    values = {**values, "train": train}
    if since_format_3:
        added = {name: _since_format_3(own) for name, own in teams.items() if "algorithm" in own}
        # A paper's team of format 2 that format 3 stored again holds only what its preset set.
        papers = (name for name in added if teams[name].get("agent") == "maddpg_paper")
        added |= {name: merge(TEAM_PRESETS["maddpg_paper"], added[name]) for name in list(papers)}
        before = {"agent": _since_format_3(values.get("agent", {})), "teams": added}
        return from_json(merge(BEFORE_THE_SETTING | before, values))
    values = from_json(merge(BEFORE_THE_SETTING, values))
    if "twin" in values["env"]:
        values["env"]["vectorized"] = values["env"].pop("twin")
    return values | {"teams": {name: _team(values["agent"], teams[name]) for name in teams}}


def _since_format_3(agent: Mapping[str, Any]) -> dict[str, Any]:
    """The earlier values of those keys, each of which is in use wherever an older one is."""
    older = {"forget": "buffer_size", "patient_actors": "twin_critics", "adam_decay": "optimizer"}
    older |= {"huber": "double_dqn", "self_play": "critic_scope", "rare_share": "buffer_size"}
    if agent.get("choice_entropy") and "box_entropy" not in agent:
        older |= {"entropy_cap": "choice_entropy"}
    if agent.get("atoms") and agent.get("twin_critics") and "logit_penalty" in agent:  # Boxes
        older |= {"climbs": "atoms"}
    if "overlap" not in agent:  # before format 8, which leaves out `atoms` where it has no effect
        older |= {"atoms": "twin_critics", "choice_entropy": "twin_critics"}
        older |= {"overlap": "buffer_size"}
    return {key: BEFORE_THE_SETTING["agent"][key] for key in older if older[key] in agent}


def _team(run: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A team's preset lay over the run's settings, and its own keys over both."""
    if (preset := str(own.get("agent"))) in TEAM_PRESETS:
        run = {} if preset == "maddpg_paper" else run
        run = merge({**run, "name": preset} | _MADDPG, TEAM_PRESETS[preset])
    whole = choose_schedules(merge(run, own), dict(flatten(own)), "")
    return whole if preset in TEAM_PRESETS or "algorithm" in own else {k: whole[k] for k in own}

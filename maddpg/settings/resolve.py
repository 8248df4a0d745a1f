"""From presets and a user's changes to a run's settings, and to each team's.

The order is Hydra's: the defaults, env, agent, experiment, then the user's overrides.
"""

import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from maddpg import algorithms
from maddpg.acting import policy_files
from maddpg.core import presets
from maddpg.core.checks import check, flatten, merge
from maddpg.core.code import is_code
from maddpg.core.errors import MaddpgError, suggest
from maddpg.envs.config import EnvConfig
from maddpg.envs.factory import why_not_vectorized
from maddpg.settings.config import AnySettings, Config, TeamConfig, plain

# What tells the agent presets apart. A team that names a preset inherits none of these.
FAMILY_KEYS = (
    *("name", "algorithm", "critic_scope", "mixer"),
    *("twin_critics", "target_noise", "policy_delay"),
)

MIXING_PRESETS = ("facmac", "vdn", "qmix")
CENTRAL_KEYS = {"critic", "critic_scope", "critic_network", "infer_policies", "batch_of"}


class Team(NamedTuple):
    seat: TeamConfig
    algorithm: type[algorithms.Algorithm]
    settings: Any  # of that algorithm


def untuned() -> dict[str, Any]:
    """What a recipe includes, as `/untuned`, to undo an env preset's tuning."""
    return {section: plain(Config())[section] for section in ("agent", "train")}


def compose(
    env: str | None = None,
    agent: str | None = None,
    experiment: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Config:
    """The checked settings for these presets. The keys of `overrides` may be dotted."""
    values = merge(_layers(env, agent, experiment), overrides or {}, dots=True)
    return settle(values, dict(flatten(overrides or {})))


def settle(values: Mapping[str, Any], typed: Iterable[str]) -> Config:
    """Check a new run's settings, and let what the user chose win over what was only inherited.

    The user chose the `typed` keys, and any that our own presets would have set otherwise.
    """
    config = check(Config, values)
    labels = {"env": config.env.name, "agent": config.agent["name"], "experiment": config.name}
    ours = (name if name in presets.names(group) else None for group, name in labels.items())
    env, *others = ours
    inherited = dict(flatten(_layers(env or "custom", *others)["agent"]))
    given = {key for key, value in flatten(config.agent) if inherited.get(key, ...) != value}
    given |= {key.removeprefix("agent.") for key in typed if key.startswith("agent.")}

    agent = choose_schedules(config.agent, given, "agent.")
    chosen, usual = {key.partition(".")[0] for key in given}, AnySettings().model_dump()
    for key, field in algorithms.find(agent["algorithm"]).Settings.model_fields.items():
        untouched = key not in chosen and agent.get(key) == usual.get(key)
        if untouched and not field.is_required():  # an algorithm may have defaults of its own
            agent[key] = plain(field.get_default(call_default_factory=True))
    config = replace(config, agent=_giving_way(agent, chosen, config.env))
    if config.init is not None:
        config = _shaped_like_init(config, chosen)
    _warn_of_unused(config, chosen)
    return config


def team_settings(config: Config, team: str | None) -> Team:
    """Who plays for `team`, and `config.agent` as that team's own keys change it."""
    prefix, own = f"teams.{team}.", config.teams.get(team or "", {})
    seat_keys = {key: value for key, value in own.items() if key in TeamConfig.__annotations__}
    seat = check(TeamConfig, seat_keys, prefix)
    if sum(source is not None for source in (seat.agent, seat.run, seat.script, seat.pool)) > 1:
        raise MaddpgError(f"Give only one of {prefix}agent, run, script and pool.")
    values = dict(config.agent)
    if seat.agent not in (None, "random"):
        values |= {key: AnySettings.model_fields[key].default for key in FAMILY_KEYS}
        values = _lay_over({"agent": values}, presets.read("agent", str(seat.agent)))["agent"]
    changes = {key: value for key, value in own.items() if key not in seat_keys}
    values = choose_schedules(merge(values, changes), dict(flatten(changes)), prefix)
    prefix = prefix if own else "agent."
    algorithm = algorithms.find(values["algorithm"], f"{prefix}algorithm")
    known = algorithm.Settings.model_fields
    for key in changes.keys() - known.keys() - AnySettings.model_fields.keys():
        hint = suggest(key, [*known, *TeamConfig.__annotations__])
        raise MaddpgError(f"Unknown key '{prefix}{key}'. {hint}")
    values = {key: value for key, value in values.items() if key in known}
    return Team(seat, algorithm, check(algorithm.Settings, values, prefix))


def actor_networks(config: Config) -> list[Any]:
    """The user's modules that a policy of this run needs."""
    given = (section.get("actor_network") for section in (config.agent, *config.teams.values()))
    return [network for network in dict.fromkeys(given) if network is not None]


def stand_ins(config: Config) -> dict[str, Any]:
    """By team: a script, or "random" for a pool. They play in place of the policy when scoring."""
    seats = {
        team: own.get("script") or (own.get("pool") and "random")
        for team, own in config.teams.items()
    }
    return {team: player for team, player in seats.items() if player}


def _layers(env: str | None, agent: str | None, experiment: str | None) -> dict[str, Any]:
    recipe = presets.read("experiment", experiment) if experiment else presets.Preset({}, {}, False)
    values = plain(Config())
    values = _lay_over(values, presets.read("env", env or recipe.chosen.get("env", "tennis")))
    values = _lay_over(values, presets.read("agent", agent or recipe.chosen.get("agent", "maddpg")))
    return _lay_over(values, recipe)


def _lay_over(values: Mapping[str, Any], preset: presets.Preset) -> dict[str, Any]:
    return merge(merge(values, untuned()) if preset.untuned else values, preset.values)


def choose_schedules(agent: Mapping[str, Any], given: Collection[str], prefix: str) -> dict:
    """A schedule follows its `decay` or its `duration`, whichever the user gave."""
    agent = dict(agent)
    for key, schedule in agent.items():
        if not (isinstance(schedule, Mapping) and "decay" in schedule):
            continue
        if f"{key}.duration" in given:
            if f"{key}.decay" in given and schedule["decay"] is not None:
                raise MaddpgError(
                    f"Give {prefix}{key}.decay or {prefix}{key}.duration, not both: a schedule is "
                    "either exponential or linear."
                )
            agent[key] = {**schedule, "decay": None}
        paced = any(f"{key}.{pace}" in given and schedule[pace] for pace in ("duration", "decay"))
        if paced and schedule.get("unit") == "run":
            if f"{key}.unit" in given:
                raise MaddpgError(f"With {prefix}{key}.unit=run, give no duration or decay.")
            agent[key] = {**agent[key], "unit": "steps"}
    return agent


def _giving_way(agent: dict[str, Any], chosen: set[str], env: EnvConfig) -> dict[str, Any]:
    """An env preset's mixer and entities give way to a user's choice that they would undo."""
    changes: dict[str, str] = {}
    if agent["mixer"] != "none" and "mixer" not in chosen and agent["name"] not in MIXING_PRESETS:
        unmixed = not issubclass(algorithms.find(agent["algorithm"]), algorithms.Maddpg)
        changes |= {"mixer": "none"} if unmixed or chosen & CENTRAL_KEYS else {}
    if agent["encoder"] == "entities" and "encoder" not in chosen:
        # They divide the vector of the preset's own task, unwrapped and with known options.
        usual = presets.read("env", env.name).values["env"]["id"]
        reshaped = env.id != usual or why_not_vectorized(replace(env, max_steps=None))
        own = agent["actor_network"] or agent["critic_network"]
        changes |= {"encoder": "auto"} if reshaped or own else {}
    if changes:
        keys = " ".join(f"agent.{key}={value}" for key, value in changes.items())
        print(f"Using {keys}: what env={env.name} has does not suit your keys.", file=sys.stderr)
    return agent | changes


def _shaped_like_init(config: Config, chosen: Collection[str]) -> Config:
    """Keys that shape the actors follow the starting policy, unless the user set them."""
    stored = policy_files.describe(policy_files.policy_folder(Path(str(config.init)).expanduser()))
    shapes: dict[str, dict[str, Any]] = {}
    for team, members in stored["teams"].items():
        plans = [a["architecture"] for a in stored["actors"] if a["agents"][0] in members]
        for plan in (plan for plan in plans if not plan.random):
            shapes[team] = {
                "hidden": plan.hidden,
                "activation": plan.activation,
                "actor_norm": plan.norm,
                "encoder": plan.encoder,
                "normalize_observations": plan.normalize,
                "share_parameters": plan.shared,
                "ensemble": plan.ensemble,
                "memory": "gru" if plan.memory else "none",
            } | ({"agent_id": any(plan.identities for plan in plans)} if plan.shared else {})
            shapes[team] |= {"memory_size": plan.memory} if plan.memory else {}
            if plan.entity_width:
                shapes[team] |= {"entity_width": plan.entity_width, "nearest": plan.nearest}
    agent, teams = dict(config.agent), dict(config.teams)
    for number, (team, shape) in enumerate(shapes.items()):
        shape = {key: value for key, value in shape.items() if key not in chosen}
        if not number:
            agent |= shape
        elif own := {key: value for key, value in shape.items() if value != agent[key]}:
            teams[team] = own | teams.get(team, {})
    return replace(config, agent=agent, teams=teams)


def _warn_of_unused(config: Config, chosen: Collection[str]) -> None:
    """Released configs may set keys that their algorithm ignores, so that is no refusal."""
    teams = {name: team_settings(config, name) for name in config.teams}
    everyone_is_set = bool(config.env.teams) and config.env.teams.keys() <= teams.keys()
    learners = [team for team in teams.values() if team.seat.learns]
    learners += [] if everyone_is_set else [team_settings(config, None)]
    used = {key for team in learners for key in _used(team)}
    declared = {key for team in learners for key in team.algorithm.Settings.model_fields}
    for key in set(chosen) - declared - AnySettings.model_fields.keys():
        hint = suggest(f"agent.{key}", [f"agent.{name}" for name in declared])
        raise MaddpgError(f"Unknown key 'agent.{key}'. {hint}")
    unused = [f"agent.{key}" for key in sorted(chosen) if learners and key not in used]
    for name, team in teams.items():
        kept = {*TeamConfig.__annotations__, *(_used(team) if team.seat.learns else ())}
        kept |= {"actor_network"} if team.seat.run else set()
        unused += [f"teams.{name}.{key}" for key in config.teams[name] if key not in kept]
    if unused:
        kinds = (plain(team.settings.algorithm) for team in learners)
        names = " or ".join(dict.fromkeys(k.rpartition(":")[2] if is_code(k) else k for k in kinds))
        print(
            f"Warning: {', '.join(unused)} will have no effect: as set up, {names} does not use "
            f"{'it' if len(unused) == 1 else 'them'}.",
            file=sys.stderr,
        )


def _used(team: Team) -> set[str]:
    return team.algorithm.Settings.model_fields.keys() - team.settings.unused()

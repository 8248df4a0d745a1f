"""From layers to a run's checked settings. The command line and Python both come through here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from maddpg import algorithms
from maddpg.core.automatic import RULES
from maddpg.core.checks import Key, check, flatten, merge, nest
from maddpg.core.code import names_script, names_table
from maddpg.core.errors import MaddpgError, suggest
from maddpg.core.exact import from_json
from maddpg.core.spaces.layout import Layout
from maddpg.core.variables import fill, reveal
from maddpg.envs.adapters import openspiel
from maddpg.settings import choosing, effects, starting_policy
from maddpg.settings.config import UNSTORED, Config, plain, with_references
from maddpg.settings.layers import (
    AUTOMATIC,
    DEFAULTS,
    DIRECTIVES,
    PRESET,
    REMOVED,
    Layer,
    Merged,
    agent_keys,
    choose_schedules,
    lay,
    of_presets,
    section,
    shipped,
    tuned,
    typed,
    with_default_env,
)
from maddpg.settings.migrations import upgrade_settings
from maddpg.settings.teams import SEAT_KEYS, Team, seat_of

IDENTITY = ("name", "algorithm")  # what an agent preset is, as against how it is tuned


def defaults_of(algorithm: type[algorithms.Algorithm]) -> dict[str, Any]:
    return algorithm.Settings.model_construct().model_dump()


@cache
def built_in_defaults() -> list[dict[str, Any]]:
    return [defaults_of(algorithm) for algorithm in algorithms.ALGORITHMS.values()]


class _Section(NamedTuple):
    """The agent keys of the run, or of one team."""

    algorithm: type[algorithms.Algorithm]
    merged: Merged
    inherited: dict[Key, Any]  # what they would be without the user's layers


class Recipe(NamedTuple):
    """What a config was made from."""

    layers: Sequence[Layer]
    interpolate: bool
    base: Any = None  # the `Config` that they give with no rule


def compose(
    env: str | None = None,
    agent: str | None = None,
    experiment: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Config:
    """`resolve` for our own presets. The keys of `overrides` may be dotted."""
    return resolve([*of_presets(env, agent, experiment), typed(overrides or {})])


def resolve(layers: Sequence[Layer], interpolate: bool = False) -> Config:
    """Later layers win. With `interpolate`, a value may refer to another, as `${agent.tau}`.

    The rules that need to know the environment wait for `configure`.
    """
    layers = with_default_env([_prepared(layer) for layer in layers])
    _refuse_strays(layers)
    base = _merged(recipe := Recipe(_with_game_teams(layers, interpolate), interpolate))
    return configure(replace(base, recipe=recipe._replace(base=base)))


def configure(
    config: Config, probe: Any = None, layout: Layout | None = None, earlier: Sequence[Layer] = ()
) -> Config:
    """What `resolve` gave, with the rules that can now be decided, and the `earlier` choices."""
    recipe, new = config.recipe, config.recipe.base
    chosen = [layer for layer in earlier if PRESET in layer.values]
    if chosen := chosen or choosing.preset_layers(new, probe, layout):
        new = _merged(recipe, chosen)
    if keys := [*choosing.key_layers(new, probe, layout), *earlier]:
        new = _merged(recipe, [*chosen, *keys])

    # A key is refused early, unless a rule may yet give it an effect, or pick another preset.
    if layout or new.init is None or choosing.names_preset(new):
        waiting = (key for rule in RULES for key in rule.sets if not layout and rule.waits(key))
        pending = {key for key in waiting if key.startswith("agent.")}
        effects.refuse_unused_so_far(new, pending)

    changes = {name: getattr(new, name) for name in ("agent", "teams", "choices", "origins")}
    for name in ("env", "train"):  # the caller may have changed other keys of these
        before, after = (vars(getattr(each, name)) for each in (recipe.base, new))
        own = {key: x for key, x in after.items() if x != before[key]}
        changes[name] = replace(getattr(config, name), **own)
    return replace(config, **changes)


def _merged(recipe: Recipe, chosen: Sequence[Layer] = ()) -> Config:
    """The checked settings, over what the rules have `chosen`."""
    layers, interpolate = list(recipe.layers), recipe.interpolate
    if preset := next((layer.values[PRESET] for layer in chosen if PRESET in layer.values), None):
        place = max((n + 1 for n, layer in enumerate(layers) if layer.group == "env"), default=0)
        layers[place:place] = shipped("agent", str(preset))
    layers = [*chosen, *layers]
    everything = lay((layer, layer.values) for layer in tuned(layers))
    values = merge(plain(Config()), everything.values)
    values = _without(values, (*DIRECTIVES, PRESET) if preset else DIRECTIVES)

    def read(value: Any, *path: str) -> Any:  # for what must be known before the rest is merged
        return fill(Key(path), value, values, interpolate)

    shapes = {}
    init = read(values["init"], "init")
    if init is not None and not names_script(init) and not names_table(init):
        policy = starting_policy.describe(init)
        shapes = starting_policy.shapes(policy)
        if not any(key.startswith("env.entities") for key in everything.by_user()):
            values["env"] |= {"entities": starting_policy.entities(policy, values["env"])}
    first = next(iter(shapes.values()), {})
    entries: dict[str, Any] = {team: {} for team in shapes if shapes[team] != first}
    teams = section(whole := Layer("", values), "teams")
    entries |= {team: section(whole, "teams", team) for team in teams}
    seats = {
        team: seat_of({key: read(own[key], "teams", team, key) for key in SEAT_KEYS & own}, team)
        for team, own in entries.items()
    }
    sections: dict[str | None, _Section] = {}
    for team in (None, *(team for team, seat in seats.items() if seat.learns)):
        stack = _layers_of(team, seats[team].agent, layers) if team else layers
        named = lay((layer, section(layer, "agent")) for layer in tuned(stack)).values
        kind = read(named.get("algorithm", "maddpg"), *_place(team), "algorithm")
        algorithm = algorithms.find(kind, f"{Key(_place(team))}.algorithm")
        shape, tell = shapes.get(team or "", first), not (team or recipe.base)
        sections[team] = _merge(stack, algorithm, shape, tell)

    values["agent"] = sections[None].merged.values
    values["teams"] = {
        team: {k: own[k] for k in own if k in SEAT_KEYS or k == "actor_network"}
        | (sections[team].merged.values if team in sections else {})
        for team, own in entries.items()
    }
    values, references = reveal(values, interpolate)
    config = check(Config, values)
    frozen_memory = any(seat.run for seat in seats.values())  # perhaps, until they are loaded
    config = _keep_used(config, sections, frozen_memory)
    origins = everything.origins.copy()
    for team, own in sections.items():
        origins |= {f"{Key(_place(team))}.{key}": x for key, x in own.merged.origins.items()}
    choices = _choices(values, layers, everything, sections)
    config = replace(config, choices=choices, origins=origins, recipe=recipe)
    return with_references(config, references)


def _with_game_teams(layers: list[Layer], interpolate: bool) -> list[Layer]:
    """Below the others: the teams that an OpenSpiel game has by its rules."""
    values = merge(plain(Config()), lay((layer, layer.values) for layer in layers).values)
    env = section(Layer("", values), "env")
    if not str(env.get("id")).startswith(openspiel.PREFIX) or env.get("teams"):
        return layers
    given = flatten(section(Layer("", values), "env", "kwargs"), ("env", "kwargs"))
    kwargs = {key.path[-1]: fill(key, x, values, interpolate) for key, x in given if x != {}}
    return [Layer("the game", {"env": {"teams": openspiel.teams(env["id"], kwargs)}}), *layers]


def _refuse_strays(layers: Sequence[Layer]) -> None:
    """What the schema would let by: the removal of a key that nothing sets, and its own notes."""
    known = {key for keys in built_in_defaults() for key, _ in flatten(keys, ("agent",))}
    known |= dict(flatten(plain(Config()))).keys()
    for layer in layers:
        for key, value in flatten(layer.values):
            absent = value is REMOVED and not any(f"{k}.".startswith(f"{key}.") for k in known)
            if absent or key.removeprefix("env.").partition(".")[0] in UNSTORED:
                raise MaddpgError(f"Unknown key '{key}'. {suggest(key, known)}")
            known.add(key)


def _prepared(layer: Layer) -> Layer:
    values = layer.values
    if all(key in values for key in ("seed", "run_dir", "device", "env", "agent", "teams")) and (
        section(layer, "env").keys() >= {"name", "id", "kwargs", "wrappers", "frame_stack"}
    ):  # A whole config.yaml. It tells what a run had, and does not ask for each key.
        try:
            return Layer(layer.name, upgrade_settings(_without(values, ["resume"])))
        except ValueError as error:
            raise MaddpgError(f"Cannot read {layer.name}: {error}.") from error
    return layer._replace(values=with_whole_names(from_json(values)))


def with_whole_names(values: Mapping[str, Any]) -> dict[str, Any]:
    """`teams.robot.1.script` is of "robot.1": a name runs on to the first part that is a key."""
    known = {*SEAT_KEYS, *(key for keys in built_in_defaults() for key in keys)}
    whole = {}
    for key, value in flatten(values):
        if (path := key.path)[0] == "teams" and len(path) > 2:
            end = next((n for n in range(2, len(path)) if path[n] in known), 2)
            key = Key(("teams", str(Key(path[1:end])), *path[end:]))
        whole[key] = value
    return nest(whole)


def _place(team: str | None) -> tuple[str, ...]:
    return ("teams", team) if team else ("agent",)


def _layers_of(team: str, preset: str | None, layers: Sequence[Layer]) -> list[Layer]:
    """The run's, with the team's preset in place of the run's, and then the team's own keys."""
    rules = [
        layer._replace(values={"agent": section(layer, "teams", team)})
        for layer in layers
        if layer.group == AUTOMATIC
    ]
    layers = [layer for layer in layers if layer.group != AUTOMATIC]
    own = [
        Layer(f"teams.{team}", {"agent": keys}, layer.group and "team", layer.binds)
        for layer in layers
        if (keys := _without(section(layer, "teams", team), SEAT_KEYS))
    ]
    if preset is None:
        return [*rules, *layers, *own]
    task = [layer for layer in layers if layer.group == "env"]
    rest = [
        layer._replace(values=layer.values | {"agent": _without(section(layer, "agent"), IDENTITY)})
        for layer in layers
        if layer.group not in ("env", "agent")
    ]
    return [*rules, *task, *shipped("agent", preset), *rest, *own]


def _without(values: Mapping[str, Any], keys: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _merge(
    layers: Sequence[Layer], algorithm: Any, shape: Mapping[str, Any], tell: bool
) -> _Section:
    """The keys that shape the actors follow the starting policy, unless the user set them."""
    layers = [DEFAULTS._replace(values={"agent": defaults_of(algorithm)}), *layers]
    chosen = agent_keys(layers, algorithm.family).by_user()
    if algorithm.Settings.is_sequential:  # each agent gets a copy of a shared actor
        shape = _without(shape, ["share_parameters", "agent_id"])
    layers.append(Layer("init", {"agent": _without(shape, chosen)}))
    inherited = agent_keys([layer for layer in layers if not layer.binds], algorithm.family)
    merged = agent_keys(layers, algorithm.family, tell)
    return _Section(algorithm, merged, dict(flatten(inherited.values)))


def _keep_used(
    config: Config, sections: Mapping[str | None, _Section], frozen_memory: bool
) -> Config:
    """Check each algorithm's keys, and leave out those that it does not use."""
    plans, given = {}, {}
    built_in = {key for keys in built_in_defaults() for key in keys}
    known = {key for each in sections.values() for key in each.algorithm.Settings.model_fields}
    for team, own in [(None, config.agent), *config.teams.items()]:
        prefix = f"{Key(_place(team))}."
        allowed = known | (SEAT_KEYS if team else set())
        for key in (str(key) for key in own if key not in built_in | allowed):
            hint = suggest(prefix + key, [prefix + name for name in allowed])
            raise MaddpgError(f"Unknown key '{prefix}{key}'. {hint}")
        if team in sections:
            algorithm, merged, _ = sections[team]
            given[team] = {key: own[key] for key in algorithm.Settings.model_fields if key in own}
            values = choose_schedules(given[team], merged.by_user(), prefix)
            settings = check(algorithm.Settings, values, prefix)
            plans[team] = Team(seat_of(own if team else {}, team), algorithm, settings)

    any_memory = frozen_memory or any(plan.settings.memory != "none" for plan in plans.values())
    used: dict[str | None, dict[str, Any]] = {}
    for team, plan in plans.items():
        unused = effects.unused_by(plan, (), any_memory)
        # A user's own keys stay as given, since what they become may not be plain data.
        checked = plan.settings.model_dump() | _without(given[team], built_in)
        used[team] = {k: value for k, value in flatten(checked) if not effects.why_not(k, unused)}
    teams = dict(config.teams)
    for team in (team for team in used if team):
        whole = plans[team].seat.agent or used[team]["algorithm"] != used[None]["algorithm"]
        own = {k: v for k, v in used[team].items() if whole or used[None].get(k, ...) != v}
        teams[team] = {key: value for key, value in teams[team].items() if key in SEAT_KEYS}
        teams[team] |= nest(own)
    return replace(config, agent=nest(used[None]), teams=teams)


def _choices(
    values: Mapping[str, Any],
    layers: Sequence[Layer],
    everything: Merged,
    sections: Mapping[str | None, _Section],
) -> dict[str, Any]:
    """The user's keys, less those that say what a default or a preset of ours says anyway."""
    usual = [dict(flatten(keys)) for keys in built_in_defaults()]
    ours = lay((layer, layer.values) for layer in tuned(layers) if not layer.binds).values
    seats = {"teams": {team: plain(seat_of({}, team)) for team in values["teams"]}}
    harmless = [dict(flatten(each)) for each in (plain(Config()) | seats, ours)]
    choices: dict[str, Any] = {}
    for key, value in flatten(everything.values):
        if (
            type(value) is dict
            or key not in everything.origins
            or not everything.origins[key].binds
        ):
            continue
        team = key.path[1] if key.path[0] == "teams" and len(key.path) > 2 else None
        if key.path[0] != "agent" and (not team or key.path[2] in SEAT_KEYS):
            if not any(str(each.get(key, ...)) == str(value) for each in harmless):
                choices[key] = None
            continue
        name = Key(key.path[len(_place(team)) :])
        others = [each.inherited for t, each in sections.items() if team in (None, t)]
        frozen_network = name == "actor_network" and any(
            own.get("run") for t, own in values["teams"].items() if team in (None, t)
        )
        if (
            not frozen_network
            and name not in IDENTITY
            and not any(each.get(name, ...) == value for each in (*usual, *others))
        ):
            source = f"teams.{team}" if team else everything.origins[key].name
            choices[key] = {
                t: name
                for t, each in sections.items()
                if name in each.merged.origins and each.merged.origins[name].name == source
            }
    return choices

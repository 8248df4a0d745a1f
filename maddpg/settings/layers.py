"""The named layers that a run's settings are made of, and how they lie over each other."""

import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from maddpg.core import presets
from maddpg.core.checks import Key, flatten, merge, nest
from maddpg.core.errors import MaddpgError
from maddpg.core.schedules import Schedule

GROUPS = ("env", "agent", "logger", "experiment")
REMOVED: Any = ...  # as a value, it takes its key out of the layers below
# Beside the settings, a preset may have:
#   tuning   agent keys by family of algorithms, as in {"maddpg dqn": {"tau": 0.1}}, or for one
#            agent preset, as in {"agent/facmac": {"tau": 0.2}}
#   unless   for an agent key of its own, patterns of KEY=VALUE that withdraw it, if the user or
#            the agent preset sets one
#   untuned  true discards the `agent`, `tuning` and `train` of the env preset
DIRECTIVES = ("tuning", "unless", "untuned")
AUTOMATIC = "automatic"  # the group of the defaults and of the rules, which yield to all others
PRESET = "preset"  # in a rule's layer: the agent preset that it chose


class Layer(NamedTuple):
    name: str  # a preset's file, such as "env/tennis", or else where its values are from
    values: dict[str, Any]  # nested
    group: str = ""  # of the preset that it is, or that includes it
    by_user: bool = False

    @property
    def binds(self) -> bool:
        """Whether its keys must have an effect. A task's are for whichever algorithm meets it."""
        return self.by_user and self.group != "env"


DEFAULTS = Layer("defaults", {}, AUTOMATIC)


class Merged(NamedTuple):
    values: dict[str, Any]
    origins: dict[Any, Layer]  # the layer that set each key

    def by_user(self) -> set[Key]:
        return {key for key, layer in self.origins.items() if layer.by_user}


def typed(values: Mapping[str, Any]) -> Layer:
    return Layer("overrides", nest(values), by_user=True)


def shipped(group: str, name: str) -> list[Layer]:
    return [Layer(file, values, group) for file, values in presets.read(group, name).files.items()]


def of_presets(env: str | None, agent: str | None, experiment: str | None) -> list[Layer]:
    """In Hydra's order. As there, a file that is included twice counts once."""
    chosen = presets.read("experiment", experiment).chosen if experiment else {}
    names = {"env": env, "agent": agent, "experiment": experiment}
    layers: dict[str, Layer] = {}
    for group in names:
        for layer in shipped(group, name) if (name := names[group] or chosen.get(group)) else ():
            layers.setdefault(layer.name, layer)
    return list(layers.values())


def with_default_env(layers: Sequence[Layer]) -> list[Layer]:
    """An `env.id` of the user's own gets none of the default task's arguments and tuning."""
    ids = [(layer, section(layer, "env").get("id")) for layer in layers]
    own = any(id and (id != "tennis" or not layer.group) for layer, id in ids)
    if own or any(layer.group == "env" for layer in layers):
        return list(layers)
    return [*shipped("env", "tennis"), *layers]


def section(layer: Layer, *path: str) -> dict[str, Any]:
    found = layer.values
    for depth, part in enumerate(path, 1):
        found = {} if found.get(part) is None or found[part] is REMOVED else found[part]
        if not isinstance(found, dict):
            raise MaddpgError(
                f"{Key(path[:depth])}={found} is not valid. It holds keys of its own."
            )
    return found


def lay(parts: Iterable[tuple[Layer, Mapping[str, Any]]]) -> Merged:
    values: dict[str, Any] = {}
    origins: dict[Key, Layer] = {}
    for layer, own in parts:
        values = merge(values, own)
        origins |= {key: layer for key, _ in flatten(own)}
    values = _without_removed(values)
    return Merged(values, {key: origins[key] for key, _ in flatten(values) if key in origins})


def _without_removed(values: dict[str, Any]) -> dict[str, Any]:
    kept = ((key, value) for key, value in values.items() if value is not REMOVED)
    return {k: _without_removed(value) if type(value) is dict else value for k, value in kept}


def tuned(layers: Sequence[Layer]) -> list[Layer]:
    """A reference recipe discards the task's tuning."""
    if not any(layer.values.get("untuned") for layer in layers):
        return list(layers)
    dropped: dict[str, Any] = {"agent": {}, "tuning": {}, "train": {}, "unless": {}}
    return [x._replace(values=x.values | dropped) if x.group == "env" else x for x in layers]


def agent_keys(layers: Sequence[Layer], family: str, tell: bool = False) -> Merged:
    """The `agent` section, with the tuning that was made for this `family` of algorithms."""
    chosen = lay((x, x.values) for x in layers if x.by_user or x.group == "agent").values
    parts, withdrawn, tuned_for = [], {}, {family, *(x.name for x in layers if "/" in x.name)}
    for layer in tuned(layers):
        own = section(layer, "agent")
        for names in (key for key in section(layer, "tuning") if tuned_for & {*str(key).split()}):
            own = merge(own, section(layer, "tuning", names))
        for key, patterns in section(layer, "unless").items():
            changes = _switched_on(chosen) - _switched_on(layer.values)
            if key in own and (
                rivals := [c for c in changes for p in patterns if fnmatchcase(c, p)]
            ):
                rival = min(rivals).partition("=")[0]
                withdrawn[key] = f"agent.{key}={own[key]} of {layer.name} does not suit {rival}"
                own = {name: value for name, value in own.items() if name != key}
        parts.append((layer, own))
    merged = lay(parts)
    for key in (key for key in withdrawn if tell and merged.origins[key].group == AUTOMATIC):
        print(f"Note: {withdrawn[key]}, so it is left out.", file=sys.stderr)
    sources = [merged.origins[k].name for k in ("hidden", "critic_hidden") if k in merged.origins]
    if sources[1:] == ["defaults"] and sources[0] not in ("defaults", "init"):
        merged.values["critic_hidden"] = None
        merged.origins[Key(("critic_hidden",))] = Layer("agent.hidden", {}, AUTOMATIC)
    return merged


def _switched_on(values: Mapping[str, Any]) -> set[str]:
    return {f"{key}={x}" for key, x in flatten(values) if str(x) not in ("None", "False", "[]")}


def choose_schedules(agent: Mapping[str, Any], given: Collection[str], prefix: str) -> dict:
    """A schedule follows its `decay` or its `duration`, whichever the user gave."""
    agent = dict(agent)
    for key, schedule in agent.items():
        if not (isinstance(schedule, Mapping) and "decay" in schedule):
            continue
        duration, decay = (f"{key}.{x}" in given and schedule[x] for x in ("duration", "decay"))
        whole_run = schedule.get("unit") == "run"
        if duration == Schedule.duration and (decay or (whole_run and f"{key}.unit" in given)):
            duration = None  # its default is harmless
        if duration and decay:
            raise MaddpgError(
                f"Give {prefix}{key}.decay or {prefix}{key}.duration, not both: a schedule is "
                "either exponential or linear."
            )
        if (duration or decay) and whole_run and f"{key}.unit" in given:
            raise MaddpgError(f"With {prefix}{key}.unit=run, give no duration or decay.")
        starts_low = f"{key}.start" in given and f"{key}.end" not in given
        if whole_run and starts_low and type(start := schedule["start"]) in (int, float):
            agent[key] = schedule = {**schedule, "end": min(start, schedule["end"])}  # never rising
        if duration or decay:
            unit = {"unit": "steps"} if whole_run else {}
            agent[key] = {**schedule, "decay": decay or None} | unit
    return agent

"""Applying the rules of core/automatic.py. What each chooses becomes a layer below all others."""

from collections.abc import Iterator
from typing import Any

from maddpg.core import presets
from maddpg.core.automatic import LEAVE, RULES, Formula, Run, Stage
from maddpg.core.checks import Key, flatten, nest, split
from maddpg.core.code import names_script, names_table
from maddpg.core.spaces.layout import Layout
from maddpg.data.replay import row_bytes
from maddpg.envs.teams import find_teams
from maddpg.settings.config import Config, plain
from maddpg.settings.layers import AUTOMATIC, DEFAULTS, PRESET, Layer
from maddpg.settings.teams import team_settings


def preset_layers(config: Config, probe: Any, layout: Layout | None) -> list[Layer]:
    """The choice of the first rule that picks an agent preset, if the user named none."""
    if names_preset(config):
        return []
    run = _runs(config, probe, layout)[None]
    for rule in (rule for rule in RULES if "agent" in rule.sets and _is_ready(rule.stage, run)):
        preset = presets.read("agent", name := rule.sets["agent"]).values
        algorithm = preset["agent"].get("algorithm")
        suits = is_open(config, "agent.algorithm") or config.agent["algorithm"] == algorithm
        if suits and rule.holds(run):
            return [Layer(rule.name, {PRESET: name}, AUTOMATIC)]
    return []


def names_preset(config: Config) -> bool:
    return any(layer.group == "agent" for layer in config.recipe.layers)


def key_layers(config: Config, probe: Any, layout: Layout | None) -> Iterator[Layer]:
    """A layer for each rule that holds. It has its values even for keys that are set, so that
    typing one of those is known to be harmless.
    """
    runs = _runs(config, probe, layout)
    for rule in RULES:
        values = {}
        for team, run in runs.items():
            if not (_is_ready(rule.stage, run) and rule.holds(run)):
                continue
            for name in (name for name in rule.sets if name in run.settings):
                value, key = rule.sets[name], split(name)
                if isinstance(value, Formula) and value.value:
                    value = value.value(run) if _is_ready(value.stage, run) else LEAVE
                if value is LEAVE:
                    continue
                if team and key.path[0] == "agent":
                    key = Key(("teams", team, *key.path[1:]))
                if not is_open(config, key):
                    values[key] = value
                elif value != run[name]:
                    values[key] = run.settings[name] = value
        if values:
            yield Layer(rule.name, nest(values), AUTOMATIC)


def by_origin(config: Config) -> list[tuple[Layer, dict[Key, Any]]]:
    """Each layer or rule that had the last word on some keys, with their final values."""
    found: dict[str, tuple[Layer, dict]] = {}
    for key, value in flatten({PRESET: config.agent["name"]} | plain(config)):
        if (layer := config.origins.get(key, DEFAULTS)).name != DEFAULTS.name:
            found.setdefault(layer.name, (layer, {}))[1][key] = value
    return list(found.values())


def rule_stage(layer: Layer) -> Stage | None:
    """By which all of its rule's keys are decided. None, if the layer is no rule's."""
    rule = next((rule for rule in RULES if rule.name == layer.name), None)
    return None if rule is None else Stage.SPACES if any(map(rule.waits, rule.sets)) else rule.stage


def is_open(config: Config, key: str) -> bool:
    """Whether a rule may set it."""
    return config.origins.get(key, DEFAULTS).group == AUTOMATIC


def _is_ready(stage: Stage, run: Run) -> bool:
    known = Stage.SPACES if run.teams else Stage.PROBE if run.probe else Stage.SETTINGS
    return stage <= known


def _runs(config: Config, probe: Any, layout: Layout | None) -> dict[str | None, Run]:
    """For `agent`, and for each team that learns and has keys of its own."""
    teams = find_teams(config.env, layout.names) if layout else {}
    plans = {team: team_settings(config, team) for team in (None, *config.teams)}
    seats = [plans.get(team, plans[None]).seat for team in config.env.teams]
    opposed = sum(seat.learns or bool(seat.pool) for seat in seats) > 1
    opposed &= not any(layer.values.get("untuned") for layer in config.recipe.layers)
    init = config.init
    start = "script" if names_script(init) else "table" if names_table(init) else init and "policy"
    general = {f"{s}.{k}": x for s in ("env", "train") for k, x in vars(getattr(config, s)).items()}
    apart = [team for team, own in config.teams.items() if "algorithm" in own]
    runs = {}
    for team, (seat, algorithm, settings) in plans.items():
        if seat.learns:
            served = [t for t in teams if (t == team if team in apart else t not in apart)]
            runs[team] = Run(
                general | dict(flatten(settings.model_dump(), ("agent",))),
                algorithm.family,
                start,
                opposed,
                probe,
                layout,  # type: ignore[arg-type]
                [teams[t] for t in served if plans.get(t, plans[None]).seat.learns],
                row_bytes(layout) if layout else 0,
            )
    return runs

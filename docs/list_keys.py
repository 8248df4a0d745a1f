"""Writes docs/keys.md from the settings' definitions, and docs/automatic.md from the rules.

A key's meaning is the comment beside it.
"""

import ast
import inspect
import json
import textwrap
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from maddpg.algorithms import ALGORITHMS
from maddpg.core.automatic import BUDGET, RULES, TEAMS, Formula, Rule, Stage
from maddpg.core.spaces.entities import Block
from maddpg.settings.config import UNSTORED, Config, TeamConfig

PAGE = Path(__file__).with_name("keys.md")
INTRODUCTION = """# Every key

`python docs/list_keys.py` writes this page from the settings' definitions. [Configuration](configuration.md) says how to set
keys. Presets and [automatic choices](automatic.md) may give other defaults, and a run's `config.yaml` has its own.

An algorithm's name stands for its presets too: `maddpg` for `ddpg`, `matd3` and `facmac`; `dqn` for `vdn` and `qmix`; `mappo` for `ippo`.
"""  # noqa: E501
AUTOMATIC = """# Automatic choices

`python docs/list_keys.py` writes this page from the table in `maddpg/core/automatic.py`. A rule sets only keys that you and your presets left alone, and a later row wins.
A key that you set changes no other, except as these tables and [Configuration](configuration.md#keys-that-others-define) say. The clock and the task's name decide nothing.

The *budget* is `train.steps`, or `train.max_seconds` at 3,300 steps a second if that is less. Steps count as *expensive* if episodes take 90 steps or more, and the budget is under 20,000 steps or 20 episodes.
An effect gives the score with the rule and then without it, from short runs on one seed. `maddpg benchmark what=rules` repeats them, and [ablation.py](../maddpg/benchmark/ablation.py) has their budgets.
"""  # noqa: E501
SHORTHANDS = {"the budget": BUDGET, "the teams": TEAMS}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
KINDS = {"boolean": "true, false", "string": "text", "object": "mapping", "array": "list"}


class Entry(NamedTuple):
    meaning: str
    default: str
    allowed: str


class AnyCallable(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict:
        return {}


@cache
def comments(schema: type) -> dict[str, str]:
    """By field: the comment at its end, or else those above it. A subclass inherits them."""
    found: dict[str, str] = {}
    for owner in reversed(schema.__mro__):
        if not owner.__module__.startswith("maddpg"):
            continue
        source = textwrap.dedent(inspect.getsource(owner))
        lines = source.splitlines()
        for node in ast.parse(source).body[0].body:
            if isinstance(node, ast.AnnAssign):
                text, row = lines[node.end_lineno - 1].partition("  # ")[2], node.lineno - 2
                above = []
                while (line := lines[row].strip()).startswith("# "):
                    above, row = [line[2:], *above], row - 1
                if text := " ".join(above) or ("" if text.startswith("type:") else text):
                    found[node.target.id] = text
    return found


def number(x: float) -> str:
    return f"{x:.0e}" if abs(x) > 1e9 else f"{x:,}".removesuffix(".0")


def allowed(schema: dict) -> str:
    if options := schema.get("anyOf"):
        return "; ".join(dict.fromkeys(map(allowed, options)))
    if options := schema.get("enum") or [schema.get("const")] * ("const" in schema):
        return ", ".join(options)
    bounds = [f"{sign} {number(schema[key])}" for key, sign in BOUNDS.items() if key in schema]
    kind = schema.get("type", "name or path")
    return " ".join([KINDS.get(kind, kind), " and ".join(bounds)]).strip()


def entries(settings: Any, prefix: str = "") -> Iterator[tuple[str, Entry]]:
    kind = type(settings)
    schema = TypeAdapter(kind).json_schema(schema_generator=AnyCallable)
    for name, own in schema["properties"].items():
        value = getattr(settings, name)
        if name in UNSTORED or (kind is Config and name in ("agent", "teams")):
            continue
        meaning = comments(kind).get(name, "")
        if is_dataclass(value) or isinstance(value, BaseModel):
            if kind is not Config:
                yield f"{prefix}{name}", Entry(meaning or inspect.getdoc(value), "", "")
            yield from entries(value, f"{prefix}{name}.")
        else:
            yield prefix + name, Entry(meaning, json.dumps(value).replace('"', ""), allowed(own))


def table(title: str, columns: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows)]
    return "\n".join([f"## {title}", "", *lines, ""])


def sentence(text: str) -> str:
    """Comments on a line of their own begin with a capital and end with a full stop."""
    return text[0].lower() + text[1:-1] if text.endswith(".") else text


def agent_rows() -> Iterator[list[str]]:
    each = {name: dict(entries(own.Settings(), "agent.")) for name, own in ALGORITHMS.items()}
    for key in dict.fromkeys(key for keys in each.values() for key in keys):
        having = {name: keys[key] for name, keys in each.items() if key in keys}
        first = next(iter(having.values()))
        others = (f"{n}: {x.default}" for n, x in having.items() if x.default != first.default)
        users = "all" if len(having) == len(each) else ", ".join(having)
        default = "; ".join([first.default, *others])
        yield [f"`{key}`", sentence(first.meaning), default, first.allowed, users]


def page() -> str:
    columns = ["Key", "Meaning", "Default", "Range"]
    general = [*entries(Config()), *entries(TeamConfig(), "teams.NAME.")]
    general += entries(Block(), "env.entities.NAME.")
    sections: dict[str, list] = {}
    for key, (meaning, *rest) in general:
        title = key.partition(".")[0] if "." in key else "The run"
        sections.setdefault(title, []).append([f"`{key}`", sentence(meaning), *rest])
    parts = [table(title, columns, rows) for title, rows in sections.items()]
    return "\n".join(
        [INTRODUCTION, *parts, table("agent", [*columns, "Algorithms"], [*agent_rows()])]
    )


def rule_row(rule: Rule) -> list[str]:
    values = {
        key: x.text if isinstance(x, Formula) else json.dumps(x).replace('"', "")
        for key, x in rule.sets.items()
    }
    follows = {
        next((name for name, keys in SHORTHANDS.items() if key in keys), f"`{key}`"): None
        for key in rule.follows
    }
    sets = "<br>".join(f"`{key}`: {text}" for key, text in values.items())
    return [rule.name, rule.when, sets, rule.why, rule.effect, ", ".join(follows)]


def automatic_page() -> str:
    columns = ["Chosen for", "When", "Sets", "Why", "Effect", "Depends on"]
    before = [rule_row(rule) for rule in RULES if rule.stage < Stage.TRAINING]
    during = [rule_row(rule)[:-1] for rule in RULES if rule.stage == Stage.TRAINING]
    tables = table("Before a run", columns, before), table("During a run", columns[:-1], during)
    return "\n".join([AUTOMATIC, *tables])


if __name__ == "__main__":
    PAGE.with_name("automatic.md").write_text(automatic_page(), encoding="utf-8")
    PAGE.write_text(page(), encoding="utf-8")

"""Probing an environment, building it, and giving a run its final settings."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from maddpg.core import files
from maddpg.core.automatic import RULES, Stage
from maddpg.core.checks import Key, flatten, nest, split
from maddpg.core.spaces.layout import Layout
from maddpg.core.variables import as_stored
from maddpg.envs.factory import make_batched, probed
from maddpg.envs.protocol import BatchedEnv
from maddpg.envs.registry import Builder
from maddpg.envs.survey import Probe
from maddpg.settings import resolve
from maddpg.settings.choosing import by_origin, is_open, rule_stage
from maddpg.settings.config import Config, scored_env
from maddpg.settings.layers import AUTOMATIC, PRESET, Layer
from maddpg.training.assembly import wants_state

FILE = "chosen.json"


@contextmanager
def configured(
    config: Config,
    builder: Builder | None = None,
    resume: bool = False,
    make: Callable[..., BatchedEnv] = make_batched,
) -> Iterator[tuple[Config, BatchedEnv, Probe]]:
    """The final settings, the environment that they describe, and what its probe found."""
    beside = scored_env(config).kwargs if config.train.eval_kwargs else None
    found = probed(config.env, builder, beside, config.train.steps)

    def settled(layout: Layout | None) -> Config:
        new = config if resume else resolve.configure(config, found, layout)
        isolates = found.shared and new.env.isolated is None
        return replace(new, env=replace(new.env, isolated=True)) if isolates else new

    with ExitStack() as stack:

        def build(settings: Config) -> BatchedEnv:
            stack.close()
            env = make(settings.env, builder, state=wants_state(settings))
            stack.callback(_close_quietly, env)
            return env

        env = build(first := settled(None))
        final = settled(Layout.of(env))
        if first.env.num_envs != final.env.num_envs or wants_state(first) != wants_state(final):
            env = build(final)  # for an agent preset that a rule chose
        yield final, env, found


def notes(config: Config, found: Probe) -> Iterator[str]:
    if found.shared and config.env.isolated:
        yield "Instances of this environment disturb each other, so each gets its own process."
    for layer, values in by_origin(config):
        if rule_stage(layer) is not None:
            yield f"Chosen for {layer.name}: {as_arguments(values)}"


def as_arguments(values: Mapping[Any, Any]) -> str:
    text = partial(json.dumps, separators=(",", ":"), ensure_ascii=False)
    words = (f"{'agent' if key == PRESET else key}={text(x)}" for key, x in values.items())
    return " ".join(words).replace('"', "")


def save_choices(config: Config, folder: Path) -> None:
    """Those that needed the environment, and the defaults that a team keeps in their place."""
    kept = (own for x, own in by_origin(config) if rule_stage(x) in (Stage.PROBE, Stage.SPACES))
    chosen = {key: value for own in kept for key, value in own.items()}
    for key, value in flatten(config.teams, ("teams",)):
        if Key(("agent", *key.path[2:])) in chosen and is_open(config, key):
            chosen[key] = value
    if chosen:
        files.write_json(folder / FILE, nest(chosen))


def as_before(config: Config, folder: Path) -> Config:
    """With what was chosen when the run in `folder` began."""
    if not (file := folder / FILE).exists():
        return config
    with files.reading(file):
        stored = dict(flatten(as_stored(json.loads(file.read_bytes()))))
    # The file may be a stranger's, so it sets only what a rule can.
    allowed = {key for rule in RULES if rule.stage <= Stage.SPACES for key in rule.sets}
    chosen = {key: x for key, x in stored.items() if key in allowed - {"agent"} or key == PRESET}
    for team, own in config.teams.items():
        for name in (split(name).path[1:] for name in allowed if name.startswith("agent.")):
            key, of_run = Key(("teams", team, *name)), Key(("agent", *name))
            if key in stored or (of_run in stored and "algorithm" not in own):
                chosen[key] = stored.get(key, stored.get(of_run))
    return resolve.configure(config, earlier=[Layer(FILE, nest(chosen), AUTOMATIC)])


def _close_quietly(env: BatchedEnv) -> None:
    with suppress(Exception):  # an environment that has failed may fail to close too
        env.close()

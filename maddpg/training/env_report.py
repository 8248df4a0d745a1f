"""The `check_env` command's work: what training would make of an environment."""

import time
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from maddpg.core.checks import flatten
from maddpg.core.errors import EnvError
from maddpg.core.spaces.layout import Layout
from maddpg.core.text import printable
from maddpg.data.replay import bytes_needed, table_spec
from maddpg.envs.adapters.batch import PettingZooBatch
from maddpg.envs.adapters.view import ParallelView
from maddpg.envs.factory import blame_env, make_batched
from maddpg.envs.inspector import Inspector
from maddpg.envs.protocol import BatchedEnv, Finding, Severity
from maddpg.envs.scenarios import example_ids
from maddpg.envs.survey import Probe
from maddpg.envs.teams import Score, find_teams, opposition
from maddpg.evaluation.rollout import play
from maddpg.settings.choosing import by_origin, rule_stage
from maddpg.settings.config import Config, plain
from maddpg.training import auto_config
from maddpg.training.assembly import Assembly, assemble, wants_state

TIMED_STEPS = 200  # of each parallel environment, at most
TIMED_SECONDS, INSPECTED_SECONDS = 5, 20


def check_env(config: Config) -> None:
    _say(f"Probing and building {config.env.id}...")
    failure = None
    with auto_config.configured(config) as (config, env, found):
        layout, state = Layout.of(env), wants_state(config)
        _describe_settings(config, found)
        teams = find_teams(config.env, layout.names)
        _describe(config, layout, teams)
        try:
            _describe_replay(assemble(config, env))  # which refuses what the algorithm cannot take
            _say(f"Timing it, for up to {TIMED_SECONDS} s...")
            speed = _speed(env, layout, example_ids(config.env.scenarios, range(env.num_envs)))
            _say(f"Speed: {speed:,.1f} steps/s at random, {env.num_envs} at a time")
        except EnvError as error:  # the inspector may know more
            failure = error

    _say(f"Checking its contract, for up to {INSPECTED_SECONDS} s...")
    one = replace(config.env, num_envs=1, workers=0, isolated=False, vectorized=False)
    with closing(make_batched(one, state=state)) as single:
        inspector = Inspector(single, config.env.scenarios)
        try:
            with blame_env("in random play"):
                _say(f"Checked {inspector.run(INSPECTED_SECONDS):,} steps.")
        except EnvError as error:
            failure = failure or error
        adapter = single.copies[0] if isinstance(single, PettingZooBatch) else ParallelView
        older = ", in the older API" if getattr(adapter, "older_api", False) else ""
        _say(f"Convention{older}: {getattr(adapter, 'convention', None)}.")
    findings = list(inspector.watch.findings.values())
    if opposed := _opposition(inspector, teams, layout.names):
        findings.append(Finding(opposed))
    if failure:
        findings.insert(0, Finding(str(failure), Severity.FATAL))
    for message, severity in findings:
        _say(f"{'Broken' if severity == Severity.FATAL else 'Warning'}: {message}")
    if fatal := [message for message, severity in findings if severity == Severity.FATAL]:
        raise EnvError(printable(fatal[0])) from failure
    _say("Ready to train." if findings else "No broken contracts. Ready to train.")


def _say(line: str) -> None:
    print(printable(line), flush=True)


def _describe_settings(config: Config, found: Probe) -> None:
    for layer, values in by_origin(config):
        if rule_stage(layer) is None:
            _say(f"Set by {layer.name}: {auto_config.as_arguments(values)}")
    for line in auto_config.notes(config, found):
        _say(line)
    later = [key for key, value in flatten(plain(config)) if value in ("auto", "shortest")]
    _say(f"Other keys have their defaults. Decided as it runs: {', '.join(later) or 'none'}")


def _describe(config: Config, layout: Layout, teams: dict[str, list[str]]) -> None:
    _say(f"{config.env.id}: {len(layout.names)} agent{'s' * (len(layout.names) > 1)}")
    for team, members in teams.items():
        _say(f"Team {team}")
        for group in layout.groups(members):
            seen, action = layout[group[0]].observation, layout[group[0]].action
            images = "".join(f", image {shape} through a CNN" for shape in seen.images)
            _say(f"  {', '.join(group)}")
            _say(f"    observation  {seen.space}: {seen.features} features{images}")
            _say(f"    action       {action.space}")
    _say(f"Score: the {Score(config.env, layout.names).meaning}")


def _describe_replay(parts: Assembly) -> None:
    layout, replay, collector = parts.context.layout, parts.context.replay, parts.collector
    ensembles, size = collector.member_draws is not None, replay.capacity
    spec = table_spec(layout, collector.current, replay.frame_stack, ensembles)
    _say(f"Replay: {bytes_needed(layout, spec, size) / 1e6:,.1f} MB for {size:,} steps")


def _opposition(inspector: Inspector, teams: dict[str, list[str]], agents: list[str]) -> str | None:
    """Episodes may be too few to tell, but steps that all sum to the same tell too."""
    steps = np.array(inspector.rewards).reshape(-1, len(agents))
    if len(steps) and np.allclose(steps.sum(1), steps[0].sum()):
        return opposition(teams, agents, steps)
    return opposition(teams, agents, np.array(inspector.returns))


class _TimeIsUp(Exception):
    pass


def _speed(env: BatchedEnv, layout: Layout, ids: np.ndarray) -> float:
    ticks: list[float] = []

    def tick() -> None:
        ticks.append(time.perf_counter())
        if ticks[-1] - ticks[0] > TIMED_SECONDS:
            raise _TimeIsUp

    with suppress(_TimeIsUp):
        play(env, dict.fromkeys(layout.names), ids, TIMED_STEPS, tick)
        tick()
    return env.num_envs / float(np.diff(ticks).mean())

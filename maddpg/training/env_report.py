"""The `check_env` command's work: what training would make of an environment."""

import time
from contextlib import closing, suppress

import numpy as np

from maddpg.core.errors import EnvError, MaddpgError
from maddpg.core.spaces.layout import Layout
from maddpg.data.replay import bytes_needed, table_spec
from maddpg.envs.adapters.parallel import Parallel
from maddpg.envs.contract import Finding, Inspector
from maddpg.envs.episodes import Stream, episode_seeds
from maddpg.envs.factory import blame_env, make_batched, make_parallel
from maddpg.envs.protocol import BatchedEnv
from maddpg.envs.teams import Score, find_teams, opposition
from maddpg.evaluation.rollout import play
from maddpg.settings.config import Config
from maddpg.training.assembly import first_observation, wants_state

TIMED_STEPS = 200  # of each copy, at most
TIMED_SECONDS, INSPECTED_SECONDS = 5, 20


def check_env(config: Config) -> None:
    failure = None
    print(f"Building {config.env.num_envs} copies of {config.env.id}...", flush=True)
    with closing(make_batched(config.env, state=wants_state(config))) as env:
        layout = Layout.of(env)
        teams = find_teams(config.env, layout.names)
        print(f"{config.env.id}: {len(layout.names)} agent{'s' * (len(layout.names) > 1)}")
        for team, members in teams.items():
            print(f"Team {team}")
            for group in layout.groups(members):
                agent = layout[group[0]]
                images = "".join(
                    f", image {shape} through a CNN" for shape in agent.observation.images
                )
                print(f"  {', '.join(group)}")
                print(
                    f"    observation  {agent.observation.space}: "
                    f"{agent.widths['features']} features{images}"
                )
                print(f"    action       {agent.action.space}")
        print(f"Score: the {Score(config.env, layout.names).meaning}")
        spec = table_spec(
            layout, first_observation(env, layout, config), config.env.frame_stack, False
        )
        size = config.agent["buffer_size"]
        print(f"Replay: {bytes_needed(layout, spec, size) / 1e6:,.1f} MB for {size:,} steps")
        print(f"Timing it, for up to {TIMED_SECONDS} s...", flush=True)
        try:
            print(
                f"Speed: {_speed(env, layout):,.1f} steps/s with {env.num_envs} copies, at random"
            )
        except MaddpgError as error:  # the inspector may know why
            failure = error

    print(f"Checking its contract, for up to {INSPECTED_SECONDS} s...", flush=True)
    with closing(make_parallel(config.env)) as single:
        inspector = Inspector(single)
        try:
            with blame_env("in random play"):
                steps = inspector.run(INSPECTED_SECONDS)
            print(f"Checked {steps:,} steps.")
        except MaddpgError as error:
            failure = failure or error
        older = ", in the older API" if getattr(single, "older_api", False) else ""
        print(f"Convention{older}: {getattr(single, 'convention', Parallel.convention)}.")
    findings = list(inspector.found.values())
    if opposed := _opposition(inspector, teams, layout.names):
        findings.append(Finding(opposed))
    for finding in findings:
        print(f"{'Broken' if finding.fatal else 'Warning'}: {finding.message}")
    if failure or any(finding.fatal for finding in findings):
        raise failure or EnvError(
            "The environment cannot be trained on until what is broken is fixed."
        )
    print("Ready to train." if findings else "No broken contracts. Ready to train.")


def _opposition(inspector: Inspector, teams: dict[str, list[str]], agents: list[str]) -> str | None:
    """Episodes may be too few to tell, but steps that all sum to the same tell too."""
    steps = np.array(inspector.rewards).reshape(-1, len(agents))
    if len(steps) and np.allclose(steps.sum(1), steps[0].sum()):
        return opposition(teams, agents, steps)
    return opposition(teams, agents, np.array(inspector.returns))


class _TimeIsUp(Exception):
    pass


def _speed(env: BatchedEnv, layout: Layout) -> float:
    seeds = episode_seeds(0, Stream.EVALUATION, range(env.num_envs))
    ticks: list[float] = []

    def tick() -> None:
        ticks.append(time.perf_counter())
        if ticks[-1] - ticks[0] > TIMED_SECONDS:
            raise _TimeIsUp

    with suppress(_TimeIsUp):
        play(env, dict.fromkeys(layout.names), seeds, TIMED_STEPS, tick)
        tick()
    return env.num_envs / float(np.diff(ticks).mean())

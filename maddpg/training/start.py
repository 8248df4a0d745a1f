"""What `init` gives a run: a trained policy, a rule, or a table of logged steps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from maddpg.acting.policy import Policy
from maddpg.acting.script import Rule
from maddpg.core.automatic import REPLAY_BYTES
from maddpg.core.code import names_script, names_table
from maddpg.core.errors import EnvError, MaddpgError, refuse_if
from maddpg.core.files import expanded
from maddpg.core.spaces.layout import Layout
from maddpg.core.user_code import resolve
from maddpg.data.log import read_log
from maddpg.data.replay import row_bytes
from maddpg.data.trajectory import Log
from maddpg.learning.algorithm import Algorithm
from maddpg.settings.config import Config
from maddpg.settings.teams import actor_networks, team_settings
from maddpg.training.pretraining import DEMO_SHARE, DEMO_STEPS, MOST_DEMO_STEPS, STAGE


class Expert(NamedTuple):
    rule: Rule | None
    log: Log | None  # None in a resumed run, whose checkpoint has it
    rows: int  # that the replay needs for it


def find_expert(
    config: Config, layout: Layout, learners: Sequence[str], team: np.ndarray, saved: Mapping | None
) -> Expert | None:
    """`saved` holds the plain values of the checkpoint that the run goes on from, if any."""
    logged = None if saved is None else saved.get(STAGE, {}).get("logged", 0)
    init, alone = config.init, not config.train.steps
    if not (names_table(init) or names_script(init)):
        refuse_if(alone, "train.steps=0 needs init= to be a script or a table of steps.")
        return None
    refuse_if(
        alone and config.env.limits,
        "env.limits need train.steps: their multipliers follow the episodes that a run plays. To "
        "check a policy against a limit, give that to evaluate.",
    )
    if not names_table(init):
        rule = Rule(resolve(init or "", "init"), learners, layout, partial=True)
        return Expert(rule, None, logged or _rule_rows(config, layout, resumed=logged is not None))
    if logged is not None:
        return Expert(None, None, logged)
    try:
        log = read_log(expanded(str(init)), layout, list(config.env.limits), team)
    except MaddpgError as error:
        raise MaddpgError(f"init={init}: {error}") from error
    return Expert(None, log, len(log.last))


def _rule_rows(config: Config, layout: Layout, resumed: bool) -> int:
    """Room for the rule's first steps, within the budget and the replay's size."""
    spare = 4 * config.env.num_envs
    rows = MOST_DEMO_STEPS + DEMO_STEPS + spare
    if resumed:  # a checkpoint that does not give its size has this one
        return rows
    if config.train.steps:  # a step takes two rows if it starts an episode
        rows = min(rows, int(2 * DEMO_SHARE * config.train.steps) + spare)
    teams = [team_settings(config, team).settings for team in (None, *config.teams)]
    sizes = [team.buffer_size for team in teams if hasattr(team, "buffer_size")]
    return min(rows, *sizes or [max(REPLAY_BYTES // row_bytes(layout), spare)])


def take_over(config: Config, algorithm: Algorithm) -> None:
    try:
        algorithm.start_from(Policy.load(str(config.init), actor_networks(config)))
    except MaddpgError as error:
        raise MaddpgError(f"init={config.init}: {error}") from error


def needs_no_simulator(config: Config, error: EnvError) -> bool:
    """Whether `error` says that there is none, to a run that learns from a table alone."""
    alone = names_table(config.init) and not config.train.steps
    return alone and NotImplementedError.__name__ in str(error)  # a worker passes on only text

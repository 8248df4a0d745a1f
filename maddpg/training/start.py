"""What `init` gives a run: a trained policy, a rule, or a table of logged steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from maddpg.acting.policy import Policy
from maddpg.acting.script import Rule
from maddpg.core.automatic import REPLAY_BYTES
from maddpg.core.code import names_script, names_table
from maddpg.core.errors import MaddpgError, refuse_if
from maddpg.core.files import expanded
from maddpg.core.spaces.layout import Layout
from maddpg.core.user_code import resolve
from maddpg.data.log import read_log
from maddpg.data.replay import row_bytes
from maddpg.data.trajectory import Log
from maddpg.learning.algorithm import Algorithm
from maddpg.settings.config import Config
from maddpg.settings.teams import team_settings
from maddpg.training.pretraining import LESSON_SHARE, LESSON_STEPS, LONGEST_LESSON


class Expert(NamedTuple):
    rule: Rule | None
    log: Log | None  # None in a resumed run, whose checkpoint has it
    rows: int  # that the replay needs for it


def find_expert(
    config: Config, layout: Layout, learners: Sequence[str], team: np.ndarray, logged: int | None
) -> Expert | None:
    """`logged` is the number of rows that the checkpoint has for them, if there is one."""
    init, alone = config.init, not config.train.steps
    if not (names_table(init) or names_script(init)):
        refuse_if(alone, "train.steps=0 needs init= to be a script or a table of steps.")
        return None
    refuse_if(
        alone and config.env.limits,
        "env.limits need train.steps: their prices follow the episodes that a run plays. To check "
        "a policy against a limit, give that to evaluate.",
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
    rows = LONGEST_LESSON + LESSON_STEPS + spare
    if resumed:  # a checkpoint that does not give its size has this one
        return rows
    if config.train.steps:  # a step takes two rows if it starts an episode
        rows = min(rows, int(2 * LESSON_SHARE * config.train.steps) + spare)
    teams = [team_settings(config, team).settings for team in (None, *config.teams)]
    sizes = [team.buffer_size for team in teams if hasattr(team, "buffer_size")]
    return min(rows, *sizes or [max(REPLAY_BYTES // row_bytes(layout), spare)])


def take_over(source: str, networks: list[Any], algorithm: Algorithm) -> None:
    try:
        algorithm.start_from(Policy.load(source, networks))
    except MaddpgError as error:
        raise MaddpgError(f"init={source}: {error}") from error

"""What `init` gives a run: a trained policy, a rule, or a table of logged steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from maddpg.acting.policy import Policy
from maddpg.acting.script import Rule
from maddpg.core.code import names_script, names_table
from maddpg.core.errors import MaddpgError, refuse_if
from maddpg.core.files import expanded
from maddpg.core.spaces.layout import Layout
from maddpg.core.user_code import resolve
from maddpg.data.log import read_log
from maddpg.data.trajectory import Log
from maddpg.learning.algorithm import Algorithm
from maddpg.settings.config import Config
from maddpg.training.apprenticeship import LESSON_STEPS, LONGEST_LESSON


class Advice(NamedTuple):
    rule: Rule | None
    log: Log | None  # None in a resumed run, whose checkpoint has it
    rows: int  # that the replay needs for it


def find_advice(
    config: Config, layout: Layout, learners: Sequence[str], team: np.ndarray, logged: int | None
) -> Advice | None:
    """`logged` is the number of a table's rows in the checkpoint, if there is one."""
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
        return Advice(rule, None, LONGEST_LESSON + LESSON_STEPS + 4 * config.env.num_envs)
    if logged is not None:
        return Advice(None, None, logged)
    try:
        log = read_log(expanded(str(init)), layout, list(config.env.limits), team)
    except MaddpgError as error:
        raise MaddpgError(f"init={init}: {error}") from error
    return Advice(None, log, len(log.last))


def take_over(source: str, networks: list[Any], algorithm: Algorithm) -> None:
    try:
        algorithm.start_from(Policy.load(source, networks))
    except MaddpgError as error:
        raise MaddpgError(f"init={source}: {error}") from error

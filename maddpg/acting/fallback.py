"""A rule that acts for a policy's agents at the steps that are unfamiliar to them."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from maddpg.acting.script import Rule, Script
from maddpg.core.spaces.layout import Agent, Layout
from maddpg.core.user_code import blame


def ask_fallback(
    script: Script,
    instances: dict[int, Script],  # of a class, by parallel environment
    env: int,
    agents: Mapping[Any, Agent],
    observations: Mapping[Any, Any],
    infos: Mapping[Any, Any],
    wanted: Collection[Any],
) -> dict[Any, tuple[np.ndarray, np.ndarray | None]]:
    """For each of `wanted`, its checked action in the environment's units, and its fixed bits.

    The rule is shown every agent. A class is also shown every step, to keep its memory whole.
    """
    layout = Layout(list(agents.values()))
    layout.index = {key: index for index, key in enumerate(agents)}  # a newcomer has its own name
    rule = Rule(script, list(agents), layout)
    if not (wanted or rule.remembers):
        return {}
    if rule.remembers and env not in instances:
        instances[env] = rule._instance()
    masks, shown = {}, {}
    for key, agent in agents.items():
        unmasked = np.ones(agent.action.width, bool), None
        masks[key] = agent.mask(observations[key], infos.get(key)) or unmasked
        flat = masks[key][0][~agent.action.continuous]
        shown[key] = {**(infos.get(key) or {}), "action_mask": flat}
    with blame(rule._label):
        more = {"infos": shown} if rule._takes_infos else {}
        actions = instances.get(env, script)(dict(observations), **more)
    allowed = {key: masks[key][0] for key in wanted}
    rows = rule._ask(lambda *_, **__: actions, dict.fromkeys(wanted), allowed)
    return {key: (row, masks[key][1]) for key, row in rows.items()}

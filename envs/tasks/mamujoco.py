"""MaMuJoCo's robots, with the option that every agent observes the whole state."""

from typing import Any

import numpy as np
from gymnasium_robotics.envs.multiagent_mujoco.mamujoco_v1 import parallel_env
from gymnasium_robotics.envs.multiagent_mujoco.obsk import get_parts_and_edges

from maddpg.core.errors import refuse_if


def make(
    scenario: str, agent_conf: str | None = "", full_state: bool = False, **kwargs: Any
) -> Any:
    refuse_if(
        agent_conf == "",
        f"Say how {scenario}'s joints are split among agents, as in env.kwargs.agent_conf=2x3 for "
        "two agents with three joints each, or null for one agent.",
    )
    if "agent_factorization" not in kwargs and str(agent_conf).endswith("x1"):
        kwargs["agent_factorization"] = _joint_by_joint(scenario, agent_conf)
    return (FullState if full_state else parallel_env)(scenario, agent_conf, **kwargs)


def _joint_by_joint(scenario: str, agent_conf: str | None) -> dict[str, Any]:
    """Papers give each joint of any robot an agent, and MaMuJoCo lists that split for only some."""
    try:
        parts, edges, shared = get_parts_and_edges(scenario, agent_conf)
    except Exception:  # it raises nothing narrower
        (joints,), edges, shared = get_parts_and_edges(scenario, None)
        if agent_conf != f"{len(joints)}x1":
            raise
        parts = [(joint,) for joint in sorted(joints, key=lambda joint: joint.act_ids)]
    return {"partition": parts, "edges": edges, "globals": shared}


class FullState(parallel_env):
    """MaMuJoCo's own `agent_obsk=None` would also merge the agents into one."""

    def __init__(self, *arguments: Any, **kwargs: Any) -> None:
        super().__init__(*arguments, **kwargs)
        whole = self.single_agent_env.observation_space
        self.observation_spaces = dict.fromkeys(self.possible_agents, whole)

    def _get_obs(self) -> dict[str, np.ndarray]:
        return dict.fromkeys(self.possible_agents, self.state())

"""MaMuJoCo's robots, with the option that every agent observes the whole state."""

from typing import Any

import numpy as np
from gymnasium_robotics.envs.multiagent_mujoco.mamujoco_v1 import parallel_env


def make(scenario: str, agent_conf: str | None, full_state: bool = False, **kwargs: Any) -> Any:
    return (FullState if full_state else parallel_env)(scenario, agent_conf, **kwargs)


class FullState(parallel_env):
    """MaMuJoCo's own `agent_obsk=None` would also merge the agents into one."""

    def __init__(self, *arguments: Any, **kwargs: Any) -> None:
        super().__init__(*arguments, **kwargs)
        whole = self.single_agent_env.observation_space
        self.observation_spaces = dict.fromkeys(self.possible_agents, whole)

    def _get_obs(self) -> dict[str, np.ndarray]:
        return dict.fromkeys(self.possible_agents, self.state())

"""Five homes with solar panels and batteries, on the measured data of the CityLearn Challenge 2022.

The simulator and the data are CityLearn's (github.com/intelligent-environments-lab/CityLearn).
"""

from contextlib import redirect_stderr
from io import StringIO
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from maddpg.core.errors import MaddpgError, install_hint, refuse_if

DATA, HOURS, WEEKS = "citylearn_challenge_2022_phase_1", 168, 52
HOUR, NET_KWH, PRICE = 2, 23, 24  # columns of an observation
# This release holds its data, but pins libraries that no longer install.
INSTALL = "pip install --no-deps citylearn==2.1.2"


class District(ParallelEnv):
    """An episode is the week `options["week"]`. A home pays for what it draws from the grid.

    An action is the share of its battery to charge in the next hour. More than five `homes` repeat
    those five.
    """

    metadata = {"name": "citylearn"}

    def __init__(self, homes: int = 5) -> None:
        refuse_if(not 1 <= homes <= 1000, "env.kwargs.homes must be from 1 to 1000.")
        try:
            with redirect_stderr(StringIO()):  # the old gym prints a notice
                from citylearn.citylearn import CityLearnEnv
        except ImportError as error:
            raise MaddpgError(
                f"This needs citylearn ({error}). {install_hint('citylearn')} Then run `{INSTALL}`."
            ) from error
        self._districts = [
            CityLearnEnv(DATA, central_agent=False, buildings=list(range(min(5, homes - first))))
            for first in range(0, homes, 5)
        ]
        self._homes = [home for district in self._districts for home in district.buildings]
        self.possible_agents = [f"Building_{number + 1}" for number in range(homes)]
        self._sees = spaces.Box(-np.inf, np.inf, (28,))
        self._acts = spaces.Box(-5 / 6.4, 5 / 6.4, (1,))  # 5 kW into 6.4 kWh

    def observation_space(self, agent: str) -> spaces.Space:
        return self._sees

    def action_space(self, agent: str) -> spaces.Space:
        return self._acts

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        week = (options or {}).get("week", (seed or 0) % WEEKS)
        refuse_if(week not in range(WEEKS), f"A week is from 0 to {WEEKS - 1}, not {week!r}.")
        rows = []
        for district in self._districts:
            district.episode_time_steps = [(week * HOURS, (week + 1) * HOURS)]
            rows += district.reset()
        self.agents = list(self.possible_agents)
        return self._by_agent(np.array(rows, np.float32)), {name: {} for name in self.agents}

    def step(self, actions: dict[str, Any]) -> tuple[dict, dict, dict, dict, dict]:
        names, rows = self.possible_agents, list[list[float]]()
        for district in self._districts:
            own = names[len(rows) : len(rows) + len(district.buildings)]
            seen, _, over, _ = district.step([[float(actions[name][0])] for name in own])
            rows += seen
        table, now = np.array(rows, np.float32), self._districts[0].time_step
        bills = table[:, NET_KWH].clip(0).astype(float) * table[:, PRICE]
        moved = (home.electrical_storage.electricity_consumption[now] for home in self._homes)
        self.agents = [] if over else self.agents
        return (
            self._by_agent(table),
            self._by_agent(-bills),
            dict.fromkeys(names, False),
            dict.fromkeys(names, bool(over)),
            self._by_agent({"cost": {"battery_kwh": abs(float(kwh))}} for kwh in moved),
        )

    def _by_agent(self, values: Any) -> dict:
        return dict(zip(self.possible_agents, values, strict=True))


def rule(observations: dict) -> dict:
    """CityLearn's own BasicBatteryRBC: charge by day, and discharge by night."""
    return {
        name: np.array([0.11 if 6 <= seen[HOUR] <= 14 else -0.067], np.float32)
        for name, seen in observations.items()
    }

"""Everyday tasks in which a slow quantity must stay in a band, whose edge is cheapest."""

from typing import Any

import numpy as np
from gymnasium import spaces

from maddpg.benchmark.everyday import Everyday


class Band(Everyday):
    """The hours outside the band, times how far, are a cost. Without `penalty` they are free."""

    def __init__(self, penalty: bool = True) -> None:
        self.penalty = penalty

    def outside(self, value: np.ndarray, low: float, high: float, hours: float) -> np.ndarray:
        """What is charged for."""
        self.strayed = hours * np.maximum(np.maximum(low - value, value - high), 0)
        return self.penalty * self.strayed

    def infos(self) -> list[dict]:
        return [{"cost": {"outside": own}} for own in self.strayed.tolist()]


class Cooling(Band):
    """Four offices each run a 5 kW chiller through a summer's day, in steps of 15 minutes.

    Power costs most in the afternoon, and each degree outside 21 to 25 °C costs 2 an hour.
    """

    possible_agents = ["north", "east", "south", "west"]
    length, acts, sees = 96, spaces.Box(0, 5, (1,)), spaces.Box(-np.inf, np.inf, (5,))
    sunniest = np.array([12, 9, 13, 17])  # the hour

    def start(self) -> None:
        self.inside = self.rng.uniform(22.5, 25, 4)
        self.weather, self.people = self.rng.uniform(26, 31), self.rng.uniform(1.5, 3.5, 4)
        self._look(0)

    def costs(self, actions: np.ndarray) -> np.ndarray:
        walls = 0.6 * (self.outdoors - self.inside) + 0.5 * (self.inside.mean() - self.inside)
        self.inside = self.inside + (walls + self.gains - 3 * actions) / 24
        self.inside += self.rng.normal(0, 0.04, 4)
        bill = self.price * actions + 0.002 * actions * actions.sum()
        self._look(self.time + 1)
        return bill / 4 + 2 * self.outside(self.inside, 21, 25, hours=0.25)

    def readings(self) -> list[Any]:
        return [self.time / 4, self.inside, self.outdoors, self.gains, self.price]

    def _look(self, step: int) -> None:
        hour = step / 4
        self.outdoors = self.weather + 5 * np.sin(np.pi * (hour - 9) / 12)
        sun = 2 * np.exp(-((hour - self.sunniest) ** 2) / 8)
        self.gains = 0.5 + sun + self.people * (8 <= hour < 18)
        self.price = 0.3 if 12 <= hour < 19 else 0.2

    @staticmethod
    def heuristic(observations: dict) -> dict:
        """Take out the heat that comes in, and steer to just inside the band."""
        return {
            name: np.clip([(gains + 0.6 * (outdoors - inside)) / 3 + 6 * (inside - 24.9)], 0, 5)
            for name, (_, inside, outdoors, gains, _) in observations.items()
        }


class Towers(Band):
    """Three water towers pump from one main, hourly for a week. Their levels belong in 2 to 6 m.

    Power is cheap at night, but a full tower takes more of it, and so does a busy main.
    """

    possible_agents = ["hill", "harbour", "town"]
    length, acts = 168, spaces.Box(0, 400, (1,))  # cubic metres an hour
    areas, usual = np.array([500, 700, 900]), np.array([90, 130, 170])

    def start(self) -> None:
        self.level, self.season = self.rng.uniform(2.5, 4, 3), self.rng.uniform(0.8, 1.2)
        self._look(0)

    def costs(self, actions: np.ndarray) -> np.ndarray:
        metres = 30 + self.level + 2e-5 * actions.sum() ** 2
        bill = self.price * 0.004 * metres * actions
        drawn = self.demand * self.rng.normal(1, 0.1, 3)
        self.level = np.clip(self.level + (actions - drawn) / self.areas, 0, 7)
        self._look(self.time + 1)
        return bill + 25 * self.outside(self.level, 2, 6, hours=1)

    def readings(self) -> list[Any]:
        return [self.time % 24, self.level, self.demand, self.price]

    def _look(self, step: int) -> None:
        hour = step % 24
        self.demand = self.usual * self.season * (1 + 0.5 * np.sin(np.pi * (hour - 8) / 12))
        self.price = 0.22 if 7 <= hour < 22 else 0.12

    @staticmethod
    def heuristic(observations: dict) -> dict:
        """Fill at an even pace through the night, and by day pump only to stay in the band."""
        actions = {}
        for (name, seen), area in zip(observations.items(), Towers.areas, strict=True):
            hour, level, demand, price = seen
            goal, hours = (4.5, (7 - hour) % 24) if price < 0.2 else (2.05, 1)
            actions[name] = np.clip([demand + area * (goal - level) / hours], 0, 400)
        return actions

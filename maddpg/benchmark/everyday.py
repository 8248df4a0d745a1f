"""Tasks written as users write them: raw units, costs as rewards and long episodes.

Each has two scripted players to compare with: `idle` does nothing, and `heuristic` is a rule of
thumb. No preset is tuned for any of them.
"""

from typing import Any

import numpy as np
from gymnasium import spaces

from maddpg.benchmark.games import Game


class Everyday(Game):
    """A subclass keeps its state in arrays with an entry for each agent."""

    truncates, sees = True, spaces.Box(-np.inf, np.inf, (4,))

    def costs(self, actions: np.ndarray) -> np.ndarray:
        """Play a step, and give each agent's cost."""
        raise NotImplementedError

    def readings(self) -> list[Any]:
        raise NotImplementedError

    def advance(self, actions: list[Any]) -> np.ndarray:
        return -self.costs(np.ravel(actions))

    def views(self) -> np.ndarray:
        views = np.empty((len(self.possible_agents), len(readings := self.readings())), np.float32)
        for column, reading in enumerate(readings):
            views[:, column] = reading
        return views

    @staticmethod
    def idle(observations: dict) -> dict:
        return {name: np.zeros(1, np.float32) for name in observations}


class Batteries(Everyday):
    """Three factories each charge or drain a 400 kWh battery, hourly for ten days.

    Most of the bill is for a load that they cannot change, and careless use only wears the battery.
    """

    possible_agents = ["mill", "bakery", "foundry"]
    length, acts = 240, spaces.Box(-100, 100, (1,))

    def start(self) -> None:
        self.charge = self.rng.uniform(0, 100, 3)
        self._draw()

    def costs(self, actions: np.ndarray) -> np.ndarray:
        power = np.clip(actions, -self.charge, 400 - self.charge)
        self.charge = self.charge + power
        bought = self.load + np.where(power > 0, power / 0.92, power * 0.92)
        costs = self.price * bought + 0.03 * np.abs(power) + 1e-4 * power.sum() ** 2 / 3
        self._draw(1)
        return costs

    def readings(self) -> list[Any]:
        return [self.time % 24, self.price, self.load, self.charge]

    def _draw(self, ahead: int = 0) -> None:
        peak = np.sin(2 * np.pi * ((self.time + ahead) % 24 - 11) / 24)
        self.price = 0.28 + 0.14 * peak + self.rng.normal(0, 0.02)
        self.load = np.array([900, 500, 1400]) * (1 + 0.3 * peak + self.rng.normal(0, 0.05, 3))

    @staticmethod
    def heuristic(observations: dict) -> dict:
        """Charge at night and drain in the evening."""
        return {
            name: np.array([60.0 * (2 <= hour <= 8) - 60.0 * (14 <= hour <= 20)])
            for name, (hour, *_) in observations.items()
        }


class Inventory(Everyday):
    """Two shops order stock that takes two days to come, for a year of weekly demand."""

    possible_agents = ["north", "south"]
    length, acts = 365, spaces.Box(0, 500, (1,))

    def start(self) -> None:
        self.stock, self.coming = self.rng.uniform(50, 200, 2), np.full((2, 2), 80.0)

    def costs(self, actions: np.ndarray) -> np.ndarray:
        demand = self.rng.poisson(np.array([70, 100]) * (1.5 if self.time % 7 > 4 else 1))
        available = self.stock + self.coming[0]
        self.stock = np.clip(available - demand, 0, 2000)
        self.coming = np.stack([self.coming[1], actions])
        return 6 * actions + 0.4 * self.stock + 9 * np.maximum(demand - available, 0)

    def readings(self) -> list[Any]:
        return [self.time % 7, self.stock, *self.coming]

    @staticmethod
    def heuristic(observations: dict) -> dict:
        """Order up to a fixed level."""
        levels = {"north": 280, "south": 400}
        return {
            name: np.clip([levels[name] - seen[1:].sum()], 0, 500)
            for name, seen in observations.items()
        }


class Traffic(Everyday):
    """Three junctions on an avenue. Each keeps to its timer (0), holds (1) or switches (2).

    A switch stops all cars for a step. The cost is the seconds that cars wait.
    """

    possible_agents = ["west", "centre", "east"]
    length, acts = 360, spaces.Discrete(3)

    def start(self) -> None:
        self.queues = self.rng.integers(0, 10, (2, 3)).astype(float)  # the avenue, the side street
        self.green, self.held = np.zeros(3, int), np.zeros(3)
        self.rates = self.rng.uniform(0.8, 2.2, 4)

    def costs(self, actions: np.ndarray) -> np.ndarray:
        switching = (actions == 2) | ((actions == 0) & (self.held >= 5))
        self.green, self.held = self.green ^ switching, (self.held + 1) * ~switching
        is_open = (np.arange(2)[:, None] == self.green) & ~switching
        leaving = np.minimum(self.queues, 6) * is_open
        arriving = self.rng.poisson(self.rates)
        self.queues += np.stack([[arriving[0], *leaving[0, :2]], arriving[1:]]) - leaving
        self.queues = self.queues.clip(max=80)
        return 10 * self.queues.sum(0)

    def readings(self) -> list[Any]:
        return [*self.queues, self.green, 10 * self.held]

    @staticmethod
    def idle(observations: dict) -> dict:
        return dict.fromkeys(observations, 0)

    @staticmethod
    def heuristic(observations: dict) -> dict:
        """Switch once the green queue is nearly gone and the red one is longer."""
        return {
            name: 2 if seen[int(seen[2])] < min(4, seen[1 - int(seen[2])]) else 1
            for name, seen in observations.items()
        }

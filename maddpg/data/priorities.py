"""Proportional prioritised replay (Schaul et al., 2016)."""

import numpy as np
from pydantic.dataclasses import dataclass

from maddpg.core.checks import CHECKED, Count, Fraction, Positive

BLOCK = 64


@dataclass(config=CHECKED)
class PrioritySettings:
    enabled: bool = False  # sample steps by their TD errors
    alpha: Fraction = 0.6  # the exponent of those errors
    beta: Fraction = 0.4  # the importance exponent; it rises to 1 over `beta_steps`
    beta_steps: Count = 100_000  # the steps in which `beta` reaches 1
    floor: Positive = 1e-3  # added to each error, so that every step can be sampled


class Priorities:
    """A sum tree of two levels: a few array calls serve a whole batch."""

    def __init__(self, capacity: int, settings: PrioritySettings) -> None:
        self.settings = settings
        self.blocks = np.zeros((-(-capacity // BLOCK), BLOCK))
        self.sums = np.zeros(len(self.blocks))
        self.highest = np.ones(1)

    def set(self, rows: np.ndarray, values: np.ndarray | float) -> None:
        self.blocks.reshape(-1)[rows] = values
        touched = rows // BLOCK
        self.sums[touched] = self.blocks[touched].sum(1)  # afresh, so rounding never builds up

    def learn(self, rows: np.ndarray, errors: np.ndarray) -> None:
        values = (np.abs(errors, dtype=float) + self.settings.floor) ** self.settings.alpha
        if np.isfinite(values).all():  # otherwise the trainer is about to stop the run
            self.highest[0] = max(self.highest[0], values.max())
            self.set(rows, values)

    def sample(
        self, count: int, steps: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rows in proportion to their priority, and importance weights with a maximum of 1."""
        beta = np.interp(steps, (0, self.settings.beta_steps), (self.settings.beta, 1))
        edges = self.sums.cumsum()
        strata = (np.arange(count) + rng.random(count)) / count
        blocks = edges.searchsorted(np.minimum(strata, 1 - 1e-12) * edges[-1], side="right")
        within = self.blocks[blocks].cumsum(1)
        offsets = (within > rng.random((count, 1)) * within[:, -1:]).argmax(1)
        values = self.blocks[blocks, offsets]
        return blocks * BLOCK + offsets, ((values.min() / values) ** beta).astype(np.float32)

    def state(self) -> dict:
        return {"blocks": self.blocks, "sums": self.sums, "highest": self.highest}

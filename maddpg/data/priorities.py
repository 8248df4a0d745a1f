"""Proportional prioritised replay (Schaul et al., 2016)."""

import numpy as np

BLOCK = 64


class Priorities:
    """A sum tree of two levels: a few array calls serve a whole batch."""

    def __init__(self, capacity: int, alpha: float, floor: float) -> None:
        self.alpha, self.floor = alpha, floor
        self.blocks = np.zeros((-(-capacity // BLOCK), BLOCK))
        self.sums = np.zeros(len(self.blocks))
        self.highest = np.ones(1)

    def set(self, rows: np.ndarray, values: np.ndarray | float) -> None:
        self.blocks.reshape(-1)[rows] = values
        touched = rows // BLOCK
        self.sums[touched] = self.blocks[touched].sum(1)  # afresh, so rounding never builds up

    def learn(self, rows: np.ndarray, errors: np.ndarray) -> None:
        values = (np.abs(errors, dtype=float) + self.floor) ** self.alpha
        if np.isfinite(values).all():  # otherwise the trainer is about to stop the run
            self.highest[0] = max(self.highest[0], values.max())
            self.set(rows, values)

    def draw(
        self, count: int, beta: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rows in proportion to their priority, and importance weights with a maximum of 1."""
        edges = self.sums.cumsum()
        strata = (np.arange(count) + rng.random(count)) / count
        blocks = edges.searchsorted(np.minimum(strata, 1 - 1e-12) * edges[-1], side="right")
        within = self.blocks[blocks].cumsum(1)
        offsets = (within > rng.random((count, 1)) * within[:, -1:]).argmax(1)
        values = self.blocks[blocks, offsets]
        return blocks * BLOCK + offsets, ((values.min() / values) ** beta).astype(np.float32)

    def state(self) -> dict:
        return {"blocks": self.blocks, "sums": self.sums, "highest": self.highest}

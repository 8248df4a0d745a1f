"""Limits and imitation, as they work on imagined steps."""

from dataclasses import replace
from typing import Any

import numpy as np

from maddpg.data.batch import Batch
from maddpg.data.trajectory import Trajectory
from maddpg.learning.imitation import Imitation, cloning_weight
from maddpg.learning.limits import QLimits
from maddpg.learning.step import Metrics, Nets
from maddpg.model_based.dynamics import Dynamics
from maddpg.model_based.source import GRADIENTS

MARGIN = 0.03  # of a bound, by which it aims below
MEMORY, PRIOR_EPISODES = 1 / 3, 2  # of the calibration: a share of the run, and its first weight
SMOOTHING, PROPORTIONAL, INTEGRAL = 0.3, 1.0, 0.1  # for each unrolling
START, REACH = 2.0, 7.0  # of a multiplier's logarithm, around where a cost weighs as the reward


class ModelLimits(QLimits):
    """The multipliers follow the costs that the model expects, and need not wait for episodes."""

    def build(self) -> None:
        super().build()
        self.excess = np.zeros(len(self.parts))
        self.integral = np.full(len(self.parts), np.nan)
        self.rates = np.full(len(self.parts), np.nan)  # the latest imagined cost of a step
        self.sums = np.zeros((2, len(self.parts)))  # of real steps' costs, and of `rates` then

    def observe(self, trajectory: Trajectory) -> None:
        super().observe(trajectory)
        if not self.learner.horizon or np.isnan(self.rates).any():
            return
        for transition in trajectory:
            assert transition.costs is not None
            costs = transition.costs[self.lagrange.counted]
            self.sums *= np.exp(-len(transition.costs) / (MEMORY * self.context.train.steps))
            self.sums += costs.sum(0), len(costs) * self.rates

    def steer(self, rates: np.ndarray, model: Dynamics) -> np.ndarray:
        """The multipliers, now that an imagined step costs so much on average."""
        lagrange, progress = self.lagrange, self.context.progress
        length = lagrange.length[0] or progress.time_limit or progress.steps / len(lagrange.counted)
        size = np.abs(lagrange.bounds)
        # Real episodes show by how much the model errs. That changes slowly, unlike the policy.
        self.rates[:] = rates
        real, expected = np.abs(self.sums) + PRIOR_EPISODES * size + 1e-300
        level = rates * length * np.clip(real / expected, 0.5, 2)
        over = level + lagrange.allowance - lagrange.bounds + MARGIN * size
        self.excess += SMOOTHING * (over / np.maximum(size, np.abs(over) + 1e-300) - self.excess)
        even = (model.reward_std.mean() / model.cost_std[:, 0]).log().cpu().numpy()
        moved = np.where(
            np.isnan(self.integral), even - START, self.integral + INTEGRAL * self.excess
        )
        self.integral[:] = moved.clip(even - REACH, even + REACH)
        return self.multipliers()

    def multipliers(self) -> np.ndarray:
        return np.nan_to_num(np.exp(self.integral + PROPORTIONAL * self.excess))

    def loss_terms(self, nets: Nets, batch: Batch, *rest: Any) -> Metrics:
        return {} if GRADIENTS in batch.extras else super().loss_terms(nets, batch, *rest)

    def metrics(self) -> dict[str, float]:
        own = zip(self.lagrange.names, self.multipliers().tolist(), strict=True)
        return super().metrics() | {f"price/{k}": x for k, x in own if self.learner.horizon}

    def state(self) -> dict:
        own = {"excess": self.excess, "rates": self.rates, "sums": self.sums}
        return super().state() | own | {"model_integral": self.integral}


class ModelImitation(Imitation):
    """Actors that follow a model go free, unless a validation has found them below their start."""

    def prepare(self, batch: Batch) -> dict:
        extras, progress = super().prepare(batch), self.context.progress
        if GRADIENTS not in batch.extras:
            return extras
        extras["cloning_weight"] -= cloning_weight(replace(progress, setback=0))
        return extras if progress.setback else {}

    def loss_terms(self, nets: Nets, batch: Batch, *rest: Any) -> Metrics:
        if "cloning_weight" not in batch.extras:
            return {}
        if GRADIENTS in batch.extras:  # the expert's actions are for the real observations
            real = batch.observations._replace(features=batch.extras["real_features"])
            batch = batch._replace(observations=real)
        return super().loss_terms(nets, batch, *rest)

"""What can be added to any algorithm: limits, imitation, self-play, curiosity, or your own."""

from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from maddpg.data.returns import ReturnRule
from maddpg.data.trajectory import Trajectory
from maddpg.learning.actors import Policies
from maddpg.learning.step import Metrics, Nets
from maddpg.networks.actor import Actor
from maddpg.networks.observations import Observations
from maddpg.networks.random_generator import RandomGenerator


class AddOn:
    """An algorithm lists their classes in `add_ons`. Every method is optional.

    Most need only the first few, as far as `metrics`.
    """

    name = ""  # in checkpoints; by default, its class's. It replaces an earlier one of this name
    largest_bonus = 0.0  # that `reward_bonus` gives, so that such values do not look diverged

    def __init__(self, learner: Any) -> None:
        """This comes before the algorithm builds its own parts."""
        self.learner, self.settings, self.context = learner, learner.settings, learner.context

    @staticmethod
    def is_wanted(learner: Any) -> bool:
        return True

    def build(self) -> None:
        """Make its state, and add any networks with `self.learner.add`."""

    def observe(self, trajectory: Trajectory) -> None:
        """Take in what has just been played."""

    def prepare(self, batch: Any) -> dict[str, Tensor]:
        """Entries for `batch.extras`, each a scalar or (B, ...). They carry changing numbers."""
        return {}

    def loss_terms(
        self, nets: Nets, batch: Any, policy: Policies | None, noise: RandomGenerator
    ) -> Metrics:
        """(N,) each, as from `Algorithm.losses`. It is compiled with them, so it must be pure.

        `policy` is the actors' on this batch, or None in an update that does not move them.
        """
        return {}

    def state(self) -> dict:
        """The arrays that it changes in place, by name. Networks that it added are saved too."""
        return {}

    def metrics(self) -> dict[str, float]:
        return {}

    def read(self, rows: np.ndarray, rule: ReturnRule, rng: np.random.Generator) -> dict:
        """Extras from these rows of the replay: (B, ...), with the agents side by side."""
        return {}

    def reward_bonus(self, reached: Observations, counts: Tensor) -> Tensor | None:
        """(B, agents) where `counts` is 1, in the critic's units and for a whole horizon."""
        return None

    def shape_advantages(self, advantages: np.ndarray) -> dict[str, np.ndarray]:
        """Change a rollout's (T, E, agents) in place, and give any extras of that shape."""
        return {}

    def standardize(self) -> None:
        """Bring its input statistics up to date, as the critics just have."""

    def after_updates(self) -> None:
        """A round of updates is over."""

    def after_validation(self, costs: dict[str, float]) -> None:
        """A validation has found these mean costs."""

    def policy(self, actors: list[Actor]) -> list[Actor]:
        """The actors that the run evaluates and saves, in place of these."""
        return actors

    def overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(AddOn, hook)

    @cached_property
    def saved_names(self) -> set[str]:
        return set(self.state())

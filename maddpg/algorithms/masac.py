"""Soft actor-critic (Haarnoja et al., 2018) with MADDPG's centralised critics.

It is MADDPG whose actors sample their Boxes too, and whose critics count the entropy to come.
"""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from maddpg.algorithms.maddpg import Maddpg
from maddpg.core.checks import Fraction, NonNegative, Positive
from maddpg.core.schedules import Noise
from maddpg.learning.actors import Policies
from maddpg.learning.effects import BOXES, CHOICES, Needs
from maddpg.learning.step import Nets
from maddpg.networks.distribution import Distribution

SAMPLED = Needs(lambda *_: False, "MASAC's actors sample their own actions")
UNCAPPED = Needs(lambda *_: False, "MASAC's values count all of the entropy")


class Masac(Maddpg):
    draws = "everything"

    class Settings(Maddpg.Settings):
        temperature: Positive = 0.01
        temperature_lr: Positive = 1e-3
        box_entropy: Annotated[float, BOXES] = -1.0  # the target entropy of each number in a Box
        choice_entropy: Annotated[Fraction, CHOICES] = 0.5
        entropy_cap: Annotated[float | None, UNCAPPED] = None
        noise: Annotated[Noise, SAMPLED] = Field(default_factory=Noise)
        target_noise: Annotated[NonNegative, SAMPLED] = 0.0

    def rewards_entropy(self) -> bool:
        return True

    def soft_value(
        self, nets: Nets, values: Tensor, policy: Policies, actions: list[Tensor]
    ) -> Tensor:
        return self.with_entropy(nets, values, policy, actions)

    def target_entropy(self, policy: Distribution) -> Tensor:
        boxes = self.settings.box_entropy * policy.head.continuous.sum()
        return super().target_entropy(policy) + boxes

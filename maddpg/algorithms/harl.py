"""HAPPO, HATD3 (Zhong et al., 2024) and HASAC (Liu et al., 2024).

Each is its simultaneous namesake, with the turns of learning/sequential.py.
"""

from typing import Any, Literal

from torch import Tensor

from maddpg.algorithms.maddpg import Maddpg
from maddpg.algorithms.mappo import MOST_LOG_RATIO, Mappo
from maddpg.algorithms.masac import Masac
from maddpg.data.batch import Extras
from maddpg.data.rollout import Steps
from maddpg.learning.sequential import MOVED, TURN, Sequential, SequentialSettings
from maddpg.learning.step import Metrics, Plan


class Happo(Sequential, Mappo):
    """The critics make all their passes over a rollout, and then each actor makes all of its."""

    class Settings(SequentialSettings, Mappo.Settings):
        share_parameters: bool = False

    def improve(self, minibatches: int) -> bool:
        self.passes(minibatches, ("critic",))
        strayed = [self.passes(minibatches, ("actor",), turn) for turn in self.turns()]
        return any(strayed)

    def reweighted(self, batch: Steps, log_ratios: Tensor) -> Steps:
        """An advantage counts by how much likelier the teammates who have moved made its step."""
        if MOVED not in batch.extras:
            return batch
        moved = (log_ratios.detach() * batch.extras[MOVED][:, None]).sum(0)
        factor = moved.clamp(max=MOST_LOG_RATIO).exp()
        groups = [own._replace(advantages=own.advantages * factor) for own in batch.groups]
        return batch._replace(groups=groups)

    def furthest(self, batch: Steps, kl: Tensor) -> Tensor:
        return (kl * batch.extras.get(TURN, 0)).sum()


class Haddpg(Sequential, Maddpg):
    """An actor climbs its critic among the actions that its teammates' actors choose now.

    With target actors and their noise, which `agent=hatd3` sets, it is HATD3.
    """

    class Settings(SequentialSettings, Maddpg.Settings):
        teammate_actions: Literal["current"] = "current"

    def update(self, plan: Plan, batch: Any) -> Metrics:
        metrics = super().update(plan._replace(phases=(("critic",),)), batch)
        if any("actor" in due for due in plan.phases):
            step = Plan(plan.objective, (("actor",),))
            for turn in self.turns():
                own = batch._replace(extras=Extras(batch.extras | turn))
                metrics = metrics | super().update(step, own)
        return metrics


class Hasac(Haddpg, Masac):
    class Settings(Masac.Settings, Haddpg.Settings):
        teammate_actions: Literal["current"] = "current"

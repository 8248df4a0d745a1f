"""The Multi-Agent Transformer (Wen et al., 2022): MAPPO with one policy for the whole team.

It is not decentralised. Its values come from MAPPO's critic, and not from its encoder.
"""

from typing import Annotated, ClassVar

from maddpg.algorithms.mappo import Mappo
from maddpg.core.errors import refuse_if
from maddpg.learning.effects import CRITIC_LAYERS
from maddpg.learning.settings import Layers


class Mat(Mappo):
    class Settings(Mappo.Settings):
        team_policy: ClassVar[str] = "transformer"

        hidden: Layers = [64]
        critic_hidden: Annotated[Layers | None, CRITIC_LAYERS] = [64, 64]

        def check(self, num_envs: int) -> None:
            super().check(num_envs)
            start = f"agent={self.name} is one network that sees the whole team, so it needs"
            refuse_if(not self.share_parameters, f"{start} agent.share_parameters=true.")
            refuse_if(self.communication != "none", f"{start} no agent.communication.")

"""MAgent2's battle (Zheng et al., 2018), with who won it."""

from typing import Any

from pettingzoo.utils import BaseParallelWrapper

from maddpg.core.errors import require
from maddpg.envs.adapters.older import refuse_options


class Battle(BaseParallelWrapper):
    """The side with more survivors wins. Its keywords are those of MAgent2's `battle_v4`."""

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        battle = require("magent2.environments.battle_v4", "magent")
        super().__init__(battle.parallel_env(render_mode=render_mode, **options))

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        refuse_options(options, "MAgent2")
        return self.env.reset(seed=seed)

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        *outcome, infos = self.env.step(actions)
        if not self.env.agents:
            game: Any = self.env
            red, blue = map(game.env.get_num, game.handles)
            metrics = {"red_wins": red > blue, "blue_wins": blue > red}
            metrics |= {"red_survivors": red, "blue_survivors": blue}
            infos = {name: {"metrics": metrics} for name in infos}
        return *outcome, infos  # type: ignore[return-value]

"""PettingZoo's AEC API. Each turn is a step, in which the other agents wait."""

from typing import Any

from pettingzoo.utils import (
    AssertOutOfBoundsWrapper,
    OrderEnforcingWrapper,
    TerminateIllegalWrapper,
)

from maddpg.core.errors import EnvError
from maddpg.envs.adapters import older
from maddpg.envs.adapters.base import Adapter, Result
from maddpg.envs.costs import read_once

CHECKS = OrderEnforcingWrapper, AssertOutOfBoundsWrapper, TerminateIllegalWrapper


class Turns(Adapter):
    convention = "PettingZoo's turn-based AEC API"

    def __init__(self, env: Any, render_mode: str | None) -> None:
        super().__init__(env, env.possible_agents, render_mode)
        # PettingZoo's checking wrappers pass each attribute on, at more cost than a move has.
        self._game, self._pays = env, False
        while type(self._game) in CHECKS:
            self._game = self._game.env

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self._reset(seed, options)
        self.older_api |= not hasattr(self.env, "terminations")
        self.agents = [key := self.env.agent_selection]
        return {key: self.env.observe(key)}, self._with_masks(
            self._infos(read_once(self.env.infos))
        )

    def step(self, actions: dict) -> Result:
        env = self._game
        self.env.step(actions[self.agents[0]])
        # `rewards` holds this turn's alone, so each is counted once and when it is paid.
        rewards, infos = self._numbers(env.rewards), self._infos(read_once(env.infos))
        if not self._pays:
            self._pays = any(rewards.values())
            if not self._pays and any(getattr(env, "_cumulative_rewards", {}).values()):
                raise EnvError(
                    "step() writes _cumulative_rewards but not rewards. Put each turn's rewards in "
                    "self.rewards, then call self._accumulate_rewards()."
                )
        terminated, truncated = self._flags()
        observations, plays_on = {}, bool(env.agents)
        if any(terminated.values()) or any(truncated.values()):
            # Their empty turns will remove them from these dicts.
            rewards, terminated, truncated, infos = map(
                dict, (rewards, terminated, truncated, infos)
            )
            observations = {key: env.observe(key) for key, cut in truncated.items() if cut}
            plays_on = self._retire(terminated, truncated)
        self.agents = [env.agent_selection] if plays_on else []
        for key in self.agents:
            observations[key] = self.env.observe(key)
        return observations, rewards, terminated, truncated, self._with_masks(infos)

    def waiting(self) -> dict:
        return {key: self.env.observe(key) for key in self.env.agents if key not in self.agents}

    def _flags(self) -> tuple[dict, dict]:
        if self.older_api and not hasattr(self.env, "terminations"):
            return older.split_dones(self.env.dones, self.env.infos)
        return self._game.terminations, self._game.truncations

    def _retire(self, terminated: dict, truncated: dict) -> bool:
        """Take the empty turns of those who are done. Returns whether anyone plays on."""
        env, done = self._game, {k for flags in (terminated, truncated) for k in flags if flags[k]}
        for _ in range(len(self.possible_agents) + 1):
            if done.issuperset(env.agents):
                return False
            if env.agent_selection not in done:
                return True
            self.env.step(None)
        raise EnvError(
            f"'{env.agent_selection}' is done, but step(None) does not pass the turn on."
        )

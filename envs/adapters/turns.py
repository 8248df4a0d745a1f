"""PettingZoo's AEC API. A step is a turn, in which the other agents wait, or a whole cycle."""

import pickle
from typing import Any

import numpy as np
from pettingzoo.utils import (
    AssertOutOfBoundsWrapper,
    OrderEnforcingWrapper,
    TerminateIllegalWrapper,
)

from maddpg.core.errors import EnvError
from maddpg.core.spaces.layout import Agent
from maddpg.envs.adapters import older
from maddpg.envs.adapters.base import Adapter, Result
from maddpg.envs.costs import read_once

CHECKS = OrderEnforcingWrapper, AssertOutOfBoundsWrapper, TerminateIllegalWrapper
TRIED_CYCLES, TRIED_TURNS = 3, 300  # of a claim that agents can act at once; if it is in doubt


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
        self.agents = self._movers()
        observations = {key: self.env.observe(key) for key in self.agents}
        return observations, self._with_masks(self._read_infos())

    def step(self, actions: dict) -> Result:
        env = self._game
        rewards, infos = self._play(self._allowed(actions)), self._read_infos()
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
            observations = {key: self.env.observe(key) for key in self._shown_last(truncated)}
            plays_on = self._retire(terminated, truncated)
        self.agents = self._movers() if plays_on else []
        observations |= {key: self.env.observe(key) for key in self.agents}
        return observations, rewards, terminated, truncated, self._with_masks(infos)

    def waiting(self) -> dict:
        return {key: self.env.observe(key) for key in self.env.agents if key not in self.agents}

    def _movers(self) -> list:
        return [self._game.agent_selection]

    def _play(self, actions: dict) -> dict:
        self.env.step(actions[self._game.agent_selection])
        # `rewards` holds this turn's alone, so each is counted once and when it is paid.
        return self._numbers(self._game.rewards)

    def _read_infos(self) -> dict:
        return read_once(self._infos(self._game.infos), self._game.infos)

    def _shown_last(self, truncated: dict) -> list:
        return [key for key, cut in truncated.items() if cut]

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


class Cycles(Turns):
    """With `is_parallelizable`, all choose at once. The episode may end before all have moved."""

    convention = "PettingZoo's AEC API, whose agents can act at once"

    def _movers(self) -> list:
        return [key for key in self._game.agents if not self._is_done(key)]

    def _play(self, actions: dict) -> dict:
        game, left = self._game, {key: actions[key] for key in self.agents}
        rewards: dict = {}
        while (mover := game.agent_selection) in left and not self._is_done(mover):
            for key, reward in super()._play({mover: left.pop(mover)}).items():
                rewards[key] = rewards.get(key, 0) + reward
        if missed := [key for key in left if not self._is_done(key)]:
            raise EnvError(
                f"The turn went to '{mover}' before '{missed[0]}' had moved, so these agents "
                "cannot act at once. Remove is_parallelizable from the environment's metadata."
            )
        return rewards

    def _read_infos(self) -> dict:
        return dict(self._infos(self._game.infos))

    def _shown_last(self, truncated: dict) -> list:
        return [key for key in self._game.agents if self._is_done(key)]

    def _is_done(self, key: Any) -> bool:
        return any(flags.get(key, True) for flags in self._flags())


def breaks_cycles(env: Turns) -> bool:
    """Whether random play shows a turn out of order, an end within a cycle, or a stale mask."""
    game, rng, in_doubt = env.env, np.random.default_rng(0), False
    agents = {k: Agent(str(k), env.observation_space(k), x) for k, x in env.action_spaces.items()}

    def view(key: Any) -> tuple[bytes, Any]:
        mask = agents[key].mask(seen := game.observe(key), game.infos.get(key))
        return pickle.dumps(seen), mask and mask.allowed.tolist()

    for cycle in range(max(TRIED_CYCLES, TRIED_TURNS // len(agents))):
        if cycle == TRIED_CYCLES and not in_doubt:
            break
        if not env.agents:
            env.reset(seed=cycle)
        for key, (seen, mask) in {key: view(key) for key in game.agents}.items():
            if env.agents != [key] or (now := view(key))[1] != mask:
                return True
            in_doubt |= now[0] != seen  # an earlier move of this cycle shows
            env.step({key: agents[key].random_action(rng, game.observe(key), game.infos.get(key))})
    return False

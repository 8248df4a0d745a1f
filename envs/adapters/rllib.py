"""RLlib's `MultiAgentEnv`: whoever is given an observation acts next, and "__all__" ends it."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from maddpg.core.errors import EnvError
from maddpg.envs.adapters import older
from maddpg.envs.adapters.base import ALL, Adapter, Result, attribute, end_all, has_slots
from maddpg.envs.costs import add_costs, with_costs

MAX_EMPTY_STEPS = 10_000  # in a row, in which nobody acts
FIRST_WAIT = 1000  # of those, for a first return: some never set "__all__"


def agents_of(env: Any) -> list:
    """Versions of RLlib, and their users, each list the agents in a different place."""
    for name in ("possible_agents", "_agent_ids", "observation_spaces", "action_spaces", "agents"):
        held = getattr(older.innermost(env), name, None)
        if held and isinstance(held, list if name == "agents" else Mapping | list | tuple | set):
            keys = sorted(held, key=str) if isinstance(held, set) else list(held)
            if all(isinstance(key, str | int) or name == "possible_agents" for key in keys):
                return keys
    first = list(older.with_info(older.resetter(env)(0, None))[0])
    declared = older.upgrade_space(attribute(env, "action_space"))
    keys = list(declared) if isinstance(declared, Mapping) else []
    return keys if set(first) <= set(keys) else first


class Rllib(Adapter):
    convention, is_guess = "RLlib's MultiAgentEnv", True

    def __init__(self, env: Any, render_mode: str | None) -> None:
        super().__init__(
            env, env.possible_agents if has_slots(env) else agents_of(env), render_mode
        )
        self._latest: dict = {}  # the observation of each agent that is in the world
        self._ahead: Result | None = None  # the step at which agents come back
        self._patience, self._is_open = FIRST_WAIT, False

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        observations, infos = self._read_reset(self._reset(seed, options))
        self.agents, self._latest, self.goes_on = list(observations), dict(observations), False
        if not self.agents:
            raise EnvError("reset() gave no observations. Give one to each agent that starts.")
        return observations, self._with_masks(infos)

    def step(self, actions: dict) -> Result:
        if self.goes_on and self._ahead:
            self.goes_on, self.agents = False, list(self._latest)
            return *self._ahead[:4], self._with_masks(self._ahead[4])
        observations, paid, terminated, truncated, infos = self._step(actions)
        rewards, empty_steps = {**dict.fromkeys(actions, 0.0), **paid}, 0
        while self._latest and not self.agents:  # the world moves on until someone must act
            if (empty_steps := empty_steps + 1) > MAX_EMPTY_STEPS:
                raise EnvError(
                    f"Nobody was given an observation for {MAX_EMPTY_STEPS:,} steps. End the "
                    'episode with terminateds["__all__"] or truncateds["__all__"].'
                )
            spent = add_costs({}, infos)  # a copy, since the environment may reuse its infos
            seen, paid, ended, cut, notes = self._step({})
            rewards |= {key: rewards.get(key, 0) + reward for key, reward in paid.items()}
            observations = {**observations, **seen}
            infos = add_costs({**with_costs(infos, dict.fromkeys(spent)), **notes}, spent)
            terminated |= {key: True for key in ended if ended[key]}
            truncated |= {key: True for key in cut if cut[key]}
        if not self._latest and self._is_open:
            # The environment may reuse what it gave.
            observations, terminated, truncated, infos = deepcopy(
                (observations, terminated, truncated, infos)
            )
            self._await_return(rewards)
        return observations, rewards, terminated, truncated, self._with_masks(infos)

    def _await_return(self, rewards: dict) -> None:
        """All have ended, but "__all__" is false. Play on until one is back."""
        try:
            for _ in range(self._patience):
                self._ahead = self._step({})
                if self._latest:
                    self.goes_on, self.agents, self._patience = True, [], MAX_EMPTY_STEPS
                    return
                if self._patience == MAX_EMPTY_STEPS or not self._is_open:
                    rewards |= {k: rewards.get(k, 0) + x for k, x in self._ahead[1].items()}
                if not self._is_open:
                    return
        except Exception:
            if self._patience == MAX_EMPTY_STEPS:
                raise
        self._patience = 0  # it meant the end

    def waiting(self) -> dict:
        return {key: seen for key, seen in self._latest.items() if key not in self.agents}

    def _step(self, actions: dict) -> Result:
        observations, rewards, terminated, truncated, infos = self._read_step(
            self.env.step(self._allowed(actions))
        )
        latest = {**self._latest, **observations}
        self._is_open = ALL in terminated and not (terminated[ALL] or truncated.get(ALL))
        terminated, truncated = end_all(terminated, truncated, latest)
        if not (any(terminated.values()) or any(truncated.values())):
            self._latest, self.agents = latest, list(observations)
            return observations, rewards, terminated, truncated, infos
        self._latest = {
            key: seen
            for key, seen in latest.items()
            if not (terminated.get(key) or truncated.get(key))
        }
        self.agents = [key for key in observations if key in self._latest]
        # One who is cut off while it waits is valued by what it saw last.
        cut_off = {key: seen for key, seen in latest.items() if truncated.get(key)}
        if not observations:  # what they saw before they acted is no last observation
            cut_off = {key: seen for key, seen in cut_off.items() if key not in actions}
        return {**cut_off, **observations}, rewards, terminated, truncated, infos

    def _declared(self, kind: str, key: Any) -> Any:
        own = getattr(type(self.env), f"get_{kind}_space", None)
        if own is not None and not own.__module__.startswith("ray."):
            return own(self.env, key)
        return super()._declared(kind, key)

"""Which convention an environment follows."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial, wraps
from typing import Any, TypeVar

import gymnasium
from gymnasium import spaces
from pettingzoo import ParallelEnv

from maddpg.core.errors import EnvError, MaddpgError, refuse_if
from maddpg.core.spaces.actions import with_range
from maddpg.envs.adapters import older
from maddpg.envs.adapters.base import Adapter, attribute, idle_action, is_a
from maddpg.envs.adapters.parallel import Parallel
from maddpg.envs.adapters.rllib import Rllib
from maddpg.envs.adapters.single import TeamOfOne
from maddpg.envs.adapters.sketch import sketch
from maddpg.envs.adapters.slots import Slots
from maddpg.envs.adapters.smac import Epymarl, Harl, Seeder, is_harl
from maddpg.envs.adapters.tuples import Tuples, entries
from maddpg.envs.adapters.turns import Cycles, Turns, breaks_cycles
from maddpg.envs.config import EnvConfig

AnyAdapter = TypeVar("AnyAdapter", bound=Adapter)
EPYMARL = ("get_obs", "get_state", "get_avail_actions")


def adapt(env: Any, config: EnvConfig, render_mode: str | None) -> Adapter:
    env = SpacesAlone(env) if _has_spaces_alone(env) else env
    listed = config.scenarios.options
    if config.options or (listed and hasattr(env, "reset") and older.takes(env.reset, "options")):
        _give_options(env, config.options, listed[0] if listed else {})
    convention = _convention(env, config)
    if config.max_agents:
        # Spaces that serve every name look like a single agent's, and Slots checks which it is.
        convention = Rllib if convention is TeamOfOne else convention
        refuse_if(
            convention not in (Parallel, Rllib),
            "env.max_agents needs PettingZoo's parallel API or RLlib's, which name the agents.",
        )
        env = Slots(env, config, lists_agents=convention is Parallel)
    return _ranged(convention(env, render_mode), config)


def _ranged(adapter: AnyAdapter, config: EnvConfig) -> AnyAdapter:
    adapter.action_spaces = with_range(adapter.action_spaces, config.action_range)
    return adapter


def _give_options(env: Any, usual: Mapping[str, Any], scenario: Mapping[str, Any]) -> None:
    """To the environment's own `reset`, so that no call of it can miss them.

    Adapters and wrappers reset it to see how it works. Those calls get the `scenario`.
    """
    reset = getattr(env, "reset", None)
    if reset is None or not older.takes(reset, "options"):
        raise MaddpgError("env.options needs a reset() that takes options=. Use env.kwargs.")

    @wraps(reset)
    def with_options(*arguments: Any, options: dict | None = None, **keywords: Any) -> Any:
        given = {**usual, **(scenario if options is None else options)}
        return reset(*arguments, options=deepcopy(given) or None, **keywords)

    env.reset = with_options


class SpacesAlone:
    """Enough to learn from a table of steps."""

    def __init__(self, described: Any) -> None:
        self._described = described

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "unwrapped":
            raise AttributeError(name)
        return getattr(self._described, name)

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError("it has no step(), so it serves only init=TABLE train.steps=0")

    step = reset


def _has_spaces_alone(env: Any) -> bool:
    bare = not hasattr(env, "step") or getattr(type(env), "step", None) is gymnasium.Env.step
    return bare and (hasattr(env, "action_space") or hasattr(env, "action_spaces"))


def _convention(env: Any, config: EnvConfig) -> Callable[[Any, str | None], Adapter]:
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise EnvError(
            f"env.id gave a {type(env).__name__}. It must give an environment with reset() and "
            "step(): see docs/your-environment.md."
        )
    if is_harl(env, reset := Seeder(env)):  # its SMAC has EPyMARL's methods too
        return partial(Harl, reset=reset)
    sized = hasattr(env, "get_env_info") or hasattr(env, "get_total_actions")
    if sized and all(hasattr(env, name) for name in EPYMARL) and not isinstance(env, ParallelEnv):
        return Epymarl
    if hasattr(env, "agent_iter"):
        return Cycles if _acts_at_once(env, config) else Turns
    if isinstance(env, ParallelEnv) or callable(getattr(env, "observation_space", None)):
        return Parallel
    inner = older.innermost(env)
    # The first particle tasks, whose spaces are in a list, took RLlib's name too.
    if is_a(inner, "MultiAgentEnv") and not isinstance(entries(env, "action"), list):
        return Rllib
    if isinstance(attribute(env, "observation_spaces"), Mapping):
        return Rllib
    seen, done = entries(env, "observation"), entries(env, "action")
    paired = seen is not None and done is not None and len(seen) == len(done)
    if config.tuple_of == "agents" and not paired:
        raise MaddpgError("env.tuple_of=agents needs Tuple spaces with as many actions as views.")
    if paired and _entries_are_agents(env, config):
        return Tuples
    if attribute(env, "possible_agents") or getattr(inner, "_agent_ids", None) or _pays_by_key(env):
        return Rllib
    if getattr(env, "action_space", None) is None:
        raise EnvError(
            f"env.id gave a {type(env).__name__} with no spaces. Define observation_space and "
            f"action_space. {sketch(env)}"
        )
    return TeamOfOne


def _acts_at_once(env: Any, config: EnvConfig) -> bool:
    """Some turn-based games have copied `is_parallelizable` from an example."""
    if claimed := bool(getattr(env, "metadata", {}).get("is_parallelizable")):
        with suppress(Exception):  # its faults are left for training
            return not breaks_cycles(_ranged(Turns(env, None), config))
    return claimed


def _entries_are_agents(env: Any, config: EnvConfig) -> bool:
    """One agent may have Tuples too. An environment tells by a count of agents, or its rewards."""
    held = entries(env, "action")
    if not isinstance(held, spaces.Tuple) or config.tuple_of == "agents":
        return True
    if config.tuple_of == "parts" or len(held) == 1:
        return False
    counts = [attribute(env, name) for name in ("n_agents", "num_agents", "controlled_vehicles")]
    if any((len(n) if isinstance(n, list) else n) == len(held) for n in counts):
        return True
    adapter = Tuples(env, None)
    with suppress(Exception):  # it breaks that convention, so it follows the other
        next(_ranged(adapter, config).random_steps(0))
    return adapter.pays_each


def _pays_by_key(env: Any) -> bool:
    """Dict spaces with the same keys are by agent if the rewards are."""
    seen, done = (
        older.upgrade_space(getattr(env, f"{kind}_space", None))
        for kind in ("observation", "action")
    )
    if isinstance(seen, Mapping) and isinstance(done, Mapping) and set(seen) == set(done):
        with suppress(Exception):
            first = older.with_info(older.resetter(env)(0, None))[0]
            actions = {key: idle_action(older.upgrade_space(done[key])) for key in first}
            return isinstance(env.step(actions)[1], Mapping)
    return False

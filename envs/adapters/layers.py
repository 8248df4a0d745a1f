"""Looking through a stack of wrappers, of any library, for the masks that it does not pass on."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from gymnasium import Space
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from maddpg.core.spaces.masks import MASK_KEYS
from maddpg.envs.adapters import older

MASK_SOURCES = ("action_masks", "action_mask", "get_action_mask", "get_avail_actions")


def layers(env: Any, held_too: bool = False) -> list[Any]:
    """`env` and all that it wraps, outermost first.

    With `held_too`, also a simulator that the innermost holds, which may number actions otherwise.
    """
    found = [env]
    while held_too or getattr(env, "unwrapped", None) is not env:
        held = (getattr(env, "__dict__", {}).get(name) for name in ("env", "aec_env", "_env"))
        env = next((each for each in held if hasattr(each, "step")), older.innermost(env))
        if any(env is layer for layer in found):
            break
        found.append(env)
    return found


def mask_method(env: Any) -> tuple[Callable[..., Any], int, bool] | None:
    """The outermost method or property that gives masks.

    With it come its number of arguments, and whether it is a wrapper's.
    """
    for layer in (stack := layers(env)):
        in_wrapper = layer is not stack[-1]
        is_vector = isinstance(layer, SyncVectorEnv | AsyncVectorEnv)
        for name in MASK_SOURCES:
            own = inspect.getattr_static(layer, name, None)
            if isinstance(own, property):
                return partial(getattr, layer, name), 0, in_wrapper
            if (own is not None or not in_wrapper) and callable(method := getattr(layer, name, 0)):
                required = sum(
                    p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
                    for p in inspect.signature(method).parameters.values()
                )
                if required < 2:
                    return method, required, in_wrapper
            elif is_vector and layer.call("has_wrapper_attr", name)[0]:
                return partial(layer.call, name), 0, True
    return None


def hidden_observations(env: Any, agent: Any) -> Callable[[], Any] | None:
    """Gives the latest observations of a layer whose masks a wrapper flattens or drops."""
    if len(stack := layers(env)) == 1 or _declares_mask(env, agent):
        return None
    layer = next((layer for layer in stack[1:] if _declares_mask(layer, agent)), None)
    if layer is None:
        return None
    if hasattr(layer, "agent_iter"):
        return lambda: {key: layer.observe(key) for key in layer.agents}
    tap = _Tap(layer)
    layer.reset, layer.step = tap.reset, tap.step
    return lambda: tap.latest


def mask_in(value: Any) -> Any:
    """The mask in an observation or in its space, at any depth, or None."""
    return next(_masks_in(value), None)


def _masks_in(value: Any) -> Iterator[Any]:
    if isinstance(value, Space):
        value = getattr(value, "spaces", None)
    if isinstance(value, Mapping):
        yield from (value[key] for key in MASK_KEYS if key in value)
        value = tuple(value.values())
    for part in value if isinstance(value, tuple | list) else ():
        yield from _masks_in(part)


def _declares_mask(layer: Any, agent: Any) -> bool:
    space = getattr(layer, "observation_space", None)
    if callable(space):
        space = space(agent) if agent in getattr(layer, "possible_agents", ()) else None
    return mask_in(older.upgrade_space(space)) is not None


class _Tap:
    def __init__(self, env: Any) -> None:
        self._reset, self._step = env.reset, env.step
        self.latest: Any = None

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        result = self._reset(*arguments, **keywords)
        self.latest = result[0] if isinstance(result, tuple) and len(result) == 2 else result
        return result

    def step(self, action: Any) -> Any:
        self.latest = (result := self._step(action))[0]
        return result

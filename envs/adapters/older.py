"""The API before Gymnasium, which an environment of any convention may follow."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from typing import Any

from gymnasium import Space, spaces

from maddpg.core.errors import refuse_if

API_TEST = {"options": 1}  # what PettingZoo's own test gives every environment


def innermost(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def takes(method: Callable[..., Any], keyword: str) -> bool:
    parameters = inspect.signature(method).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def upgrade_space(space: Any) -> Any:
    """A space from `gym` as Gymnasium's. Anything else is left as it is."""
    if isinstance(space, Space):
        return space
    kinds = {kind.__name__ for kind in type(space).__mro__ if kind.__module__.startswith("gym.")}
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec, space.dtype)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Tuple" in kinds:
        return spaces.Tuple(map(upgrade_space, space.spaces))
    if "Dict" in kinds:
        return spaces.Dict([(key, upgrade_space(child)) for key, child in space.spaces.items()])
    return space


def refuse_options(options: dict | None, where: str) -> None:
    refuse_if(
        options and options != API_TEST,
        f"The options {options!r:.80} cannot reach {where}: that needs a reset() that takes "
        "options=. Use env.kwargs, or seeds for scenarios.",
    )


def resetter(env: Any) -> Callable[[int | None, dict | None], Any]:
    """`reset`, with the seed given wherever the environment takes it."""
    inner = innermost(env)
    seeded, optional = (
        takes(env.reset, "seed") and takes(inner.reset, "seed"),
        takes(env.reset, "options"),
    )
    declared = seeded and "seed" in inspect.signature(inner.reset).parameters

    def reset(seed: int | None, options: dict | None) -> Any:
        if not optional:
            refuse_options(options, type(inner).__name__)
        keywords = {"options": deepcopy(options)} if optional and options is not None else {}
        if seed is not None and not declared:
            # A reset(**kwargs) may drop its seed, as in Multi-Agent MuJoCo, so seed() is tried too.
            with suppress(Exception) if seeded else nullcontext():
                give_seed(env, seed)
        if seeded:
            with _unless_seedless():
                return env.reset(seed=seed, **keywords)
        return env.reset(**keywords)

    return reset


def give_seed(env: Any, seed: int | None) -> None:
    if _takes_a_seed(getattr(env, "seed", None)):
        with suppress(NotImplementedError), _unless_seedless():
            env.seed(seed)


@contextmanager
def _unless_seedless() -> Iterator[None]:
    """EPyMARL's wrappers pass a seed on to SMAC's `seed()`, which takes none."""
    try:
        yield
    except TypeError as error:
        if "seed() takes" not in str(error):
            raise


def _takes_a_seed(method: Any) -> bool:
    """SMAC's `seed()` only returns its own."""
    with suppress(ValueError):  # native code may have no signature
        return callable(method) and bool(inspect.signature(method).parameters)
    return True


def with_info(result: Any, second: Any = None) -> tuple[Any, Any]:
    """What `reset` gave, as observations and infos.

    Bare observations can be a pair too. Then `second` is the space of the later one.
    """
    if not isinstance(result, tuple | list) or len(result) != 2:
        return result, {}
    info = result[1]
    if isinstance(second, spaces.Dict) and hasattr(info, "keys"):
        is_info = not all(key in info for key in second)
    elif isinstance(info, tuple | list) and not isinstance(second, spaces.Tuple):
        is_info = all(hasattr(each, "keys") for each in info)
    else:
        is_info = info is None or hasattr(info, "keys")
    return (result[0], info) if is_info else (result, {})


def split_dones(dones: dict, infos: dict) -> tuple[dict, dict]:
    """Terminations and truncations. Gym and Unity each mark a time limit in the info."""

    def timed_out(info: Any) -> bool:
        return bool(info and (info.get("TimeLimit.truncated") or info.get("interrupted")))

    truncated = {key: bool(done) and timed_out(infos.get(key)) for key, done in dones.items()}
    if dones.get("__all__"):
        truncated["__all__"] = any(map(timed_out, infos.values()))
    return {key: bool(done) and not truncated[key] for key, done in dones.items()}, truncated


def render(env: Any, mode: str | None) -> Any:
    """Older environments take the mode here, and not when they are built."""
    if mode and "mode" in inspect.signature(innermost(env).render).parameters:
        return innermost(env).render(mode=mode)
    return env.render()

"""From an `env.id` to the callable that builds it."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
import pettingzoo
from pettingzoo.env_registry.exceptions import FailedToImport

from maddpg.core.errors import MaddpgError, install_hint, require, suggest

Builder = Callable[..., Any]

BUILT_IN = {
    "tennis": "maddpg.envs.tasks.tennis:Tennis",
    "tennis_versus": "maddpg.envs.tasks.tennis:TennisVersus",
    "reacher": "maddpg.envs.tasks.reacher:Reacher",
}
importing = ContextVar("importing", default="")  # the user's file or module, while it runs


def is_code(env_id: str | None) -> bool:
    """Whether building `env_id` imports something that the id itself names."""
    return ":" in (env_id or "")


def short_name(env_id: str) -> str:
    """The same for `./envs/maze.py:make` and `envs.maze:make`."""
    return re.sub(r"^[^:]*[./]", "", env_id.replace(".py:", ":")) if is_code(env_id) else env_id


def unversioned(env_id: str) -> str:
    return re.sub(r"[-_]v\d+$", "", env_id)


def find(env_id: str | None) -> Builder:
    if not env_id:
        raise MaddpgError("env.id is missing. Pass an id such as env.id=my_env.py:make.")
    if env_id in BUILT_IN or is_code(env_id):
        return _load_callable(BUILT_IN.get(env_id, env_id))
    family, _, name = env_id.partition("/")
    if family == "vmas":
        return partial(_load_callable("maddpg.envs.adapters.vmas:VmasEnv"), name)
    if family == "mamujoco":
        mamujoco = require("gymnasium_robotics.envs.multiagent_mujoco.mamujoco_v1", "mujoco")
        return partial(mamujoco.parallel_env, name)
    if family == "mpe":
        require("mpe2", "mpe")
    if family == "ALE" or "NoFrameskip" in env_id:
        require("ale_py", "atari")
        require("cv2", "atari")
        return partial(_make_atari, env_id)
    known = [*BUILT_IN, *gymnasium.registry]
    for kind, registry in (
        ("parallel", pettingzoo.parallel_registry),
        ("aec", pettingzoo.aec_registry),
    ):
        ids = [*registry, *map(unversioned, registry)]
        if env_id in ids:
            return partial(_make_pettingzoo, kind, env_id)
        known += ids
    if env_id in gymnasium.registry:
        return partial(_make_gymnasium, env_id)
    hint = f"Name its callable: {env_id}:make." if env_id.endswith(".py") else None
    raise MaddpgError(f"Unknown env.id '{env_id}'. {hint or suggest(env_id, known)}")


def _make_gymnasium(env_id: str, /, **kwargs: Any) -> Any:
    return gymnasium.make(env_id, **kwargs)


def _make_atari(env_id: str, /, terminal_on_life_loss: bool = False, **kwargs: Any) -> Any:
    env = gymnasium.make(env_id, frameskip=kwargs.pop("frameskip", 1), **kwargs)
    return gymnasium.wrappers.AtariPreprocessing(env, terminal_on_life_loss=terminal_on_life_loss)


def _make_pettingzoo(kind: Any, env_id: str, /, **kwargs: Any) -> Any:
    family = env_id.partition("/")[0]
    if family == "atari":
        roms = Path(require("ale_py", "atari").__file__ or "").parent
        kwargs.setdefault("auto_rom_install_path", str(roms))
    try:
        return pettingzoo.make(kind, env_id, **kwargs)
    except FailedToImport as error:
        ours = family in ("sisl", "butterfly", "atari")
        message = f"{env_id} needs more: {error.__cause__}. {install_hint(family)}"
        raise MaddpgError(message if ours else str(error)) from error


def _load_callable(env_id: str) -> Builder:
    source, _, name = env_id.rpartition(":")
    target: Any = _import(source)
    if name in gymnasium.registry:  # Gymnasium's own "module:Name-v0"
        return partial(_make_gymnasium, name)
    for part in name.split("."):
        if not hasattr(target, part):
            public = [n for n in dir(target) if callable(getattr(target, n)) and n[0] != "_"]
            raise MaddpgError(f"env.id: {source} has no '{part}'. {suggest(part, public)}")
        target = getattr(target, part)
    if not callable(target):
        raise MaddpgError(
            f"env.id: {env_id} is not a function or class that builds an environment."
        )
    return target


def _import(source: str) -> ModuleType:
    token = importing.set(source)
    try:
        if source.endswith(".py"):
            return _load_file(Path(source).expanduser().resolve())
        if "" not in sys.path:
            sys.path.append("")  # scripts and console commands do not see the working folder
        return importlib.import_module(source)
    finally:
        importing.reset(token)


@cache
def _load_file(file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_maddpg_env_{file.stem}", file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise MaddpgError(f"env.id: there is no file {file}.")
    sys.path.append(str(file.parent))  # so that it can import its neighbours
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

"""From an `env.id` to the callable that builds it."""

import difflib
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import pettingzoo
from pettingzoo.env_registry.exceptions import FailedToImport

from maddpg.core import code, presets
from maddpg.core.errors import MaddpgError, install_hint, require, suggest

Builder = Callable[..., Any]

BUILT_IN = {
    "tennis": "maddpg.envs.tasks.tennis:Tennis",
    "tennis_versus": "maddpg.envs.tasks.tennis:TennisVersus",
    "reacher": "maddpg.envs.tasks.reacher:Reacher",
    "citylearn": "maddpg.envs.tasks.citylearn:District",
    "deception": "maddpg.envs.tasks.particles.tasks:Deception",
    "magent/battle": "maddpg.envs.tasks.battle:Battle",
}
BUILT_IN_RULES = ("maddpg.envs.tasks.citylearn:rule",)  # a stored run may name these unasked
FAMILIES = {  # each takes what follows the slash
    "vmas": "maddpg.envs.adapters.vmas:VmasEnv",
    "openspiel": "maddpg.envs.adapters.openspiel:OpenSpiel",
    "sumo": "maddpg.envs.tasks.signals:Signals",
}
# Gymnasium's checker refuses a reward for each agent. `check_env` is ours.
UNCHECKED: dict[str, Any] = {"disable_env_checker": True}


def unversioned(env_id: str) -> str:
    return re.sub(r"[-_]v\d+$", "", env_id)


def find(env_id: str | None) -> Builder:
    if not env_id:
        raise MaddpgError("env.id is missing. Pass an id such as env.id=my_env.py:make.")
    if env_id in BUILT_IN or code.is_code(env_id):
        return _load_callable(BUILT_IN.get(env_id, env_id))
    family, _, name = env_id.partition("/")
    if family in FAMILIES:
        return partial(_load_callable(FAMILIES[family]), name)
    if family == "mamujoco":
        require("gymnasium_robotics", "mujoco")
        return partial(_load_callable("maddpg.envs.tasks.mamujoco:make"), name)
    if family == "mpe":
        require("mpe2", "mpe")
    if env_id.startswith(("Foraging-", "rware-")):
        require("rware" if env_id.startswith("rware") else "lbforaging", "grids")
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
        return partial(gymnasium.make, env_id, **UNCHECKED)
    raise MaddpgError(f"Unknown env.id '{env_id}'. {_hint(env_id, known)}")


def _hint(env_id: str, ids: list[str]) -> str:
    if env_id.endswith(".py"):
        return f"Name its callable: {env_id}:make."
    ours = set(presets.names("env")) - set(ids)
    nearest = difflib.get_close_matches(env_id, [*ids, *ours], n=1)
    if nearest and nearest[0] in ours:
        return f"Did you mean the preset '{nearest[0]}'? Choose it with env={nearest[0]}."
    return suggest(env_id, ids)


def _make_gym(env_id: str, /, render_mode: str | None = None, **kwargs: Any) -> Any:
    return sys.modules["gym"].make(env_id, **UNCHECKED | kwargs)


def _make_atari(env_id: str, /, terminal_on_life_loss: bool = False, **kwargs: Any) -> Any:
    if kwargs.get("obs_type") == "ram":  # AtariPreprocessing reads the screen
        if terminal_on_life_loss:
            raise MaddpgError("env.kwargs.terminal_on_life_loss cannot be used with obs_type=ram.")
        return gymnasium.make(env_id, **kwargs)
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
        ours = family in ("sisl", "butterfly", "atari", "classic")
        message = f"{env_id} needs more: {error.__cause__}. {install_hint(family)}"
        raise MaddpgError(message if ours else str(error)) from error


def _load_callable(env_id: str) -> Builder:
    source, _, name = env_id.rpartition(":")
    if source:
        code.load_module(source, "env.id")  # it may register `name`
    if name in gymnasium.registry and source != "gym":  # Gymnasium's own "module:Name-v0"
        return partial(gymnasium.make, name, **UNCHECKED)
    if "gym" in sys.modules and name in sys.modules["gym"].envs.registry:
        return partial(_make_gym, name)
    target = code.load(env_id, "env.id")
    if not callable(target):
        raise MaddpgError(
            f"env.id: {env_id} is not a function or class that builds an environment."
        )
    return target

"""Loading the code that a user names as `file.py:name` or `module:name`.

Its folder never joins `sys.path`. Libraries try many imports that may fail, such as `winreg`, and
would run any file of that name in a folder that came from someone else.
"""

import importlib
import importlib.util
import inspect
import re
import sys
from contextvars import ContextVar
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from maddpg.core.errors import MaddpgError, describe, suggest
from maddpg.core.files import expanded

importing = ContextVar("importing", default="")  # the user's file or module, while it runs


def is_code(name: str | None) -> bool:
    """Whether using `name` imports something that it names itself."""
    return ":" in (name or "")


def names_table(source: Any) -> bool:
    suffixes = r"\.((csv|tsv|txt)(\.gz)?|xlsx|parquet)$"
    return isinstance(source, str) and bool(re.search(suffixes, source, re.IGNORECASE))


def names_script(source: Any) -> bool:
    """Of a setting that may name a folder instead, whose name may have a colon too."""
    if not isinstance(source, str):
        return callable(source)
    shaped = re.fullmatch(r".*\.py:.*|[^/\\]*:([^/\\\d].*)?", source, re.DOTALL)
    return bool(shaped) and not names_table(source) and not expanded(source).is_dir()


def short_name(name: str) -> str:
    """The same for `./envs/maze.py:make` and `envs.maze:make`."""
    return re.sub(r"^[^:]*[./]", "", name.replace(".py:", ":")) if is_code(name) else name


def load(name: str, key: str) -> Any:
    """What `name` stands for. Errors blame the setting `key`."""
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise MaddpgError(f"{key}: '{name}' must have the form file.py:name or module:name.")
    target: Any = load_module(source, key)
    for part in attribute.split("."):
        if not hasattr(target, part):
            public = [n for n in dir(target) if n[0] != "_" and callable(getattr(target, n))]
            raise MaddpgError(f"{key}: {source} has no '{part}'. {suggest(part, public)}")
        target = getattr(target, part)
    return target


def load_module(source: str, key: str) -> ModuleType:
    """A file, an installed module, or else a module in the working folder."""
    if _neighbours not in sys.meta_path:
        sys.meta_path.append(_neighbours)
    token = importing.set(source)
    try:
        if not source.endswith(".py"):
            return _import(source, key)
        file = expanded(source).resolve()
        if not file.is_file():
            raise MaddpgError(f"{key}: there is no file {file}.")
        return _run(file)
    except MaddpgError:
        raise
    except (Exception, SystemExit) as error:
        raise MaddpgError(f"{key}: importing {source} failed: {describe(error)}") from error
    finally:
        importing.reset(token)


def _import(module: str, key: str) -> ModuleType:
    top, here = module.partition(".")[0], [str(Path.cwd())]
    if top not in sys.modules and importlib.util.find_spec(top) is None:
        if PathFinder.find_spec(top, here) is None:
            raise MaddpgError(f"{key}: no module '{top}' is installed or in the working folder.")
        _neighbours.folders[top] = here
    return importlib.import_module(module)


@cache
def _run(file: Path) -> ModuleType:
    name = f"_maddpg_code_{len(_neighbours.folders)}"
    project = [str(Path.cwd())] if file.is_relative_to(Path.cwd()) else []
    _neighbours.folders[name] = [str(file.parent), *project]
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class _Neighbours:
    """The last finder asked: it serves a user's folders to that user's own modules alone."""

    def __init__(self) -> None:
        self.folders: dict[str, list[str]] = {}  # by top-level module

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if path is not None:  # a submodule, which its package finds
            return None
        importer = _importer()
        if importer == "gymnasium.envs.registration":  # of an entry point that the user registered
            folders = [folder for each in self.folders.values() for folder in each]
        else:
            folders = self.folders.get(name) or self.folders.get(importer.partition(".")[0], [])
        if spec := PathFinder.find_spec(name, folders):
            self.folders[name] = folders
        return spec


def _importer() -> str:
    """The module whose import is being served."""
    frame = inspect.currentframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module != __name__ and not module.startswith(("importlib", "_frozen_importlib")):
            return module
        frame = frame.f_back
    return ""


_neighbours = _Neighbours()

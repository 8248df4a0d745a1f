"""The folder of compiled code, tried with a library of one line."""

import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from maddpg.native.library import Library
from maddpg.native.stream import Function


def build():
    library = Library("int seven() { return 7; }", 1, 1)
    assert library.loaded.seven() == 7
    return library.file


@pytest.mark.parametrize("name", ["plain", "Ann Lee", 'O\'Neil "é" $x', "-x"])
def test_any_path_will_do(monkeypatch, name):
    monkeypatch.setenv("XDG_CACHE_HOME", name)
    assert build().is_relative_to(Path(name).absolute())


def test_a_library_has_its_name_only_once_it_is_whole_and_is_built_once(monkeypatch):
    build()
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")
    run, left_by_a_kill = subprocess.run, []

    def watched(line, **options):
        done = run(line, **options)
        left_by_a_kill.append([*Path("cache").glob("*/*.so")])
        return done

    monkeypatch.setattr(subprocess, "run", watched)
    assert build() == build() == Path(*Path("cache/maddpg").iterdir()).absolute()
    assert left_by_a_kill == [[]]


def test_unlike_cpus_share_no_code(monkeypatch):
    from maddpg.native import library

    files = []
    for extension in ("ONE", "ANOTHER"):
        Path("compiler").write_text(f'#!/bin/sh\ng++ -D__{extension}__ "$@"')
        Path("compiler").chmod(0o755)
        monkeypatch.setenv("CXX", "./compiler")
        library._machine.cache_clear()
        files.append(build())
    assert files[0] != files[1]


def test_a_place_that_cannot_be_written_gives_way_to_a_temporary_one(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", "file/home")
    assert build().is_relative_to(tempfile.gettempdir())


def test_other_coefficients_need_no_other_code():
    kernels = {}
    for low, weight in (0.1, 0.5), (0.3, 0.3), (0, 1):
        Function(lambda x: {"y": weight * x.clamp(min=low)}, [torch.ones(8)], [], kernels)  # noqa: B023
    assert len(kernels) == 1

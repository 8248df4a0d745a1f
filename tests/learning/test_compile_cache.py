"""The folder of compiled code, tried with torch's own builder on a library of one line."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from maddpg.learning.compile_cache import VARIABLE, safe_cache


def folder():
    with safe_cache():
        return Path(os.environ[VARIABLE])


def build():
    with safe_cache():
        from torch._inductor.cpp_builder import BuildOptionsBase, CppBuilder

        options = BuildOptionsBase(compiler="g++", cflags=["shared", "fPIC"])
        source = Path(os.environ[VARIABLE], "seven.cpp")
        source.write_text('extern "C" int seven() { return 7; }')
        builder = CppBuilder("seven", [str(source)], options, str(source.parent))
        builder.build()
    return builder.get_target_file_path()


@pytest.mark.parametrize("name", ["plain", "Ann Lee", 'O\'Neil "é" $x'])
def test_any_path_will_do(monkeypatch, name):
    monkeypatch.setenv(VARIABLE, name)
    library = build()
    assert Path(library).is_relative_to(Path(name).absolute())
    assert ctypes.CDLL(library).seven() == 7
    assert os.environ[VARIABLE] == name


def test_a_library_has_its_name_only_once_it_is_whole(monkeypatch):
    monkeypatch.setenv(VARIABLE, "cache")
    run, left_by_a_kill = subprocess.run, []

    def watched(line, **options):
        done = run(line, **options)
        left_by_a_kill.extend(Path("cache").glob("*/seven.so"))
        return done

    monkeypatch.setattr(subprocess, "run", watched)
    assert Path(build()) == Path(*Path("cache").glob("*/seven.so")).absolute()
    assert not left_by_a_kill


def test_unlike_cpus_share_no_code(monkeypatch):
    monkeypatch.setenv(VARIABLE, "cache")
    first = folder()
    assert folder() == first
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another width")
    second = folder()
    Path("other").write_text('#!/bin/sh\ng++ -D__ANOTHER_EXTENSION__ "$@"')
    Path("other").chmod(0o755)
    monkeypatch.setenv("CXX", "./other")
    assert len({first, second, folder()}) == 3


@pytest.mark.parametrize("variable", [VARIABLE, "XDG_CACHE_HOME"])
def test_a_place_that_cannot_be_written_gives_way_to_a_temporary_one(monkeypatch, variable):
    monkeypatch.setattr(tempfile, "tempdir", str(Path("temporary").absolute()))
    monkeypatch.delenv(VARIABLE)
    monkeypatch.setenv(variable, "home")
    assert folder().is_relative_to(Path("home").absolute())
    Path("file").touch()
    monkeypatch.setenv(variable, "file/home")
    assert folder().is_relative_to(tempfile.gettempdir())

"""How report, export and crossplay replace their files, and how commands are quoted."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

import pytest

from maddpg.core.errors import MaddpgError
from maddpg.core.text import quoted
from maddpg.evaluation.crossplay import OUTPUT as CROSSPLAY
from maddpg.export.write import OUTPUT as EXPORT
from maddpg.report.build import OUTPUT as REPORT

FIRST = {"a.onnx": b"a", "b.onnx": b"b", "manifest.json": b'{"file": "a.onnx", "file": "b.onnx"}'}
SECOND = {"a.onnx": b"new", "c.onnx": b"c", "manifest.json": b"{}"}


@pytest.fixture
def out(tmp_path):
    EXPORT.write(folder := tmp_path / "o [é].d", FIRST)
    return folder


def held(folder, hidden=False):
    files = (f for f in folder.iterdir() if hidden or not f.name.startswith("."))
    return {file.name: file.read_bytes() for file in files}


def test_only_a_commands_own_unchanged_files_go(out):
    others = {"mine.onnx": b"mine", "report.html": b"page"}
    (out / "mine.onnx").write_bytes(b"mine")
    REPORT.write(out, {"report.html": b"page"})
    EXPORT.write(out, SECOND)
    assert held(out) == SECOND | others and len(held(out, hidden=True)) == 7
    (out / "c.onnx").write_bytes(b"edited")
    EXPORT.write(out, FIRST)
    assert held(out) == FIRST | others | {"c.onnx": b"edited"}


@pytest.mark.parametrize("name", ["a.onnx", "c.onnx", "manifest.json"])
@pytest.mark.parametrize("linked", [False, True])
def test_a_users_file_in_the_way_is_refused(out, name, linked):
    (out / name).unlink(missing_ok=True)
    Path("own").write_bytes(FIRST.get(name, b"") if linked else b"own")
    (out / name).symlink_to(Path("own").resolve()) if linked else Path("own").rename(out / name)
    before = held(out, hidden=True)
    with pytest.raises(MaddpgError, match=f"{name} is in the way"):
        EXPORT.write(out, SECOND)
    assert held(out, hidden=True) == before


def test_a_planted_receipt_deletes_nothing(out):
    victims = [out.parent / "up.onnx", out / "sub/down.onnx", out / "notes.txt"]
    (out / "sub").mkdir()
    for victim in victims:
        victim.write_bytes(b"")
    names = [name for v in victims for name in (str(v), os.path.relpath(v, out))]
    planted = json.dumps(dict.fromkeys(names, hashlib.sha256().hexdigest()))
    for number, text in enumerate([planted, "[1]", "{", "[" * 10**5]):
        (out / ".maddpg-export").write_text(text)
        EXPORT.write(out, {f"{number}.onnx": b""})
        assert all(victim.exists() for victim in victims)


@pytest.mark.parametrize("error", [OSError(28, "No space"), KeyboardInterrupt()])
@pytest.mark.parametrize(("call", "count"), [("fsync", 4), ("rename", 8)])
def test_a_failure_at_any_step_leaves_the_old_output(out, monkeypatch, error, call, count):
    before, real = held(out, hidden=True), getattr(os, call)

    def fail_once(*arguments):
        assert not {"b.onnx", "c.onnx"} <= held(out).keys()  # what a kill here would leave
        if next(calls) == failing:
            raise error
        real(*arguments)

    monkeypatch.setattr(os, call, fail_once)
    for failing in range(count):  # noqa: B007
        calls = iter(range(99))
        with pytest.raises((MaddpgError, KeyboardInterrupt)):
            EXPORT.write(out, SECOND)
        assert held(out, hidden=True) == before


@pytest.mark.parametrize(
    ("output", "old"),
    [
        (EXPORT, FIRST),
        (REPORT, {"report.html": b"<title>Training report</title>", "01-a-scores.svg": b"edited"}),
        (CROSSPLAY, {"crossplay.json": b'{"row_agents": []}', "crossplay.png": b""}),
    ],
)
def test_output_without_a_receipt_is_moved_aside_if_it_is_recognised(tmp_path, output, old):
    for name, data in (old | {"mine.onnx": b"", output.index: b"the user's"}).items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(MaddpgError, match="is in the way"):
        output.write(tmp_path, {output.index: b"new"})
    (tmp_path / output.index).write_bytes(old[output.index])
    output.write(tmp_path, {output.index: b"new"})
    assert held(tmp_path) == {output.index: b"new", "mine.onnx": b""}
    assert [held(folder) for folder in tmp_path.glob(".earlier-*")] == [old]


def test_a_shell_reads_a_quoted_word_as_it_was():
    words = ["my runs/a;b", "é'$HOME", "a\n\x1b[2J'é1"]
    line = "printf %s, " + " ".join(map(quoted, words))
    assert line.isprintable()
    assert subprocess.check_output(["bash", "-c", line]).decode() == ",".join(words) + ","

"""The manual's examples, run as they are written."""

import re
import shlex
import sys
from pathlib import Path

from tests.helpers import ROOT, command


def test_the_examples_of_extending_run(monkeypatch):
    monkeypatch.syspath_prepend(".")
    page = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    blocks = re.findall(r"(?:`(\w+\.py)`:\n\n)?```(python|sh)\n(.*?)```", page, re.DOTALL)
    assert len(blocks) > 8
    for file, language, text in blocks:
        if file:
            Path(file).write_text(text)
            sys.path_importer_cache.clear()
        elif language == "python":
            exec(text, {"__name__": "example"})
        else:
            for line in text.splitlines():
                command(*shlex.split(line)[1:])

"""The manual's examples, run as they are written."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, command


@pytest.mark.parametrize("name", ["tutorial", "extending", "architecture", "from-your-rule"])
def test_a_pages_examples_run(name, monkeypatch):
    monkeypatch.syspath_prepend(".")
    page = (ROOT / f"docs/{name}.md").read_text(encoding="utf-8")
    page = re.sub(r"steps=1[245]00\b", "steps=1008", page)  # these only have to reach an update
    page = page.replace("episodes=5", "episodes=1")
    if name == "from-your-rule":  # at its own size it takes minutes
        page = page.replace("steps=40000", "steps=96").replace("record=", "episodes=3 record=")
    monkeypatch.delitem(sys.modules, "players", raising=False)  # each page has its own
    blocks = re.findall(r"(?:`(\w+\.py)`:\n\n)?```(python|sh)\n(.*?)```", page, re.DOTALL)
    assert len(blocks) >= 2
    for file, language, text in blocks:
        if file:
            Path(file).write_text(text)
            sys.path_importer_cache.clear()
        elif language == "python":
            exec(text, {"__name__": "example"})
        else:
            for line in text.splitlines():
                command(*shlex.split(line)[1:])

"""The manual's examples, run as they are written."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, command, slow

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]


@pytest.mark.parametrize(
    "name", ["tutorial", "extending", slow("architecture"), slow("from-your-rule"), slow("teams")]
)
def test_a_pages_examples_run(name, monkeypatch):
    monkeypatch.syspath_prepend(".")
    page = (ROOT / f"docs/{name}.md").read_text(encoding="utf-8")
    page = re.sub(r"steps=1[245]00\b", "steps=272", page)  # these only have to reach an update
    page = re.sub(r"(mappo train.steps)=[24]000", r"\1=64", page).replace(
        "loss=0.2", "loss=0.2 episodes=2"
    )
    page = page.replace("steps=1600", "steps=288").replace("episodes=5", "episodes=1")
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


def test_the_list_of_keys_is_current_and_explains_each():
    page = runpy.run_path(str(ROOT / "docs/list_keys.py"))["page"]()
    assert (ROOT / "docs/keys.md").read_text(encoding="utf-8") == page, "run docs/list_keys.py"
    assert not re.findall(r"^\| `(\S+)` \|  \|", page, re.MULTILINE)


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
            file = page.parent / target if target else page
            assert file.exists(), (page.name, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", file.read_text("utf-8").lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, (page.name, target, anchor)

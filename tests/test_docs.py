"""The code in the docs runs. A block with a title is a file, and `grf` commands are run too."""

import re
import shlex
import shutil
from pathlib import Path

import matplotlib
import pytest

from grf_flows.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?( run)?\n(.*?)^```', re.DOTALL | re.MULTILINE)
RUNNABLE = [
    page for page in PAGES if re.search("^```(python|sh run)", page.read_text(), re.MULTILINE)
]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.stem)
def test_the_code_runs(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    matplotlib.use("agg")
    names = {"__name__": "docs"}
    for language, title, run, code in BLOCK.findall(page.read_text()):
        if title:
            Path(title).write_text(code)
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        for _, command, *words in map(shlex.split, code.splitlines() if run else ()):
            assert main([command, *words, *["--direct"] * (command != "init")]) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!#)([^)#:]+)(?:#[^)]*)?\)", page.read_text()):
        assert (page.parent / target).exists(), target

"""The manual's `python` blocks run, a page at a time, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from tilegen.emitters import emitters, unregister

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def script_of(page):
    return "\n\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def scripts():
    for page in PAGES:
        if script := script_of(page):
            marks = [pytest.mark.torch] if "import torch" in script else []
            yield pytest.param(script, id=page.stem, marks=marks)


@pytest.mark.parametrize("script", list(scripts()))
def test_the_code_runs(script, tmp_path, monkeypatch):
    if "import torch" in script:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEGEN_BACKEND", "sim")
    (tmp_path / "page.py").write_text(script)
    before = set(emitters())
    try:
        runpy.run_path(str(tmp_path / "page.py"), run_name="page")
    finally:
        for name in set(emitters()) - before:
            unregister(name)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    text = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.M | re.S)
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", text):
        path, _, anchor = target.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), target


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[2:] if f"docs/{page.name}" not in readme] == []

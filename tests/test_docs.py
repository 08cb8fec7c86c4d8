"""Every example and every Python block of the manual runs, and its links lead somewhere."""

import doctest
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import normc.torch
from normc.ir.ops import OPS
from normc.schedules.schedule import _DIRECTIVES
from normc.torch import modules

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^( *<!-- needs a GPU -->\n)?( *)```python\n(.*?)^ *```", re.M | re.S)


def each(name, paths):
    return pytest.mark.parametrize(name, paths, ids=lambda path: path.name)


@pytest.fixture(autouse=True)
def leave_no_trace(tmp_path, monkeypatch):
    """Pages write files, register modules and add an op."""
    monkeypatch.chdir(tmp_path)
    tables = [(table, dict(table)) for table in (OPS, modules._REPLACEMENTS)]
    normc.torch.report(clear=True)
    yield
    normc.torch.report(clear=True)
    for table, before in tables:
        table.clear()
        table.update(before)


@each("example", sorted(ROOT.glob("examples/*.py")))
def test_the_example_passes_its_own_check(example, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(example)])
    runpy.run_path(str(example), run_name="__main__")


@each("page", PAGES)
def test_the_pages_python_runs(page):
    text = page.read_text(encoding="utf-8")
    # The README's one line takes the reader's own model.
    names = {"model": torch.nn.LayerNorm(8)} if page.name == "README.md" else {}
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```py")
    for block in blocks:
        needs_gpu, indent, code = block.groups()
        code, line = re.sub(f"(?m)^{indent}", "", code), text.count("\n", 0, block.start(3))
        if code.startswith(">>>"):
            session = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), line)
            run = not needs_gpu or torch.cuda.is_available()
            assert not (run and doctest.DocTestRunner(verbose=False).run(session).failed)
        else:
            compiled = compile("\n" * line + code, page, "exec")
            if not needs_gpu or torch.cuda.is_available():
                exec(compiled, names)


@each("page", PAGES)
def test_the_pages_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8"))
    for name, anchor in links:
        path = page.parent / name if name else page
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_every_directive_is_in_the_manual():
    text = (ROOT / "docs" / "schedules.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| `(\w+)` \|", text, re.M)) == set(_DIRECTIVES)

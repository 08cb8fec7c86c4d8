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
from normc.ir.structural import STRUCTURAL
from normc.schedules.schedule import _DIRECTIVES
from normc.torch import modules

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?: *<!-- ([^\n]*) -->\n)?( *)```(\w+)\n(.*?)^ *```", re.M | re.S)


def each(name, paths):
    return pytest.mark.parametrize(name, paths, ids=lambda path: path.name)


@pytest.fixture(autouse=True)
def leave_no_trace(tmp_path, monkeypatch):
    """Pages write files, register modules and add ops."""
    monkeypatch.chdir(tmp_path)
    tables = [(table, dict(table)) for table in (OPS, STRUCTURAL, modules.REPLACEMENTS)]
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


def assert_excerpt(excerpt, printed, place):
    """Apart from white space, and with `...` for any text."""
    rest = " ".join(printed.split())
    for piece in excerpt.split("..."):
        piece = " ".join(piece.split())
        assert piece in rest, f"{place} is out of date, at {piece!r}. It comes from:\n{printed}"
        rest = rest[rest.index(piece) + len(piece) :]


@each("page", PAGES)
def test_the_pages_python_runs_and_prints_its_excerpts(page):
    text = page.read_text(encoding="utf-8")
    # The README's one line takes the reader's own model.
    names = {"model": torch.nn.LayerNorm(8)} if page.name == "README.md" else {}
    blocks = list(BLOCK.finditer(text))
    assert sum(block[3] == "python" for block in blocks) == text.count("```py")
    for block in blocks:
        comment, indent, language, code = block.groups("")
        code, line = re.sub(f"(?m)^{indent}", "", code), text.count("\n", 0, block.start(4))
        run = comment != "needs a GPU" or torch.cuda.is_available()
        if comment.startswith("from "):
            printed = str(eval(comment.removeprefix("from "), names))
            assert_excerpt(code, printed, f"{page.name}:{line}")
        elif language != "python":
            assert language != "cuda", f"{page.name}:{line} does not say where its CUDA is from"
        elif code.startswith(">>>"):
            session = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), line)
            assert not (run and doctest.DocTestRunner(verbose=False).run(session).failed)
        else:
            compiled = compile("\n" * line + code, page, "exec")
            if run:
                exec(compiled, names)


def test_the_tutorials_picture_matches_its_kernel():
    text = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    lanes, vector, unroll = (
        int(re.search(rf"constexpr int {name} = (\d+);", text)[1])
        for name in ("LANES", "VECTOR", "UNROLL")
    )
    threads = [int(number) for number in re.findall(r"thread (\d+)", text)]
    assert threads[-1] == lanes - 1
    starts = [(i * lanes + lane) * vector for i in range(unroll) for lane in threads]
    assert re.findall(r"(\d+-\d+) *│", text) == [f"{at}-{at + vector - 1}" for at in starts]


@each("page", PAGES)
def test_the_pages_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8"))
    for name, anchor in links:
        path = page.parent / name if name else page
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@each("page", PAGES)
def test_the_files_that_a_page_names_exist(page):
    """A path is from the root of the repository, or else from `normc/`."""
    paths = re.findall(r"`(\w+/[\w/]+\.(?:py|cuh|hpp|h|cu\.j2))`", page.read_text(encoding="utf-8"))
    paths = [path for path in paths if "blocked" not in path]  # the reader adds those
    assert not [p for p in paths if not ((ROOT / p).exists() or (ROOT / "normc" / p).exists())]


def test_every_public_name_is_in_the_manual():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    words = {word for code in re.findall(r"`[^`\n]+`", text) for word in re.findall(r"\w+", code)}
    assert not set(normc.__all__) - words


def test_every_directive_is_in_the_manual():
    text = (ROOT / "docs" / "schedules.md").read_text(encoding="utf-8")
    text = text.partition("\n## Directives")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+)` \|", text, re.M)) == set(_DIRECTIVES)

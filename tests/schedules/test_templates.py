"""A template is one unit: the manual's recipe adds one with two new files and one list."""

import re
import runpy
import shutil
import textwrap
from pathlib import Path

import pytest
import torch

import normc as nc
from normc.codegen import cuda
from normc.schedules.templates import TEMPLATES
from tests import support
from tests.schedules.plans import IMAGES, PLANS, ROWS, Plan, check

MANUAL = Path(__file__).parents[2] / "docs" / "architecture.md"


def recipe(language):
    section = MANUAL.read_text(encoding="utf-8").partition("## Adding a template")[2]
    return textwrap.dedent(re.search(rf"```{language}\n(.*?) *```", section, re.S)[1])


@pytest.fixture
def blocked(tmp_path, monkeypatch):
    """A schedule that asks for the manual's template, whose files are in a copy of the folder."""
    folder = shutil.copytree(cuda._FOLDER, tmp_path / "codegen")
    (folder / "templates" / "blocked.cu.j2").write_text(recipe("jinja"), encoding="utf-8")
    (tmp_path / "blocked.py").write_text(recipe("python"), encoding="utf-8")
    monkeypatch.setattr(cuda, "_FOLDER", folder)
    TEMPLATES.append(runpy.run_path(str(tmp_path / "blocked.py"))["Blocked"])
    yield nc.Schedule().template("blocked")
    TEMPLATES.pop()


def rms_norm(length):
    graph = nc.Graph()
    graph.output(nc.rms_norm(graph.input("x", (5, length), "bfloat16")))
    return graph


def test_a_new_template_runs_forward_and_backward(blocked):
    schedule = blocked.threads(64).rows(2).unroll(4)
    check(Plan(PLANS["registers"].norm, ROWS, schedule, ()), "emulator")


def test_a_new_template_gets_clusters_and_group_norms_for_free(blocked):
    plan = Plan(PLANS["groups"].norm, IMAGES, blocked.hold("shared").cluster(2).unroll(2), ())
    operands = plan.operands()
    y = nc.jit(plan.body, target="emulator", schedule=plan.schedule)(*operands)
    support.assert_matches(y, plan.reference(*operands))


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_the_kernel_comes_from_the_new_files(blocked, batch_invariant):
    fn = nc.compile(
        rms_norm(2048), target="emulator", schedule=blocked, batch_invariant=batch_invariant
    )
    (kernel,) = fn.kernels
    assert kernel.name == "graph_blocked" and "lane * UNROLL * VECTOR" in kernel.source
    assert nc.Schedule.from_json(kernel.schedule.to_json()) == kernel.schedule
    x = support.randn(5, 2048, dtype=torch.bfloat16)
    support.assert_matches(fn(x), support.rms_norm(x))


def test_its_limit_reaches_the_user(blocked):
    with pytest.raises(nc.NormcError, match="a blocked row must be a whole number"):
        nc.compile(rms_norm(1003), target="emulator", schedule=blocked.vectorize(8)).explain()


def test_a_template_that_is_not_in_the_list_is_refused():
    with pytest.raises(ValueError, match="expected one of 'row', 'column', 'persistent'"):
        nc.Schedule().template("unlisted")

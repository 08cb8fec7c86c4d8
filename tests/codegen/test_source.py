"""The generated CUDA is fit to read and to paste. UPDATE_GOLDEN=1 rewrites the golden kernels."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import normc as nc
from normc.codegen.expressions import literal
from normc.codegen.names import Names
from normc.runtime import nvrtc
from tests.schedules.plans import PLANS, WINDOW

FOLDER = Path(nc.__file__).with_name("codegen")
GOLDEN = ("registers", "ragged shared", "cluster", "column cluster")


def source(name, target="emulator"):
    plan = PLANS[name]
    schedule = plan.schedule.resident(1).unroll(4).persistent(False)
    schedule = schedule if "cluster" in name else schedule.cluster(1).gang(1)
    return nc.jit(plan.body, target=target, schedule=schedule).compiled(*plan.operands()).source


@pytest.mark.parametrize("name", GOLDEN)
def test_a_kernel_reads_as_it_did(name):
    text = source(name)
    kernel, path = (
        text[text.index("\n// (") + 1 : text.index("\n// Helpers")],
        Path(__file__).with_name("golden") / f"{name.replace(' ', '_')}.cu",
    )
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(kernel)
    assert kernel == path.read_text()


def test_only_the_helpers_that_are_used_are_emitted():
    text = source("registers")
    assert "struct BFloat16" in text and "T silu(" in text and "#include" not in text
    assert not [
        name
        for name in ("struct Half", "cluster_all_reduce", "Gang", "gelu", "copy_async")
        if name in text
    ]


def test_a_sum_of_squares_brings_nothing_that_only_moments_or_doubles_need():
    g = nc.Graph()
    g.output(nc.rms_norm(g.input("x", (64, 4096), "bfloat16")))
    text = nc.compile(g, target="emulator").source
    assert not re.search(r"Moments|MOMENTS|\bdouble\b|#if USES", text)


@pytest.mark.parametrize("name", PLANS)
def test_the_kernel_comes_before_its_helpers_and_compiles_without_a_warning(name):
    plan = PLANS[name]
    g = nc.Graph()
    layout = "channels_last" if plan.last else "contiguous"
    x = g.input("x", plan.shape, "bfloat16", layout=layout)
    g.output(plan.body(x, *(g.input(n, plan.shape[1:2], "float32") for n in ("weight", "bias"))))
    for graph in (g,) if plan.marks == WINDOW else (g, nc.vjp(g)):  # that has three passes
        for kernel in nc.compile(graph, target="emulator", schedule=plan.schedule).kernels:
            above = kernel.source.partition('extern "C"')[0]
            assert not re.search(r"^\S.*__forceinline__.*\{", above, re.M)
            assert "warning" not in nvrtc._compile(kernel._code, "sm_90", "PTX")[1]


def test_the_source_does_not_depend_on_hashing(tmp_path):
    script = "from tests.schedules.plans import *; p = PLANS['column split']; "
    script += "print(nc.jit(p.body, target='sm_90').compiled(*p.operands()).source)"
    texts = {
        subprocess.check_output(
            [sys.executable, "-c", script],
            env={**os.environ, "PYTHONHASHSEED": seed, "NORMC_CACHE_DIR": str(tmp_path / seed)},
            cwd=Path(__file__).parents[2],
        )
        for seed in "12"
    }
    assert len(texts) == 1


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_source_of_several_kernels_compiles_alone_with_nvcc(tmp_path):
    plan = PLANS["column split"]
    function = nc.jit(plan.body, target="sm_90", schedule=plan.schedule).compiled(*plan.operands())
    (tmp_path / "k.cu").write_text(function.source)
    command = ["nvcc", "-arch=sm_90", "-c", "k.cu"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert len(function.kernels) > 1 and (result.returncode, result.stderr) == (0, "")


def test_names_from_the_templates_are_safe_for_inputs():
    names = [
        "start",
        "first",
        "lane",
        "totals",
        "x_data",
        "load",
        "length",
        "moments",
        "at",
        "tile",
    ]
    g = nc.Graph()
    x, *weights = (
        g.input(name, (4, "rows") if i == 0 else ("rows",), "float32")
        for i, name in enumerate(names)
    )
    g.output(nc.layer_norm(sum(weights, x)))
    arguments = [
        np.random.default_rng(i).standard_normal((4, 21) if i == 0 else 21, np.float32)
        for i in range(10)
    ]
    actual, expected = (
        nc.compile(g, target=target)(*arguments) for target in ("emulator", "numpy")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_names_are_kept_where_they_can_be():
    names = Names(FOLDER)
    given = ["x", "residual", "x", "int", "größe", "a*/b", "2nd", ""]
    assert list(map(names.new, given)) == [
        "x",
        "residual",
        "x2",
        "int2",
        "grosse",
        "a_b",
        "value2nd",
        "value",
    ]


@pytest.mark.parametrize("number", [0.1, 1e-45, -0.0, 448, 3.4028234e38, 1 / 3, 16777217])
def test_a_float_literal_is_the_nearest_float32(number):
    assert np.float32(literal(number, "float")[:-1]).tobytes() == np.float32(number).tobytes()


@pytest.mark.parametrize("name", PLANS)
def test_a_kernel_that_overlaps_the_callers_touches_no_array_before_it_waits(name):
    plan = PLANS[name]
    norm = nc.jit(plan.body, target="sm_90", schedule=plan.schedule)
    first = norm.compiled(*plan.operands()).kernels[0]
    before, wait, _ = first.ptx.partition("griddepcontrol.wait")
    if wait:
        assert not re.search(
            r"(?<!cvta.to)\.global|launch_dependents", before.partition(".entry")[2]
        )
        assert "global.nc" not in first.ptx  # such a load may move above the wait
    else:
        assert "__restrict__" in first.source

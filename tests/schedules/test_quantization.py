"""Add + norm + quantize is one kernel, which converts by the chip's own instructions."""

import dataclasses

import pytest

import normc as nc
from normc.compiler.cuda import make_variant
from normc.compiler.problem import from_hints
from normc.ir.graph import finish
from normc.ir.quantization import FORMATS
from normc.ir.scale_layouts import NAMES
from normc.runtime import nvrtc
from normc.schedules.device import chip

WIDTHS = (384, 1024, 2304, 2560, 3584, 4096, 5120, 7168, 8192, 12288, 16384)
ROWS = (1, 3, 32, 100, 1000, 8192, 32768)


def graph(rows, width, format, layout="row_major", norm=nc.rms_norm):
    g = nc.Graph()
    x, residual = (g.input(name, (rows, width), "bfloat16") for name in ("x", "residual"))
    h = x + residual
    y = norm(h, g.input("weight", (width,), "bfloat16"))
    g.output(h, *(nc.quantize(y, format, scale_layout=layout) if layout else format(y)))
    return g


def variant_of(g, **sizes):
    program, device = finish(g), dataclasses.replace(chip("sm_90"), checks_spills=False)
    problem = from_hints(program, sizes)
    return make_variant(program, problem.layouts, problem.values, device, nc.Schedule(), False)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("format", FORMATS)
def test_one_kernel_reads_each_input_once(format, width):
    for i, rows in enumerate(ROWS):
        layout, norm = NAMES[(i + width // 128) % 4], (nc.rms_norm, nc.layer_norm)[i % 3 == 1]
        size = "n" if (i + width // 256) % 3 == 0 else rows
        (step,) = variant_of(graph(size, width, format, layout, norm), n=rows).steps
        assert step.role == "row", (rows, layout)


@pytest.mark.parametrize("layout", ["swizzled", "column_major_padded"])
def test_one_variant_serves_any_amount_of_padding(layout):
    g = graph("n", 4096, "mxfp8", layout)
    variant, program = variant_of(g, n=1024), finish(g)
    assert all(variant.accepts(from_hints(program, {"n": n}).values) for n in range(513, 1025))


@pytest.mark.parametrize(("rows", "width"), [(8192, 7168), (16384, 4096), (512, 2048)])
def test_the_search_keeps_a_plan_that_reads_less(rows, width):
    """A sum over a block is no segment op, so this plan takes each block as a row of a group."""

    def by_mean(y):
        blocks = y.unflatten(-1, (-1, 128))
        scale = abs(blocks).mean(-1, keepdim=True)
        return (blocks / scale).astype("float8_e4m3fn"), scale

    assert len(variant_of(graph(rows, width, by_mean, None)).steps) == 1


@pytest.mark.parametrize(
    ("chip", "native"),
    [
        ("sm_80", ()),
        ("sm_90a", ()),
        ("sm_100", ()),
        ("sm_100a", ("e2m1x2", "ue8m0x2")),
        ("sm_120a", ("e2m1x2", "ue8m0x2")),
    ],
)
def test_blackwell_converts_in_hardware(chip, native):
    if chip.removesuffix("a") not in nvrtc._chips():
        pytest.skip(f"NVRTC {nvrtc.version()} is older than {chip}")
    (kernel,) = nc.compile(graph(4096, 4096, "mxfp4", "swizzled"), target=chip).kernels
    assert tuple(name for name in ("e2m1x2", "ue8m0x2") if name in kernel.ptx) == native
    assert kernel.spills == 0

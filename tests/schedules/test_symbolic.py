"""Kernels for symbolic sizes: few of them, and right for every size that they serve."""

import random
import re

import numpy as np
import pytest
import torch

import normc as nc
from normc.codegen.cuda import with_helpers
from normc.compiler import targets
from normc.ir.sizes import ceil_div
from normc.runtime.launch import Code, Launch, Pointer
from normc.schedules import choice
from normc.schedules.device import CHIPS
from tests import support
from tests.schedules.plans import COLUMN, ROW, prefer


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_hundred_image_sizes_compile_a_handful_of_kernels(layout, target, device, limit):
    g = nc.Graph()
    x = g.input("x", (1, 32, "height", "width"), "float16", layout=layout)
    g.output(nc.silu(nc.group_norm(x, 8)))
    function, rng = nc.compile(g, target=target), random.Random(0)
    before = nc.cache_info().compiles
    for _ in range(100):
        x = support.randn(1, 32, rng.randint(8, 40), rng.randint(8, 40), device=device).half()
        x = support.channels_last(x) if layout == "channels_last" else x
        support.assert_matches(function(x), torch.nn.functional.silu(support.group_norm(x, 8)))
    assert nc.cache_info().compiles - before <= 8


def test_token_counts_of_one_class_share_the_kernel_of_an_interleaved_rope(target, device, limit):
    g = nc.Graph()
    x, table = g.input("x", ("n", 64), "float16"), g.input("table", (16, 64), "float16")
    turns = table[g.input("positions", ("n",), "int64")]
    g.output(nc.rope(x, turns[:, :32], turns[:, 32:], interleaved=True))
    function, table, counts = nc.compile(g, target=target), support.randn(16, 64), []
    for n in (33, 34, 36, 40):
        positions = torch.arange(n) % 16
        function(*(a.to(device) for a in (support.randn(n, 64).half(), table.half(), positions)))
        counts.append(nc.cache_info())
    assert counts[0] == counts[-1]


def group_norm_graph(layout="contiguous"):
    g = nc.Graph()
    x = g.input("x", ("batch", 32, "height", "width"), "float32", layout=layout)
    g.output(nc.group_norm(x, 4, *(g.input(name, (32,), "float32") for name in "wb")))
    return g


def operands(shape, layout, device):
    x, dy = support.randn(2, *shape, device=device)
    turn = support.channels_last if layout == "channels_last" else torch.clone
    weight, bias = support.randn(2, 32, device=device, seed=1)
    return turn(x), weight, bias, turn(dy)


@pytest.mark.parametrize("hold", ["registers", "shared"])
@pytest.mark.parametrize(("layout", "schedule"), [("contiguous", ROW), ("channels_last", COLUMN)])
def test_a_shorter_row_takes_a_smaller_cluster(
    layout, schedule, hold, target, device, limit, monkeypatch
):
    prefer(monkeypatch, lambda _, g: g.merge_via == "cluster" and g.parts == 8)
    monkeypatch.setattr(choice, "_TINY_DELAY", 1e4)
    monkeypatch.setattr("normc.compiler.plan_cache._release", lambda: str(random.random()))
    schedule = schedule.vectorize(4).threads(64).rows(8).hold(hold)
    norm = nc.jit(lambda x, w, b: nc.group_norm(x, 4, w, b), target=target, schedule=schedule)
    clusters, sources = set(), set()
    for width in (16, 15, 255, 200, 131, 90, 33, 17):
        x, weight, bias, _ = operands((2, 32, 16, width), layout, device)
        support.assert_matches(norm(x, weight, bias), support.group_norm(x, 4, weight, bias))
        if width > 16:
            function = norm.compiled(x, weight, bias)
            clusters.add(tuple(re.findall(r"clusters of (\d)", function.explain())))
            sources.add(function.source)
    assert len(sources) == 1 and len(clusters) >= 5
    assert (() in clusters) == (hold == "registers")  # shared memory shrinks before a cluster does


def test_a_sum_that_is_told_to_hold_its_row_stays_within_shared_memory():
    g = nc.Graph()
    g.output(nc.sum(g.input("x", (4096, "length"), "float32"), -1))
    function = nc.compile(g, target="sm_90", schedule=ROW.hold("shared"), sizes={"length": 65536})
    (kilobytes,) = re.findall(r"([\d.]+) kB of shared memory", function.explain())
    assert 1000 * float(kilobytes) <= CHIPS["sm_90"].shared_per_block


@pytest.mark.parametrize(("batch", "tokens"), [(33, 248), (44, 160), (64, 256)])
def test_a_plan_does_not_win_because_its_sizes_round_up_less(batch, tokens):
    """The first two round to 64 by 256, but their products only to 8,192."""

    def roles(shape, sizes):
        g = nc.Graph()
        x, dy = (g.input(name, (*shape, 1152), "bfloat16") for name in ("x", "dy"))
        y = nc.layer_norm(x) * dy
        g.output(y, nc.sum(y, 1))
        kernels = nc.compile(g, target="sm_90", sizes=sizes).kernels
        return [kernel.name.rpartition("_")[2] for kernel in kernels[:2]]

    symbolic = roles(("batch", "tokens"), {"batch": batch, "tokens": tokens})
    assert symbolic == roles((batch, tokens), {}) == ["persistent0", "combine1"]


def test_a_strided_row_may_still_be_held_in_vectors():
    g = nc.Graph()
    g.output(nc.normalize(g.input("x", ("n", "c", "pixels"), "float16"), 1))
    held = nc.Schedule().template("row").threads(32).rows(1).hold("registers").cluster(1)
    sizes = {"n": 2, "c": 4096, "pixels": 9}
    (kernel,) = nc.compile(g, target="sm_90", schedule=held, sizes=sizes).kernels
    assert "vectorize(8)" in str(kernel.schedule)


def test_round_sizes_test_a_chunk_of_vectors_once(target, device, limit, monkeypatch):
    monkeypatch.setattr("normc.schedules.kernel._LARGE", 0)
    monkeypatch.setattr("normc.compiler.plan_cache._release", lambda: str(random.random()))
    schedule = ROW.vectorize(4).threads(64).rows(8).hold("shared").cluster(4).unroll(2)
    for width, once in ((20, True), (21, False)):
        sizes = {"batch": 2, "height": 16, "width": width}
        function = nc.compile(group_norm_graph(), target=target, schedule=schedule, sizes=sizes)
        assert ("start < length" in function.source) == once
        *given, _ = operands((2, 32, 16, width), "contiguous", device)
        support.assert_matches(function(*given), support.group_norm(given[0], 4, *given[1:]))


DIVIDE = """
extern "C" __global__ void divide(const long long* given, int* found) {
  const long long* own = given + 3 * blockIdx.x;
  const Divisor by(int(own[1]), own[2]);
  found[2 * blockIdx.x] = int(own[0]) / by, found[2 * blockIdx.x + 1] = int(own[0]) % by;
}
"""


def test_division_by_a_size_is_exact_up_to_the_largest_index(target, device, limit):
    rng, top = random.Random(0), 2**31 - 1
    sizes = {2**k + d for k in range(31) for d in (-1, 0, 1)} - {0}
    sizes |= {rng.randrange(1, 2 ** rng.randint(1, 30)) for _ in range(100)}
    pairs = [(n, d) for d in sizes for n in (0, d - 1, d, top, top // d * d, top // d * d - 1)]
    given = torch.tensor([(n, d, ceil_div(1 << 62, d)) for n, d in pairs], device=device)
    found = torch.zeros((len(pairs), 2), dtype=torch.int32, device=device)
    toolchain = targets.TARGETS[target].toolchain
    backend = toolchain.backend(toolchain.limits(None), None)
    binary = backend.build(Code("divide", with_helpers([DIVIDE]), "PP"))
    run = backend.bind([Launch(binary, (Pointer(0), Pointer(1)), len(pairs), 32)])
    run([given.data_ptr(), found.data_ptr()], [], 0)
    np.testing.assert_array_equal(found.cpu(), [divmod(n, d) for n, d in pairs])

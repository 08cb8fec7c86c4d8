"""Rows that slide through a window of shared memory, and columns that sum over their rows."""

import random
import re

import pytest
import torch

import normc as nc
from tests import support
from tests.schedules.plans import COLUMN, ROW, WINDOW, S, prefer

SMALL = {"sms": 4, "shared_per_sm": 12 << 10}
ALONE = ROW.threads(64).rows(1).hold("shared").cluster(1).gang(1).split(1)


@pytest.fixture(autouse=True)
def unplanned(monkeypatch):
    monkeypatch.setattr("normc.compiler.plan_cache._release", lambda: str(random.random()))


def norm_graph(shape, norm=nc.layer_norm, layout="contiguous"):
    g = nc.Graph()
    g.output(norm(g.input("x", shape, "bfloat16", layout=layout)))
    return g


def test_one_wave_serves_every_size_of_its_class(target, device, limit, monkeypatch):
    limit(sms=4, shared_per_sm=20 << 10)
    prefer(monkeypatch, lambda _, g: g.window and g.merge_via == "gang")
    g = norm_graph((1, 16, "h", 24), lambda x: nc.group_norm(x, 4), "channels_last")
    fn = nc.compile(g, target=target, schedule=COLUMN.threads(128).rows(16), sizes={"h": 128})
    assert WINDOW[0] in fn.source and "gangs of 4" in fn.explain()
    for height in (128, 127, 99, 65):
        x = support.randn(1, 16, height, 24, dtype=torch.bfloat16, device=device) + 3
        support.assert_matches(fn(support.channels_last(x)), support.group_norm(x, 4))


@pytest.mark.parametrize("resident", ["", "1", "2"])
def test_a_window_works_in_place_however_few_blocks_are_resident(
    resident, target, device, limit, monkeypatch
):
    limit(**SMALL)
    monkeypatch.setenv("NORMC_EMULATOR_RESIDENT", resident)
    monkeypatch.setenv("NORMC_EMULATOR_ORDER", "random")
    fn = nc.compile(norm_graph((2, 30_000)), target=target, schedule=ALONE.gang(3))
    x = support.randn(2, 30_000, dtype=torch.bfloat16, device=device) + 3
    expected = fn(x)
    assert WINDOW[0] in fn.source
    support.assert_matches(expected, support.layer_norm(x))
    support.assert_same_bits(fn(x, out=x), expected)


def test_a_window_keeps_a_batch_invariant_norms_bits(target, device, limit):
    limit(sms=4, shared_per_sm=48 << 10)
    g, x = norm_graph((3, 40_000)), support.randn(3, 40_000, dtype=torch.bfloat16, device=device)
    held, reread = (
        nc.compile(g, target=target, schedule=S.hold(place), batch_invariant=True)
        for place in ("shared", "memory")
    )
    assert WINDOW[0] in held.source
    support.assert_same_bits(held(x), reread(x))


def test_explain_counts_what_a_window_reads_again():
    def moved(schedule):
        fn = nc.compile(norm_graph((64, 250_000)), target="sm_90", schedule=schedule)
        return float(re.search(r"([\d.]+) MB", fn.explain())[1]) / 32

    assert 2.5 < moved(ALONE.threads(512)) < 2.6  # 224 KB of a row's 500 stay
    assert moved(ALONE.threads(512).hold("memory")) == 3


@pytest.mark.parametrize(("pixels", "dtype"), [(49, "float32"), (56, "bfloat16"), (6, "float64")])
def test_a_norm_over_channels_reads_once_for_all_its_gradients(
    pixels, dtype, target, device, limit, monkeypatch
):
    prefer(monkeypatch, lambda model, _: not model.later_reads)
    dtype = getattr(torch, dtype)
    x, dy = support.randn(2, 5, 21, pixels, dtype=dtype, device=device)
    operands = [t.clone().requires_grad_() for t in (x, *support.randn(2, 21, device=device))]
    norm = nc.jit(
        lambda x, w, b: nc.layer_norm(x, w, b, axes=1),
        target=target,
        schedule=S.backward(S.template("column")),
    )
    assert "Backward: 2 kernels" in norm.compiled(*operands).explain()
    exact = support.gradients(lambda *given: support.layer_norm(*given, axes=1), operands, dy)
    for found, expected in zip(
        torch.autograd.grad(norm(*operands), operands, dy), exact, strict=True
    ):
        support.assert_accurate(found, expected)


def test_a_column_stores_no_sums_while_the_previous_kernel_may_read_their_place():
    """The second norm's partial sums take the workspace that the first one's are merged from."""
    g = nc.Graph()
    for name in "ab":
        x, dy = (g.input(name + role, (8, 96, 56, 56), "bfloat16") for role in ("_x", "_dy"))
        g.output(nc.layer_norm(x, axes=1), nc.sum(x * dy, (0, 2, 3)))
    sources = [kernel.source for kernel in nc.compile(g, target="sm_90").kernels]
    _, second = (source for source in sources if "tile_sum" in source)
    assert second.index("  await_previous_kernel();") < second.index("tile_sum")

"""Multiplies and adds contract, except where the user's products could cancel."""

import pytest

import normc as nc
from normc.ir.graph import finish
from normc.passes.contraction import may_contract


def graph(body):
    g = nc.Graph()
    g.output(body(g.input("x", (4, 8), "float32"), g.input("w", (8,), "float32")))
    return g


@pytest.mark.parametrize(
    "body",
    [
        lambda x, w: nc.silu(nc.rms_norm(x, w)),
        lambda x, w: nc.gelu(nc.group_norm(x + x * w, 2, w, w)),
        lambda x, w: nc.layer_norm(x) * (1 + w) + w,
        lambda x, w: nc.relu(nc.layer_norm(x, w)) + x,
    ],
)
def test_norms_and_their_usual_neighbours_contract_both_ways(body):
    for g in (graph(body), nc.vjp(graph(body))):
        assert may_contract(finish(g), batch_invariant=False)


@pytest.mark.parametrize(
    "body",
    [
        lambda x, w: x * x - w**2,
        lambda x, w: x * w + -nc.max(x * w, -1, keepdims=True),
        lambda x, w: nc.layer_norm(x * w),
        lambda x, w: nc.hardswish(x) - nc.hardswish(w),
        lambda x, w: x * w - (x * w).clip(-1, 1),
        lambda x, w: nc.relu(x * w) - x * w,
    ],
)
def test_products_that_could_cancel_do_not(body):
    assert not may_contract(finish(graph(body)), batch_invariant=False)

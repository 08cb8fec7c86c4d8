"""Every template builds without spills for every chip, within that chip's limits."""

import pytest

import normc as nc
from normc.compiler.problem import from_hints
from normc.ir.graph import finish
from normc.schedules.device import chip

CHIPS = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")


def graph(kind):
    """Between them and their gradients, these take the row, column, combine and map templates."""
    g = nc.Graph()
    if kind == "rows":
        x = g.input("x", (4096, 5001), "bfloat16")
        g.output(nc.layer_norm(x, g.input("w", (5001,), "bfloat16")))
        return nc.vjp(g)
    shape = {"held": (32, 640, 32, 32), "split": (1, 128, 1024, 1024)}[kind]
    x = g.input("x", shape, "float16", layout="channels_last")
    y = nc.silu(nc.group_norm(x, 32, g.input("w", shape[1:2], "float32")))
    g.output(y if kind == "held" else y.astype("float8_e4m3fn"))
    return g


@pytest.mark.parametrize("kind", ["rows", "held", "split"])
@pytest.mark.parametrize("name", CHIPS)
def test_default_plans_fit_the_chip_and_do_not_spill(name, kind):
    function, device = nc.compile(graph(kind), target=name), chip(name)
    assert [kernel.spills for kernel in function.kernels] == [0] * len(function.kernels)
    for step in function._variant(from_hints(finish(graph(kind)), {})).variant.steps:
        assert step.shared <= device.shared_per_block and step.cluster <= device.max_cluster
        assert device.capability >= 90 or not step.dependent_launch

"""Every template builds without spills for every chip, within that chip's limits."""

import pytest
import torch

import normc as nc
from normc.compiler.problem import from_hints
from normc.ir.graph import finish
from normc.runtime import nvrtc
from normc.schedules.device import chip
from tests.older_chips import imitate
from tests.schedules.plans import PLANS, check
from tests.support import assert_same_bits

CHIPS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")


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
    if name not in nvrtc._chips():
        pytest.skip(f"NVRTC {nvrtc.version()} is older than {name}")
    function, device = nc.compile(graph(kind), target=name), chip(name)
    assert [kernel.spills for kernel in function.kernels] == [0] * len(function.kernels)
    for step in function._variant(from_hints(finish(graph(kind)), {})).variant.steps:
        assert step.shared <= device.shared_per_block and step.cluster <= device.max_cluster
        assert device.capability >= 90 or not step.dependent_launch


# The others need clusters, or more shared memory.
ON_A_T4 = [name for name in PLANS if "cluster" not in name and "persistent" not in name]


@pytest.mark.parametrize("name", ["shared", "gang", "persistent column"])
def test_copies_to_shared_memory_and_gangs_build_for_a_t4(name):
    plan = PLANS[name]
    function = nc.jit(plan.body, target="sm_75", schedule=plan.schedule).compiled(*plan.operands())
    assert all(".target sm_75" in kernel.ptx for kernel in function.kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_A_T4)
def test_each_kind_of_kernel_runs_with_a_t4s_instructions(name, monkeypatch):
    imitate("sm_75", monkeypatch)
    check(PLANS[name], "cuda", "cuda")


@pytest.mark.gpu
def test_a_t4s_fallbacks_give_the_bits_of_the_instructions(monkeypatch):
    def results(x, y):
        dtypes = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
        return nc.maximum(x, y), nc.minimum(x, y), *(x.astype(dtype) for dtype in dtypes)

    # Every upper half, with lower halves at, below and above each format's ties.
    lower = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = (torch.arange(1 << 16)[:, None] << 16 | lower).int().view(torch.float32).cuda()
    y = torch.where(torch.arange(len(lower), device="cuda") % 2 == 0, -x, x.flip(0).roll(77, 0))
    expected = nc.jit(results)(x, y)
    imitate("sm_75", monkeypatch)
    function = nc.jit(results)
    assert ".target sm_75" in function.compiled(x, y).kernels[0].ptx
    for found, wanted in zip(function(x, y), expected, strict=True):
        assert_same_bits(found, wanted)

"""A structural op is one record, and a running statistic is read as torch reads it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import normc as nc
from normc.ir import refusals, structural
from normc.ir.task_builder import Memory

TARGETS = ["numpy", "emulator", "cpu"]


@pytest.fixture
def flip():
    class Flip(structural.Structural, name="flip"):
        """Reverses the last axis."""

        copies = True

        def numpy(self, np, node, shape, x):
            return x[..., ::-1]

        def gradient(self, g, y, x):
            return g._derive("flip")

        def lower(self, b, node):
            memory = b.temporary(node, "it is flipped")
            b.store(b.operand(node), memory)
            *outer, ((size, _),) = memory.runs
            return b.load(Memory(memory.buffer, [*outer, [(size, -1)]], (size - 1,)))

    yield lambda x: x._derive("flip")
    del structural.STRUCTURAL["flip"]


@pytest.mark.parametrize("target", TARGETS)
def test_one_record_adds_an_op(flip, target):
    g = nc.Graph()
    g.output(flip(nc.square(g.input("x", (3, 8), "float32"))))
    x, dy = np.arange(48, dtype=np.float32).reshape(2, 3, 8)
    np.testing.assert_array_equal(nc.compile(g, target=target)(x), (x * x)[:, ::-1])
    np.testing.assert_array_equal(nc.compile(nc.vjp(g), target=target)(x, dy), 2 * x * dy[:, ::-1])


def reads_round_an_update(norm, x, mean, var):
    before = x * (var * 2)
    y = norm(x, mean, var, True)
    return before + y * var + mean + norm(x, mean.reshape(4), var, False), var * 1.0


def ours(x, mean, var, training):
    return nc.batch_norm(x, running_mean=mean, running_var=var, training=training)


def theirs(x, mean, var, training):
    return F.batch_norm(x, mean, var, training=training)


@pytest.mark.parametrize("target", TARGETS)
def test_a_statistic_that_is_read_after_its_update_is_the_new_one_with_no_gradient(target):
    fused = nc.jit(lambda x, mean, var: reads_round_an_update(ours, x, mean, var), target=target)
    results = []
    for function in (fused, lambda *arrays: reads_round_an_update(theirs, *arrays)):
        x = torch.randn(6, 4, generator=torch.Generator().manual_seed(0)).requires_grad_()
        mean, var = torch.ones(4), torch.full((4,), 3.0)
        y, seen = function(x, mean, var)
        assert not seen.requires_grad
        results.append((y, seen, mean, var, *torch.autograd.grad(y.square().sum(), x)))
    torch.testing.assert_close(*results)


def test_a_view_from_before_the_update_sees_it():
    def function(x, mean, var):
        row = var[None]
        return ours(x, mean, var, True), row * 1.0

    var = torch.ones(4)
    _, seen = nc.jit(function, target="numpy")(torch.ones(6, 4), torch.ones(4), var)
    assert seen[0].tolist() == var.tolist() != [1] * 4


def test_errors_recommend_just_the_functions_that_exist():
    modules = ("normc.ir.functions", "normc.ir.indexing", "normc.ir.norms", "normc.ir.quantization")
    public = [name for name in nc.__all__ if getattr(nc, name).__module__ in modules]
    assert sorted({*public} - {"repeat"}) == refusals.FUNCTIONS  # which torch means otherwise

"""What is planned and compiled grows in step with the graph."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import normc as nc
from normc.compiler import cuda as compiler
from normc.compiler.assembly import regions
from normc.compiler.problem import from_hints
from normc.cpu import compiler as cpu_compiler
from normc.cpu.runtime import InstructionSet
from normc.ir.graph import finish
from normc.passes.partition import partition
from normc.schedules.device import chip
from normc.schedules.shape_env import ShapeEnv

STEPS = {
    "chain": lambda g, x, y, i: nc.tanh(y),
    "chain with a skip": lambda g, x, y, i: nc.tanh(y * 0.5) + x,
    "norms": lambda g, x, y, i: y + nc.layer_norm(y, g.input(f"w{i}", (32,), "float32")),
    "wide": lambda g, x, y, i: y + nc.tanh(x * g.input(f"w{i}", (32,), "float32")),
}


def graph(step, count):
    g = nc.Graph()
    x = y = g.input("x", (8, 32), "float32")
    for i in range(count):
        y = STEPS[step](g, x, y, i)
    g.output(y)
    return g


def for_autograd(g):
    program = finish(g)
    return partition(program, range(len(program.inputs))).backward([0]).program


PROGRAMS = {"forward": finish, "vjp": lambda g: finish(nc.vjp(g)), "autograd": for_autograd}


@pytest.mark.parametrize("derive", PROGRAMS.values(), ids=PROGRAMS)
@pytest.mark.parametrize(
    ("step", "count"), [("chain", 250), ("chain with a skip", 85), ("norms", 40), ("wide", 85)]
)
def test_regions_repeat_little_of_each_others_work(step, count, derive):
    program = derive(graph(step, count))
    _, tasks = regions(program, from_hints(program, {}).layouts, ShapeEnv({}), True)
    assert sum(bool(term.args) for task in tasks for term in task.terms) <= 4 * len(program.nodes)


@pytest.mark.parametrize(
    ("backend", "device"),
    [
        (cpu_compiler, InstructionSet("avx2", 32)),
        (compiler, replace(chip("sm_90"), checks_spills=False)),
    ],
    ids=["cpu", "sm_90"],
)
def test_a_chains_backward_has_source_in_proportion(backend, device):
    def source_per_op(count):
        program = for_autograd(graph("chain", count))
        layouts = from_hints(program, {}).layouts
        variant = backend.make_variant(program, layouts, {}, device, nc.Schedule(), False)
        assert len(variant.steps) <= count // 25
        return len(variant.source) / count

    assert max(source_per_op(250), source_per_op(500)) <= 1.25 * source_per_op(100)


def test_a_long_chains_gradient_is_right(target):
    x = torch.linspace(-0.2, 0.2, 256, dtype=torch.float64).view(8, 32).requires_grad_()
    y = x
    for _ in range(250):
        y = torch.tanh(y)
    (expected,) = torch.autograd.grad(y.sum(), x)
    backward = nc.compile(nc.vjp(graph("chain", 250)), target=target)
    actual = backward(x.detach().float().numpy(), np.ones((8, 32), np.float32))
    np.testing.assert_allclose(actual, expected, rtol=1e-3)

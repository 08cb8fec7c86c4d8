"""Ops and gradients that users define, on every target."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import normc as nc
from normc.ir.c_expressions import FUNCTIONS
from tests.extensions import block, plain_block, plain_snake, rounded, snake, unit_gradient
from tests.support import assert_accurate, gradients, randn


def operands(device="cpu", dtype=torch.float64):
    x, alpha = randn(5, 24, dtype=dtype), randn(24, dtype=dtype, seed=1).abs() + 0.5
    return x.to(device).requires_grad_(), alpha.to(device).requires_grad_()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_values_and_gradients(target, device, dtype):
    given, dy = operands(device, dtype), randn(5, 24, dtype=dtype, device=device, seed=2)
    function = nc.jit(block, target=target)
    y = function(*given)
    assert_accurate(y, plain_block(*(x.double() for x in given)))
    expected = gradients(plain_block, given, dy)
    for ours, theirs in zip(torch.autograd.grad(y, given, dy), expected, strict=True):
        assert_accurate(ours, theirs)


def every_function():
    """Each in one op's expression, with the operators, and its NumPy meaning."""
    special = {"fabs": abs, "rint": np.rint, "fmin": min, "fmax": max, "tgamma": math.gamma}
    special |= {"rsqrt": lambda x: x**-0.5, "fma": lambda a, b, c: a * b + c}
    special |= {"round": lambda x: math.floor(x + 0.5)}
    arguments = {name: ["x", "0.3f", "2"][:count] for name, count in FUNCTIONS.items()}
    arguments["acosh"] = ["x + 1"]
    calls = " + ".join(f"{name}({', '.join(args)})" for name, args in arguments.items())

    def one(x):
        total = sum(
            (special.get(name) or getattr(math, name))(*[x + (name == "acosh"), 0.3, 2][:count])
            for name, count in FUNCTIONS.items()
        )
        return total - (x > 0.5) * 0.5 + (-x if x < 0.3 or x > 0.7 else 1e-1)

    return nc.define_op(
        "every",
        numpy=lambda x: np.vectorize(one)(x.astype(float)),
        c=f"{calls} - (x > .5) * 1 / 2 + (x && !(x >= 0.3) || x > 0.7 ? -x : +1e-1)",
    )


def test_all_that_an_expression_may_hold(target, device):
    every, x = every_function(), torch.linspace(0.05, 0.95, 20, dtype=torch.float64)
    expected = nc.jit(every, target="numpy")(x)
    both = nc.jit(lambda x: (every(x), every(x.float())), target=target)(x.to(device))
    assert_close(both[0].cpu(), expected, rtol=1e-12, atol=0)
    assert_close(both[1].cpu(), expected.float(), rtol=1e-5, atol=0)


def test_they_fuse_and_compile_for_a_gpu():
    every, g = every_function(), nc.Graph()
    x, alpha = g.input("x", (64, 256), "float16"), g.input("alpha", (256,), "float64")
    g.output(unit_gradient(block(every(x), every(alpha))))
    function = nc.compile(g, target="sm_90")
    assert len(function.kernels) == 1
    assert "snake" in function.explain() and "cos" not in function.explain()


def test_an_export_needs_no_definition(tmp_path):
    g = nc.Graph()
    g.output(block(g.input("x", (8, 64), "float32"), g.input("alpha", (64,), "float32")))
    folder = nc.export(g, tmp_path / "block", targets=["sm_90"])
    assert any("T snake_" in path.read_text() for path in folder.rglob("*.cu"))


def test_higher_derivatives_use_the_rules():
    def third(function):
        given = operands()
        y = function(*given)
        for _ in range(3):
            y = sum(g.sin().sum() for g in torch.autograd.grad(y.sum(), given, create_graph=True))
        return y

    assert_close(third(nc.jit(block, target="numpy")), third(plain_block))


def test_rules_may_call_each_others_ops():
    sinh = nc.define_op(
        "sinh", numpy=lambda x: np.sinh(x), c="sinh(x)", gradient=lambda g, y, x: g * cosh(x)
    )
    cosh = nc.define_op(
        "cosh", numpy=lambda x: np.cosh(x), c="cosh(x)", gradient=lambda g, y, x: g * sinh(x)
    )
    assert torch.autograd.gradgradcheck(nc.jit(sinh, target="numpy"), operands()[1])


def test_a_rule_may_reduce_the_gradient(target, device):
    (x, alpha), dy = operands(device), randn(5, 24, dtype=torch.float64, device=device, seed=2)
    function = nc.jit(lambda x, alpha: nc.square(unit_gradient(x * alpha)), target=target)
    expected = torch.nn.functional.normalize(2 * x * alpha * dy, dim=-1) * alpha
    assert_close(torch.autograd.grad(function(x, alpha), x, dy)[0], expected)


def test_vjp_uses_the_rule():
    g = nc.Graph()
    g.output(rounded(g.input("x", ("n",), "float32"), 2))
    backward = nc.compile(nc.vjp(g), target="numpy")
    assert backward(np.float32([0.3, 2]), np.float32([5, 7])).tolist() == [5, 0]


def test_operands_may_be_numbers_and_keywords():
    x = operands()[0]
    assert_close(nc.jit(lambda x: snake(x, alpha=0.7), target="numpy")(x), plain_snake(x, 0.7))


def test_calls_follow_a_new_definition_and_what_a_rule_reads(target, device):
    def define(factor):
        return nc.define_op(
            "scaled",
            numpy=lambda x: factor * x,
            c=f"{factor} * x",
            gradient=lambda g, y, x: g * slope,
        )

    function, x = nc.jit(lambda x: scaled(x), target=target), operands(device)[1]
    scaled, slope = define(2), 5
    assert_close(function(x), 2 * x)
    scaled = define(3)
    assert_close(function(x), 3 * x)
    for slope in (5, 7):
        assert (torch.autograd.grad(function(x).sum(), x)[0] == slope).all()


def test_a_warm_call_does_not_trace(monkeypatch):
    function, given = nc.jit(block, target="numpy"), operands()
    function(*given)
    monkeypatch.setattr("normc.api.tracing.trace", None)
    function(*given)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "relu"}, "built-in op"),
        ({"name": "my op"}, "ASCII name"),
        ({"numpy": np.sinh}, "a parameter for each operand"),
        ({"gradient": lambda g, x: g}, r"function of \(g, y, x\)"),
        ({"torch": lambda x, y: x}, r"function of \(x\)"),
        ({"c": "x +"}, "got the end"),
        ({"c": "x * y"}, r"got 'y' at column 5 .* an operand \(x\)"),
        ({"c": "x ** 2"}, r"got '\*'"),
        ({"c": "x; x"}, "expected an operator"),
        ({"c": "pow(x)"}, "pow takes 2 arguments"),
        ({"c": "(x > 0 ? x)"}, "expected ':'"),
    ],
)
def test_a_bad_definition_is_refused(change, message):
    with pytest.raises(nc.NormcError, match=message):
        nc.define_op(**{"name": "same", "numpy": lambda x: x, "c": "x", **change})


def writing_rule(x, alpha):
    return nc.custom_gradient(lambda g, y, _: x.copy_(g))(nc.exp)(x)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, a: snake(x), r"snake: expected the operands \(x, alpha\)"),
        (lambda x, a: snake(1.0, 2.0), "expected a traced value"),
        (lambda x, a: nc.define_op("f", numpy=lambda x: x, c="x")(x), "f: it has no gradient"),
        (lambda x, a: nc.custom_gradient(lambda g, *_: g)(nc.maximum)(x, a), "returned 1 values"),
        (lambda x, a: nc.custom_gradient(lambda g, *_: g[1:])(nc.exp)(x), "got the shape"),
        (lambda x, a: nc.custom_gradient(lambda g, *_: g)(lambda x: (x, x))(x), "one traced value"),
        (lambda x, a: nc.custom_gradient(lambda g, *_: g)(lambda x: x * a)(x), "by position"),
        (writing_rule, "writes to an input"),
    ],
)
def test_a_bad_use_is_refused(body, message):
    with pytest.raises(nc.NormcError, match=message):
        nc.jit(body, target="numpy")(*operands())

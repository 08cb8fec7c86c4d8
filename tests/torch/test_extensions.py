"""Ops and gradients that users define, under torch's compiler, exporter and transforms."""

import io

import pytest
import torch
from torch import func, nn
from torch.testing import assert_close

import normc as nc
from normc.ir.ops import OPS
from normc.torch import stored
from tests.extensions import block, plain_block, unit_gradient


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *given):
        return self.function(*given)


def with_gradients(function, given):
    y = function(*given)
    return y, torch.autograd.grad(y.sin().sum(), given)


@pytest.fixture
def given(leaf):
    return leaf(3, 4, 8), leaf(8)


def loss(function):
    return lambda x, alpha: function(x, alpha).sin().sum()


TRANSFORMS = {
    "per_sample": lambda f: func.vmap(func.grad(loss(f), (0, 1)), (0, None)),
    "grad_of_vmap": lambda f: func.grad(loss(func.vmap(f, (0, None))), (0, 1)),
    "grad_of_vmap_of_alpha": lambda f: (
        lambda x, alpha: func.grad(loss(func.vmap(f, (None, 0))), (0, 1))(
            x, torch.stack([alpha, 2 * alpha])
        )
    ),
    "jvp": lambda f: lambda *given: func.jvp(f, given, tuple(x.cos() for x in given)),
    "hessian": lambda f: func.hessian(loss(f), 1),
    "functionalize": lambda f: func.grad(loss(func.functionalize(f)), (0, 1)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name, given, device):
    function = nc.jit(block, target="cuda" if device.type == "cuda" else "numpy")
    assert_close(TRANSFORMS[name](function)(*given), TRANSFORMS[name](plain_block)(*given))


def test_compiled_code_follows_a_new_definition(fresh, leaf):
    def define(factor, slope):
        return nc.define_op(
            "scaled",
            numpy=lambda x: factor * x,
            c=f"{factor} * x",
            gradient=lambda g, y, x: g * slope,
        )

    function, x = nc.jit(lambda x: scaled(x)), leaf(8)
    compiled = torch.compile(lambda x: function(x), fullgraph=True)
    for factor, slope in [(2, 5), (3, 5), (3, 7)]:
        scaled = define(factor, slope)
        y = compiled(x)
        assert_close((y, *torch.autograd.grad(y, x, x)), (factor * x, slope * x))


def test_an_exported_program_keeps_the_rules_also_when_decomposed(given):
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(Calling(nc.jit(block)), given, dynamic_shapes=((rows, None),))
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(file)
    plain = loaded.run_decompositions()
    assert "block:2:" in str(loaded.graph) and "normc" not in str(plain.graph)
    for each in (loaded, plain):
        assert_close(with_gradients(each.module(), given), with_gradients(plain_block, given))


def test_a_saved_program_names_the_op_that_it_lacks(leaf, monkeypatch):
    def define(c):
        return nc.define_op("twice", numpy=lambda x: 2 * x, c=c)

    before, x = {*OPS}, leaf(8).detach()
    program = torch.export.export(Calling(nc.jit(define("2 * x"))), (x,))
    with pytest.raises(nc.NormcError, match=r"twice: .* give define_op `torch=`"):
        program.run_decompositions()
    torch.export.save(program, file := io.BytesIO())

    del OPS[({*OPS} - before).pop()]  # as in a new process
    monkeypatch.setattr(stored, "_FUNCTIONS", {})
    loaded = torch.export.load(file).module()
    with pytest.raises(nc.NormcError, match=f"'twice', which is not defined.*{__name__}"):
        loaded(x)
    define("x + x")
    with pytest.raises(nc.NormcError, match="another definition of the op 'twice'"):
        loaded(x)
    define("2*x")
    assert_close(loaded(x), 2 * x)


def test_an_ops_key_is_the_one_that_saved_programs_hold():
    assert "snake_ec83a59d2d12" in OPS


def test_a_rule_that_is_not_linear_says_where_it_cannot_go(leaf):
    function, x = nc.jit(unit_gradient), leaf(2, 8)
    with pytest.raises(nc.NormcError, match=r"unit_gradient: .* no forward-mode derivative"):
        func.jvp(function, (x,), (x,))
    with pytest.warns(UserWarning, match="no gradient flows through it once decomposed"):
        plain = torch.export.export(Calling(function), (x,)).run_decompositions()
    assert_close(plain.module()(x), x)

"""The interpreter gives each node the meaning that PyTorch and the manual give it."""

import itertools
import operator
from math import inf, nan

import pytest
import torch

import normc as nc
from tests import support
from tests.ir.expressions import BINARY, EXPRESSIONS, UNARY, run
from tests.support import assert_same_bits, randn

SPECIAL = [-inf, -100, -21, -2.5, -1, -0.5, -0.0, 0, 1e-3, 0.5, 1, 1.5, 2, 21, 100, inf, nan]
DTYPES = [torch.float32, torch.float64]


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_float64_values_match_torch(name):
    ours, theirs, operands = EXPRESSIONS[name]
    torch.testing.assert_close(run(ours, *operands), theirs(*operands), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", UNARY)
def test_unary_ops_match_torch_on_special_values(name, dtype):
    ours, theirs = UNARY[name]
    x = torch.tensor(SPECIAL, dtype=dtype)
    # In float64, since torch's vectorized float32 gelu takes infinity to NaN on some CPUs.
    torch.testing.assert_close(run(ours, x), theirs(x.double()).to(dtype), equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", BINARY)
def test_binary_ops_match_torch_on_special_values(name, dtype):
    ours, theirs = BINARY[name]
    a, b = torch.tensor(list(itertools.product(SPECIAL, SPECIAL)), dtype=dtype).T
    torch.testing.assert_close(run(ours, a, b), theirs(a, b), equal_nan=True)


@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_comparisons_match_torch_on_special_values(name):
    compare, x = getattr(operator, name), torch.tensor(SPECIAL)
    assert_same_bits(run(compare, x[:, None], x), compare(x[:, None], x))


def test_masks_combine_and_count():
    def logic(a, b):
        return a & b, a | b, a ^ b, ~a

    a, b = torch.tensor([[False], [True]]), torch.tensor([False, True])
    for got, expected in zip(run(logic, a, b), logic(a, b), strict=True):
        assert_same_bits(got, expected)
    assert_same_bits(run(lambda a, b: nc.where(a, b, True), a, b), torch.where(a, b, True))
    assert run(lambda a, b: nc.sum(a | b), a, b) == 3


@pytest.mark.parametrize("reduce", [nc.sum, nc.mean, nc.var, nc.max])
def test_nan_stays_in_its_own_row(reduce):
    x = torch.tensor([[1, nan, 3], [1, 2, 3]])
    assert run(lambda x: reduce(x, 1), x).isnan().tolist() == [True, False]


def test_empty_sums_are_zero_and_empty_means_nan():
    total, mean = run(lambda x: (nc.sum(x, 0), nc.mean(x, 0)), torch.empty(0, 2))
    assert total.tolist() == [0, 0]
    assert mean.isnan().all()


def test_variance_ignores_a_large_offset():
    assert run(nc.var, torch.tensor([40000.0, 40001, 40002, 40003])) == 1.25


def test_an_overflowed_variance_gives_nan_not_zeros():
    assert run(nc.layer_norm, torch.tensor([1e30, -1e30])).isnan().all()


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        ("int8", [-128, -128, -2, 0, 2, 127, 127, 0]),
        ("float8_e4m3fn", [nan, -448, -2.75, 0.75, 2.75, 448, nan, nan]),
        ("float8_e5m2", [-inf, -57344, -3, 0.75, 3, 57344, inf, nan]),
        ("float16", [-inf, -inf, -2.80078125, 0.75, 2.80078125, inf, inf, nan]),
        ("bool", [1] * 8),
    ],
)
def test_casts_saturate_only_to_quantized_types(dtype, expected):
    y = run(lambda x: x.astype(dtype), torch.tensor([-inf, -1e6, -2.8, 0.75, 2.8, 1e6, inf, nan]))
    assert y.dtype == getattr(torch, dtype)
    torch.testing.assert_close(
        y.float(), torch.tensor(expected).float(), rtol=0, atol=0, equal_nan=True
    )


def test_intermediate_values_are_not_rounded():
    big, one = torch.tensor([512.0]).bfloat16(), torch.ones(1).bfloat16()
    assert run(lambda a, b: a + b - a, big, one) == 1
    assert run(lambda a, b: (a + b).astype("bfloat16") - a, big, one) == 0


@pytest.mark.parametrize(
    "view", [lambda h: h, lambda h: h.reshape(1, 1), lambda h: h.with_layout("contiguous")]
)
def test_later_uses_of_an_output_see_it_rounded(view):
    def function(a, b):
        h = a + b
        return h - a, view(h)

    assert run(function, torch.tensor([512.0]).bfloat16(), torch.ones(1).bfloat16())[0] == 0


def test_a_python_float_keeps_its_precision_for_float64():
    assert run(lambda x: x * 0.1, torch.ones(1, dtype=torch.float64)).item() == 0.1


@pytest.mark.parametrize("norm", [nc.batch_norm, nc.instance_norm])
def test_running_statistics_follow_torch(norm):
    def function(x, mean, var):
        return norm(x, running_mean=mean, running_var=var, momentum=0.25)

    x, mean, var = randn(3, 4, 5), randn(4, seed=1), randn(4, seed=2).abs()
    per_sample = norm is nc.instance_norm
    expected = support.running_statistics(x, mean, var, momentum=0.25, per_sample=per_sample)
    run(function, x, mean, var)
    support.assert_accurate(torch.stack([mean, var]), torch.stack(expected))


def test_two_norms_update_shared_statistics_in_turn():
    def function(a, b, mean, var):
        return tuple(nc.batch_norm(x, running_mean=mean, running_var=var) for x in (a, b))

    a, b, mean, var = randn(6, 4), randn(6, 4, seed=1), torch.zeros(4), torch.ones(4)
    expected = support.running_statistics(b, *support.running_statistics(a, mean, var))
    run(function, a, b, mean, var)
    support.assert_accurate(torch.stack([mean, var]), torch.stack(expected))


@pytest.mark.parametrize("batch", [0, "n"])
def test_an_empty_batch_leaves_running_statistics_alone(batch):
    g = nc.Graph()
    x = g.input("x", (batch, 4), "float32")
    mean, var = (g.input(name, (4,), "float32") for name in ("mean", "var"))
    g.output(nc.batch_norm(x, running_mean=mean, running_var=var))
    mean, var = torch.zeros(4), torch.ones(4)
    nc.compile(g, target="numpy")(torch.empty(0, 4), mean, var)
    assert (mean.tolist(), var.tolist()) == ([0] * 4, [1] * 4)


def test_a_symbolic_size_is_a_number_when_the_graph_runs():
    g = nc.Graph()
    x = g.input("x", ("a", "b"), "float32")
    g.output(nc.sum(x) / (x.shape[0] * x.shape[1]) * g.scalar("scale"))
    assert nc.compile(g, target="numpy")(torch.full((3, 5), 2.0), 1.5) == 3

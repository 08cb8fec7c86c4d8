"""The user's arithmetic keeps its value at the ends of the range, forward and backward."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

import normc as nc
from benchmarks import jobs
from tests import support
from tests.support import assert_same_bits, randn

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SMALLEST = 2.0**-149


def assert_close(actual, expected, rtol=1e-5, atol=0.0):
    expected = torch.as_tensor(expected, dtype=torch.float64).cpu().expand(actual.shape)
    torch.testing.assert_close(
        actual.double().cpu(), expected, rtol=rtol, atol=atol, equal_nan=True
    )


def sizes(dtype, count):
    """Values of both signs from the smallest subnormal to the largest, and the special ones."""
    info = torch.finfo(dtype)
    ends = [0, info.tiny * info.eps, info.tiny / 5, info.tiny, 1, info.max / 3, info.max, inf, nan]
    exponents = torch.linspace(-1, 1, count, dtype=torch.float64)
    values = torch.cat([torch.tensor(ends, dtype=dtype), (info.max**exponents).to(dtype)])
    return torch.cat([values, -values])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_division_by_a_shared_value_holds_over_the_whole_range(dtype, target, device):
    b = sizes(dtype, 55)[:, None]
    a = b.T.expand(len(b), -1).contiguous()
    actual = nc.jit(lambda a, b: a / b, target=target)(a.to(device), b.to(device)).cpu()
    info, expected = torch.finfo(dtype), a / b
    assert_close(actual, expected, rtol=info.eps, atol=info.tiny * info.eps)
    assert torch.equal(actual.signbit()[expected == 0], expected.signbit()[expected == 0])


@pytest.mark.parametrize("divisor", [1e-40, 3e38, -3])
def test_division_by_a_number_of_any_size(divisor, target, device):
    x = torch.tensor([0, 0.5, 1]) * divisor
    assert_close(nc.jit(lambda x: x / divisor, target=target)(x.to(device)), [0, 0.5, 1], 1e-4)


def test_a_shared_division_into_float8_equals_the_two_steps(target, device):
    b = sizes(torch.float32, 55)[:, None]
    a = b.T.expand(len(b), -1).contiguous()
    fused = nc.jit(lambda a, b: (a / b).astype(E4M3), target=target)(a.to(device), b.to(device))
    assert_close(fused, nc.jit(lambda x: x.astype(E4M3), target="numpy")(a / b).double(), 0)


def test_a_tiny_row_is_quantized_like_any_other(target, device):
    def quantized(x):
        return (x / (nc.max(abs(x), -1, keepdims=True) / 448)).astype(E4M3)

    x = torch.tensor([1, -1, 0.5, 0], device=device).repeat(2, 16) * 1e-37
    assert nc.jit(quantized, target=target)(x).float().tolist() == [[448, -448, 224, 0] * 16] * 2


def test_the_float8_recipe_turns_a_row_of_zeros_into_zeros(target, device):
    job = jobs.rms_norm_to_fp8(jobs.rows((2, 64), "float32"))
    x, weight = randn(2, 64, device=device), torch.ones(64, device=device)
    x[0] = 0
    for recipe in (nc.jit(job.normc, target=target), job.eager, job.exact):
        values, scales = recipe(x, weight)
        assert (values[0].float() == 0).all() and (scales > 0).all()
        assert values[1].float().abs().max() == 448


PRODUCTS = {
    "twice": lambda m, x, s: x * s * s,
    "across a difference": lambda m, x, s: (x * s - x * x * s) * s,
    "sums that share a factor": lambda m, x, s: m.sum(x * s * s, 1) + m.sum(x * s * s * 3, 1),
    "a sum in stages": lambda m, x, s: m.sum(x * s * s, (0, 1)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_are_taken_in_the_order_written(name, target, device):
    x = torch.tensor([[1e-30], [1e30]], device=device).repeat(1, 256)
    s = torch.tensor([[1e25], [1e-25]], device=device)
    for row in range(2 - (name == "across a difference")):  # whose x * x overflows
        operands = x[row].repeat(2, 1), s[row].repeat(2, 1)
        actual = nc.jit(lambda x, s: PRODUCTS[name](nc, x, s), target=target)(*operands)
        assert_close(actual, PRODUCTS[name](torch, *(v.double() for v in operands)))


def test_a_factor_stays_inside_a_sum_that_would_overflow_without_it(target, device):
    x, s = torch.full((2, 256), 1e38, device=device), torch.full((2, 1), 1e-30, device=device)
    sums = nc.jit(lambda x, s: (nc.sum(x * s, 1), nc.sum(x * (s + s))), target=target)(x, s)
    assert_close(sums[0], 256e8)
    assert_close(sums[1], 1024e8)


def test_the_users_factors_are_not_folded_into_a_norms(target, device):
    x = (1e-18 * torch.tensor([1.0, -1], device=device).repeat(2, 32)).requires_grad_()
    s = torch.full((2, 1), 1e25, device=device)
    y = nc.jit(lambda x, s: nc.rms_norm(x, eps=0) * s, target=target)(x, s)
    assert_close(y.detach(), x.detach().sign() * 1e25)
    (dx,) = torch.autograd.grad(y, x, torch.full_like(y, 1e-30))
    assert_close(dx, 1e13)


def test_the_gradient_of_a_product_is_taken_in_order(target, device):
    x = torch.full((2, 64), 1e-30, device=device, requires_grad=True)
    s = torch.full((2, 1), 1e25, device=device, requires_grad=True)
    y = nc.jit(lambda x, s: x * s * s, target=target)(x, s)
    dx, ds = torch.autograd.grad(y, (x, s), torch.full_like(y, 1e-30))
    assert_close(dx, 1e20)
    assert_close(ds, 128e-35)


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_mean_beside_var_is_the_mean(layout, target, device):
    x = randn(7, 64)
    x[0, 0] = x[1, 41] = x[3, 5] = inf
    x[2, 9] = x[3, 6] = -inf
    x[4] = torch.tensor([1.0, -1]).repeat(32) * 2.0**127
    x[5] = 3e38
    x[6] = torch.tensor([1.0, -1]).repeat(32) * 2.0**63  # only the sum of squares overflows
    x = x.to(device) if layout == "rows" else x.to(device).T.contiguous().T
    mean, var = nc.jit(lambda x: (nc.mean(x, 1), nc.var(x, 1)), target=target)(x)
    assert_close(mean[:6], [inf, inf, -inf, nan, 0, 3e38])
    assert_close(mean[6], 0, atol=1e-6 * 2.0**63)
    assert_close(var[5:], [0, 2.0**126])
    assert not var[:5].isfinite().any()


def test_equal_products_cancel(target, device):
    x, s = randn(4, 64, device=device) * 1e6, torch.full((4, 1), 1e6 / 3, device=device)

    def softmax(x, s):
        return nc.exp(x * s - nc.max(x * s, -1, keepdims=True))

    assert (nc.jit(lambda x, y: nc.sqrt(x * x - y * y), target=target)(x, x.clone()) == 0).all()
    assert (nc.jit(softmax, target=target)(x, s).amax(-1) == 1).all()
    constant = x[:, :1].repeat(1, 64)
    assert (nc.jit(lambda x, s: nc.layer_norm(x * s), target=target)(constant, s) == 0).all()


@pytest.mark.parametrize(
    ("ours", "exact", "lowest"),
    [(nc.sigmoid, torch.sigmoid, -88.7), (nc.silu, F.silu, -88.7), (nc.mish, F.mish, -100)],
    ids=["sigmoid", "silu", "mish"],
)
def test_activations_reach_zero_no_sooner_than_torchs(ours, exact, lowest, target, device):
    x = torch.linspace(lowest, -80, 256, device=device)
    actual = nc.jit(lambda x: ours(x), target=target)(x)
    assert_close(actual, exact(x.double()), rtol=2e-5, atol=-lowest * SMALLEST)


# Each has a function, its operands and the output's gradient.
GRADIENTS = {
    "div": (lambda m, a, b: a / b, (1e30, 1e10), 1e25),
    "square": (lambda m, x: m.square(x), (0.25,), 3e38),
    "pow": (lambda m, a, b: a**b, (0.5, 10.0), 3e38),
    "pow by its exponent": (lambda m, a, b: (0 * a + 1.015625) ** b, (1.0, 256.0), 1e37),
    "softplus": (lambda m, x: (nc if m is nc else F).softplus(x), (-90.0,), 1e30),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients_stay_in_range_where_torchs_do(name, target, device):
    function, numbers, size = GRADIENTS[name]
    operands = [torch.full((8,), number, device=device, requires_grad=True) for number in numbers]
    dy = torch.full((8,), size, device=device)
    y = nc.jit(lambda *xs: function(nc, *xs), target=target)(*operands)
    exact = support.gradients(lambda *xs: function(torch, *xs), operands, dy)
    assert_close(torch.autograd.grad(y, operands[-1], dy)[0], exact[-1], rtol=2e-5)


@pytest.mark.parametrize(("dtype", "infinite"), [(E5M2, inf), (E4M3, nan)], ids=str)
def test_float8_does_not_hide_infinity(dtype, infinite, target, device):
    x = torch.tensor([inf, 1, 3e38, -inf, -inf, inf, nan, -3e38], device=device)
    largest = torch.finfo(dtype).max
    expected = [infinite, 1, largest, -infinite, -infinite, infinite, nan, -largest]
    cast = nc.jit(lambda x: (x.astype(dtype), x.astype(dtype).astype("float32")), target=target)
    for actual in cast(x):
        assert_close(actual, expected, rtol=0)


@pytest.mark.parametrize(("dtype", "infinite"), [(E5M2, inf), (E4M3, nan)], ids=str)
def test_a_float8_gradient_overflows_rather_than_saturates(dtype, infinite, target, device):
    largest = torch.finfo(dtype).max
    x = torch.ones(4, device=device).to(dtype).requires_grad_()
    dy = torch.tensor([1.03 * largest, 1.08 * largest, -2 * largest, inf], device=device)
    y = nc.jit(lambda x: x.astype("float32"), target=target)(x)
    (dx,) = torch.autograd.grad(y, x, dy)
    assert_close(dx, [largest, infinite, -infinite, infinite], rtol=0)

    graph = nc.Graph()
    graph.output(graph.input("x", (4,), dtype).astype("float32"))
    assert_same_bits(nc.compile(nc.vjp(graph), target=target)(x.detach(), dy), dx)

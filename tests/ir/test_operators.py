"""Python's operators on traced values mean what they do in torch, or are refused."""

import itertools
import math
import operator

import pytest
import torch

import normc as nc
from tests.ir.expressions import run

ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
LOGIC = ["and", "or", "xor"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
ARRAYS = [
    torch.tensor([0.25, 2.0, 3.0]),
    torch.tensor([0.25, 2.0, 1.5], dtype=torch.float16),
    torch.tensor([True, False, True]),
    torch.tensor([100, 2, 1], dtype=torch.int8),
    torch.tensor(0.25, dtype=torch.float64),
]
NUMBERS = [True, 2, 300, 0.25]


def named(name):
    return getattr(operator, f"__{name}__")


def traced(function, *operands):
    """The result for these tensors and numbers, or None if normc refuses them."""

    def body(*values):
        rest = iter(values)
        return function(*(next(rest) if torch.is_tensor(x) else x for x in operands))

    try:
        return run(body, *filter(torch.is_tensor, operands))
    except nc.NormcError:
        return None


def is_float(x):
    return x.is_floating_point() if torch.is_tensor(x) else isinstance(x, float)


@pytest.mark.parametrize("name", [*ARITHMETIC, *LOGIC, *COMPARISONS, "lshift", "rshift"])
def test_a_binary_operator_is_torchs_or_refused(name):
    for a, b in itertools.product([*ARRAYS, *NUMBERS], repeat=2):
        if not torch.is_tensor(a) and not torch.is_tensor(b):
            continue
        result = traced(named(name), a, b)
        if name in ARITHMETIC + COMPARISONS and (is_float(a) or is_float(b)):
            assert result is not None, (a, b)
        if result is None:
            continue
        if name == "sub":  # torch subtracts no bool, not even from a float
            a, b = (x * 1 if not is_float(x) else x for x in (a, b))
        torch.testing.assert_close(result, named(name)(a, b), equal_nan=True)


@pytest.mark.parametrize("function", [operator.neg, operator.pos, operator.invert, abs])
def test_a_unary_operator_is_torchs_or_refused(function):
    for x in ARRAYS:
        result = traced(function, x)
        if x.dtype is torch.bool if function is operator.invert else is_float(x):
            torch.testing.assert_close(result, function(x))
        else:
            assert result is None


@pytest.mark.parametrize(
    "function",
    [
        lambda x, m: m * m,
        lambda x, m: m ^ (x > 1),
        lambda x, m: m ^ True,
        lambda x, m: x / len(x),
        lambda x, m: x + (1 if x == None else 2) + (3 if x != None else 5),  # noqa: E711
    ],
)
def test_what_torch_takes(function):
    x, mask = ARRAYS[0], ARRAYS[2]
    torch.testing.assert_close(run(function, x, mask), function(x, mask))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_number_is_compared_in_the_arrays_dtype(target, device, dtype):
    def compare(x, s, t):
        return x == s, s < x, x >= 0.7, t == x

    x = torch.tensor([0.1, 0.7, 0.2], dtype=dtype, device=device)
    t = torch.tensor(0.1, dtype=torch.float64, device=device)
    results = nc.jit(compare, target=target)(x, 0.1, t)
    expected = compare(x.cpu(), 0.1, t.cpu())
    torch.testing.assert_close(results, expected, check_device=False)


REFUSED = {
    r"`\*\*` for a power": lambda x: x ^ 2,
    r"use & \| \^ ~ for logic": lambda x: (x > 0) + (x > 1),
    "got int and bool.*1.0 for 1": lambda x: 1 - (x > 0),
    "got int8 and int.*astype": lambda x: x.astype("int8") * 2,
    "write 128.0": lambda x: x.astype("int8") < 128,
    "x != 0": lambda x: ~x,
    "normc.round": round,
    "normc.floor": math.floor,
    "x // y and x % y": lambda x: divmod(x, 2),
    "x == y": lambda x: 2 in x,
    r"x\[::-1\]": reversed,
    "index: got True": lambda x: x[True],
    "index: got Tensor": lambda x: x[torch.tensor([1])],
    "no len": lambda x: len(x[0]),
    r"shape \(3\), expected \(\): write `x = x \+ y`": lambda x: operator.iadd(nc.sum(x), x),
    r"float32, expected bool: write `x = x \* y`": lambda x: operator.imul(x > 0, x),
    "int32, expected bool": lambda x: operator.iadd(x > 0, x.astype("int32")),
    "int32, expected int8": lambda x: operator.iadd(x.astype("int8"), x.astype("int32")),
    "float32, expected int8": lambda x: operator.itruediv(x.astype("int8"), 2),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_says_what_to_write(message):
    with pytest.raises(nc.NormcError, match=message):
        REFUSED[message](nc.Graph().input("x", (3,), "float32"))


@pytest.mark.parametrize("name", [*ARITHMETIC, *LOGIC])
def test_every_name_sees_a_write_and_the_dtype_stays(name):
    def function(x, y):
        h = same = ~x if name in LOGIC else x * 2
        before = h & h if name in LOGIC else h * 1
        assert named(f"i{name}")(h, y) is same
        return same, before

    x, y = torch.tensor([[0.5, 3, 7]], dtype=torch.float16), torch.tensor([2, 0.25, 3]).double()
    x, y = (x > 1, y > 1) if name in LOGIC else (x, y)
    torch.testing.assert_close(run(function, x, y), function(x, y))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_a_write_of_wider_integers_wraps(dtype):
    def function(x, y):
        h = x.clone()
        h += y
        return h // 2

    x, y = torch.tensor([200, 3], dtype=dtype), torch.tensor([2**33 + 100, -7])
    torch.testing.assert_close(run(function, x, y), function(x, y))


def test_a_cast_from_int8_to_uint8_wraps():
    x = torch.tensor([-128, -1, 0, 127], dtype=torch.int8)
    torch.testing.assert_close(run(lambda x: x.to(torch.uint8), x), x.to(torch.uint8))


def test_uint8_with_int8_keeps_every_value():
    x, y = torch.tensor([200, 3], dtype=torch.uint8), torch.tensor([100, -7], dtype=torch.int8)
    torch.testing.assert_close(run(operator.add, x, y), (x + y).int())


@pytest.mark.parametrize(
    "make",
    [
        *(lambda x: x * 1, lambda x: x + 0, lambda x: x / 1, lambda x: x**1),
        *(lambda x: x.astype("float64"), lambda x: nc.sum(x, ()), nc.rms_norm, nc.layer_norm),
        lambda x: nc.group_norm(x, 1),
    ],
)
def test_a_computed_value_has_memory_of_its_own(make):
    def function(x):
        y = make(x)
        y *= 2
        return y, x, make(x) * 2

    x = torch.arange(6.0).reshape(2, 3)
    y, same, expected = run(function, x)
    torch.testing.assert_close((y, same), (expected, x))


def test_slices_that_do_not_overlap_are_written_apart():
    def function(x):
        h = (x * 2).reshape(2, 4)
        q, k, v = h[:, :2], h[0, 2:], h[1, 2:]
        q *= 3
        k += v
        return q, k, v

    x = torch.arange(8.0)
    torch.testing.assert_close(run(function, x), function(x))


def test_a_write_keeps_a_fixed_layout_and_the_gradient():
    def function(x, w):
        y = x * x
        y = y.contiguous() if torch.is_tensor(y) else y.with_layout("contiguous")
        y *= w
        return y

    x, w = torch.rand(3, 2).T.requires_grad_(), torch.rand(3)
    y, expected = run(function, x, w), function(x, w)
    assert y.is_contiguous()
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, expected)))


def test_a_float_argument_is_rebound():
    def function(x, s):
        before = s
        s += 1
        s *= x
        return s + before

    x = torch.arange(3.0)
    torch.testing.assert_close(nc.jit(function, target="numpy")(x, 2.0), function(x, 2.0))

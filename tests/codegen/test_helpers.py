"""The device helpers' conversions and fast functions, element by element."""

import numpy as np
import pytest
import torch

import normc as nc
from normc.ir.dtypes import as_dtype
from tests import support

SPECIAL = [0.0, -0.0, float("inf"), -float("inf"), float("nan")]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8"])
def test_casts_round_and_saturate_as_the_interpreter_does(dtype, target):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)  # has all ties
    with np.errstate(all="ignore"):
        x = np.concatenate([halves, halves * np.float32(1.0004), halves * np.float32(1e-3)])

    def cast(x):
        return x.astype(dtype), x.astype(dtype).astype("float32")

    actual, expected = (nc.jit(cast, target=name)(x) for name in (target, "numpy"))
    assert actual[0].dtype == as_dtype(dtype).numpy
    for got in actual:
        np.testing.assert_array_equal(got.astype(np.float32), expected[1])


@pytest.mark.parametrize(
    ("ours", "exact"),
    [
        (nc.sigmoid, torch.sigmoid),
        (nc.silu, torch.nn.functional.silu),
        (nc.mish, torch.nn.functional.mish),
        (nc.gelu, lambda x: x * torch.special.erfc(-x / 2**0.5) / 2),
    ],
)
def test_fast_activations_keep_their_relative_accuracy_far_below_zero(ours, exact, target, device):
    x = torch.linspace(-10, 30, 8191, device=device)
    y = nc.jit(lambda x: ours(x), target=target)(x)
    torch.testing.assert_close(y.double(), exact(x.double()), rtol=2e-5, atol=0)
    support.assert_matches(y, exact(x.double()))


def test_division_by_a_shared_value_rounds_as_division_does(target, device):
    x = torch.cat([support.randn(64, 251), torch.tensor(SPECIAL).expand(64, 5)], 1).to(device)
    y = torch.cat([support.randn(59, seed=1), torch.tensor(SPECIAL)])[:, None].to(device)
    quotient = nc.jit(lambda x, y: x / y, target=target)(x, y)
    torch.testing.assert_close(quotient, x / y, rtol=0, atol=0, equal_nan=True)

"""Bit operations, views in another dtype, and the narrow dtypes mean what they do in torch."""

import operator

import pytest
import torch
from torchao.prototype.mx_formats.kernels import f4_unpacked_to_f32, f32_to_f4_unpacked, pack_uint4

import normc as nc
from normc.errors import BadType, BadValue
from tests.cases.test_quantization import assert_same
from tests.support import randn

BYTES = torch.arange(256).byte()


def integers(dtype, seed):
    info, generator = torch.iinfo(dtype), torch.Generator().manual_seed(seed)
    drawn = torch.randint(info.min, info.max, (60,), dtype=dtype, generator=generator)
    return torch.cat([drawn, torch.tensor([info.min, info.max, 0, 1], dtype=dtype)])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_integers_have_bits_and_wrap(dtype, target, device):
    def function(a, b, count):
        binary = (operator.and_, operator.or_, operator.xor, operator.add, operator.sub)
        wrapped = (a << count) >> 1, (a * b) // 3, (a + b).float(), 1 << count, ~a, -a >> 2
        return *(op(a, b) for op in binary), *wrapped, a >> count, a.to(torch.uint8), a > b

    given = integers(dtype, 0), integers(dtype, 1), torch.arange(64).to(dtype)
    found = nc.jit(function, target=target)(*(x.to(device) for x in given))
    for ours, theirs in zip(found, function(*given), strict=True):
        assert ours.dtype == theirs.dtype and torch.equal(ours.cpu(), theirs)


def test_a_float_saturates_in_uint8(target, device):
    x = torch.tensor([-1e20, -0.5, 0.9, 254.5, 300, float("inf"), float("nan")], device=device)
    y = nc.jit(lambda x: x.astype("uint8"), target=target)(x)
    assert y.tolist() == [0, 0, 0, 254, 255, 255, 0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (torch.float32, torch.int32),
        (torch.float64, torch.int64),
        (torch.float16, torch.bfloat16),
        (torch.float8_e4m3fn, torch.uint8),
        (torch.float8_e5m2, torch.int8),
    ],
)
def test_a_view_in_another_dtype_has_the_rounded_bits(old, new, target, device):
    def function(x):
        bits = (x * 3).to(old).view(new)
        return bits, bits.view(old).float() + 1

    x = randn(5, 24)
    assert_same(nc.jit(function, target=target)(x.to(device)), function(x))


def test_e8m0_converts_as_in_torch(target, device):
    powers = torch.arange(-149.0, 128).exp2()[:, None]
    x = (powers * torch.tensor([1, -1, 1.25, 1.4999999, 1.5, 1.5000001, 1.99])).flatten()
    x = torch.cat([x, torch.tensor([0, float("inf"), float("nan")])])

    def function(x, raw):
        return x.to(torch.float8_e8m0fnu), raw.view(torch.float8_e8m0fnu).float()

    assert_same(nc.jit(function, target=target)(x.to(device), BYTES.to(device)), function(x, BYTES))


def test_e2m1_packs_pairs_as_in_torchao(target, device):
    ties = torch.arange(-32, 32) / 4
    x = torch.stack([ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1), ties * 1e30])
    x[3, 32] = -0.0

    def function(x, pairs):
        return x.astype("float4_e2m1fn_x2"), pairs.astype("float32")

    found = nc.jit(function, target=target)(
        x.to(device), BYTES.to(device).view(torch.float4_e2m1fn_x2)
    )
    codes = torch.stack([BYTES & 15, BYTES >> 4], -1).flatten()
    assert_same(found, (pack_uint4(f32_to_f4_unpacked(x)), f4_unpacked_to_f32(codes)))


def write_through_view(x):
    x.view("int32")[0] = 1


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x.view("uint8"), BadType, "same size"),
        (lambda x: x << 1, BadType, 'x.view\\("int32"\\)'),
        (lambda x: nc.pad(x.astype("uint8"), 1, -1), BadValue, "expected a value of uint8"),
        (lambda x: x.astype("uint8") + 256, BadValue, "expected a value of uint8"),
        (lambda x: x[x.astype("uint8")], BadType, "expected int32 or int64"),
        (lambda x: x.astype("float4_e2m1fn_x2"), BadValue, "an even last axis"),
        (lambda x: x.astype("float8_e8m0fnu").sum(), BadType, "no arithmetic"),
        (lambda x: x.astype("float8_e8m0fnu") > 1, BadType, "no arithmetic"),
        (write_through_view, BadValue, "through its view as int32"),
    ],
)
def test_what_has_no_meaning_is_refused(function, error, message):
    with pytest.raises(error, match=message):
        nc.jit(function, target="numpy")(torch.ones(3))

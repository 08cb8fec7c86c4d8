"""`quantize` gives torchao's bytes on every target, in every layout of the scales."""

import math

import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
from torchao.prototype.mx_formats.utils import to_blocked

import normc as nc
from normc.errors import BadType, BadValue
from normc.ir.quantization import FORMATS
from normc.ir.scale_layouts import NAMES
from tests import support
from tests.support import randn

ELEMENTS = {"mxfp8": torch.float8_e4m3fn, "mxfp4": torch.float4_e2m1fn_x2}


def raw(x):
    return x.cpu().view(torch.uint8) if x.itemsize == 1 else x.cpu()


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(raw(ours), raw(theirs), rtol=0, atol=0, equal_nan=True)


def awkward(dtype, width=128):
    """Rows of every size that float32 has, ties, maxima next to a boundary, zeros, NaN and inf."""
    powers = torch.arange(-149.0, 126).exp2()[:, None]
    rows = [randn(len(powers), width).clamp(-3, 3) * powers]
    grid = torch.arange(-width, width, 2) / width
    rows += [grid * top * powers[5:-8:7] for top in (6, 7, 8, 448, 512)]
    for top in (6, 448):
        near = (torch.tensor(float(top)).view(torch.int32) + torch.arange(-2, 70)).view(torch.float)
        rows += [grid * near[:, None] * 2.0**k for k in (-100, -20, -3, 0, 1, 9, 40)]
    special = randn(8, width)
    special[0], special[1], special[2, ::5], special[3, 3::16] = 0.0, -0.0, 0.0, math.inf
    special[4, ::16], special[5, 7::16], special[6] = -math.inf, math.nan, 3.3e38
    x = torch.cat([*rows, special])
    return x.to(dtype).masked_fill(x.isnan(), math.nan)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rounding", ["floor", "rceil"])
@pytest.mark.parametrize("format", ELEMENTS)
def test_mx_has_torchaos_bytes(format, rounding, dtype, target, device):
    x = awkward(dtype)
    scales, values = to_mx(x, ELEMENTS[format], 32, ScaleCalculationMode(rounding))
    fn = nc.jit(lambda x: nc.quantize(x, format, scale_rounding=rounding), target=target)
    found = fn(x.to(device))
    assert [y.dtype for y in found] == [ELEMENTS[format], torch.float8_e8m0fnu]
    assert_same(found, (values, scales))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("g", [None, 0.0123, torch.tensor(3.7e-4)])
def test_nvfp4_has_torchaos_bytes(g, dtype, target, device):
    x = torch.cat([awkward(dtype), randn(200, 128, dtype=dtype)])
    scales, values = nvfp4_quantize(x, 16, None if g is None else torch.as_tensor(g))
    fn = nc.jit(lambda x, g: nc.quantize(x, "nvfp4", tensor_scale=g), target=target)
    found = fn(x.to(device), g.to(device) if torch.is_tensor(g) else g)
    assert [y.dtype for y in found] == [torch.float4_e2m1fn_x2, torch.float8_e4m3fn]
    assert_same(found, (values, scales))


@pytest.mark.parametrize("rounding", [None, "rceil", "floor"])
@pytest.mark.parametrize(("format", "block"), [("fp8_row", 384), ("fp8_block128", 128)])
def test_fp8_follows_its_formula(format, block, rounding, target, device):
    x = awkward(torch.bfloat16, 384)
    x = x if rounding is None else x[x.isfinite().all(1)]
    blocks = x.float().unflatten(1, (-1, block))
    amax = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4)
    scale = amax / 448
    if rounding:
        exact = scale.double().log2().ceil(), amax.double().log2().floor() - 8
        scale = exact[rounding == "floor"].exp2().float()
    values = (blocks / scale).clamp(-448, 448).flatten(1)
    values = values.masked_fill(values.isnan(), math.nan).to(torch.float8_e4m3fn)
    fn = nc.jit(
        lambda x: nc.quantize(x, format, scale_rounding=rounding, min_amax=1e-4), target=target
    )
    assert_same(fn(x.to(device)), (values, scale[..., 0]))


def test_a_row_of_zeros_has_the_least_scale():
    values, scales = nc.jit(lambda x: nc.quantize(x, "fp8_row"), target="numpy")(torch.zeros(2, 8))
    assert_same((values, scales), (torch.zeros(2, 8).byte(), torch.full((2, 1), 1e-10) / 448))


def laid_out(scales, layout):
    table = raw(scales).flatten(0, -2)
    return {"row_major": raw(scales), "swizzled": to_blocked(table)}.get(layout, table)


def after_norm(format, layout="row_major"):
    def function(x, residual, weight):
        h = x + residual
        y = nc.rms_norm(h, weight)
        return h, y, *nc.quantize(y, format, scale_layout=layout)

    return function


def check_after_norm(fn, shape, format, layout, device):
    """The result's own bytes, quantized by the interpreter, are the reference."""
    x, residual = (randn(*shape, dtype=torch.bfloat16, device=device, seed=i) for i in (0, 1))
    weight = randn(shape[-1], dtype=torch.bfloat16, device=device, seed=2)
    h, y, values, scales = fn(x, residual, weight)
    assert torch.equal(h, x + residual)
    support.assert_matches(y, support.rms_norm(h, weight))
    expected = nc.jit(lambda y: nc.quantize(y, format), target="numpy")(y.cpu())
    assert_same((values, scales), (expected[0], laid_out(expected[1], layout)))
    rows, columns = math.prod(shape[:-1]), expected[1].shape[-1]
    if layout == "column_major":
        assert scales.stride() == (1, rows)
    if layout == "column_major_padded":
        padded = -(-rows // 4) * 4
        assert scales.stride() == (1, padded)
        assert not raw(scales.as_strided((padded, columns), (1, padded)))[rows:].any()


@pytest.mark.parametrize("layout", NAMES)
@pytest.mark.parametrize("format", FORMATS)
def test_any_number_of_rows_in_every_layout(format, layout, target, device):
    """The first count is static, and the others share symbolic kernels."""
    fn = nc.jit(after_norm(format, layout), target=target)
    for rows in (5, 130, 131, 256):
        check_after_norm(fn, (rows, 384), format, layout, device)


@pytest.mark.parametrize("shape", [(96,), (1, 32), (128, 128), (3, 50, 160), (16, 24, 128)])
@pytest.mark.parametrize(
    ("format", "layout"), [("mxfp4", "swizzled"), ("mxfp8", "column_major_padded")]
)
def test_leading_axes_are_merged_and_columns_padded(format, layout, shape, target, device):
    fn = nc.jit(lambda x: nc.quantize(x, format, scale_layout=layout), target=target)
    x = randn(*shape)
    scales, values = to_mx(x.view(-1, shape[-1]), ELEMENTS[format], 32, ScaleCalculationMode.RCEIL)
    expected = values.view(*shape[:-1], -1), laid_out(scales, layout)
    assert_same(fn(x.to(device)), expected)


S = nc.Schedule()


@pytest.mark.parametrize(
    "schedule",
    [
        S.threads(96).rows(1).hold("registers"),
        S.rows(8).threads(128).hold("shared").persistent(True),
        S.hold("memory").unroll(2).vectorize(4),
        S.cluster(2).threads(64).rows(1),
        S.gang(3).threads(128).rows(1),
        S.split(2),
        S.vectorize(2).cluster(1).split(1),
        S.vectorize(1),
    ],
    ids=str,
)
@pytest.mark.parametrize(("format", "layout"), [("nvfp4", "swizzled"), ("fp8_block128", NAMES[2])])
def test_any_schedule_gives_the_same_bytes(format, layout, schedule, target, device):
    if target not in ("cuda", "emulator"):
        pytest.skip("it has no schedules")
    fn = nc.jit(after_norm(format, layout), target=target, schedule=[schedule, S])
    check_after_norm(fn, (11, 3200), format, layout, device)


@pytest.mark.parametrize(("format", "layout"), [("mxfp8", "swizzled"), ("fp8_row", NAMES[2])])
def test_padding_shares_a_launch_with_clusters(format, layout, target, device):
    schedule = nc.Schedule().threads(64).cluster(3)
    fn = nc.jit(after_norm(format, layout), target=target, schedule=schedule)
    for rows in (5, 8, 33):
        check_after_norm(fn, (rows, 3072), format, layout, device)


def test_strided_and_unaligned_arrays(target, device):
    fn = nc.jit(
        lambda x: (*nc.quantize(nc.layer_norm(x), "nvfp4"), nc.layer_norm(x)), target=target
    )
    base = randn(70, 67, device=device)
    for x in (base[:, 1:65], base[:64].T):
        values, scales, y = fn(x)
        assert values.is_contiguous() and scales.is_contiguous()
        assert_same((scales, values), nvfp4_quantize(y.cpu().contiguous()))


@pytest.mark.parametrize("layout", NAMES)
def test_no_rows(layout, target, device):
    fn = nc.jit(after_norm("mxfp4", layout), target=target)
    for rows in (3, 4, 0):
        x = torch.ones(rows, 64, device=device)
        *_, values, scales = fn(x, x, torch.ones(64, device=device))
    assert values.shape == (0, 32) and scales.numel() == 0


@pytest.mark.parametrize("layout", NAMES)
@pytest.mark.parametrize("format", FORMATS)
def test_dequantize_undoes_it(format, layout, target, device):
    options = {"scale_layout": layout} | ({"tensor_scale": 0.01} if format == "nvfp4" else {})
    forwards = nc.jit(lambda x: nc.quantize(x, format, **options), target="numpy")
    backwards = nc.jit(lambda q, s: nc.dequantize(q, s, format, **options), target=target)
    both = nc.jit(
        lambda x: nc.dequantize(*nc.quantize(x, format, **options), format, **options),
        target=target,
    )
    for shape in ((2, 3, 384), (2, 70, 384)):
        x = randn(*shape)
        y = backwards(*(part.to(device) for part in forwards(x))).cpu()
        assert (y - x).norm() / x.norm() < (0.13 if "fp4" in format else 0.03)
        assert torch.equal(both(x.to(device)).cpu(), y)


@pytest.mark.parametrize("format", ELEMENTS)
def test_dequantize_has_torchaos_values(format, target, device):
    values = torch.arange(256).byte().expand(250, 256).contiguous()
    count = 16 if format == "mxfp4" else 8
    scales = torch.arange(1, 251).byte()[:, None].expand(250, count).contiguous()
    typed = values.view(torch.float8_e4m3fn) if format == "mxfp8" else values
    e8m0 = scales.view(torch.float8_e8m0fnu)
    expected = to_dtype(typed, e8m0, ELEMENTS[format], 32, torch.float32)
    fn = nc.jit(lambda q, s: nc.dequantize(q, s, format), target=target)
    assert_same([fn(values.to(device), scales.to(device))], [expected])


def test_the_tensors_maximum_comes_beside_and_can_set_the_tensor_scale(target, device):
    def function(x):
        y = nc.rms_norm(x)
        amax = abs(y).max()
        return y, amax, *nc.quantize(y, "nvfp4", tensor_scale=amax / 2688)

    y, amax, values, scales = nc.jit(function, target=target)(randn(37, 256, device=device))
    assert amax == y.abs().max()
    assert_same((scales, values), nvfp4_quantize(y.cpu(), 16, amax.cpu() / 2688))


@pytest.mark.parametrize("layout", NAMES)
@pytest.mark.parametrize("format", ["fp8_block128", "nvfp4"])
def test_the_unquantized_result_keeps_its_gradient(format, layout, target, device):
    inputs = [randn(*s, device=device, seed=i) for i, s in enumerate([(6, 256), (6, 256), (256,)])]
    inputs = [x.requires_grad_() for x in inputs]
    _, y, values, scales = nc.jit(after_norm(format, layout), target=target)(*inputs)
    assert not values.requires_grad and not scales.requires_grad
    dy = randn(6, 256, device=device, seed=5)
    expected = support.gradients(lambda x, r, w: support.rms_norm(x + r, w), inputs, [dy])
    for found, exact in zip(torch.autograd.grad(y, inputs, dy), expected, strict=True):
        support.assert_accurate(found, exact)


def test_a_users_own_recipe_packs_in_the_norms_kernel(target, device):
    def int4(y):
        blocks = y.reshape(y.shape[0], -1, 64)
        scale = abs(blocks).amax(-1, keepdim=True) / 7
        codes = ((blocks / scale).round() + 8).to(torch.uint8).flatten(1)
        return y, codes[:, ::2] | codes[:, 1::2] << 4, scale

    fn, x = nc.jit(lambda x: int4(nc.rms_norm(x)), target=target), randn(9, 512, device=device)
    found = [y.cpu() for y in fn(x)]
    assert_same(found, int4(found[0]))
    assert target not in ("cuda", "emulator") or len(fn.compiled(x).kernels) == 1


def test_numpy_gets_fp4_as_bytes_and_can_pass_it_back():
    x = np.random.default_rng(0).standard_normal((5, 64), np.float32)
    g = nc.Graph()
    g.output(*nc.quantize(g.input("x", ("n", 64), "float32"), "mxfp4", scale_layout="swizzled"))
    values, scales = nc.compile(g, target="cpu")(x)
    assert (values.dtype.name, scales.dtype.name) == ("uint8", "float8_e8m0fnu")
    g = nc.Graph()
    given = g.input("q", ("n", 32), "float4_e2m1fn_x2"), g.input("s", ("m",), "float8_e8m0fnu")
    g.output(nc.dequantize(*given, "mxfp4", scale_layout="swizzled"))
    backwards = nc.compile(g, target="cpu")
    assert np.abs(backwards(values, scales) - x).max() < 1
    with pytest.raises(BadValue, match="swizzled scales"):
        backwards(values.repeat(30, 0), scales)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: nc.quantize(x, "mxfp8"), BadValue, "got 48 numbers .* multiple of 32"),
        (lambda x: nc.quantize(x, "fp8"), BadValue, "expected one of 'fp8_row'"),
        (lambda x: nc.quantize(x, "nvfp4", scale_layout="x"), BadValue, "'swizzled'"),
        (lambda x: nc.quantize(x, "nvfp4", scale_rounding="floor"), BadValue, "no use for it"),
        (lambda x: nc.quantize(x, "fp8_row", scale_rounding="up"), BadValue, "'rceil', 'floor'"),
        (lambda x: nc.quantize(x, "fp8_row", tensor_scale=1.0), BadValue, "no use for it"),
        (lambda x: nc.quantize(x, "nvfp4", tensor_scale=0.0), BadValue, "positive"),
        (lambda x: nc.quantize(x, "nvfp4", tensor_scale=x), BadValue, "one element"),
        (lambda x: nc.quantize(x > 0, "nvfp4"), BadType, "got dtype bool"),
        (lambda x: nc.quantize(x[0, 0], "fp8_row"), BadValue, r"shape \(\)"),
        (lambda x: nc.quantize(x, "nvfp4")[0] * 2.0, BadType, "no arithmetic"),
        (lambda x: nc.dequantize(x, x, "nvfp4"), BadType, "expected float4_e2m1fn_x2"),
        (
            lambda x: nc.dequantize(nc.quantize(x, "fp8_row")[0], x, "fp8_row"),
            BadValue,
            r"scales: got the shape \(4, 48\), expected \(4, 1\)",
        ),
    ],
)
def test_bad_arguments_are_named(function, error, message):
    with pytest.raises(error, match=message):
        nc.jit(function, target="numpy")(torch.ones(4, 48))

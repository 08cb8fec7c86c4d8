"""The backend takes quantization as plain PyTorch code writes it, in the norm's kernel."""

import pytest
import torch
from torch.nn import functional as F
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
from torchao.prototype.mx_formats.utils import to_blocked

import normc as nc
import normc.torch
from benchmarks import quantized
from tests.cases.test_quantization import assert_same
from tests.conftest import HAS_GPU
from tests.support import randn
from tests.torch.twins import compiled

pytestmark = pytest.mark.usefixtures("graphs")
E4M3, E2M1 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2
ON_A_GPU = {"target": "cuda" if HAS_GPU else "emulator"}


def by_row(y):
    largest, _ = y.abs().max(dim=-1)
    scale = (largest.unsqueeze(-1).float() / 448).clamp(min=1e-6)
    return (y / scale).clamp(-448, 448).to(E4M3), scale


def to_int8(y):
    scale = y.abs().amax(-1, keepdim=True) / 127
    return (y / scale).round().clamp(-128, 127).to(torch.int8), scale


def to_int4(y):
    scale = torch.max(y.abs().amax(-1, keepdim=True) / 7, torch.tensor(1e-6))
    codes = (y / scale).round().int() & 15
    return (codes[:, ::2] | codes[:, 1::2] << 4).byte(), scale


def by_power_of_two(y):
    blocks = y.view(len(y), -1, 128)
    bits = (blocks.abs().amax(2).clamp(1e-4) / 448).view(torch.int)
    exponent = (bits >> 23 & 0xFF) + (bits & 0x7FFFFF).bool().int()
    scale = (exponent.clamp(1, 254) << 23).view(torch.float)
    return (blocks * (1.0 / scale.unsqueeze(2))).to(E4M3).view_as(y), scale.t().contiguous().t()


def nvfp4(y):
    scales, values = nvfp4_quantize(y, 16, torch.full((), 0.01, device=y.device))
    return values.view(E2M1), to_blocked(scales)


def mx(dtype, mode, swizzled=False):
    return lambda y: to_mx(y, dtype, 32, ScaleCalculationMode(mode), swizzled)


RECIPES = {
    "by row": by_row,
    "int8": to_int8,
    "int4": to_int4,
    "power of two": by_power_of_two,
    "blocks": quantized.to_block8,
    "plain mx": quantized.to_mx8,
    "plain nvfp4": quantized.to_nvfp4,
    "mxfp8 floor": mx(E4M3, "floor"),
    "mxfp8 rceil": mx(E4M3, "rceil", swizzled=True),
    "mxfp8 e5m2": mx(torch.float8_e5m2, "floor"),
    "mxfp4 floor": mx(E2M1, "floor", swizzled=True),
    "mxfp4 rceil": mx(E2M1, "rceil"),
    "nvfp4": nvfp4,
}


def after_norm(recipe):
    def function(x, residual, weight):
        h = x + residual
        y = F.rms_norm(h, weight.shape, weight, 1e-6)
        return h, y, *recipe(y)

    return function


def inputs(rows, device):
    shapes = (rows, 384), (rows, 384), (384,)
    return [randn(*shape, device=device, seed=i) for i, shape in enumerate(shapes)]


@pytest.mark.parametrize("options", [ON_A_GPU, {"target": "cpu"}][: 2 - HAS_GPU], ids=str)
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_one_kernel_with_eagers_bytes(name, options, device):
    x, residual, weight = inputs(128 if name == "plain nvfp4" else 70, device)
    x[3], residual[3], weight[32:64] = 0, 0, 0
    _, y, *found = compiled(after_norm(RECIPES[name]), options=options)(x, residual, weight)
    (entry,) = normc.torch.report()
    assert entry.stopped_at == ("the graph's output",), entry
    assert options["target"] == "cpu" or "\n1 kernel in" in f"\n{entry.explain()}"
    if name == "int8":  # whose row of zeros is undefined
        y, found = y[4:], [part[4:] for part in found]
    assert_same(found, RECIPES[name](y.cpu()))


@pytest.mark.parametrize("name", ["blocks", "mxfp4 rceil", "nvfp4"])
def test_the_rows_may_vary(name, device, graphs):
    fn = compiled(after_norm(RECIPES[name]), options=ON_A_GPU)
    for rows in (5, 6, 7, 9):
        _, y, *found = fn(*inputs(rows, device))
        assert_same(found, RECIPES[name](y.cpu()))
    assert len(graphs) == 2
    assert "lshift" in normc.torch.report()[-1].fused or name == "blocks"


@pytest.mark.parametrize("name", ["by row", "blocks", "mxfp8 floor"])
def test_the_unquantized_result_keeps_its_gradient(name, device):
    given = [x.requires_grad_() for x in inputs(8, device)]
    function, dy = after_norm(RECIPES[name]), randn(8, 384, device=device, seed=9)
    found = torch.autograd.grad(compiled(function)(*given)[1], given, dy)
    torch.testing.assert_close(found, torch.autograd.grad(function(*given)[1], given, dy))
    assert all(entry.fused for entry in normc.torch.report())


def test_a_cast_to_e4m3_saturates_an_infinity_as_inductors_does(device):
    fn = compiled(lambda x, s: (F.rms_norm(x, (4,)) * s).to(E4M3))
    scale = torch.tensor([float("inf"), -1e9, 1, float("nan")], device=device)
    y = fn(torch.ones(2, 4, device=device), scale).float().cpu()
    torch.testing.assert_close(y[0], torch.tensor([448, -448, 1, float("nan")]), equal_nan=True)
    assert "to" in normc.torch.report()[0].fused


CASTS = {
    "uint8": lambda y: y.round().to(torch.uint8) & 15,
    "int8 to uint8": lambda y: y.round().to(torch.int8).to(torch.uint8),
}


@pytest.mark.parametrize("name", CASTS)
def test_a_cast_out_of_range_is_eagers(name, device):
    def function(x, scale):
        return CASTS[name](F.rms_norm(x, (6,), eps=0.0) * scale)

    given = torch.ones(2, 6, device=device), torch.tensor([-8, -1, 0, 3, 7.4, 127], device=device)
    assert torch.equal(compiled(function, options=ON_A_GPU)(*given), function(*given))
    assert normc.torch.report()[0].stopped_at == ("the graph's output",)


def test_a_view_in_another_dtype_still_shares_memory(device):
    def function(x):
        y = F.rms_norm(x, (8,))
        return y, y.view(torch.int32)

    y, bits = compiled(function)(randn(2, 8, device=device))
    bits.zero_()
    assert not y.any()


def test_a_jit_function_writes_and_gives_mx_scales_under_inductor(fresh, device):
    @nc.jit(target="cuda" if device.type == "cuda" else "numpy")
    def add_norm(x, residual):
        residual += x
        return nc.quantize(nc.rms_norm(residual), "mxfp8")

    x, residual = torch.randn(2, 4, 64, device=device)
    ours, theirs = residual.clone(), residual.clone()
    found = torch.compile(lambda *given: add_norm(*given), fullgraph=True)(x, ours)
    for got, wanted in zip((*found, ours), (*add_norm(x, theirs), theirs), strict=True):
        assert got.dtype is wanted.dtype
        assert torch.equal(got.view(torch.uint8), wanted.view(torch.uint8))

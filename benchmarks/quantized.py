"""Add + RMS norm into block-scaled formats. The PyTorch code is each recipe in plain ops."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import normc as nc
from benchmarks.jobs import FP8_MAX, Codec, Job, Operand, Traffic, affine
from tests import support

FP4_MAX = 6.0
FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
TENSOR_SCALE = 0.004  # NVFP4's, as calibration would give for values up to about 10


def _blocks(y: Tensor, size: int) -> tuple[Tensor, Tensor]:
    blocks = y.float().unflatten(-1, (-1, size))
    return blocks, blocks.abs().amax(-1, keepdim=True)


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    return (values.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)


def to_block8(y: Tensor) -> tuple[Tensor, Tensor]:
    blocks, amax = _blocks(y, 128)
    scale = amax.clamp(min=1e-10) / FP8_MAX
    values = (blocks / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return values.flatten(-2), scale.squeeze(-1)


def to_mx8(y: Tensor) -> tuple[Tensor, Tensor]:
    blocks, amax = _blocks(y, 32)
    exponent = (((amax / FP8_MAX).view(torch.int32) + 0x7FFFFF) >> 23).clamp(max=253)
    inverse = ((254 - exponent) << 23).view(torch.float32)
    values = (blocks * inverse).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return values.flatten(-2), exponent.to(torch.uint8).view(torch.float8_e8m0fnu).squeeze(-1)


def from_fp8(values: Tensor, scales: Tensor) -> Tensor:
    return _scaled(values.float(), scales.float())


def to_nvfp4(y: Tensor) -> tuple[Tensor, Tensor]:
    """The rows must fill whole tiles of the swizzle."""
    blocks, amax = _blocks(y, 16)
    scale = (amax / FP4_MAX / TENSOR_SCALE).clamp(2**-6, FP8_MAX).to(torch.float8_e4m3fn)
    scaled = (blocks * (1 / TENSOR_SCALE / scale.float())).flatten(-2)
    size = scaled.abs()
    steps = torch.minimum(torch.minimum(size * 2, size + 2), size * 0.5 + 4).clamp(max=7.0)
    codes = (steps + 2.0**23).view(torch.int32) & 7 | scaled.view(torch.int32) >> 28 & 8
    values = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
    return values, scale.view(len(y) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).flatten()


def from_nvfp4(values: Tensor, scales: Tensor) -> Tensor:
    table = torch.tensor([*FP4_VALUES, *(-v for v in FP4_VALUES)], device=values.device)
    pairs = values.view(torch.uint8).int()
    numbers = table[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)]
    tiles = scales.float().view(len(values) // 128, -1, 32, 4, 4).permute(0, 3, 2, 1, 4)
    return _scaled(numbers, tiles.reshape(len(values), -1) * TENSOR_SCALE)


# Each format's options, its plain code, and the bytes that it writes for an element.
_FORMATS: dict[str, tuple[dict[str, Any], Codec, float]] = {
    "fp8_block128": ({}, Codec(to_block8, from_fp8), 1 + 4 / 128),
    "mxfp8": ({}, Codec(to_mx8, from_fp8), 1 + 1 / 32),
    "nvfp4": (
        {"scale_layout": "swizzled", "tensor_scale": TENSOR_SCALE},
        Codec(to_nvfp4, from_nvfp4),
        1 / 2 + 1 / 16,
    ),
}


def add_rms_norm(x: Operand, format: str) -> Job:
    options, codec, written = _FORMATS[format]
    dtype = getattr(torch, x.dtype)

    def normc(x: Any, residual: Any, weight: Any) -> Any:
        h = x + residual
        return h, *nc.quantize(nc.rms_norm(h, weight), format, **options)

    def eager(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
        h = x + residual
        return h, *codec.encode(F.rms_norm(h, weight.shape, weight, 1e-6))

    def exact(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
        h = x + residual
        return h, support.rms_norm(h.to(dtype).double(), weight)  # an output is rounded

    # The floor moves as many bytes, and writes about the same share of them.
    moved = 3 * x.nbytes + written * math.prod(x.shape)
    traffic = Traffic(reads=3, writes=2, elements=int(moved / (5 * dtype.itemsize)) // 4096 * 4096)
    operands = x, Operand("residual", x.shape, x.dtype, varying=x.varying)
    operands += affine(x.shape[-1], x.dtype)[:1]
    description = f"add + RMS norm to {format}, and the sum"
    return Job(description, operands, normc, eager, exact, traffic=traffic, codec=codec)

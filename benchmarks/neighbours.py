"""Jobs with the neighbours of today's models. The PyTorch code is as libraries write it."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import normc as nc
from benchmarks.jobs import Job, Operand, Traffic, affine
from tests import support

HEAD = 128


def _rms(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def qk_rope(x: Operand, q_heads: int) -> Job:
    tokens, width = x.shape
    widths = [q_heads * HEAD, width - q_heads * HEAD]

    def normc(x: Any, q_weight: Any, k_weight: Any, cos: Any, sin: Any) -> Any:
        cos, sin = cos[:, None, : HEAD // 2], sin[:, None, : HEAD // 2]
        q, k = (part.unflatten(-1, (-1, HEAD)) for part in x.split(widths, -1))
        return tuple(
            nc.rope(nc.rms_norm(*pair), cos, sin) for pair in ((q, q_weight), (k, k_weight))
        )

    def eager(x: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor) -> Any:
        def turned(part: Tensor, weight: Tensor) -> Tensor:
            y = _rms(part.unflatten(-1, (-1, HEAD)), weight)
            rotated = torch.cat((-y[..., HEAD // 2 :], y[..., : HEAD // 2]), -1)
            return y * cos[:, None] + rotated * sin[:, None]

        q, k = x.split(widths, -1)
        return turned(q, q_weight), turned(k, k_weight)

    weight, cos = affine(HEAD, x.dtype)[0], Operand("cos", (tokens, HEAD), x.dtype, role="halves")
    operands = (
        x,
        replace(weight, name="q_weight"),
        replace(weight, name="k_weight"),
        cos,
        replace(cos, name="sin"),
    )
    outputs = tuple(replace(x, shape=(tokens, n // HEAD, HEAD)) for n in widths)
    traffic = Traffic(elements=math.prod(x.shape))
    return Job(
        "RMS norm of q and k heads + RoPE",
        operands,
        normc,
        eager,
        eager,
        traffic=traffic,
        outputs=outputs,
    )


def joint_rope(x: Operand, text_tokens: int) -> Job:
    def normc(x: Any, text: Any, weight: Any, text_weight: Any, cos: Any, sin: Any) -> Any:
        y = nc.concatenate([nc.rms_norm(text, text_weight), nc.rms_norm(x, weight)], 1)
        return nc.rope(y, cos[:, None, ::2], sin[:, None, ::2], interleaved=True)

    def eager(
        x: Tensor, text: Tensor, weight: Tensor, text_weight: Tensor, cos: Tensor, sin: Tensor
    ) -> Tensor:
        y = torch.cat([_rms(text, text_weight), _rms(x, weight)], 1)
        real, imaginary = y.reshape(*y.shape[:-1], -1, 2).unbind(-1)
        rotated = torch.stack([-imaginary, real], -1).flatten(3)
        return (y * cos[:, None] + rotated * sin[:, None]).to(y.dtype)

    (batch, tokens, *heads), weight = x.shape, affine(HEAD, x.dtype)[0]
    text = replace(x, name="text", shape=(batch, text_tokens, *heads))
    y = replace(x, shape=(batch, text_tokens + tokens, *heads))
    cos = Operand("cos", (y.shape[1], HEAD), "float32", role="pairs")
    operands = (x, text, weight, replace(weight, name="text_weight"), cos, replace(cos, name="sin"))
    description, traffic = (
        "two RMS norms + concatenation + interleaved RoPE",
        Traffic(elements=math.prod(y.shape)),
    )
    return Job(description, operands, normc, eager, eager, traffic=traffic, outputs=(y,))


def dropout_add_layer_norm(x: Operand) -> Job:
    def normc(x: Any, residual: Any, weight: Any, bias: Any, seed: Any) -> Any:
        return nc.layer_norm(nc.dropout(x, 0.1, seed) + residual, weight, bias)

    def eager(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, seed: Tensor) -> Tensor:
        return F.layer_norm(F.dropout(x, 0.1) + residual, weight.shape, weight, bias)

    def exact(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, seed: Tensor) -> Tensor:
        scale = nc.jit(lambda ones, seed: nc.dropout(ones, 0.1, seed))(torch.ones_like(x), seed)
        return support.layer_norm(x * scale + residual, weight, bias)

    seed = Operand("seed", (1,), "int64", role="seed")
    operands = (x, replace(x, name="residual"), *affine(x.shape[-1], x.dtype), seed)
    traffic = Traffic(reads=2, backward=(3, 2), elements=math.prod(x.shape))
    return Job("dropout + add + layer norm", operands, normc, eager, exact, traffic=traffic)


def l2_video(x: Operand) -> Job:
    scale = math.sqrt(x.shape[1])

    def normc(x: Any, gain: Any) -> Any:
        return nc.silu(nc.l2_norm(x, axes=1) * scale * gain)

    def eager(x: Tensor, gain: Tensor) -> Tensor:
        return F.silu(F.normalize(x, dim=1) * scale * gain)

    gain = Operand("gain", (x.shape[1], 1, 1, 1), x.dtype, role="weight")
    return Job("L2 norm over channels + silu", (x, gain), normc, eager, eager)


def gated_rms_norm(x: Operand, group: int) -> Job:
    def normc(x: Any, z: Any, weight: Any) -> Any:
        return nc.rms_norm((x * nc.silu(z)).unflatten(-1, (-1, group))).flatten(-2) * weight

    def eager(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        groups = (x * F.silu(z)).unflatten(-1, (-1, group))
        return F.rms_norm(groups, (group,), eps=1e-6).flatten(-2) * weight

    operands = (x, replace(x, name="z"), affine(x.shape[-1], x.dtype)[0])
    traffic = Traffic(reads=2, backward=(3, 2), elements=math.prod(x.shape))
    return Job(
        f"x * silu(z) + RMS norm in groups of {group}",
        operands,
        normc,
        eager,
        eager,
        traffic=traffic,
    )


def gate_modulate(x: Operand) -> Job:
    def function(norm: Any, rounded: Any = lambda h: h) -> Any:
        def gated(x: Any, u: Any, table: Any) -> Any:
            gate, scale, shift = table.chunk(3, -1)
            h = x + gate * u
            return norm(rounded(h)) * (1 + scale) + shift, h

        return gated

    def as_stored(h: Tensor) -> Tensor:
        """h is an output, so the norm sees it rounded. Its gradient is not rounded."""
        return h + (h.to(getattr(torch, x.dtype)) - h).detach()

    table = Operand("table", (x.shape[0], 1, 3 * x.shape[2]), x.dtype, role="bias", varying=(0,))
    return Job(
        "gated add + layer norm * (1 + scale) + shift",
        (x, replace(x, name="u"), table),
        function(nc.layer_norm),
        function(lambda h: F.layer_norm(h, h.shape[-1:])),
        function(support.layer_norm, as_stored),
        traffic=Traffic(reads=2, writes=2, backward=(4, 2), elements=math.prod(x.shape)),
    )


def cat_group_norm(x: Operand, skip_channels: int) -> Job:
    def normc(x: Any, skip: Any, weight: Any, bias: Any) -> Any:
        h = nc.concatenate([x, skip], 1)
        return nc.silu(nc.group_norm(h, 32, weight, bias)), h

    def eager(x: Tensor, skip: Tensor, weight: Tensor, bias: Tensor) -> Any:
        h = torch.cat([x, skip], 1)
        return F.silu(F.group_norm(h, 32, weight, bias)), h

    batch, channels, *pixels = x.shape
    skip = replace(x, name="skip", shape=(batch, skip_channels, *pixels))
    h = replace(x, shape=(batch, channels + skip_channels, *pixels))
    operands = (x, skip, *affine(h.shape[1], x.dtype))
    traffic = Traffic(writes=2, backward=(3, 1), elements=math.prod(h.shape))
    return Job(
        "concatenation + group norm (32) + silu",
        operands,
        normc,
        eager,
        eager,
        traffic=traffic,
        outputs=(h, h),
    )

"""The jobs that are timed, each written for normc, for its peers, and exactly in float64."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import normc as nc
from benchmarks import cudnn_norms
from tests import support

Function = Callable[..., Any]
FP8_MAX = 448.0
LEAST_SCALE = 2.0**-126  # so that a row of zeros gives zeros
LIGER_MAX_WIDTH = 65536


@dataclass(frozen=True)
class Operand:
    """An argument of a job. Its role says how to draw it, and whether it has a gradient.

    "halves" and "pairs" are RoPE's tables, which hold each number twice.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    layout: str = "contiguous"
    role: Literal["data", "weight", "bias", "mean", "var", "halves", "pairs", "seed"] = "data"
    varying: tuple[int, ...] = ()  # the axes whose size a deployed model sees change

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * getattr(torch, self.dtype).itemsize

    @property
    def trained(self) -> bool:
        return self.role in ("data", "weight", "bias")


@dataclass(frozen=True)
class Traffic:
    """The bytes that a job cannot avoid moving, counted in tensors of x's shape.

    By default backward reads one saved tensor and a gradient for each one written, and writes dx.
    """

    reads: int = 1
    writes: int = 1
    written_dtype: str | None = None  # where it is not x's
    backward: tuple[int, int] | None = None  # its reads and writes
    elements: int | None = None  # in each tensor, if the floor needs tensors of its own


@dataclass(frozen=True)
class Codec:
    """From numbers to values and scales, and back."""

    encode: Function
    decode: Function


@dataclass(frozen=True)
class Job:
    """One computation on given operands. Every function here takes them all, in order."""

    description: str
    operands: tuple[Operand, ...]
    normc: Function
    eager: Function
    exact: Function
    liger: Function | None = None
    traffic: Traffic = Traffic()
    before_corner: Function | None = None  # the exact input of an activation with a corner at 0
    updated: Function | None = None  # the exact running statistics after a call
    output_layout: str | None = None  # where it is not x's
    outputs: tuple[Operand, ...] = ()  # where they have not x's shape
    cudnn: Function | None = None
    codec: Codec | None = None  # if the last two outputs stand for the last of `exact`

    @property
    def x(self) -> Operand:
        return self.operands[0]


def rows(shape: tuple[int, ...], dtype: str) -> Operand:
    """An input that is normalized along its last axis."""
    return Operand("x", shape, dtype, varying=tuple(range(len(shape) - 1)))


def images(shape: tuple[int, ...], dtype: str, layout: str = "contiguous") -> Operand:
    """An input whose axes are batch, channels, and any number of spatial ones."""
    return Operand("x", shape, dtype, layout, varying=(0, *range(2, len(shape))))


def layer_norm(x: Operand) -> Job:
    def normc(x: Any, weight: Any, bias: Any) -> Any:
        return nc.layer_norm(x, weight, bias)

    def eager(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias)

    def liger(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return _liger().LigerLayerNormFunction.apply(x, weight, bias, 1e-5)

    operands = (x, *affine(x.shape[-1], x.dtype))
    return Job(
        "layer norm",
        operands,
        normc,
        eager,
        support.layer_norm,
        liger,
        cudnn=cudnn_norms.layer_norm,
    )


def channel_layer_norm(x: Operand) -> Job:
    def normc(x: Any, weight: Any, bias: Any) -> Any:
        return nc.layer_norm(x, weight, bias, axes=1)

    def eager(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x.movedim(1, -1), weight.shape, weight, bias).movedim(-1, 1)

    def exact(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return support.layer_norm(x, weight, bias, axes=1)

    operands = (x, *affine(x.shape[1], x.dtype))
    return Job("layer norm over channels", operands, normc, eager, exact)


def normalize_last_three(x: Operand) -> Job:
    def normc(x: Any) -> Any:
        return nc.normalize(x, (-3, -2, -1))

    def eager(x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-3:])

    def exact(x: Tensor) -> Tensor:
        return support.normalize(x, (-3, -2, -1))

    x = replace(x, varying=(0, len(x.shape) - 2, len(x.shape) - 1))
    return Job("normalize over the last three axes", (x,), normc, eager, exact)


def adaptive_layer_norm(x: Operand) -> Job:
    def normc(x: Any, scale: Any, shift: Any) -> Any:
        return nc.layer_norm(x) * (1 + scale) + shift

    def eager(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift

    def exact(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return support.layer_norm(x) * (1 + scale) + shift

    scale = Operand("scale", (x.shape[0], 1, x.shape[2]), x.dtype, role="bias", varying=(0,))
    operands = (x, scale, replace(scale, name="shift"))
    return Job("layer norm * (1 + scale) + shift", operands, normc, eager, exact)


def rms_norm(x: Operand) -> Job:
    def normc(x: Any, weight: Any) -> Any:
        return nc.rms_norm(x, weight)

    def eager(x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, 1e-6)

    def liger(x: Tensor, weight: Tensor) -> Tensor:
        # By default its backward overwrites dy, which every replay reads again.
        in_place = False
        return _liger().LigerRMSNormFunction.apply(x, weight, 1e-6, 0.0, "llama", in_place)

    weight, _ = affine(x.shape[-1], x.dtype)
    fits = x.shape[-1] <= LIGER_MAX_WIDTH
    job = Job("RMS norm", (x, weight), normc, eager, support.rms_norm, liger if fits else None)
    return replace(job, cudnn=cudnn_norms.rms_norm)


def add_rms_norm(x: Operand) -> Job:
    dtype = getattr(torch, x.dtype)

    def normc(x: Any, residual: Any, weight: Any) -> Any:
        h = x + residual
        return nc.rms_norm(h, weight), h

    def eager(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        h = x + residual
        return F.rms_norm(h, weight.shape, weight, 1e-6), h

    def exact(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        h = x + residual
        # h is an output, so the norm sees it rounded. Its gradient is not rounded.
        rounded = h + (h.to(dtype) - h).detach()
        return support.rms_norm(rounded, weight), h

    def liger(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        function = _liger().LigerFusedAddRMSNormFunction
        return function.apply(x, residual, weight, 1e-6, 0.0, "llama", False)

    weight, _ = affine(x.shape[-1], x.dtype)
    operands = (x, replace(x, name="residual"), weight)
    return Job("add + RMS norm", operands, normc, eager, exact, liger, Traffic(reads=2, writes=2))


def rms_norm_to_fp8(x: Operand) -> Job:
    def normc(x: Any, weight: Any) -> Any:
        y = nc.rms_norm(x.astype("float32"), weight)
        scale = nc.maximum(nc.max(nc.abs(y), -1, keepdims=True) / FP8_MAX, LEAST_SCALE)
        return (y / scale).astype("float8_e4m3fn"), scale

    def eager(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        y = F.rms_norm(x, weight.shape, weight, 1e-6).float()
        scale = (y.abs().amax(-1, keepdim=True) / FP8_MAX).clamp(min=LEAST_SCALE)
        return (y / scale).to(torch.float8_e4m3fn), scale

    def exact(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        y = support.rms_norm(x, weight)
        scale = (y.abs().amax(-1, keepdim=True) / FP8_MAX).clamp(min=LEAST_SCALE)
        return y / scale, scale

    weight, _ = affine(x.shape[-1], x.dtype)
    traffic = Traffic(written_dtype="float8_e4m3fn")
    return Job("RMS norm, scaled by row to fp8", (x, weight), normc, eager, exact, traffic=traffic)


def group_norm(
    x: Operand, activation: str | None = None, *, groups: int = 32, parameters: str | None = None
) -> Job:
    def normc(x: Any, weight: Any, bias: Any) -> Any:
        return nc.group_norm(x, groups, weight, bias)

    # The peers' CUDA kernels take parameters only in x's dtype.
    def eager(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.group_norm(x, groups, weight.to(x.dtype), bias.to(x.dtype))

    def liger(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        weight, bias = weight.to(x.dtype), bias.to(x.dtype)
        return _liger().LigerGroupNormFunction.apply(x, weight, bias, x.shape[1], groups, 1e-5)

    def exact(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return support.group_norm(x, groups, weight, bias)

    operands = (x, *affine(x.shape[1], parameters or x.dtype))
    job = Job(f"group norm ({groups})", operands, normc, eager, exact, liger)
    return _activated(job, activation) if activation else job


def instance_norm(x: Operand, activation: str) -> Job:
    def normc(x: Any, weight: Any, bias: Any) -> Any:
        return nc.instance_norm(x, weight, bias)

    def eager(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.instance_norm(x, weight=weight, bias=bias)

    operands = (x, *affine(x.shape[1], "float32"))
    job = Job("instance norm", operands, normc, eager, support.instance_norm)
    return _activated(job, activation)


def batch_norm(x: Operand, activation: str) -> Job:
    def normc(x: Any, weight: Any, bias: Any) -> Any:
        return nc.batch_norm(x, weight, bias)

    def eager(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.batch_norm(x, None, None, weight, bias, training=True)

    operands = (x, *affine(x.shape[1], "float32"))
    return _activated(Job("batch norm", operands, normc, eager, support.batch_norm), activation)


def running_batch_norm(x: Operand, activation: str, *, training: bool = True) -> Job:
    """Batch norm that updates its running statistics, or, out of training, uses them."""

    def normc(x: Any, weight: Any, bias: Any, mean: Any, var: Any) -> Any:
        return nc.batch_norm(x, weight, bias, running_mean=mean, running_var=var, training=training)

    def eager(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor) -> Tensor:
        return F.batch_norm(x, mean, var, weight, bias, training=training)

    def exact(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor) -> Tensor:
        if training:
            return support.batch_norm(x, weight, bias)
        return support.inference_norm(x, mean, var, weight, bias)

    def updated(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor) -> Any:
        return support.running_statistics(x, mean, var) if training else (mean, var)

    operands = (
        x,
        *affine(x.shape[1], "float32"),
        Operand("mean", x.shape[1:2], "float32", role="mean"),
        Operand("var", x.shape[1:2], "float32", role="var"),
    )
    description = f"batch norm, {'updating' if training else 'from'} running statistics"
    return _activated(Job(description, operands, normc, eager, exact, updated=updated), activation)


def turned(job: Job) -> Job:
    """`job` with its output in the other layout, as when the code after a norm can see strides."""
    layout = "channels_last" if job.x.layout == "contiguous" else "contiguous"

    @functools.wraps(job.normc)
    def normc(*operands: Any, **named: Any) -> Any:
        return job.normc(*operands, **named).with_layout(layout)

    return replace(
        job,
        description=f"{job.description}, written {layout.replace('_', '-')}",
        normc=normc,
        liger=None,
        output_layout=layout,
    )


def affine(channels: int, dtype: str) -> tuple[Operand, Operand]:
    return (
        Operand("weight", (channels,), dtype, role="weight"),
        Operand("bias", (channels,), dtype, role="bias"),
    )


def _activated(norm: Job, activation: str) -> Job:
    """`norm`, then the activation that has this name in both normc and torch."""
    activate, eager_norm = getattr(F, activation), norm.eager
    our_activation, our_norm = getattr(nc, activation), norm.normc

    # `wraps` keeps the operands' names, which the generated source uses.
    @functools.wraps(norm.normc)
    def normc(*operands: Any, **named: Any) -> Any:
        return our_activation(our_norm(*operands, **named))

    return replace(
        norm,
        description=f"{norm.description} + {activation}",
        normc=normc,
        eager=lambda *operands: activate(eager_norm(*operands)),
        exact=lambda *operands: activate(norm.exact(*operands)),
        liger=None,
        before_corner=norm.exact if activation.endswith("relu") else None,
    )


def _liger() -> Any:
    """Liger's autograd functions, imported late because it is optional and starts CUDA."""
    import liger_kernel.ops

    return liger_kernel.ops

"""normc: a tensor compiler that fuses a norm with its neighbours and runs it at memory speed."""

# ruff: noqa: I001 (it would give each function a line of its own)

import functools
from typing import Any

from normc.aot.exporting import export
from normc.aot.loading import load
from normc.api import hooks
from normc.api.extending import custom_gradient, define_op
from normc.api.function import compile, vjp
from normc.api.jit import jit
from normc.api.operands import to_device
from normc.api.version import VERSION
from normc.compiler.targets import TARGETS
from normc.cpu.target import CPU
from normc.emulator.target import EMULATOR
from normc.errors import NormcError
from normc.ir.functions import (
    abs, ceil, clip, cos, elu, erf, exp, exp2, floor, gelu, hardswish, leaky_relu, log, log1p, log2,
    max, maximum, mean, min, minimum, mish, prelu, relu, relu6, round, rsqrt, sigmoid, sign, silu,
    sin, softplus, sqrt, square, stop_gradient, sum, tanh, var, where,
)  # fmt: skip
from normc.ir.graph import Graph
from normc.ir.indexing import concatenate, dropout, pad, repeat, rope, scatter, stack
from normc.ir.norms import (
    batch_norm, group_moments, group_norm, instance_norm, l2_norm, layer_norm, moments, normalize,
    rms_norm,
)  # fmt: skip
from normc.ir.quantization import dequantize, quantize
from normc.ir.statistics import Moments, merge_moments
from normc.runtime.cache import cache_info
from normc.schedules.schedule import Schedule

__version__ = VERSION

__all__ = [
    "Graph", "Moments", "NormcError", "Schedule", "abs", "batch_norm", "cache_info", "ceil", "clip",
    "compile", "concatenate", "cos", "custom_gradient", "define_op", "dequantize", "dropout", "elu",
    "erf", "exp", "exp2", "export", "floor", "gelu", "group_moments", "group_norm", "hardswish",
    "instance_norm", "jit", "l2_norm", "layer_norm", "leaky_relu", "load", "log", "log1p", "log2",
    "max", "maximum", "mean", "merge_moments", "min", "minimum", "mish", "moments", "normalize",
    "pad", "prelu", "quantize", "relu", "relu6", "repeat", "rms_norm", "rope", "round", "rsqrt",
    "scatter", "sigmoid", "sign", "silu", "sin", "softplus", "sqrt", "square", "stack",
    "stop_gradient", "sum", "tanh", "to_device", "var", "vjp", "where",
]  # fmt: skip


# The core imports nothing above it. Its back ends, torch, JAX and the tools are handed to it here.


def _tensors() -> Any:
    from normc.torch import tensors

    return tensors


@functools.cache  # each call that needs gradients asks
def _autograd() -> Any:
    from normc.torch.dispatch import call

    return call


@functools.cache
def _collectives() -> Any:
    from normc.torch.collectives import run

    return run


def _dynamo() -> Any:
    from normc.torch.dynamo.traced import dispatch

    return dispatch


def _symbolic() -> Any:
    from normc.torch.symbolic import call

    return call


def _jax() -> Any:
    from normc.jax.dispatch import call

    return call


def _tuner() -> Any:
    from normc.tools.tuner import best_schedule

    return best_schedule


def _timer() -> Any:
    from normc.tools.timing import beside_copy

    return beside_copy


TARGETS.update(cpu=CPU, emulator=EMULATOR)
hooks.tensors, hooks.autograd, hooks.dynamo = _tensors, _autograd, _dynamo
hooks.symbolic, hooks.jax, hooks.tuner, hooks.timer = _symbolic, _jax, _tuner, _timer
hooks.collectives = _collectives
